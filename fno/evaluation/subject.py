"""A model that is to run on a dataset, from any of the ways in which users give one."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fno.data.compatibility import physics_differences
from fno.data.seen import Unseen, unseen
from fno.data.splits import split
from fno.data.windows import first_windows
from fno.io import model_files
from fno.io.tensor_files import weights_of
from fno.models import Forecaster, Wrapped, known_forecaster, wrap
from fno.models.identity import module_identity
from fno.models.wrapped import frames_given
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.storage import Dataset

ModelLike = nn.Module | Path | str
"""A module, or the folder of one of our models."""


@dataclass(frozen=True)
class Subject:
    """A model, and the part of a dataset on which it can fairly be judged.

    Attributes:
        model: The model.
        rows: The samples that are new to it.
        differences: How the data's physics differs from that of its training, in words.
        files: The file that it was read from, if any. No output may replace it.
    """

    model: Forecaster
    rows: Unseen
    differences: list[str]
    files: tuple[Path, ...]

    def identity(self) -> dict[str, Any]:
        """Entries for a job that change when the model does."""
        identity = {"model": model_files.fingerprint(*self.files) if self.files else _weights_hash(self.model)}
        if isinstance(self.model, Wrapped):
            identity["module"] = module_identity(self.model)
        return identity


def subject_of(
    model: ModelLike,
    data: Dataset,
    samples: int | None = None,
    device: torch.device | str | None = None,
    in_steps: int | None = None,
    factory: str | None = None,
) -> Subject:
    """Load or wrap a model, and find the frames that are new to it.

    Args:
        model: A module, or a model folder.
        data: The dataset.
        samples: At most this many rows.
        device: Where to move the model. By default a module stays where it is, and a stored one goes to the CPU.
        in_steps: The frames that a module takes, if nothing has described it.
        factory: "package.module:factory", if the folder holds a user's own network.
    """
    files: tuple[Path, ...] = ()
    if isinstance(model, Path | str):
        files = (model_files.model_path(Path(model)),)
        model = model_files.load(model, model=factory)
    forecaster = known_forecaster(model)
    if forecaster is None:
        forecaster = _described(model, data, in_steps)
    if in_steps not in (None, forecaster.config.in_steps):
        raise InputError(f"the model takes {forecaster.config.in_steps} frames, and not {in_steps}")
    if device is not None:
        forecaster.to(device)
    rows = unseen(forecaster, data, samples)
    if isinstance(forecaster, Wrapped) and "seen" not in forecaster.provenance:
        # It was trained elsewhere, perhaps on `Windows` of this very file, so only the held-out part is safe.
        config = forecaster.config
        spans = split(data, window=config.in_steps + config.out_steps).held_out
        rows = Unseen([span.row for span in spans[:samples]], spans[0].start)
    return Subject(forecaster, rows, physics_differences(forecaster, data), files)


def _described(module: nn.Module, data: Dataset, in_steps: int | None) -> Wrapped:
    if in_steps is None or in_steps < 1:
        raise InputError(f"say with in_steps how many frames this {type(module).__name__} takes")
    history, _ = first_windows(data, [0], in_steps)
    grid = Grid(data.shape, data.length)
    return wrap(module, in_steps, frames_given(module, history), data.spacing, grid, data.channels)


def _weights_hash(model: Forecaster) -> str:
    tensors, extra_state = weights_of(model)
    total = hashlib.sha256(f"{model.config.model_dump_json()} {extra_state}".encode())
    for tensor in tensors.values():
        total.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()[:16]

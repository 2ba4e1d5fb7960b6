"""The state of an unfinished training."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fno.io.tensor_files import read_tensors, weights_of, write_tensors
from torch_cfd.errors import InputError


@dataclass
class Progress:
    """How far a training has come.

    Attributes:
        step: The updates so far.
        epoch_loss: The loss, summed over the windows of the current epoch.
        seconds: The time spent, over all starts.
        history: The metrics of each finished epoch.
    """

    step: int = 0
    epoch_loss: float = 0.0
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)


def save_checkpoint(
    path: Path, job: dict[str, Any], model: nn.Module, optimizer: torch.optim.Optimizer, progress: Progress
) -> None:
    """Store all that a training needs to go on.

    Args:
        path: The file, which the caller has locked.
        job: The training's settings.
        model: Its model.
        optimizer: Its optimiser.
        progress: How far it has come.
    """
    weights, extra_state = weights_of(model)
    tensors = {f"model/{name}": tensor for name, tensor in weights.items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": tensor for name, tensor in state.items()}
    description = {"provenance": {"job": job}, "progress": asdict(progress), "extra_state": extra_state}
    write_tensors(path, "checkpoint", tensors, description, locked=True)


def restore(
    tensors: dict[str, Tensor], description: dict[str, Any], model: nn.Module, optimizer: torch.optim.Optimizer
) -> Progress:
    """Put a checkpoint's state back, and return its progress.

    Args:
        tensors: The file's tensors.
        description: Its description.
        model: Takes the weights.
        optimizer: Takes the moments.
    """
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        owner, name = key.split("/", 1)
        parts[owner][name] = tensor
    model.load_state_dict(parts.pop("model") | description.get("extra_state", {}))
    moments = {int(index): state for index, state in parts.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    return Progress(**description["progress"])


def stored_job(path: Path, kind: str, overwrite: bool) -> dict[str, Any] | None:
    """The settings behind a file: None if there is none, and empty if training did not make it.

    Args:
        path: The file.
        kind: "model" or "checkpoint".
        overwrite: Whether a damaged file may be replaced, and so is no error.
    """
    if not path.exists():
        return None
    try:
        _, description = read_tensors(path, kind, values=False)
    except InputError as error:
        if not overwrite:
            raise InputError(f"{error}. Pass --overwrite to train again.") from None
        return {}
    return dict(description.get("provenance", {}).get("job", {}))

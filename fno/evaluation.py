"""Run a trained model on a dataset."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fno import model_files
from fno.models import Forecaster
from fno.windows import first_windows, unseen
from torch_cfd import cluster
from torch_cfd.diagnostics import relative_error
from torch_cfd.errors import InputError
from torch_cfd.files import require_distinct
from torch_cfd.memory import require_memory
from torch_cfd.storage import Blueprint, Dataset, Piece, fill

BATCH_POINTS = 2**15


@torch.no_grad()
def forecast_errors(model: Forecaster, data: Dataset, rows: Sequence[int]) -> dict[str, Tensor]:
    """Relative L² errors of each trajectory's first window: at the final frame, over all frames, and of repeating
    the input.
    """
    config, device, batches = model.config, next(model.parameters()).device, []
    if len(data.times) < config.in_steps + config.out_steps:
        raise InputError(
            f"the model maps {config.in_steps} frames to {config.out_steps}, and {data.path} has only {len(data.times)}"
        )
    size = _batch_size(data)
    for first in range(0, len(rows), size):
        history, future = (
            part.to(device)
            for part in first_windows(data, rows[first : first + size], config.in_steps, config.out_steps)
        )
        prediction, dims = model(history), future.ndim - 2
        final, repeated = (relative_error(frames[:, -1], future[:, -1], dims) for frames in (prediction, history))
        batches.append(torch.stack([final, relative_error(prediction, future, dims + 1), repeated]).cpu())
    return dict(zip(("error", "all_frames_error", "persistence_error"), torch.cat(batches, 1)))


def predict(
    model_folder: Path,
    data_path: Path,
    out: Path,
    out_steps: int | None = None,
    samples: int | None = None,
    device: torch.device | str = "cpu",
    overwrite: bool = False,
) -> None:
    """Write the model's forecasts from the first frames of the trajectories that it has not seen."""
    require_distinct(out, data_path, model_folder / model_files.MODEL_FILE)
    model = model_files.load(model_folder, device)
    with Dataset(data_path) as data:
        rows = unseen(model, data, samples)
        job = {
            "command": "predict",
            "model": model_files.fingerprint(model_folder),
            "data": data.fingerprint,
            "out_steps": out_steps,
            "samples": len(rows),
        }
        blueprint = forecast_blueprint(data, rows, job, model.config.in_steps - 1, model.offsets(out_steps), data.dtype)

        def compute(members: list[int]) -> Iterator[Piece]:
            history, _ = first_windows(data, [rows[member] for member in members], model.config.in_steps)
            with torch.no_grad():
                future = model(history.to(device), out_steps)
            yield Piece(members, 0, {"initial": history[:, -1].numpy(), **blueprint.split(future)})

        if fill(out, blueprint, compute, _batch_size(data), "predict", overwrite):
            cluster.say(f"Wrote {len(rows)} forecasts to {out}.")


def forecast_blueprint(
    data: Dataset, rows: Sequence[int], job: dict[str, Any], last_input: int, offsets: np.ndarray, dtype: str
) -> Blueprint:
    """A dataset of future frames, with `initial`, the last input frame, and its time."""
    require_memory(64 * len(offsets) * data.channels * math.prod(data.shape), f"a forecast of {len(offsets)} frames")
    start = float(data.times[last_input])
    blueprint = data.blueprint(job, rows, (start + offsets).tolist(), dtype)
    blueprint.attributes["initial_time"] = start
    blueprint.add("initial", ("sample", *blueprint.stacked_dims))
    return blueprint


def _batch_size(data: Dataset) -> int:
    return max(1, min(8, BATCH_POINTS // math.prod(data.shape)))

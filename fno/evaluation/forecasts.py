"""Run a trained model on a dataset."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fno.data.windows import batch_size, first_windows, unseen
from fno.evaluation.rollouts import require_frames, rollout_blocks
from fno.io import model_files
from fno.models import Forecaster
from torch_cfd._support import cluster
from torch_cfd._support.files import require_distinct
from torch_cfd._support.memory import require_memory
from torch_cfd.diagnostics import relative_error
from torch_cfd.errors import InputError, ReportedError
from torch_cfd.storage import Blueprint, Dataset, Piece, fill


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
    size = batch_size(data)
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
    rollout: int | None = None,
) -> None:
    """Write the model's forecasts from the first frames of the trajectories that it has not seen.

    They span its horizon in `out_steps` frames, or are a `rollout` of that many frames at the data's spacing.
    """
    if rollout is not None:
        require_frames(rollout)
    require_distinct(out, data_path, model_folder / model_files.MODEL_FILE)
    model = model_files.load(model_folder, device)
    with Dataset(data_path) as data:
        rows = unseen(model, data, samples)
        job = {
            "command": "predict",
            "model": model_files.fingerprint(model_folder),
            "data": data.fingerprint,
            "out_steps": out_steps,
            "rollout": rollout,
            "samples": len(rows),
        }
        offsets = model.config.spacing * np.arange(1, rollout + 1) if rollout else model.offsets(out_steps)
        held = model.config.out_steps if rollout else len(offsets)
        require_memory(64 * held * data.channels * math.prod(data.shape), f"a forecast of {held} frames")
        blueprint = forecast_blueprint(data, rows, job, model.config.in_steps - 1, offsets, data.dtype)

        @torch.no_grad()
        def compute(members: list[int]) -> Iterator[Piece]:
            history, _ = first_windows(data, [rows[member] for member in members], model.config.in_steps)
            arrays, history, done = {"initial": history[:, -1].numpy()}, history.to(device), 0
            for future in rollout_blocks(model, history, rollout) if rollout else [model(history, out_steps)]:
                if not future.isfinite().all():
                    raise ReportedError(
                        f"the forecast is not finite by frame {done + future.shape[1]}. Ask for fewer frames, and "
                        "pass --overwrite."
                    )
                yield Piece(members, done, arrays | blueprint.split(future))
                arrays, done = {}, done + future.shape[1]

        if fill(out, blueprint, compute, batch_size(data), "predict", overwrite):
            cluster.say(f"Wrote {len(rows)} forecasts to {out}.")


def forecast_blueprint(
    data: Dataset, rows: Sequence[int], job: dict[str, Any], last_input: int, offsets: np.ndarray, dtype: str
) -> Blueprint:
    """A dataset of future frames, with `initial`, the last input frame, and its time."""
    start = float(data.times[last_input])
    blueprint = data.blueprint(job, rows, (start + offsets).tolist(), dtype)
    blueprint.attributes["initial_time"] = start
    blueprint.add("initial", ("sample", *blueprint.stacked_dims))
    return blueprint

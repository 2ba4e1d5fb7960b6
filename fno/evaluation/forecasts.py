"""Write a model's forecasts as a dataset."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fno.data.windows import batch_size, first_windows
from fno.evaluation.rollouts import require_frames, rollout_blocks
from fno.evaluation.scores import warn_of
from fno.evaluation.subject import ModelLike, subject_of
from torch_cfd._support.files import require_distinct
from torch_cfd._support.jobs import Job
from torch_cfd._support.memory import require_memory
from torch_cfd.errors import InputError, ReportedError
from torch_cfd.storage import Blueprint, Dataset, Piece, fill

logger = logging.getLogger(__name__)

BYTES_PER_VALUE = 64
"""Of a forecast in the making: its spectra, their transforms and its copy for the file."""


def predict(
    model: ModelLike,
    data: Path | str,
    out: Path | str,
    out_steps: int | None = None,
    samples: int | None = None,
    device: torch.device | str | None = None,
    overwrite: bool = False,
    rollout: int | None = None,
    *,
    other_physics: bool = False,
    in_steps: int | None = None,
    factory: str | None = None,
) -> Path:
    """Write a model's forecasts from the first frames of the trajectories that it has not seen, and return `out`.

    Args:
        model: Any module from history to future, or a model folder.
        data: The dataset.
        out: The dataset to write.
        out_steps: Frames over the model's horizon. By default as in training.
        samples: At most this many trajectories.
        device: Where to move the model. By default a module stays where it is.
        overwrite: Do the work again, and replace `out`.
        rollout: Feed the model its own output, for this many frames at the data's spacing.
        other_physics: Go on even if the data's box, equation or forcing is not that of the model's training.
        in_steps: The frames that a module takes, if `train`, `load` or `wrap` has not described it.
        factory: "package.module:factory", if the folder holds a user's own network.
    """
    out = Path(out)
    if rollout is not None:
        require_frames(rollout)
        if out_steps is not None:
            raise InputError("a --rollout keeps the data's spacing, so it takes no --out-steps")
    with Dataset(data) as dataset:
        subject = subject_of(model, dataset, samples, device, in_steps, factory)
        require_distinct(out, dataset.path, *subject.files)
        if subject.differences and not other_physics:
            raise InputError(
                f"the model was trained on another flow than {dataset.path} holds: {'; '.join(subject.differences)}. "
                "Pass --other-physics to forecast it all the same."
            )
        warn_of(subject.differences, dataset)
        forecaster = subject.model
        config = forecaster.config
        rows = subject.rows

        held = config.out_steps if rollout else forecaster.checked_steps(out_steps)
        values = held * dataset.channels * math.prod(dataset.shape)
        require_memory(BYTES_PER_VALUE * values, f"a forecast of {held} frames")
        offsets = config.spacing * np.arange(1, rollout + 1) if rollout else forecaster.offsets(out_steps)
        job = Job.of(
            command="predict",
            data=dataset.fingerprint_of(rows),
            out_steps=out_steps,
            rollout=rollout,
            samples=len(rows),
            start=rows.start or None,
            **subject.identity(),
        )
        blueprint = forecast_blueprint(dataset, rows, job, rows.start + config.in_steps - 1, offsets, dataset.dtype)

        def compute(members: list[int]) -> Iterator[Piece]:
            chosen = [rows[member] for member in members]
            network = forecaster.given(dataset.viscosities(chosen))
            history, _ = first_windows(dataset, chosen, config.in_steps, 0, rows.start)
            initial = {"initial": history[:, -1].numpy()}
            history = history.to(forecaster.device)
            done = 0
            for future in rollout_blocks(network, history, rollout) if rollout else [network(history, out_steps)]:
                if not future.isfinite().all():
                    raise ReportedError(
                        f"the forecast is not finite by frame {done + future.shape[1]}. Ask for fewer frames, and "
                        "pass --overwrite."
                    )
                yield Piece(members, done, blueprint.split(future) if done else initial | blueprint.split(future))
                done += future.shape[1]

        with forecaster.inference():
            if fill(out, blueprint, compute, batch_size(dataset), "predict", overwrite):
                logger.info("Wrote %d forecasts to %s.", len(rows), out)
    return out


def forecast_blueprint(
    data: Dataset, rows: Sequence[int], job: Job | Mapping[str, Any], last_input: int, offsets: np.ndarray, dtype: str
) -> Blueprint:
    """The layout of a dataset of future frames, with `initial`, the last input frame, and its time.

    Args:
        data: The dataset that holds the histories.
        rows: Its samples.
        job: What the file records of the work that makes it.
        last_input: The position in `data` of the last input frame.
        offsets: The times of the future frames, counted from that one.
        dtype: float32 or float64.
    """
    start = float(data.times[last_input])
    blueprint = data.blueprint(job, rows, (start + offsets).tolist(), dtype)
    blueprint.attributes["initial_time"] = start
    blueprint.add("initial", ("sample", *blueprint.stacked_dims))
    return blueprint

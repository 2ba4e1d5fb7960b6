"""A model's errors over its horizon."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fno.data.seen import Unseen
from fno.data.windows import batch_size, first_windows
from fno.evaluation.subject import ModelLike, subject_of
from fno.models import Forecaster
from fno.models.scaling import channel_moments, is_well_scaled, root_or_one
from torch_cfd.diagnostics import relative_error
from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset

logger = logging.getLogger(__name__)

STANDARDISED = "standardised_"
"""Starts the name of an error for which each channel has lost its mean and is in units of its deviation."""
VRMSE_EPSILON = 1e-7
"""Added to the variance, as The Well does."""


class Scores(dict[str, float]):
    """The means over trajectories of a model's relative L² errors.

    `error` is at the final frame, `all_frames_error` over all of them, and `persistence_error` that of repeating the
    last input frame. The second is the FNO paper's measure, and `vrmse` is The Well's. Where a channel's mean or units
    would hide the others' errors, each also has a `standardised_` form.

    Args:
        errors: The same for each trajectory, (row,).
        rows: Those trajectories, and the frame where their histories start.
        differences: How the data's physics differs from that of the model's training, in words.
    """

    def __init__(self, errors: dict[str, Tensor], rows: Unseen, differences: list[str]) -> None:
        super().__init__({name: values.mean().item() for name, values in errors.items()})
        self.errors = errors
        self.rows = rows
        self.differences = differences


def evaluate(
    model: ModelLike,
    data: Path | str,
    *,
    samples: int | None = None,
    in_steps: int | None = None,
    device: torch.device | str | None = None,
    factory: str | None = None,
) -> Scores:
    """Score a model on the first window of each trajectory that it has not seen.

    Args:
        model: Any module from history to future, or a model folder. A module that was trained elsewhere is scored on
            the held-out part of the data.
        data: The dataset.
        samples: At most this many trajectories.
        in_steps: The frames that a module takes, if `train`, `load` or `wrap` has not described it.
        device: Where to move the model. By default a module stays where it is.
        factory: "package.module:factory", if the folder holds a user's own network.
    """
    with Dataset(data) as dataset:
        subject = subject_of(model, dataset, samples, device, in_steps, factory)
        config = subject.model.config
        available = len(dataset.times) - subject.rows.start
        if available < config.in_steps + config.out_steps:
            raise InputError(
                f"the model maps {config.in_steps} frames to {config.out_steps}, and {dataset.path} has only "
                f"{available} that are new to it"
            )
        warn_of(subject.differences, dataset)
        errors = forecast_errors(subject.model, dataset, subject.rows, subject.rows.start)
    return Scores(errors, subject.rows, subject.differences)


def warn_of(differences: list[str], data: Dataset) -> None:
    """Log any `differences` between the physics of `data` and that of a model's training."""
    if differences:
        logger.warning("the model was trained on another flow than %s holds: %s", data.path, "; ".join(differences))


def forecast_errors(model: Forecaster, data: Dataset, rows: Sequence[int], start: int = 0) -> dict[str, Tensor]:
    """The errors (row,) that `Scores` describes, as far as the file has true frames.

    Args:
        model: The model.
        data: The dataset.
        rows: Its samples.
        start: The first frame of each history.
    """
    config = model.config
    size = batch_size(data)
    errors = defaultdict(list)
    units = None
    for first in range(0, len(rows), size):
        pair = first_windows(data, rows[first : first + size], config.in_steps, config.out_steps, start)
        history, future = (model.with_channels(frames).to(model.device) for frames in pair)
        with model.inference():
            prediction = model.given(data.viscosities(rows[first : first + size]))(history)[:, : future.shape[1]]
        frames = [history[:, -1:], prediction, future]
        found = _errors(*frames)
        if first == 0:
            units = _hiding_units(future)
        if units is not None:
            mean, deviation = units
            standardised = _errors(*((part - mean) / deviation for part in frames))
            found |= {STANDARDISED + name: values for name, values in standardised.items()}
        for name, values in found.items():
            errors[name].append(values.cpu())
    return {name: torch.cat(batches) for name, batches in errors.items()}


def _errors(last_input: Tensor, prediction: Tensor, future: Tensor) -> dict[str, Tensor]:
    frame_dims = future.ndim - 2
    return {
        "error": relative_error(prediction[:, -1], future[:, -1], frame_dims),
        "all_frames_error": relative_error(prediction, future, frame_dims + 1),
        "persistence_error": relative_error(last_input[:, -1], future[:, -1], frame_dims),
        "vrmse": _vrmse(prediction, future),
    }


def _vrmse(prediction: Tensor, future: Tensor) -> Tensor:
    """The Well's: each channel's RMS error over its standard deviation in space, averaged over channels and frames."""
    squares = (prediction - future).flatten(3).square().mean(3)
    return (squares / (future.flatten(3).var(3) + VRMSE_EPSILON)).sqrt().mean((1, 2))


def _hiding_units(frames: Tensor) -> tuple[Tensor, Tensor] | None:
    """Each channel's mean and deviation, if they would hide errors in a plain relative norm."""
    if is_well_scaled(frames):
        return None
    mean, variance = channel_moments([frames])
    shape = (-1, *[1] * (frames.ndim - 3))
    return mean.view(shape), root_or_one(variance).view(shape)

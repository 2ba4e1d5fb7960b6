"""Forecasts beyond a model's horizon, by feeding it its own output."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fno.models.base import Forecaster
from torch_cfd.errors import InputError


def roll_out(model: Forecaster, history: Tensor, frames: int) -> Tensor:
    """The next `frames` frames, at the training spacing: (batch, frames, [channel,] *space)."""
    return torch.cat(list(rollout_blocks(model, history, frames)), 1)


def rollout_blocks(model: Forecaster, history: Tensor, frames: int) -> Iterator[Tensor]:
    """`roll_out`, one call of the model at a time."""
    require_frames(frames)
    for done in range(0, frames, model.config.out_steps):
        future = model(history)
        yield future[:, : frames - done]
        history = advanced(history, future, model.config.in_steps)


def advanced(history: Tensor, future: Tensor, length: int | None = None) -> Tensor:
    """The last `length` frames of both: by default, as many as `history` has."""
    return torch.cat([history, future], 1)[:, -(length or history.shape[1]) :]


def require_frames(frames: int) -> None:
    if not 1 <= frames <= 10**6:
        raise InputError(f"a rollout has from 1 to 1,000,000 frames; got {frames}")

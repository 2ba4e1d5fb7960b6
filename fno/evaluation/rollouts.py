"""Forecasts beyond a model's horizon, by feeding it its own output."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fno.models.wrapped import call_module, known_forecaster
from torch_cfd._support.memory import require_memory
from torch_cfd.errors import InputError

MOST_FRAMES = 10**6


def roll_out(model: nn.Module, history: Tensor, frames: int) -> Tensor:
    """The next frames (batch, frames, [channel,] *space), at the training spacing.

    Args:
        model: Any module from history to future. One that we know nothing of gets as many frames as `history` has.
        history: (batch, time, [channel,] *space).
        frames: How many.
    """
    require_frames(frames)
    if not history.is_cuda:
        require_memory(2 * frames * history[:, :1].nbytes, f"a rollout of {frames} frames")
    return torch.cat(list(rollout_blocks(model, history, frames)), 1)


def rollout_blocks(model: nn.Module, history: Tensor, frames: int) -> Iterator[Tensor]:
    """`roll_out` with the same arguments, one call of the model at a time."""
    require_frames(frames)
    known = known_forecaster(model)
    in_steps = history.shape[1] if known is None else known.config.in_steps
    done = 0
    while done < frames:
        future = call_module(model, history) if known is None else known(history)
        if not future.shape[1] or future.shape[2:] != history.shape[2:]:
            raise InputError(
                f"the model maps {tuple(history.shape)} to {tuple(future.shape)}, which cannot be fed back"
            )
        yield future[:, : frames - done]
        done += future.shape[1]
        history = advanced(history, future, in_steps)


def advanced(history: Tensor, future: Tensor, length: int | None = None) -> Tensor:
    """The history of the next call.

    Args:
        history: (batch, time, ...).
        future: The frames that follow it.
        length: How many of the last frames to keep. By default as many as `history` has.
    """
    return torch.cat([history, future], 1)[:, -(length or history.shape[1]) :]


def require_frames(frames: int) -> None:
    """Refuse a rollout of no `frames`, or of too many."""
    if not 1 <= frames <= MOST_FRAMES:
        raise InputError(f"a rollout has from 1 to {MOST_FRAMES:,} frames; got {frames}")

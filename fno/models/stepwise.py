"""What the models that advance a flow frame by frame share. They run on their training grid, in one to three
dimensions.
"""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from fno.models.base import CALIBRATION_BATCHES, Forecaster
from fno.settings import ModelConfig
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid


class Stepwise(Forecaster):
    """Adds a learnt change to the last frame. Each channel's input and change are scaled to unit size."""

    mean: Tensor
    deviation: Tensor
    change_size: Tensor
    encoding: Tensor

    def __init__(self, config: ModelConfig, encoding: Tensor | None = None) -> None:
        super().__init__(config)
        per_channel = (config.channels, *[1] * config.ndim)
        self.register_buffer("mean", torch.zeros(per_channel))
        self.register_buffer("deviation", torch.ones(per_channel))
        self.register_buffer("change_size", torch.ones(per_channel))
        fixed = torch.zeros(config.encoding_channels, *config.shape)
        self.register_buffer("encoding", fixed if encoding is None else encoding.to(fixed))

    def change(self, frames: Tensor, out_steps: int) -> Tensor:
        """From scaled frames (batch, in_steps, channel, *space) to scaled changes (batch, out_steps, ...)."""
        raise NotImplementedError

    def forecast(self, history: Tensor, grid: Grid, out_steps: int) -> Tensor:
        config = self.config
        if grid.shape != config.shape or history.shape[1] < config.in_steps:
            raise InputError(
                f"this {config.model} takes {config.in_steps} frame(s) on the grid {config.shape}; "
                f"got {history.shape[1]} on {grid.shape}"
            )
        frames = (history[:, -config.in_steps :].to(self.mean) - self.mean) / self.deviation
        return history[:, -1:] + (self.change(frames, out_steps) * self.change_size).to(history.dtype)

    def checked_steps(self, out_steps: int | None) -> int:
        if out_steps not in (None, self.config.out_steps):
            raise InputError(
                f"this {self.config.model} gives {self.config.out_steps} frame(s) a call; roll it out for more"
            )
        return self.config.out_steps

    def calibrate(self, windows: Iterable[tuple[Tensor, Tensor]]) -> None:
        moments = []
        for history, future in itertools.islice(windows, CALIBRATION_BATCHES):
            last = history[:, -1:].double()
            parts = (last, last.square(), (future[:, : self.config.out_steps] - last).square())
            moments.append(torch.stack([part.movedim(2, 0).flatten(1).mean(1) for part in parts]))
        mean, square, change = torch.stack(moments).mean(0).view(3, *self.mean.shape)
        variance = square - mean.square()
        self.mean.copy_(mean)
        self.deviation.copy_(torch.where(variance > 1e-12 * square, variance, 1.0).sqrt())
        self.change_size.copy_(change.sqrt())

    def with_encoding(self, channels: Tensor) -> Tensor:
        return torch.cat([channels, self.encoding.expand(channels.shape[0], *self.encoding.shape)], 1)

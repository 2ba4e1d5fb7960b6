"""What every forecasting model shares."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fno.settings import ModelConfig
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.operators import solenoidal

CALIBRATION_BATCHES = 32


class Forecaster(nn.Module):
    """Maps a history (batch, t_in, [channel,] *space) to `out_steps` frames that span the trained horizon.

    `provenance` records how a model was trained, and is saved with it.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.provenance: dict[str, Any] = {}

    def forward(self, history: Tensor, out_steps: int | None = None) -> Tensor:
        """Frame j = 1…`out_steps` lies j/`out_steps` of the horizon after the last input frame."""
        frames = self.with_channels(history)
        future = self.forecast(frames, self.grid_of(frames), self.checked_steps(out_steps))
        return future.squeeze(2) if history.ndim < frames.ndim else future

    def forecast(self, history: Tensor, grid: Grid, out_steps: int) -> Tensor:
        """`forward` on checked arguments, with a channel axis."""
        raise NotImplementedError

    def calibrate(self, windows: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fit any normaliser to pairs (history, future) of the training data."""

    def constrained(self, grid: Grid, spectra: Tensor) -> Tensor:
        """Spectra (batch, time, channel, *modes), with any velocity made divergence-free."""
        if not self.config.divergence_free:
            return spectra
        return torch.cat([solenoidal(grid, spectra[:, :, : grid.ndim]), spectra[:, :, grid.ndim :]], 2)

    def offsets(self, out_steps: int | None = None) -> np.ndarray:
        """The times of the output frames, counted from the last input frame."""
        steps = self.checked_steps(out_steps)
        return np.arange(1, steps + 1) * self.config.horizon / steps

    def grid_of(self, history: Tensor) -> Grid:
        grid = Grid([int(n) for n in history.shape[-self.config.ndim :]], self.config.length)
        grid.require_field(history, "the history")
        return grid

    def with_channels(self, history: Tensor) -> Tensor:
        channels, ndim = self.config.channels, self.config.ndim
        frames = history.unsqueeze(2) if history.ndim == 2 + ndim else history
        if frames.ndim != 3 + ndim or frames.shape[2] != channels or 0 in frames.shape[1:]:
            expected = f"(batch, time, {f'{channels}, ' * (channels > 1)}{', '.join(('nx', 'ny', 'nz')[:ndim])})"
            raise InputError(f"the history has shape {tuple(history.shape)}, and this model takes {expected}")
        return frames

    def checked_steps(self, out_steps: int | None) -> int:
        if out_steps is not None and (out_steps < 1 or out_steps != int(out_steps)):
            raise InputError(f"out_steps must be a positive whole number; got {out_steps}")
        return int(out_steps or self.config.out_steps)

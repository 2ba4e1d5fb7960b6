"""What every forecasting model shares."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fno.models.scaling import ChannelScale, Pairs
from fno.settings import ModelConfig
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.operators import solenoidal


class Forecaster(nn.Module):
    """Maps a history (batch, t_in, [channel,] *space) to `out_steps` frames that span the trained horizon.

    Args:
        config: The sizes, and the data that the model is made for.

    Attributes:
        provenance: How the model was trained. It is saved with the weights.
        source: The steady forcing (channel, *space) of its training data, if they had one. It is saved too.
        units: The channels' means and deviations in the training data.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.provenance: dict[str, Any] = {}
        self.source: Tensor | None = None
        self.units = ChannelScale(config)

    def forward(self, history: Tensor, out_steps: int | None = None) -> Tensor:
        """Forecast the frames that follow a history.

        Args:
            history: (batch, t_in, [channel,] *space), at the training spacing.
            out_steps: Frame j = 1…`out_steps` lies j/`out_steps` of the horizon after the last input frame.
                By default as in training.

        Returns:
            (batch, out_steps, [channel,] *space), in the dtype of `history`.
        """
        frames = self.with_channels(history)
        future = self.forecast(frames, self.grid_of(frames), self.checked_steps(out_steps))
        return future.squeeze(2) if history.ndim < frames.ndim else future

    def forecast(self, history: Tensor, grid: Grid, out_steps: int) -> Tensor:
        """`forward` on checked arguments, which each model defines.

        Args:
            history: (batch, t_in, channel, *space).
            grid: The history's.
            out_steps: The number of frames in the result (batch, out_steps, channel, *space).
        """
        raise NotImplementedError

    def calibrate(self, windows: Pairs) -> None:
        """Fit the normalisers before training.

        Args:
            windows: Batches of the training data. They can be read more than once.
        """
        self.units.fit(windows)

    def given(self, viscosity: Tensor | float | None) -> Self:
        """The model for flows of some viscosity. Only one that was trained on several looks at it.

        Args:
            viscosity: One number, one for each sample of the batch, or None for what the model has now.
        """
        return self

    @property
    def device(self) -> torch.device:
        """Where the weights lie."""
        return next(self.parameters(), self.units.mean).device

    def inference(self) -> AbstractContextManager[None]:
        """The function `inference`, for this model."""
        return inference(self)

    def constrained(self, grid: Grid, spectra: Tensor) -> Tensor:
        """Make any velocity divergence-free.

        Args:
            grid: The grid of the spectra.
            spectra: (batch, time, channel, *modes).
        """
        if not self.config.divergence_free:
            return spectra
        velocity = solenoidal(grid, spectra[:, :, : grid.ndim])
        return torch.cat([velocity, spectra[:, :, grid.ndim :]], 2)

    def offsets(self, out_steps: int | None = None) -> np.ndarray:
        """The times of the output frames, counted from the last input frame.

        Args:
            out_steps: As in `forward`.
        """
        steps = self.checked_steps(out_steps)
        return np.arange(1, steps + 1) * self.config.horizon / steps

    def grid_of(self, history: Tensor) -> Grid:
        """The model's box at the resolution of some frames.

        Args:
            history: (..., *space).
        """
        grid = Grid([int(n) for n in history.shape[-self.config.ndim :]], self.config.length)
        grid.require_field(history, "the history")
        return grid

    def with_channels(self, history: Tensor) -> Tensor:
        """Check a history's shape, and return it as (batch, time, channel, *space).

        Args:
            history: (batch, time, [channel,] *space).
        """
        config = self.config
        frames = history.unsqueeze(2) if history.ndim == 2 + config.ndim else history
        if frames.ndim != 3 + config.ndim or frames.shape[2] != config.channels or 0 in frames.shape[1:]:
            channel_axis = [str(config.channels)] if config.channels > 1 else []
            expected = ", ".join(["batch", "time", *channel_axis, *("nx", "ny", "nz")[: config.ndim]])
            raise InputError(f"the history has shape {tuple(history.shape)}, and this model takes ({expected})")
        return frames

    def checked_steps(self, out_steps: int | None) -> int:
        """The number of frames that a call gives, if the model can give that many.

        Args:
            out_steps: As in `forward`.
        """
        if out_steps is not None and (out_steps < 1 or out_steps != int(out_steps)):
            raise InputError(f"out_steps must be a positive whole number; got {out_steps}")
        return int(out_steps or self.config.out_steps)

    def _trained_steps(self, out_steps: int | None) -> int:
        """`checked_steps` for a model whose number of frames is fixed."""
        config = self.config
        if out_steps not in (None, config.out_steps):
            raise InputError(f"this model gives {config.out_steps} frame(s) a call; roll it out for more")
        return config.out_steps


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Run without gradients, dropout or updates of batch statistics, and then return to the earlier mode.

    Args:
        model: Any module.
    """
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training

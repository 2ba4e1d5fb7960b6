"""The spatiotemporal Fourier neural operator."""

import copy
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from torch import Tensor, nn

from fno.models.base import Forecaster
from fno.models.layers import FourierLayer
from fno.models.output import SpectralOutput
from fno.settings import ModelConfig
from torch_cfd.grid import Grid
from torch_cfd.operators import solenoidal


class Encoded(NamedTuple):
    """What the last layer and the final sum take. The spectra are (batch, time, channel, *modes)."""

    latent: Tensor
    last_frame: Tensor
    scale: Tensor


class STFNO(Forecaster):
    """Lifting, Fourier layers on a fixed latent grid, and one linear spectral layer added to the last frame.

    `encoding` (channel, nx, ny) is the positional encoding. With the forcing in that role, the layers
    have the equation's own symmetry under shifts.
    """

    encoding: Tensor

    def __init__(self, config: ModelConfig, encoding: Tensor | None = None) -> None:
        super().__init__(config)
        fixed = torch.zeros(config.encoding_channels, *config.latent_shape)
        if encoding is not None:
            fixed = self.latent_grid.resample(encoding).to(fixed)
            fixed = fixed / _size(fixed[None])[0]
        self.register_buffer("encoding", fixed)
        shape = (*config.latent_shape, config.latent_steps)
        self.lift = nn.Linear(2 * config.channels + config.encoding_channels + 3, config.width)
        self.layers = nn.Sequential(
            *(FourierLayer(config.width, shape, config.modes, config.time_modes) for _ in range(config.layers))
        )
        self.project = nn.Linear(config.width, config.channels)
        self.output = SpectralOutput.untrained(config.latent_steps, config.channels, self.latent_grid)

    def forecast(self, history: Tensor, grid: Grid, out_steps: int) -> Tensor:
        return grid.to_physical(self.decode(self.encode(history, grid), grid, out_steps))

    def encode(self, history: Tensor, grid: Grid) -> Encoded:
        """Everything before the last layer."""
        spectra, dtype = grid.to_spectral(history[:, -self.config.in_steps :]), self.lift.weight.dtype
        features, scale = self._features(self.latent_grid.to_physical(spectra).to(dtype))
        latent = self.project(self.layers(self.lift(features.permute(3, 4, 1, 0, 2).contiguous())))
        return Encoded(self.latent_grid.to_spectral(latent.permute(3, 2, 4, 0, 1).to(dtype)), spectra[:, -1:], scale)

    def decode(self, encoded: Encoded, grid: Grid, out_steps: int) -> Tensor:
        """The spectra of the output frames."""
        latent, last_frame, scale = encoded
        with torch.autocast(latent.device.type, enabled=False):
            change = self.output(latent.to(self.output.weight.dtype.to_complex()), out_steps, grid)
        future = torch.addcmul(last_frame, change.to(last_frame.dtype), scale.to(last_frame.dtype))
        if self.config.divergence_free:
            future = torch.cat([solenoidal(grid, future[:, :, :2]), future[:, :, 2:]], 2)
        return future

    def with_output(self, output: SpectralOutput) -> Self:
        """A model that shares this one's other layers."""
        twin = copy.copy(self)
        twin._modules = {**self._modules, "output": output}
        return twin

    def _features(self, history: Tensor) -> tuple[Tensor, Tensor]:
        """Normalise each sample by its own size, on the latent steps: (batch, step, feature, x, y), and that size."""
        config = self.config
        weights = torch.from_numpy(_history_matrix(history.shape[1], config.in_steps, config.latent_steps))
        frames = (weights.to(history) @ history.flatten(2)).to(history.dtype).unflatten(2, history.shape[2:])
        scale = _size(frames)
        change = (frames - frames[:, -1:]) / scale
        rate = _size(change, floor=1e-4)
        clock = torch.linspace(-1, 1, config.latent_steps).to(frames).view(1, -1, 1, 1, 1)
        parts = [frames / scale, change / rate, self.encoding[None, None], clock, scale.log() / 2, rate.log() / 2 + 1]
        return torch.cat([part.expand(*frames.shape[:2], -1, *frames.shape[3:]) for part in parts], 2), scale


def _size(fields: Tensor, floor: float = 0.0) -> Tensor:
    """Each sample's RMS, and 1 for a sample of zeros."""
    square = fields.square().mean(tuple(range(1, fields.ndim)), keepdim=True) + floor**2
    return torch.where(square > 0, square, 1.0).sqrt()


@lru_cache(64)
def _history_matrix(given: int, trained: int, steps: int) -> np.ndarray:
    """From the last `given` frames to `steps` times over the trained history. A shorter one continues in a straight
    line.
    """
    if given == 1:
        return np.ones((steps, 1))
    times = np.linspace(0, 1 - trained, steps)[::-1]
    return np.ascontiguousarray(make_interp_spline(np.arange(1 - given, 1), np.eye(given), k=1)(times))

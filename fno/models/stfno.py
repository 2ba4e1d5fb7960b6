"""The spatiotemporal Fourier neural operator."""

import copy
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from fno.models.base import Forecaster
from fno.models.layers import FourierLayer
from fno.models.output import SpectralOutput
from fno.settings import ModelConfig
from torch_cfd.grid import Grid

HIGHEST_DEGREE = 4
SMALLEST_TERM = 1e-4
"""A Legendre coefficient below this share of the flow is not scaled up further, as it may be noise."""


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
        self.latent_grid = Grid(config.latent_shape, config.length)
        fixed = torch.zeros(config.encoding_channels, *config.latent_shape)
        self.register_buffer("encoding", fixed if encoding is None else self.latent_grid.resample(encoding).to(fixed))
        self.degree = min(HIGHEST_DEGREE, config.in_steps - 1)
        features = (config.channels + 1) * (self.degree + 1) + config.encoding_channels
        shape = (*config.latent_shape, config.latent_steps)
        self.lift = nn.Linear(features, config.latent_steps * config.width)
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
        lifted = self.lift(features.permute(2, 3, 0, 1)).unflatten(-1, (-1, self.config.width))
        latent = self.project(self.layers(lifted.transpose(2, 3).contiguous()))
        return Encoded(self.latent_grid.to_spectral(latent.permute(3, 2, 4, 0, 1).to(dtype)), spectra[:, -1:], scale)

    def decode(self, encoded: Encoded, grid: Grid, out_steps: int) -> Tensor:
        """The spectra of the output frames."""
        latent, last_frame, scale = encoded
        with torch.autocast(latent.device.type, enabled=False):
            change = self.output(latent.to(self.output.weight.dtype.to_complex()), out_steps, grid)
        return self.constrained(
            grid, torch.addcmul(last_frame, change.to(last_frame.dtype), scale.to(last_frame.dtype))
        )

    def with_output(self, output: SpectralOutput) -> Self:
        """A model that shares this one's other layers."""
        twin = copy.copy(self)
        twin._modules = {**self._modules, "output": output}
        return twin

    def _features(self, history: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, feature, x, y), and the RMS of each sample, in which they are measured.

        Frames differ little, so the network gets the history's Legendre coefficients in time, each scaled to unit
        size. They stand for its time derivatives.
        """
        weights = torch.from_numpy(_legendre_fit(history.shape[1], self.config.in_steps, self.degree))
        scale = _size(history[:, -1:])
        frames = history / scale
        with torch.autocast(history.device.type, enabled=False):
            terms = (weights.to(frames) @ (frames - frames[:, -1:]).flatten(2)).unflatten(2, frames.shape[2:])
        sizes = (terms.square().mean((2, 3, 4), keepdim=True) + SMALLEST_TERM**2).sqrt()
        centres = 1.2 * torch.arange(1, self.degree + 1).to(sizes).view(-1, 1, 1, 1)
        parts = [frames[:, -1:], terms / sizes, sizes.log() / 2 + centres, scale.log() / 2, self.encoding[None, None]]
        shape = (frames.shape[0], -1, *frames.shape[3:])
        return torch.cat([part.flatten(1, 2).expand(shape) for part in parts], 1), scale


def _size(fields: Tensor) -> Tensor:
    """Each sample's RMS, and 1 for a sample of zeros."""
    square = fields.square().mean(tuple(range(1, fields.ndim)), keepdim=True)
    return torch.where(square > 0, square, 1.0).sqrt()


@lru_cache(64)
def _legendre_fit(given: int, trained: int, degree: int) -> np.ndarray:
    """From the last `given` frames to the coefficients 1…`degree` over the trained history. Fewer frames fit fewer."""
    times, fitted = np.linspace(-1, 1, trained)[-given:], min(degree, given - 1)
    return np.pad(np.linalg.pinv(np.polynomial.legendre.legvander(times, fitted))[1:], ((0, degree - fitted), (0, 0)))

"""The spatiotemporal Fourier neural operator."""

import copy
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from fno.models.base import Forecaster
from fno.models.layers import fourier_layers
from fno.models.output import SpectralOutput
from fno.models.scaling import root_or_one
from fno.settings import ModelConfig
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid

HIGHEST_DEGREE = 4
SMALLEST_TERM = 1e-4
"""A Legendre coefficient below this share of the flow is not scaled up further, as it may be noise."""
DECAY_PER_DEGREE = 1.2
"""Half the logarithm of a coefficient's size falls by about this with each degree. Adding it centres that feature."""


class Encoded(NamedTuple):
    """What the last layer and the final sum take.

    Attributes:
        latent: Spectra (batch, latent step, channel, *latent modes).
        frames: Spectra (batch, time, channel, *modes): the last input frame, and any that it was carried to.
        scale: (batch, 1, 1 or channel, *[1] * ndim), the unit of the last layer's output.
    """

    latent: Tensor
    frames: Tensor
    scale: Tensor


class STFNO(Forecaster):
    """Lifting, Fourier layers on a fixed latent grid, and one linear spectral layer added to the last frame.

    Args:
        config: The sizes, and the data that the model is made for.
        encoding: The positional encoding (channel, nx, ny). With the forcing in that role, the layers have the
            equation's own symmetry under shifts.
    """

    encoding: Tensor

    def __init__(self, config: ModelConfig, encoding: Tensor | None = None) -> None:
        super().__init__(config)
        self.latent_grid = Grid(config.latent_shape, config.length)
        fixed = torch.zeros(config.encoding_channels, *config.latent_shape)
        self.register_buffer("encoding", fixed if encoding is None else self.latent_grid.resample(encoding).to(fixed))
        self._add_layers()

    def _add_layers(self) -> None:
        config = self.config
        if config.carry:
            raise InputError("a configuration with carry=True is a CarryingSTFNO's")
        self.degree = min(HIGHEST_DEGREE, config.in_steps - 1)
        features = (config.channels + 1) * (self.degree + 1) + config.encoding_channels
        self.lift = nn.Linear(features, config.latent_steps * config.width)
        self.layers = fourier_layers(config, config.latent_steps)
        self.project = nn.Linear(config.width, config.channels)
        self.output = SpectralOutput.untrained(config.latent_steps, config.channels, self.latent_grid)

    def forecast(self, history: Tensor, grid: Grid, out_steps: int) -> Tensor:
        """See `Forecaster.forecast`."""
        return grid.to_physical(self.decode(self.encode(history, grid), grid, out_steps))

    def encode(self, history: Tensor, grid: Grid) -> Encoded:
        """Run everything before the last layer.

        Args:
            history: (batch, time, channel, nx, ny).
            grid: The history's.
        """
        dtype = self.lift.weight.dtype
        spectra = grid.to_spectral(self.units(history[:, -self.config.in_steps :]))
        features, scale = self._features(self.latent_grid.to_physical(spectra).to(dtype))
        lifted = self.lift(features.permute(2, 3, 0, 1)).unflatten(-1, (-1, self.config.width))
        latent = self.project(self.layers(lifted.transpose(2, 3).contiguous()))
        latent = self.latent_grid.to_spectral(latent.permute(3, 2, 4, 0, 1).to(dtype))
        if self.units.active:
            return Encoded(latent, grid.to_spectral(history[:, -1:]), scale * self.units.deviation)
        return Encoded(latent, spectra[:, -1:], scale)

    def decode(self, encoded: Encoded, grid: Grid, out_steps: int) -> Tensor:
        """Run the last layer, and return the spectra (batch, out_steps, channel, *modes) of the output frames.

        Args:
            encoded: What `encode` gave.
            grid: The history's.
            out_steps: Even times over the horizon.
        """
        latent, frames, scale = encoded
        with torch.autocast(latent.device.type, enabled=False):
            change = self.output(latent.to(self.output.weight.dtype.to_complex()), out_steps, grid)
        future = torch.addcmul(frames, change.to(frames.dtype), scale.to(frames.dtype))
        return self.constrained(grid, future)

    def with_output(self, output: SpectralOutput) -> Self:
        """A model that shares this one's other layers.

        Args:
            output: Its last layer, such as a tuned one.
        """
        twin = copy.copy(self)
        twin._modules = {**self._modules, "output": output}
        return twin

    def _features(self, history: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, feature, x, y), and the RMS of each sample, in which they are measured.

        Frames differ little, so the network gets the history's Legendre coefficients in time, each scaled to unit
        size. They stand for its time derivatives.
        """
        weights = torch.from_numpy(_legendre_fit(history.shape[1], self.config.in_steps, self.degree))
        scale = root_or_one(history[:, -1:].square().mean((1, 2, 3, 4), keepdim=True))
        frames = history / scale
        last = frames[:, -1:]
        with torch.autocast(history.device.type, enabled=False):
            terms = (weights.to(frames) @ (frames - last).flatten(2)).unflatten(2, frames.shape[2:])
        sizes = (terms.square().mean((2, 3, 4), keepdim=True) + SMALLEST_TERM**2).sqrt()
        centres = DECAY_PER_DEGREE * torch.arange(1, self.degree + 1).to(sizes).view(-1, 1, 1, 1)
        parts = [last, terms / sizes, sizes.log() / 2 + centres, scale.log() / 2, self.encoding[None, None]]
        shape = (frames.shape[0], -1, *frames.shape[3:])
        return torch.cat([part.flatten(1, 2).expand(shape) for part in parts], 1), scale


@lru_cache(64)
def _legendre_fit(given: int, trained: int, degree: int) -> np.ndarray:
    """From the last `given` frames to the coefficients 1…`degree` over the trained history. Fewer frames fit fewer."""
    times = np.linspace(-1, 1, trained)[-given:]
    fitted = min(degree, given - 1)
    weights = np.linalg.pinv(np.polynomial.legendre.legvander(times, fitted))[1:]
    return np.pad(weights, ((0, degree - fitted), (0, 0)))

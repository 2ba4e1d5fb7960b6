"""The last layer that fine-tuning changes: linear, spectral, and defined at every time and resolution."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from torch import Tensor, nn

from fno.io.tensor_files import read_tensors, write_tensors
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid

BIAS_UNIT = 2.0**-10
"""The bias is stored in this unit, so that one learning rate suits it and the weights."""
SPLINE_DEGREE = 5


class SpectralOutput(nn.Module):
    """Turns the latent steps into the change since the last input frame, on a grid of one to three dimensions.

    Each mode has a complex weight from every latent step to every knot, and a bias at every knot.
    The knots divide the horizon evenly, and a quintic spline that starts at zero joins them.

    Args:
        weight: (knot, latent step, 1, *modes, 2), with the real and imaginary parts last.
        bias: (its own knots, channel, *its own modes, 2), in units of `BIAS_UNIT`.
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(bias)

    @classmethod
    def untrained(cls, steps: int, channels: int, grid: Grid) -> Self:
        """A layer that passes latent step j to knot j, scaled by its share of the horizon.

        Args:
            steps: The number of latent steps, and of knots.
            channels: Fields in a frame.
            grid: The latent grid.
        """
        ramp = torch.eye(steps) * torch.arange(1, steps + 1) / steps
        weight = torch.zeros(steps, steps, 1, *grid.spectral_shape, 2)
        weight[..., 0] = ramp.view(steps, steps, 1, *[1] * grid.ndim)
        return cls(weight, torch.zeros(steps, channels, *grid.spectral_shape, 2))

    @classmethod
    def silent(cls, channels: int, grid: Grid) -> Self:
        """A layer with one latent step and one knot, whose output is zero.

        Args:
            channels: Fields in a frame.
            grid: The latent grid.
        """
        return cls(torch.zeros(1, 1, 1, *grid.spectral_shape, 2), torch.zeros(1, channels, *grid.spectral_shape, 2))

    def forward(self, latent: Tensor, out_steps: int, grid: Grid) -> Tensor:
        """The spectra (batch, out_steps, channel, *modes) of the change.

        Args:
            latent: Spectra (batch, latent step, channel, *the weight's modes).
            out_steps: Even times over the horizon.
            grid: The grid whose modes the result has.
        """
        knots = (torch.view_as_complex(self.weight) * latent[:, None]).sum(2)
        change = _interpolated(knots, out_steps)
        bias = _interpolated(torch.view_as_complex(self.bias)[None], out_steps)
        if bias.shape[-grid.ndim :] == change.shape[-grid.ndim :]:
            return grid.retain(change.add(bias, alpha=BIAS_UNIT))
        return grid.retain(change).add(grid.retain(bias), alpha=BIAS_UNIT)

    def widened(self, change: Tensor, grid: Grid) -> Self:
        """A copy with a bias for each frame and mode, whose output is larger by `change`.

        Args:
            change: Spectra (frame, channel, *modes).
            grid: The grid whose modes get a bias.
        """
        (bias,) = _interpolated(torch.view_as_complex(self.bias.detach())[None], len(change))
        bias = grid.retain(bias).add(grid.retain(change), alpha=1 / BIAS_UNIT)
        return type(self)(self.weight.detach().clone(), torch.view_as_real(bias))

    def save(self, path: Path | str) -> None:
        """Store the layer.

        Args:
            path: The safetensors file to write.
        """
        write_tensors(Path(path), "layer", self.state_dict(), {})

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read a layer.

        Args:
            path: A file that `save` wrote.
        """
        tensors, _ = read_tensors(Path(path), "layer")
        if tensors.keys() != {"weight", "bias"}:
            raise InputError(f"{path} does not hold a layer's weight and bias")
        return cls(**tensors)


def spline_through(knots: Tensor, places: Sequence[float]) -> Tensor:
    """Evaluate the spline through evenly spaced values.

    Args:
        knots: Complex values (batch, knot, ...).
        places: Where, with 0 at the first knot and 1 at the last.
    """
    return _combined(knots, _spline_matrix(knots.shape[1] - 1, tuple(places)))


def _interpolated(knots: Tensor, steps: int) -> Tensor:
    """Evaluate the spline from zero through complex `knots` (batch, knot, ...) at `steps` even times."""
    if knots.shape[1] == steps:
        return knots
    places = tuple(np.arange(1, steps + 1) / steps)
    return _combined(knots, np.ascontiguousarray(_spline_matrix(knots.shape[1], places)[:, 1:]))


def _combined(knots: Tensor, weights: np.ndarray) -> Tensor:
    parts = torch.view_as_real(knots)
    values = torch.from_numpy(weights).to(parts) @ parts.flatten(2)
    return torch.view_as_complex(values.view(-1, len(weights), *parts.shape[2:]))


@lru_cache(64)
def _spline_matrix(intervals: int, places: tuple[float, ...]) -> np.ndarray:
    degree = min(SPLINE_DEGREE, intervals)
    spline = make_interp_spline(np.linspace(0, 1, intervals + 1), np.eye(intervals + 1), k=degree)
    return np.asarray(spline(places))

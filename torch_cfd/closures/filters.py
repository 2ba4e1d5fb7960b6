"""Filters, which define the large scales that a closure is a model for."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.operators import BOX_VARIANCE

CUTOFF_ROUND_OFF = 1e-9
"""A mode this close to a sharp filter's cutoff lies on it, and is removed."""


def cell_sizes(grid: Grid) -> list[float]:
    """The smallest length that `grid` resolves on each axis: its spacing, or 3/2 of that under the 2/3 rule."""
    factor = 1.5 if grid.dealias == "2/3" else 1.0
    return [factor * side / points for side, points in zip(grid.length, grid.shape)]


def require_width(width: float) -> None:
    """Refuse a `width` in cells that is not a positive number."""
    if not (isinstance(width, int | float) and 0 < width < math.inf):
        raise InputError(f"a width must be a positive number of cells; got {width!r}")


@dataclass(frozen=True)
class Filter(ABC):
    """A convolution that acts alike along each axis, followed by truncation to a coarse grid.

    Args:
        width: Δ, in cells of the coarse grid.
    """

    width: float = 1.0

    def __post_init__(self) -> None:
        require_width(self.width)

    @abstractmethod
    def profile(self, phase: Tensor) -> Tensor:
        """What multiplies a wave along one axis, as a function of its `phase` k·Δ."""

    def symbol(self, grid: Grid) -> Tensor:
        """What multiplies each retained mode of the coarse `grid`, (*modes) in float64."""
        factors = [self.profile(k * self.width * cell) for k, cell in zip(grid.wavenumbers(), cell_sizes(grid))]
        return math.prod(factors[1:], start=factors[0])

    def on_spectrum(self, grid: Grid, spectrum: Tensor) -> Tensor:
        """Filter a `spectrum` (..., *modes) of any size, and return the modes of the coarse `grid`."""
        return grid.retain(spectrum) * self.symbol(grid).to(spectrum.real)

    def __call__(self, grid: Grid, field: Tensor) -> Tensor:
        """Filter a `field` (..., *points) of any resolution, and return it on the coarse `grid`, as (..., *shape)."""
        own_grid = Grid(field.shape[-grid.ndim :], grid.length)
        return grid.to_physical(self.on_spectrum(grid, own_grid.to_spectral(field)))


class SharpFilter(Filter):
    """Keeps the modes with |k| < π/Δ on every axis. With the width 1 it is the coarse grid's own truncation."""

    def profile(self, phase: Tensor) -> Tensor:
        return (phase.abs() < math.pi * (1 - CUTOFF_ROUND_OFF)).to(phase)


class GaussianFilter(Filter):
    """Multiplies by exp(−|k|²Δ²/24), which has the variance of a box of the width Δ."""

    def profile(self, phase: Tensor) -> Tensor:
        return torch.exp(-BOX_VARIANCE / 2 * phase**2)


class BoxFilter(Filter):
    """Averages over a box of the side Δ."""

    def profile(self, phase: Tensor) -> Tensor:
        return torch.sinc(phase / (2 * math.pi))


FILTERS: dict[str, type[Filter]] = {"sharp": SharpFilter, "gaussian": GaussianFilter, "box": BoxFilter}
"""The filters under the names that `data-gen --filter` takes."""

"""How frames on a coarse grid come from a finer flow, and how a change of the frames goes back to that flow."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torch_cfd.grid import Grid

ALIAS_POWER = 3
"""Modes that coincide at the sampled points share a change in proportion to |k| to minus this power."""
BACKSCATTER = 20.0
"""A forecast's large scales are wrong by about this times the square of its grid's tail."""
ALIASING = 4.0
"""A forecast's point values are wrong by about this times its grid's tail."""


@dataclass(frozen=True)
class Sampling:
    """The map from a flow to its frames.

    Args:
        grid: The frames' grid.
        points: True for the flow's values at the grid's points, and False for its modes below the grid's Nyquist.
    """

    grid: Grid
    points: bool = False

    def observe(self, spectra: Tensor) -> Tensor:
        """The frames (..., *shape) of spectra (..., *modes) of any size."""
        if not self.points:
            return self.grid.to_physical(spectra, repeatable=True)
        fine, sampled = self._holding(spectra.shape[-self.grid.ndim :])
        return fine.to_physical(spectra)[sampled]

    def lift(self, change: Tensor, grid: Grid) -> Tensor:
        """The most likely spectra (..., *modes) on `grid` whose frames are `change` (..., *shape)."""
        if not self.points:
            return grid.retain(self.grid.complete.to_spectral(change))
        return self._copied_to_aliases(change, grid) * _alias_shares(self, grid).to(change)

    def grid_error(self, grid: Grid, spectra: Tensor) -> float:
        """Roughly the relative error in the frames of a forecast on `grid` that is like `spectra` (..., *modes)."""
        tail = grid.tail(spectra).nan_to_num(1.0).max().item()
        sees_the_tail = self.points or grid.shape == self.grid.shape
        return ALIASING * tail if sees_the_tail else BACKSCATTER * tail**2

    def _holding(self, spectral_shape: tuple[int, ...]) -> tuple[Grid, tuple[Any, ...]]:
        """A grid that holds such spectra, and the index that picks the frames' points from it."""
        needed = (*(size + 1 for size in spectral_shape[:-1]), 2 * spectral_shape[-1])
        ratios = [math.ceil(points / n) for points, n in zip(needed, self.grid.shape)]
        fine = Grid([ratio * n for ratio, n in zip(ratios, self.grid.shape)], self.grid.length)
        return fine, (..., *(slice(None, None, ratio) for ratio in ratios))

    def _copied_to_aliases(self, frames: Tensor, grid: Grid) -> Tensor:
        """Give every mode of `grid` the amplitude of the frames' mode that it coincides with."""
        fine, sampled = self._holding(grid.spectral_shape)
        comb = frames.new_zeros((*frames.shape[: -grid.ndim], *fine.shape))
        comb[sampled] = frames * (math.prod(fine.shape) / math.prod(self.grid.shape))
        return grid.retain(fine.to_spectral(comb))


@lru_cache(8)
def _alias_shares(sampling: Sampling, grid: Grid) -> Tensor:
    """Weights (*modes) that add up to 1 over each set of modes that coincide."""
    lowest = 2 * math.pi / max(grid.length)
    weights = (grid.wavenumber_squared().sqrt() / lowest).clamp(min=1) ** -ALIAS_POWER
    totals = sampling._copied_to_aliases(sampling.observe(weights.to(torch.complex128)), grid)
    return weights / totals.real

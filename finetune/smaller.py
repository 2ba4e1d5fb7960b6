"""Smaller grids that hold a smooth flow, and on which it is therefore cheaper to work."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from torch_cfd.equations.base import Equation
from torch_cfd.grid import Grid, smooth_size, squared_magnitude
from torch_cfd.spectra import default_inner, mode_numbers

SHARES = (1 / 16, 1 / 12, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 3 / 4)
"""Of the points on each axis. They are few, since each size compiles its own kernels."""
FEWEST_POINTS = 16
MULTIPLE = 8
PIECE_MODES = 2**17
"""Frames are worked on in pieces of this size, whose temporaries stay in the cache."""


def smallest_grid(flow: Equation, spectra: Tensor, tail: float) -> Grid:
    """The smallest grid beyond whose inner modes the `spectra` have little. It is the equation's own if none serves.

    Args:
        flow: The equation. It must not depend on time, which could bring smaller scales later.
        spectra: (time, field, *modes) on its grid.
        tail: The share of each field's norm that may lie beyond.
    """
    grid = flow.grid
    varies = any(part.depends_on_time or part.depends_on_state for part in flow.forcings)
    if varies or not flow.rebuildable or flow.closures or flow.has_nonlinear:
        return grid
    candidates, first_holder = _candidates(grid)
    holder = torch.from_numpy(first_holder).to(spectra.device)
    multiplicity = grid.multiplicity().to(spectra.real)
    rings = spectra.real.new_zeros((*spectra.shape[:2], len(candidates) + 1))
    size = frames_per_piece(spectra)
    for sums, piece in zip(rings.split(size), spectra.detach().split(size)):
        sums.index_add_(2, holder, (squared_magnitude(piece) * multiplicity).flatten(2))
    total, *beyond = rings.cpu().flip(2).cumsum(2).flip(2).unbind(2)
    allowed = tail**2 * total
    return next((small for small, outer in zip(candidates, beyond) if (outer <= allowed).all()), grid)


def frames_per_piece(frames: Tensor) -> int:
    """How many of the `frames` (time, ...) to work on at once."""
    return max(1, PIECE_MODES // math.prod(frames.shape[1:]))


def on_grid(flow: Equation, grid: Grid) -> Equation:
    """`flow` on `grid`, without rebuilding one that is there already."""
    return flow if flow.grid == grid else flow.on(grid)


@lru_cache(8)
def _candidates(grid: Grid) -> tuple[list[Grid], np.ndarray]:
    """The smaller grids in increasing order, and for each mode, flattened, how many have it beyond their inner ones."""
    shapes = []
    for share in SHARES:
        shape = [min(n, smooth_size(max(math.floor(share * n), FEWEST_POINTS), MULTIPLE)) for n in grid.shape]
        if tuple(shape) != grid.shape and shape not in shapes:
            shapes.append(shape)
    candidates = [grid.resized(shape) for shape in shapes]
    first_holder = np.zeros(grid.spectral_shape, dtype=np.int64)
    for small in candidates:
        is_beyond = np.zeros(grid.spectral_shape, dtype=bool)
        for numbers, top in zip(mode_numbers(grid.max_modes), default_inner(small.max_modes)):
            is_beyond |= np.abs(numbers) > top
        first_holder += is_beyond
    return candidates, first_holder.flatten()

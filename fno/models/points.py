"""Point samples of a flow that was computed on another grid."""

import math
from collections.abc import Sequence

from torch import Tensor

from torch_cfd.grid import Grid


def containing(grid: Grid, least: Sequence[int]) -> Grid:
    """The coarsest grid that has all points of `grid`, and at least the shape `least`."""
    return grid.resized([points * math.ceil(needed / points) for points, needed in zip(grid.shape, least)])


def at_points(fields: Tensor, grid: Grid) -> Tensor:
    """The values at the points of `grid`, of `fields` (..., *space) on a grid that is `containing` it."""
    strides = [slice(None, None, fields.shape[axis] // points) for axis, points in zip(grid.axes, grid.shape)]
    return fields[(..., *strides)]  # type: ignore[index]

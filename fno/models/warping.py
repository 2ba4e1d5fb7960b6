"""Move a periodic field along a displacement, in one to three dimensions."""

import itertools
import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from torch_cfd.grid import Grid


class Warp:
    """Evaluates a field at displaced grid points, on the quadratic spline through its values.

    That is exact for whole cells, and otherwise of third order. torch's bicubic interpolation is of first order, and
    only for 2-D.

    Args:
        grid: The points.
        like: A real tensor with the dtype and device to work in.
    """

    def __init__(self, grid: Grid, like: Tensor) -> None:
        self.grid = grid
        per_axis = (grid.ndim, *[1] * grid.ndim)
        self.sizes = torch.tensor(grid.shape).view(per_axis).to(like)
        self.cell = 2 / (self.sizes + 1)  # `grid_sample` spans −1 to 1, here over a field with one more point each side
        response = torch.tensor(2.0**grid.ndim, dtype=torch.float64)  # it also averages the linear interpolations
        for modes, points in zip(grid.modes(), grid.shape):
            response = response * (3 + torch.cos(2 * math.pi / points * modes)) / 4
        self.to_coefficients = response.reciprocal().to(like)
        indices = [torch.arange(points, device=like.device, dtype=like.dtype) for points in grid.shape]
        self.indices = torch.stack(torch.meshgrid(indices, indexing="ij"))

    def __call__(self, spectra: Tensor, cells: Tensor) -> Tensor:
        """The values (batch, channel, *space) of f(x − displacement).

        Args:
            spectra: Those of f, (batch, channel, *modes).
            cells: The displacement (batch, axis, *space), in cells.
        """
        ndim = self.grid.ndim
        coefficients = pad(self.grid.to_physical(spectra * self.to_coefficients), [1] * 2 * ndim, "circular")
        position = self.indices - cells
        nearest = position.detach().round()
        wrapped = nearest - self.sizes * (nearest / self.sizes).floor()
        centre = (wrapped + 1) * self.cell - 1
        # A spline's three weights along an axis are the mean of two linear interpolations, one on each side.
        offset = position - nearest
        before = torch.addcmul(centre, (offset - 0.5).square(), -self.cell)
        after = torch.addcmul(centre, (offset + 0.5).square(), self.cell)
        sides = zip(before.unbind(1), after.unbind(1))
        first, *others = (_linear(coefficients, corner) for corner in itertools.product(*sides))
        return sum(others, first)


class Arrival:
    """Turns a displacement D of the point where a particle starts into one of the point where it arrives.

    That is the d with d(x) = D(x − d(x)), as far as a few iterations find it.

    Args:
        grid: Holds the modes of D.
        iterations: With 0, d is D.
        like: A real tensor with the dtype and device to work in.
    """

    def __init__(self, grid: Grid, iterations: int, like: Tensor) -> None:
        self.warp = Warp(grid.padded, like)
        self.iterations = iterations

    def __call__(self, spectra: Tensor) -> Tensor:
        """The spectra of d, from the `spectra` (batch, axis, *modes) of D. Both are in sides of the box."""
        if not self.iterations:
            return spectra
        grid = self.warp.grid
        departure = grid.retain(spectra) * self.warp.sizes
        cells = grid.to_physical(departure)
        for _ in range(self.iterations):
            cells = self.warp(departure, cells)
        return grid.to_spectral(cells) / self.warp.sizes


def _linear(fields: Tensor, coordinates: tuple[Tensor, ...]) -> Tensor:
    """Interpolate `fields` (batch, channel, *space) at one coordinate (batch, *space) for each axis."""
    if len(coordinates) == 1:  # `grid_sample` needs two axes
        along = coordinates[0].unsqueeze(1)
        return _linear(fields.unsqueeze(2), (torch.zeros_like(along), along)).squeeze(2)
    return grid_sample(fields, torch.stack(coordinates[::-1], -1), align_corners=True)

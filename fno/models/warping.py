"""Move a periodic field along a displacement, in one to three dimensions."""

import itertools
import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from fno.models.quick import to_physical, to_spectral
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
        self.first_point = self.cell - 1
        self.half_steps = torch.tensor([-0.5, 0.5]).view(2, 1, *[1] * grid.ndim).to(like)
        self.signed_cell = 2 * self.half_steps * self.cell
        # Each corner takes one side along each axis. `grid_sample` lists the axes backwards.
        corners = itertools.product((0, 1), repeat=grid.ndim)
        places = [sides[axis] * grid.ndim + axis for sides in corners for axis in reversed(range(grid.ndim))]
        self.corner_places = torch.tensor(places).to(like.device)

    def __call__(self, spectra: Tensor, cells: Tensor) -> Tensor:
        """The values (batch, channel, *space) of f(x − displacement).

        Args:
            spectra: Those of f, (batch, channel, *modes).
            cells: The displacement (batch, axis, *space), in cells.
        """
        grid = self.grid
        coefficients = pad(to_physical(grid, spectra * self.to_coefficients), [1] * 2 * grid.ndim, "circular")
        position = self.indices - cells
        nearest = position.detach().round()
        wrapped = torch.addcmul(nearest, (nearest / self.sizes).floor(), self.sizes, value=-1)
        centre = torch.addcmul(self.first_point, wrapped, self.cell)
        # A spline's three weights along an axis are the mean of two linear interpolations, one on each side.
        offsets = (position - nearest).unsqueeze(1) + self.half_steps
        sides = torch.addcmul(centre.unsqueeze(1), offsets * offsets, self.signed_cell)
        corners = sides.flatten(1, 2).index_select(1, self.corner_places).view(-1, grid.ndim, *grid.shape)
        count = 2**grid.ndim
        copies = coefficients.unsqueeze(1).expand(-1, count, *coefficients.shape[1:]).flatten(0, 1)
        return _linear(copies, corners).unflatten(0, (-1, count)).sum(1)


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
        cells = to_physical(grid, departure)
        for _ in range(self.iterations):
            cells = self.warp(departure, cells)
        return to_spectral(grid, cells) / self.warp.sizes


def _linear(fields: Tensor, coordinates: Tensor) -> Tensor:
    """Interpolate `fields` (batch, channel, *space) at `coordinates` (batch, axis, *space), the last axis first."""
    if coordinates.shape[1] == 1:  # `grid_sample` needs two axes
        both = torch.cat([coordinates, torch.zeros_like(coordinates)], 1)
        return _linear(fields.unsqueeze(2), both.unsqueeze(2)).squeeze(2)
    return grid_sample(fields, coordinates.movedim(1, -1), align_corners=True)

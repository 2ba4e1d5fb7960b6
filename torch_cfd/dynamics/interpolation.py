"""The values of spectra at points off the grid."""

import math
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.grid import Grid, smooth_size

Interpolant = Callable[[Tensor], Tensor]
"""From points (sample, point, axis) to values (sample, point, component)."""

FEW_POINTS = 128
"""Up to this many, summing the Fourier series costs less than one transform to a finer grid."""
SPLINE_POINTS = 6
OVERSAMPLING = 2
"""A quintic spline on a grid twice as fine misses a mode at the share s of the highest by about (s / (4 − s))⁶."""
VALUES_AT_ONCE = 2**20
"""Gathered from the grid for one piece of the points, so that temporaries stay in the cache."""


def interpolate(grid: Grid, field: Tensor, points: Tensor) -> Tensor:
    """The values of a field at any points, differentiable in both.

    Up to 128 points get its Fourier series exactly. More get a spline, whose error is 2e-7 of a mode at a quarter
    of the highest, and 3e-3 of the highest.

    Args:
        grid: The box.
        field: (..., *grid.shape).
        points: (point, axis). They may lie outside the box.

    Returns:
        (..., point).
    """
    grid = grid.complete
    spectra = grid.to_spectral(field).reshape(1, -1, *grid.spectral_shape)
    points = checked_points(grid, points, field)
    if points.ndim != 2:
        raise InputError(f"the points must have the shape (point, {grid.ndim}); got {tuple(points.shape)}")
    values = interpolant(grid, spectra, len(points))(points[None])
    return values[0].T.reshape(*field.shape[: -grid.ndim], len(points))


def checked_points(grid: Grid, points: Tensor, like: Tensor) -> Tensor:
    """`points` (..., point, axis) in the box of `grid`, in the precision and on the device of `like`."""
    points = torch.as_tensor(points, dtype=like.dtype, device=like.device)
    if points.ndim < 2 or points.shape[-1] != grid.ndim or not points.numel():
        raise InputError(f"the points must have the shape (..., point, {grid.ndim}); got {tuple(points.shape)}")
    if not points.isfinite().all():
        raise InputError("the points hold NaN or infinite values")
    return points


def interpolant(grid: Grid, spectra: Tensor, count: int) -> Interpolant:
    """The quickest interpolant of `spectra` (sample, component, *modes) on `grid`, for `count` points a sample."""
    return _Series(grid, spectra) if count <= FEW_POINTS else _Spline(grid, spectra)


class _Series:
    """The Fourier series, summed axis by axis."""

    def __init__(self, grid: Grid, spectra: Tensor) -> None:
        self.wavenumbers = [spectra.real.new_tensor(numbers) for numbers in _wavenumbers(grid)]
        self.spectra = spectra * grid.multiplicity().to(spectra.real)

    def __call__(self, points: Tensor) -> Tensor:
        phases = [x[:, None] * k[:, None] for x, k in zip(points.unbind(-1), self.wavenumbers)]
        *others, last = (torch.complex(phase.cos(), phase.sin()) for phase in phases)  # (sample, mode, point)
        values = self.spectra.flatten(1, -2) @ last
        for waves in reversed(others):
            values = (values.unflatten(1, (-1, waves.shape[1])) * waves[:, None]).sum(2)
        return values.real.mT


class _Spline:
    """A periodic B-spline whose coefficients come from one transform, as in a non-uniform FFT."""

    def __init__(self, grid: Grid, spectra: Tensor) -> None:
        fine, sharpening = _spline_setting(grid)
        coefficients = fine.to_physical(spectra * torch.from_numpy(sharpening).to(spectra.real))
        before = SPLINE_POINTS // 2 - 1
        padded = torch.nn.functional.pad(coefficients, (before, before + 1) * grid.ndim, mode="circular")
        self.table = padded.movedim(1, -1).contiguous()  # (sample, *points, component)
        real = spectra.real
        self.shape = torch.tensor(fine.shape, device=real.device)
        self.density = self.shape / real.new_tensor(fine.length)
        self.basis = real.new_tensor(_spline_basis())

    def __call__(self, points: Tensor) -> Tensor:
        samples, _, ndim = points.shape
        size = max(1, VALUES_AT_ONCE // (samples * SPLINE_POINTS**ndim * self.table.shape[-1]))
        is_whole = points.is_cuda or self.table.requires_grad  # each piece's gradient would fill a whole table
        return self._at(points) if is_whole else torch.cat([self._at(piece) for piece in points.split(size, 1)], 1)

    def _at(self, points: Tensor) -> Tensor:
        samples, count, _ = points.shape
        scaled = points * self.density
        cells = scaled.detach().floor()
        weights = torch.linalg.vander(scaled - cells, N=SPLINE_POINTS) @ self.basis  # (sample, point, axis, node)
        values = self._nodes(cells.long() % self.shape)
        for along in weights.flatten(0, 1).unbind(1):
            values = along[:, None] @ values.reshape(samples * count, SPLINE_POINTS, -1)
        return values.view(samples, count, -1)

    def _nodes(self, cells: Tensor) -> Tensor:
        """The coefficients around `cells` (sample, point, axis), in the order (sample, point, *nodes, component)."""
        components = self.table.shape[-1]
        sample_stride, *strides = (stride // components for stride in self.table.stride()[:-1])
        first = torch.arange(len(cells), device=cells.device)[:, None] * sample_stride
        for cell, stride in zip(cells.unbind(-1), strides):
            first = first + cell * stride
        nodes = torch.arange(SPLINE_POINTS, device=cells.device)
        for stride in strides[:-1]:
            first = first[..., None] + nodes * stride
        # The nodes along the last axis lie side by side, and are copied as one row.
        rows = self.table.flatten().unfold(0, SPLINE_POINTS * components, components)
        return rows.index_select(0, first.flatten())


@cache
def _wavenumbers(grid: Grid) -> list[list[float]]:
    return [k.flatten().tolist() for k in grid.wavenumbers()]


@cache
def _spline_basis() -> list[list[float]]:
    """(power, node): the weight of each node as a polynomial of the position in the cell."""
    degree = SPLINE_POINTS - 1
    position = np.polynomial.Polynomial([0, 1])
    columns = []
    for node in range(SPLINE_POINTS):
        knots = range(SPLINE_POINTS - node)
        terms = [(-1) ** j * math.comb(SPLINE_POINTS, j) * (position + degree - node - j) ** degree for j in knots]
        columns.append(sum(terms[1:], terms[0]).coef / math.factorial(degree))
    return np.stack(columns, 1).tolist()


@lru_cache(4)
def _spline_setting(grid: Grid) -> tuple[Grid, np.ndarray]:
    """The spline's grid, and the factor (*modes) that undoes its smoothing."""
    fine = Grid([smooth_size(OVERSAMPLING * 2 * (top + 1)) for top in grid.max_modes], grid.length)
    factors = [np.sinc(np.array(modes.tolist()) / n) ** -SPLINE_POINTS for modes, n in zip(grid.modes(), fine.shape)]
    return fine, math.prod(factors[1:], start=factors[0])

"""Smooth masks from shapes and arrays, and where the wall lies that such a mask makes."""

import dataclasses
import math
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_cfd.derivatives import is_tracked, under_torch_func
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid, as_tensor
from torch_cfd.shapes import Shape, as_numbers

Region = Shape | Tensor | np.ndarray
"""A shape, or an array over the whole box at any resolution, with 1 in the solid and 0 in the fluid."""

SHARPEST_EDGE = 0.8
"""In half wavelengths of the highest mode. Truncation leaves ripples of 0.2% then, and of 9% at a sharp edge."""
EDGE_REACH = 8.5
"""This many widths from its middle, an edge is 0 or 1 in double precision."""
BALANCED_EDGE = 3.11346786 / math.sqrt(2 * math.pi)
"""An edge this many times √(viscosity × permeability) wide puts the wall at its middle.

From Hester, Vasil and Burns, "Improving accuracy of volume penalised fluid-solid interactions".
"""
MOST_RECORDED = 4096
"""A shape with a larger array is not remembered, since comparing it would cost as much as using it."""


@dataclasses.dataclass(frozen=True)
class _Constant:
    """A shape that compares by a `record` of its values."""

    record: Hashable
    shape: Shape = dataclasses.field(compare=False)


class _VariableError(Exception):
    """A shape's mask cannot be remembered."""


def sharpest_edges(grid: Grid) -> list[float]:
    """The narrowest edge that `grid` holds along each axis."""
    return [SHARPEST_EDGE * math.pi / top for top in grid.max_wavenumbers]


def mask_spectrum(region: Region, grid: Grid, edge: float, inset: float) -> Tensor:
    """The retained modes (*modes) of a mask, in double precision on the CPU.

    Args:
        region: Where it is 1.
        grid: The equation's grid.
        edge: The standard deviation of the Gaussian that blurs it. Along an axis too coarse for that, it is wider.
        inset: How far inside a shape's surface the mask is ½.
    """
    if not isinstance(region, Shape):
        return _array_spectrum(region, grid, edge)
    if not under_torch_func():  # a transform's tensors die with it
        with suppress(_VariableError):
            return torch.from_numpy(_kept_spectrum(_Constant(_record(region), region), grid, edge, inset))
    return _shape_spectrum(region, grid, edge, inset)


def wall_offset(edge: float, viscosity: float, permeability: float) -> float:
    """How far outside the middle of its `edge` a flat mask of this `permeability` stops a flow of this `viscosity`.

    Across the edge, viscosity · u″ = mask · u / permeability. Outside, u is a straight line, whose zero is the wall.
    """
    from scipy.integrate import solve_ivp

    depth = math.sqrt(viscosity * permeability) / edge

    def slope(x: float, height: np.ndarray) -> np.ndarray:
        """Of the height u/u′ above the zero of the tangent. Lengths are in edges."""
        return 1 - math.erfc(x / math.sqrt(2)) / 2 * (height / depth) ** 2

    heights = solve_ivp(slope, (-EDGE_REACH, EDGE_REACH), [depth], "LSODA", rtol=1e-9, atol=1e-12).y
    return edge * float(EDGE_REACH - heights[0, -1])


def _shape_spectrum(shape: Shape, grid: Grid, edge: float, inset: float) -> Tensor:
    points = grid.padded
    width = max(edge, min(sharpest_edges(grid)))
    distance = shape.distance(points, EDGE_REACH * width + abs(inset))
    mask = torch.special.ndtr(-(distance + inset) / width)
    return _blurred(grid.retain(points.to_spectral(mask.expand(points.shape))), grid, sharpest_edges(grid), width)


@lru_cache(8)
def _kept_spectrum(constant: _Constant, grid: Grid, edge: float, inset: float) -> np.ndarray:
    return _shape_spectrum(constant.shape, grid, edge, inset).numpy()


def _array_spectrum(array: Tensor | np.ndarray, grid: Grid, edge: float) -> Tensor:
    mask = as_numbers(as_tensor(array), "the mask", grid.ndim)
    if mask.min() < 0 or mask.max() > 1:
        raise InputError(f"a mask must lie between 0 and 1; got {mask.min().item():g} to {mask.max().item():g}")
    own = Grid(mask.shape, grid.length)
    widths = [max(edge, *pair) for pair in zip(sharpest_edges(grid), sharpest_edges(own))]
    spectrum = grid.retain(own.to_spectral(mask))
    for modes, points in zip(grid.modes(), own.shape):  # each value fills the cell around its point
        spectrum = spectrum * torch.sinc(modes / points)
    return _blurred(spectrum, grid, widths, 0.0)


def _blurred(spectrum: Tensor, grid: Grid, widths: list[float], present: float) -> Tensor:
    """A mask whose edge has the `present` width, with at least `widths` along the axes."""
    for wavenumber, width in zip(grid.wavenumbers(), widths):
        if width > present:
            spectrum = spectrum * torch.exp(-(width**2 - present**2) * wavenumber**2 / 2)
    return spectrum


def _record(value: Any) -> Hashable:
    """All that a shape holds, by value. Raises `_VariableError` for a gradient, or for an unknown object."""
    if dataclasses.is_dataclass(value):
        return id(type(value)), *map(_record, vars(value).values())  # the cache keeps the class alive
    if isinstance(value, list | tuple):
        return tuple(map(_record, value))
    if isinstance(value, Tensor) and not is_tracked(value) and value.numel() <= MOST_RECORDED:
        return value.shape, *value.flatten().tolist()
    if isinstance(value, int | float):
        return value
    raise _VariableError

"""Steady forcings of one wave."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.forcings.base import Forced, NamedForcing
from torch_cfd.grid import Grid
from torch_cfd.operators import velocity_symbols
from torch_cfd.parameters import Parameter


@dataclass(frozen=True)
class Kolmogorov(NamedForcing):
    """The force (amplitude · sin ky, 0).

    Args:
        wavenumber: The number of periods across the box.
        amplitude: A number, or a tensor with one for each sample.
    """

    wavenumber: float = 4
    amplitude: Parameter = 1.0

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        grid = equation.grid
        if grid.ndim < 2:
            raise InputError("Kolmogorov forcing needs two or three dimensions")
        small = _grid_holding(self.wavenumber, grid.max_modes[1], grid)
        force = torch.zeros((grid.ndim, *small.shape), dtype=torch.float64)
        force[0] = torch.sin(2 * math.pi * self.wavenumber * small.coordinates()[1] / grid.length[1])
        source = equation.source_of_force(grid.retain(small.to_spectral(force, repeatable=True)))
        return equation.coefficient(self.amplitude, "amplitude", signed=True) * source


@dataclass(frozen=True)
class DiagonalWave(NamedForcing):
    """The vorticity source amplitude · (sin + cos)(2π · wavenumber · (x/Lx + y/Ly)) of Li et al.'s FNO data.

    A 2-D velocity takes the force whose curl this is. In any other equation it drives the first field.

    Args:
        wavenumber: The number of periods along each axis.
        amplitude: A number, or a tensor with one for each sample.
    """

    wavenumber: float = 1
    amplitude: Parameter = 0.1

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        grid = equation.grid
        small = _grid_holding(self.wavenumber, min(grid.max_modes), grid)
        diagonal = torch.as_tensor(sum(x / length for x, length in zip(small.coordinates(), grid.length)))
        phase = 2 * math.pi * self.wavenumber * diagonal
        source = grid.retain(small.to_spectral(phase.sin() + phase.cos(), repeatable=True))[None]
        momentum = equation.momentum
        if momentum is not None:
            if grid.ndim == 3:
                raise InputError("DiagonalWave is a source of 2-D vorticity, and cannot drive a 3-D velocity")
            if grid.ndim == 2 and momentum.kind == "velocity":
                source = velocity_symbols(grid) * source
            source = equation.placed(source, momentum.name)
        return equation.coefficient(self.amplitude, "amplitude", signed=True) * source


def _grid_holding(wavenumber: float, highest: int, grid: Grid) -> Grid:
    """The smallest grid for a wave, after checking that `grid` retains it."""
    if wavenumber != int(wavenumber) or not 1 <= wavenumber <= highest:
        raise InputError(
            f"the forcing's wavenumber must be a whole number from 1 to {highest} on this grid; got {wavenumber}"
        )
    return Grid([min(2 * int(wavenumber) + 2, n) for n in grid.shape], grid.length)

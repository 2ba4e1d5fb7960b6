"""Forcings. A bare tensor or function of time is a source, which adds to ∂t of the equation's fields."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.operators import vector_spectrum, velocity_symbols

if TYPE_CHECKING:
    from torch_cfd.equations.base import Equation


class Forcing(ABC):
    """A contribution to ∂t of a state. Those that depend on neither time nor state run fastest."""

    depends_on_time = False
    depends_on_state = False

    @abstractmethod
    def spectrum(self, equation: Equation, time: float, state: Tensor) -> Tensor:
        """(..., field, *modes) for the first fields. Use `state` only if `depends_on_state`."""


ForcingLike: TypeAlias = "Forcing | Tensor | Callable[[Tensor], Tensor] | Sequence[ForcingLike] | None"


class Source(Forcing):
    """A tensor shaped like the fields, a function of time that returns one, or an `nn.Module` of the fields.

    Time arrives as a float64 scalar tensor, so both `math` and `torch` functions take it.
    """

    def __init__(self, value: Tensor | Callable[[Tensor], Tensor]) -> None:
        if not isinstance(value, Tensor) and not callable(value):
            raise InputError(f"a forcing must be a named forcing, a tensor or a function; got {type(value).__name__}")
        self.value = value
        self.depends_on_state = isinstance(value, torch.nn.Module)
        self.depends_on_time = callable(value) and not self.depends_on_state

    def spectrum(self, equation: Equation, time: float, state: Tensor) -> Tensor:
        return equation.to_state(self._field(equation, time, state), "the forcing")

    def _field(self, equation: Equation, time: float, state: Tensor) -> Tensor:
        if isinstance(self.value, Tensor):
            return self.value
        return self.value(
            equation.to_field(state) if self.depends_on_state else torch.tensor(time, dtype=torch.float64)
        )


class Force(Source):
    """A body force on the momentum, (..., axis, *grid.shape), in any of the forms that `Source` takes."""

    def spectrum(self, equation: Equation, time: float, state: Tensor) -> Tensor:
        return equation.source_of_force(vector_spectrum(equation.grid, self._field(equation, time, state), "the force"))


@dataclass(frozen=True)
class Kolmogorov(Forcing):
    """The force (amplitude · sin ky, 0), with `wavenumber` periods across the box."""

    wavenumber: float = 4
    amplitude: float | Tensor = 1.0

    def spectrum(self, equation: Equation, time: float, state: Tensor) -> Tensor:
        grid = equation.grid
        if grid.ndim < 2:
            raise InputError("Kolmogorov forcing needs two or three dimensions")
        small = _grid_holding(self.wavenumber, grid.max_modes[1], grid)
        force = torch.zeros((grid.ndim, *small.shape), dtype=torch.float64)
        force[0] = torch.sin(2 * math.pi * self.wavenumber * small.coordinates()[1] / grid.length[1])
        source = equation.source_of_force(grid.retain(small.to_spectral(force)))
        return equation.coefficient(self.amplitude, "amplitude", signed=True) * source


@dataclass(frozen=True)
class DiagonalWave(Forcing):
    """The FNO paper's vorticity source, amplitude · (sin + cos)(2π · wavenumber · (x/Lx + y/Ly))."""

    wavenumber: float = 1
    amplitude: float | Tensor = 0.1

    def spectrum(self, equation: Equation, time: float, state: Tensor) -> Tensor:
        grid = equation.grid
        small = _grid_holding(self.wavenumber, min(grid.max_modes), grid)
        phase = (
            2
            * math.pi
            * self.wavenumber
            * torch.as_tensor(sum(x / size for x, size in zip(small.coordinates(), grid.length)))
        )
        wave = grid.retain(small.to_spectral(phase.sin() + phase.cos()))
        if equation.flow_fields == 2:  # a velocity takes the force whose curl this is
            wave = velocity_symbols(grid) * wave
        return equation.coefficient(self.amplitude, "amplitude", signed=True) * wave


class Resampled(Forcing):
    """A forcing of the equation `origin`, for the same equation on another grid."""

    def __init__(self, forcing: Forcing, origin: Equation) -> None:
        self.forcing, self.origin = forcing, origin
        self.depends_on_time, self.depends_on_state = forcing.depends_on_time, forcing.depends_on_state

    def spectrum(self, equation: Equation, time: float, state: Tensor) -> Tensor:
        state = self.origin.grid.retain(state) if self.depends_on_state else state
        return equation.grid.retain(self.forcing.spectrum(self.origin, time, state))


def as_forcings(forcing: ForcingLike) -> list[Forcing]:
    if forcing is None:
        return []
    if isinstance(forcing, list | tuple):
        return [part for item in forcing for part in as_forcings(item)]
    return [forcing if isinstance(forcing, Forcing) else Source(forcing)]  # type: ignore[arg-type]


def total_source(forcings: Sequence[Forcing], equation: Equation, time: float, state: Tensor) -> Tensor:
    """The sum of `forcings` over all fields, in the type and on the device of `state`."""
    ndim, parts = equation.grid.ndim, []
    for forcing in forcings:
        part = forcing.spectrum(equation, time, state).to(state)
        missing = equation.fields - part.shape[-ndim - 1]
        parts.append(torch.nn.functional.pad(part, (0, 0) * ndim + (0, missing)) if missing else part)
    return sum(parts[1:], parts[0]) if parts else torch.zeros_like(state)


def _grid_holding(wavenumber: float, highest: int, grid: Grid) -> Grid:
    """The smallest grid for a wave, after checking that `grid` retains it."""
    if wavenumber != int(wavenumber) or not 1 <= wavenumber <= highest:
        raise InputError(
            f"the forcing's wavenumber must be a whole number from 1 to {highest} on this grid; got {wavenumber}"
        )
    return Grid([min(2 * int(wavenumber) + 2, n) for n in grid.shape], grid.length)

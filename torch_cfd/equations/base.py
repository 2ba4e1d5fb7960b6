"""What the solver needs to know of an equation."""

import dataclasses
import math
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from torch_cfd.equations.quadratic import QuadraticTerm
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import ForcingLike, Resampled, as_forcings, total_source
from torch_cfd.grid import Grid

Parameter = float | Tensor
"""A physical constant: a number, or a tensor that may require gradients and hold one value per sample."""


class Equation(ABC):
    """∂t u = L u + N(u) + f on a periodic grid, with L diagonal in Fourier space and N quadratic.

    Users' arrays are (..., *grid.shape) for one field and (..., field, *grid.shape) for several.
    A state is their spectrum, always with a field axis: (..., field, *modes).
    A subclass sets `grid` and `quadratic`, and defines `linear`.
    """

    grid: Grid
    quadratic: QuadraticTerm
    forcing: ForcingLike = None

    @abstractmethod
    def linear(self) -> Tensor:
        """The symbol of L in double precision, broadcastable to a state."""

    def advecting_velocity(self, state: Tensor) -> Tensor:
        """The spectrum (..., axis, *modes) of the velocity that limits the step: by default, the first fields."""
        return state.narrow(-self.grid.ndim - 1, 0, min(self.grid.ndim, self.fields))

    def source_of_force(self, force: Tensor) -> Tensor:
        """What a body force, given as a spectrum (..., axis, *modes), adds to ∂t of the first fields."""
        return force

    def constrained(self, state: Tensor) -> Tensor:
        """The nearest admissible state. It applies to initial fields and to sources."""
        return state

    @property
    def fields(self) -> int:
        return self.quadratic.wiring.fields

    @property
    def flow_fields(self) -> int:
        """How many of the fields are not passive scalars."""
        return self.fields

    @property
    def holds_vorticity(self) -> bool:
        """Whether the flow's field is a 2-D vorticity, and not a velocity."""
        return self.flow_fields < self.grid.ndim

    @property
    def field_shape(self) -> tuple[int, ...]:
        """The trailing dimensions of users' arrays."""
        return self.grid.shape if self.fields == 1 else (self.fields, *self.grid.shape)

    def to_state(self, field: Tensor, name: str = "the field") -> Tensor:
        self.grid.require_field(field, name)
        if field.shape[-len(self.field_shape) :] != self.field_shape:
            raise InputError(f"{name} has shape {tuple(field.shape)}, which must end in {self.field_shape}")
        spectrum = self.grid.to_spectral(field)
        return self.constrained(spectrum.unsqueeze(-self.grid.ndim - 1) if self.fields == 1 else spectrum)

    def to_field(self, state: Tensor) -> Tensor:
        return self.grid.to_physical(state.squeeze(-self.grid.ndim - 1))

    def source(self, time: float, state: Tensor) -> Tensor:
        """The whole forcing's part of ∂t state."""
        return total_source(as_forcings(self.forcing), self, time, state)

    def on(self, grid: Grid) -> Self:
        """The same equation and forcing at another resolution. It needs an equation that is a dataclass."""
        forcing = [Resampled(part, self) for part in as_forcings(self.forcing)]
        return dataclasses.replace(self, grid=grid, forcing=forcing)  # type: ignore[type-var]

    def coefficient(self, value: Parameter, name: str, signed: bool = False) -> Tensor:
        """A checked parameter in float64, shaped to broadcast against a state."""
        tensor = torch.as_tensor(value, dtype=torch.float64).cpu()
        if not all(math.isfinite(number) and (signed or number >= 0) for number in tensor.flatten().tolist()):
            raise InputError(f"{name} must be finite{'' if signed else ' and not negative'}; got {tensor.tolist()}")
        return tensor.reshape((*tensor.shape, *[1] * (self.grid.ndim + 1)))


def require_dimensions(grid: Grid, equation: str, *allowed: int) -> None:
    if grid.ndim not in allowed:
        raise InputError(f"{equation} needs a grid of {' or '.join(map(str, allowed))} dimensions; got {grid.shape}")

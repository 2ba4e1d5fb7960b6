"""What the geophysical, stratified and magnetic flows share."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from torch import Tensor

from torch_cfd.closures.closed import Closed
from torch_cfd.equations.base import Parameter
from torch_cfd.equations.linear import Coupled
from torch_cfd.errors import InputError


@dataclass(eq=False, kw_only=True)
class Diffusive(Closed):
    """An equation whose fields all diffuse.

    Args:
        hyperviscosity: Adds −hyperviscosity · (−Δ)^hyperviscosity_order to every field's equation.
        hyperviscosity_order: That power.
        closure: A model from `torch_cfd.closures`, a module or function of the fields, or a list of these.
    """

    hyperviscosity: Parameter = 0.0
    hyperviscosity_order: int = 2
    closure: Any = None

    def __post_init__(self) -> None:
        order = self.hyperviscosity_order
        if not isinstance(order, Integral) or order < 1:
            raise InputError(f"hyperviscosity_order must be a whole number of at least 1; got {order!r}")
        self.linear()  # refuses bad parameters at once
        self.require_fitting_closure()

    def _diffusion(self, value: Parameter, name: str) -> Tensor:
        """The symbol of `value` · Δ, with the hyperviscosity."""
        squared = self.grid.wavenumber_squared()
        hyperviscosity = self.coefficient(self.hyperviscosity, "hyperviscosity")
        return -self.coefficient(value, name) * squared - hyperviscosity * squared**self.hyperviscosity_order


def with_diagonal(matrix: Sequence[Sequence[Tensor | float]], diagonal: Sequence[Tensor]) -> Coupled:
    """A `matrix` of symbols, with one more symbol added to each place on its `diagonal`."""
    rows = [list(row) for row in matrix]
    for index, symbol in enumerate(diagonal):
        rows[index][index] = rows[index][index] + symbol
    return Coupled(rows)

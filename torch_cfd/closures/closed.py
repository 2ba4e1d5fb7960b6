"""Give an equation the argument `closure`."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch

from torch_cfd.closures.base import KernelClosure, NamedClosure, as_closures
from torch_cfd.derivatives import under_torch_func
from torch_cfd.equations.base import Equation
from torch_cfd.equations.linear import LinearTerm
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.forcings.base import Forcing
from torch_cfd.grid import Grid
from torch_cfd.parameters import Selection, frozen

_joined_terms: WeakKeyDictionary[PolynomialTerm, tuple[Any, PolynomialTerm]] = WeakKeyDictionary()
"""For an equation's own term, a record of the closures that were last joined to it, and the result."""


class Closed(Equation):
    """An equation whose dataclass has the field `closure`. Its `linear` and `polynomial` leave the closure out.

    Attributes:
        closure: A model from `torch_cfd.closures`, a module or function from the fields (batch, *field_shape) to a
            source of the same shape, or a list of these.
    """

    @property
    def closures(self) -> list[Forcing]:
        return super().closures + as_closures(self.closure)

    @property
    def stepped_closures(self) -> list[Forcing]:
        return [part for part in as_closures(self.closure) if not isinstance(part, KernelClosure)]

    @property
    def homogeneous(self) -> bool:
        return super().homogeneous and not self.has_own_closure

    @property
    def has_own_closure(self) -> bool:
        """Whether `closure` holds a user's code, whose symmetries are unknown."""
        return not all(isinstance(part, NamedClosure) for part in as_closures(self.closure))

    def with_closure(self, closure: Any) -> Self:
        """A copy with another `closure`."""
        result = copy.copy(self)
        vars(result)["closure"] = closure  # also in a frozen dataclass
        return result

    def unclosed(self) -> Self:
        return self if self.closure is None else self.with_closure(None)

    def require_fitting_closure(self) -> None:
        """Refuse a `closure` that is not defined for this equation, or has bad parameters."""
        for part in as_closures(self.closure):
            if isinstance(part, NamedClosure):
                part.require_fit(self)

    def on(self, grid: Grid) -> Self:
        """The same equation on `grid`. A built-in closure scales with the cells; a user's keeps seeing the old grid."""
        moved = super().on(grid)
        if not self.has_own_closure:
            return moved
        return moved.with_closure([part.resampled(self) for part in as_closures(self.closure)])

    def select(self, sample: Selection, batch_shape: Sequence[int]) -> Self:
        selected = super().select(sample, batch_shape)
        parts = [part.select(sample, batch_shape) for part in as_closures(self.closure)]
        return selected.with_closure(parts[0] if len(parts) == 1 else parts) if parts else selected

    def linear_term(self) -> LinearTerm:
        symbols, coupled = super().linear_term()
        for part in self._kernel_closures:
            symbol = part.linear(self)
            if symbol is None:
                continue
            if coupled:
                size = math.isqrt(symbols.shape[-self.grid.ndim - 1])
                symbol = symbol * torch.eye(size, dtype=torch.float64).view(-1, *[1] * self.grid.ndim)
            symbols = symbols + symbol
        return LinearTerm(symbols, coupled)

    def polynomial_term(self) -> PolynomialTerm:
        own = super().polynomial_term()
        parts = self._kernel_closures
        if not parts:
            return own
        record = [(type(part), frozen(list(part.parameters.values()))) for part in parts]
        last_record, term = _joined_terms.get(own, (None, own))
        if last_record == record:
            return term
        term = own
        for part in parts:
            term = part.joined(self, term)
        if term is not own and not term.tracked and not under_torch_func():
            _joined_terms[own] = (record, term)
        return term

    @property
    def _kernel_closures(self) -> list[KernelClosure]:
        return [part for part in as_closures(self.closure) if isinstance(part, KernelClosure)]

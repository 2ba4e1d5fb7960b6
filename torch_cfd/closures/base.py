"""What a closure is: a forcing that is a function of the state, and that may say how to run inside the kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import Forcing, NamedForcing, flat_batch, frozen_copy, in_precision_of
from torch_cfd.forcings.closure import Closure

if TYPE_CHECKING:
    from torch_cfd.equations.base import Equation


class NamedClosure(NamedForcing):
    """A closure that is a fixed function of its parameters. It suits any grid, and favours no place or direction."""

    depends_on_state = True

    @property
    def is_closure(self) -> bool:
        return True

    def resampled(self, origin: Any) -> Forcing:
        return self

    def require_fit(self, equation: Equation) -> None:
        """Raise unless the parameters are valid, and the model is defined for `equation`."""


class KernelClosure(NamedClosure):
    """A closure that adds to L and to the polynomial term, so that whole runs stay inside the CPU kernel.

    A subclass is a dataclass of its parameters, and defines `linear`, `polynomial` or both.

    Attributes:
        padded: False forms all of the equation's products without padding.
    """

    padded = True

    def linear(self, equation: Equation) -> Tensor | None:
        """The symbol that it adds to L of every field of `equation`: (*modes), or (*batch, 1, *modes)."""
        return None

    def polynomial(self, equation: Equation) -> PolynomialTerm | None:
        """What it adds to N of `equation`."""
        return None

    def require_fit(self, equation: Equation) -> None:
        self.linear(equation)

    def joined(self, equation: Equation, term: PolynomialTerm) -> PolynomialTerm:
        """The polynomial `term` of `equation`, as this closure changes it."""
        own = self.polynomial(equation)
        if own is not None:
            term = term + own
        return term if self.padded else replace(term, padded=False)

    def spectrum(self, equation: Any, time: float, state: Tensor) -> Tensor:
        symbol = self.linear(equation)
        total = torch.zeros_like(state) if symbol is None else symbol.to(state) * state
        own = self.polynomial(equation)
        if own is not None:
            total = total + own.in_torch(state)(state)
        if not self.padded:
            exact = equation.unclosed().polynomial_term()
            total = total + replace(exact, padded=False).in_torch(state)(state) - exact.in_torch(state)(state)
        return total


@dataclass(eq=False)
class OnSpectra(Forcing):
    """A closure that a function or an `nn.Module` computes from the spectra, which saves two transforms.

    Args:
        function: Maps complex spectra (batch, field, *modes), in the order of `Grid`, to their tendency in the same
            shape. A network gets them in the precision of its weights.
    """

    function: Callable[[Tensor], Tensor]
    depends_on_state = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"OnSpectra needs a function or a module; got {type(self.function).__name__}")

    def spectrum(self, equation: Any, time: float, state: Tensor) -> Tensor:
        given = flat_batch(equation, state)
        given = given.to(in_precision_of(self.function, given.real.new_empty(0)).dtype.to_complex())
        value = self.function(given)
        if value.shape != given.shape or not value.is_complex():
            raise InputError(
                f"the closure must return spectra like its input {tuple(given.shape)}; got {value.dtype} of shape "
                f"{tuple(value.shape)}"
            )
        return equation.constrained(value.reshape(state.shape))

    def snapshot(self) -> Forcing | None:
        return frozen_copy(self, [self.function]) if isinstance(self.function, torch.nn.Module) else None


def as_closures(closure: Any) -> list[Forcing]:
    """The parts of a `closure` that is None, a model, a function or module of the fields, or a list of these."""
    if closure is None:
        return []
    if isinstance(closure, list | tuple):
        return [part for item in closure for part in as_closures(item)]
    if isinstance(closure, type):
        raise InputError(f"a closure must be an object and not its class; write {closure.__name__}(...)")
    if isinstance(closure, Forcing) and not closure.is_closure:
        raise InputError(f"{type(closure).__name__} is no closure; give it as `forcing`")
    if not isinstance(closure, Forcing) and not callable(closure):
        raise InputError(f"a closure must be a model from `closures`, a module or a function; got {closure!r}")
    return [closure if isinstance(closure, Forcing) else Closure(closure)]

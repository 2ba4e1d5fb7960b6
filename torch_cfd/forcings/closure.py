"""A source that is a function of the fields."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.forcings.base import Forced, Forcing, flat_batch, frozen_copy, in_precision_of


@dataclass(eq=False)
class Closure(Forcing):
    """A source that a function or an `nn.Module` computes from the fields.

    Args:
        function: Maps the fields (batch, *field_shape) to a source of the same shape.
        degree: Evaluates it on a finer grid, on which a polynomial of this degree has no aliasing. With 1 it sees
            the equation's own grid.
        dtype: The precision in which it gets the fields. By default a network gets that of its weights, and a
            function that of the state.
    """

    function: Callable[[Tensor], Tensor]
    degree: int = 1
    dtype: torch.dtype | None = None
    depends_on_state = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"a Closure needs a function or a module; got {type(self.function).__name__}")

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        axis = -equation.grid.ndim - 1

        def source(fields: Tensor) -> Tensor:
            given = self.as_given(fields.squeeze(axis))
            value = self.value_of(given)
            return value if given.ndim == fields.ndim else value.unsqueeze(axis)

        spectrum = equation.grid.pointwise(source, flat_batch(equation, state), self.degree)
        return equation.constrained(spectrum if spectrum.shape == state.shape else spectrum.reshape(state.shape))

    def as_given(self, fields: Tensor) -> Tensor:
        """The `fields` in the precision in which the function gets them."""
        return in_precision_of(self.function, fields) if self.dtype is None else fields.to(self.dtype)

    def value_of(self, fields: Tensor) -> Tensor:
        """The source for `fields` (batch, *field_shape)."""
        value = self.function(fields)
        if value.shape != fields.shape:
            raise InputError(f"the closure returned the shape {tuple(value.shape)} for {tuple(fields.shape)}")
        return value

    def snapshot(self) -> Forcing | None:
        return frozen_copy(self, [self.function]) if isinstance(self.function, torch.nn.Module) else None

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
            given = fields.squeeze(axis)
            given = in_precision_of(self.function, given) if self.dtype is None else given.to(self.dtype)
            value = self.function(given)
            if value.shape != given.shape:
                raise InputError(f"the closure returned the shape {tuple(value.shape)} for {tuple(given.shape)}")
            return value if given.ndim == fields.ndim else value.unsqueeze(axis)

        spectrum = equation.grid.pointwise(source, flat_batch(equation, state), self.degree)
        return equation.constrained(spectrum if spectrum.shape == state.shape else spectrum.reshape(state.shape))

    def snapshot(self) -> Forcing | None:
        return frozen_copy(self, [self.function]) if isinstance(self.function, torch.nn.Module) else None

"""A polynomial term alone, for steps in plain torch that call it at every stage."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_cfd.backends.cpu.launch import Kernel
from torch_cfd.backends.cpu.march import UNFORCED, march
from torch_cfd.backends.cpu.run import Run
from torch_cfd.derivatives import has_tangent, is_first_order, plain_gradients, records_graph
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.stepping.tableau import ONE, Pattern, Tableau

_EVALUATION: Pattern = (((ONE,),), ((), (ONE,)))
"""The table of a step that returns its only stage, N(u)."""


class Evaluator:
    """`term` as a function of states (sample, field, *modes) `like` this one, which `supports` must allow."""

    def __init__(self, term: PolynomialTerm, like: Tensor) -> None:
        zero = torch.zeros((), dtype=like.dtype.to_real(), device="cpu")
        self.run = Run(term, Tableau(_EVALUATION, zero.expand(1, 1, 1, *term.grid.spectral_shape)), 1, 1, zero.itemsize)
        self.multiplicity = term.grid.multiplicity().to(zero.dtype)

    def __call__(self, state: Tensor) -> Tensor:
        """N(`state`)."""
        run = self.run
        if run.term.tracked or has_tangent(state):
            return march(run.term, run.tableau, state, UNFORCED, 1, 1).squeeze(1)
        return _Evaluation.apply(self, state) if records_graph(state) else self.values(state)

    def values(self, state: Tensor, record: Tensor | None = None) -> Tensor:
        """N(`state`) without derivatives. A `record` receives the packed state."""
        return self._kernel(state, 1, 1, {"record": record}).squeeze(1)

    def prepared(self, like: Tensor, is_adjoint: bool) -> Callable[[Tensor, Tensor | None], Tensor]:
        """`values` for contiguous states `like` this one, or if it `is_adjoint`, N′ᵀ at the state in a record."""
        shape = like.shape
        name = "base" if is_adjoint else "record"
        call = self.run.kernel(is_adjoint).prepared(len(like), 1, 1, {name: self.run.tape(like, 1, 1)})

        def evaluate(state: Tensor, record: Tensor | None) -> Tensor:
            result = like.new_empty(shape)
            call(state, result, **{name: record})
            return result

        return evaluate

    @cached_property
    def _kernel(self) -> Kernel:
        return self.run.kernel()


class _Evaluation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, evaluator: Evaluator, state: Tensor) -> Tensor:
        ctx.evaluator = evaluator
        base = evaluator.run.tape(state, 1, 1)
        values = evaluator.values(state, base)
        ctx.save_for_backward(state, base)
        return values

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor | None]:
        evaluator = ctx.evaluator
        state, base = ctx.saved_tensors
        if not is_first_order(cotangent):
            return None, plain_gradients(evaluator.run.term.in_torch(state), [state], [True], cotangent)[0]
        # The adjoint is that of the L² product of fields, in which a stored mode may count twice.
        weights = evaluator.multiplicity
        return None, evaluator.run.backward(cotangent / weights, base=base.contiguous()) * weights

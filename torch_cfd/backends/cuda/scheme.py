"""The work that graphs capture: a step, and a step back. Each changes its arguments in place."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_cfd.backends.cuda import fused
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.forcings.forms import Feedback
from torch_cfd.stepping.tableau import Pattern, Tableau, mirrored


class Inputs(NamedTuple):
    """All that a step reads: as in `Tableau.march`, and the rates of a `Feedback`."""

    state: Tensor
    weights: Tensor
    forcing: Tensor | None
    rates: Tensor | None

    def at(self, step: int) -> "Inputs":
        """With the forcing of one `step`."""
        return self._replace(forcing=self.forcing[:, step : step + 1]) if self.is_unsteady else self  # type: ignore[index]

    @property
    def is_unsteady(self) -> bool:
        """Whether the forcing differs by step."""
        return self.forcing is not None and self.forcing.shape[1] > 1


@dataclass(frozen=True)
class Scheme:
    """What is the same in all steps of a run. Its methods take the members of `Inputs` by their names.

    Attributes:
        term: The polynomial part of N.
        like: A state with the type and device to serve.
        feedback: Another part, whose rates are an input.
        pattern: That of the `Tableau`.
        coupled: Whether its weights are matrices.
    """

    term: PolynomialTerm
    like: Tensor
    feedback: Feedback | None
    pattern: Pattern
    coupled: bool

    @cached_property
    def is_fused(self) -> bool:
        """Whether steps run in our kernels, and not in plain torch."""
        return fused.fuses(self.term, self.like.device)

    def march(self, steps: int, state: Tensor, weights: Tensor, forcing: Tensor | None, rates: Tensor | None) -> Tensor:
        """The state after `steps`, in plain torch."""
        feedback = self._feedback_at(rates)

        def nonlinear(stage_input: Tensor, *_: int) -> Tensor:
            term = self._in_torch(stage_input)
            return term if feedback is None else term + feedback.source(stage_input.flatten(1)).view_as(term)

        return Tableau(self.pattern, weights, self.coupled).march(nonlinear, state, forcing, steps, steps)[:, 0]

    def step(
        self, state: Tensor, weights: Tensor, forcing: Tensor | None, rates: Tensor | None, record: Tensor | None = None
    ) -> None:
        """Advance the `state`. If the scheme `is_fused`, a `record` (stage, *state.shape) gets each stage's input."""
        if self.is_fused:
            self._fused(Tableau(self.pattern, weights, self.coupled), state, forcing, self._feedback_at(rates), record)
        else:
            state.copy_(self.march(1, state, weights, forcing, rates))

    def fused_step_back(self, cotangent: Tensor, adjoint_weights: Tensor, record: Tensor) -> None:
        """Take a `cotangent` in the L² product of fields back through the step that left this `record`."""
        self._fused_adjoint(Tableau(mirrored(self.pattern), adjoint_weights, self.coupled), cotangent, base=record)

    def adjoint_weights(self, weights: Tensor) -> Tensor:
        """The conjugate transposes of the `weights`."""
        if self.coupled:
            fields = self.term.wiring.fields
            weights = weights.unflatten(2, (fields, fields)).transpose(2, 3).flatten(2, 3)
        return weights.conj_physical()

    def step_back(self, *buffers: Any) -> None:
        """Take the cotangent, which follows the `Inputs`, back through a step. The sums after it get the others."""
        count = len(Inputs._fields)
        cotangent, *sums = buffers[count:]
        totals = [cotangent, *sums]
        with torch.enable_grad():
            pairs = zip(buffers, totals)
            inputs = [given if total is None else given.detach().requires_grad_() for given, total in pairs]
            varied = [given for given, total in zip(inputs, totals) if total is not None]
            earlier, *gradients = torch.autograd.grad(self.march(1, *inputs), varied, cotangent)
        for total, gradient in zip((total for total in sums if total is not None), gradients):
            total.add_(gradient)
        cotangent.copy_(earlier)

    def _feedback_at(self, rates: Tensor | None) -> Feedback | None:
        return None if self.feedback is None or rates is None else self.feedback._replace(rates=rates)

    @cached_property
    def _in_torch(self) -> Callable[[Tensor], Tensor]:
        return self.term.in_torch(self.like)

    @cached_property
    def _fused(self) -> fused.FusedStep:
        return fused.FusedStep(self.term, self.term.wiring, self.like)

    @cached_property
    def _fused_adjoint(self) -> fused.FusedStep:
        return fused.FusedStep(self.term, self.term.wiring.adjoint, self.like)

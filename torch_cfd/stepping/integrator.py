"""Fixed steps of one equation, on the fastest path that serves the tensors at hand."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from torch_cfd.backends import cpu
from torch_cfd.backends.cuda import StepGraphs
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import Forcing, as_forcings, total_source
from torch_cfd.stepping.steppers import Tableau, stepper_named

STEPS_PER_CHECKPOINT = 32
"""A backward pass keeps one state for this many steps, and recomputes the rest."""
MODE_STEPS_PER_CALL = 30_000_000
"""About a second of compiled code, which cannot be interrupted."""
TABLEAU_CACHE_BYTES = 256 * 1024**2

Array = TypeVar("Array", Tensor, np.ndarray)
Samples = Sequence[int] | None
"""Which of the integrator's samples the rows of a state are. None means all, or that it does not matter."""


class Integrator:
    """Steps spectra (sample, field, *modes) like `example`, whose leading dimensions are the batch.

    It reads the equation's parameters once, so build a new one after they change.
    `compiled=False` keeps to plain torch operations.
    """

    def __init__(self, equation: Equation, example: Tensor, stepper: str = "etdrk4", compiled: bool = True) -> None:
        self.equation, self.stepper, self.compiled = equation, stepper_named(stepper), compiled
        self.stepper_name, self._example = stepper, example
        self._batch_shape = example.shape[: -equation.grid.ndim - 1]
        linear = equation.linear()
        modes = np.broadcast_shapes(linear.shape, (1, *equation.grid.spectral_shape))
        self.linear = self._per_sample(linear.expand(modes), "a parameter")
        forcings = as_forcings(equation.forcing)
        self._closures = [f for f in forcings if f.depends_on_state]
        self._timed = [f for f in forcings if f.depends_on_time and not f.depends_on_state]
        steady = [f for f in forcings if not (f.depends_on_time or f.depends_on_state)]
        self._steady = self._source(steady, 0.0) if steady else None
        self.autonomous = not any(f.depends_on_time for f in forcings)
        self.has_closure = bool(self._closures)
        self._tableaus: dict[tuple[float, Samples], Tableau] = {}
        self._tracked_steps = 0

    def advance(
        self, state: Tensor, time: float, dt: float, steps: int, every: int | None = None, samples: Samples = None
    ) -> Tensor:
        """Take `steps` steps, and return every `every`-th state (by default the last) along a new axis 1."""
        every, tableau = every or steps, self._tableau(dt, samples)
        steady = None if self._steady is None else rows(self._steady, samples)
        tracked = torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in (state, tableau.weights, steady)
        )
        simple = not (tracked or self._timed or self._closures)
        longest = max(1, MODE_STEPS_PER_CALL // state.numel()) if simple else STEPS_PER_CHECKPOINT
        frames, done = [], 0
        while done < steps:
            whole_frames = simple and every <= longest
            count = min(steps - done, longest // every * every) if whole_frames else min(longest, every - done % every)
            arguments = (state, tableau, steady, time + done * dt, dt, count, every if whole_frames else count, samples)
            block = self._checkpointed(state, count)(*arguments)
            state, done = block[:, -1], done + count
            if done % every == 0:
                frames.append(block)
        return frames[0] if len(frames) == 1 else torch.cat(frames, 1)

    def _quadratic(self, state: Tensor) -> Tensor:
        if self.compiled and cpu.supports(state):
            return cpu.evaluate(self.equation.quadratic, state)
        return self._plain_quadratic(state)

    def _run(
        self,
        state: Tensor,
        tableau: Tableau,
        steady: Tensor | None,
        time: float,
        dt: float,
        steps: int,
        every: int,
        samples: Samples,
    ) -> Tensor:
        def stage_time(step: int, stage: int) -> float:
            return time + (step + self.stepper.nodes[stage]) * dt

        forcing = None if steady is None else steady[:, None, None]
        if self._timed:
            times = [stage_time(step, stage) for step in range(steps) for stage in range(tableau.stages)]
            sources = {t: rows(self._source(self._timed, t), samples) for t in dict.fromkeys(times)}
            timed = torch.stack([sources[t] for t in times], 1).unflatten(1, (steps, -1))
            forcing = timed if forcing is None else timed + forcing
        if self.compiled and not self._closures and cpu.supports(state, tableau.weights, forcing):
            return cpu.march(self.equation.quadratic, tableau, state, forcing, steps, every)

        if (
            self.compiled
            and state.is_cuda
            and not (self._timed or self._closures)
            and _is_plain(state, tableau.weights, forcing)
        ):
            return self._graphs.march(tableau, state, forcing, steps, every)

        def nonlinear(u: Tensor, step: int, stage: int) -> Tensor:
            if not self._closures:
                return self._quadratic(u)
            return self._quadratic(u) + total_source(self._closures, self.equation, stage_time(step, stage), u)

        return tableau.march(nonlinear, state, forcing, steps, every)

    def _checkpointed(self, state: Tensor, steps: int) -> Callable[..., Tensor]:
        """`_run`, recomputed in the backward pass once the graph is long, unless the kernel does so itself."""
        if not (state.requires_grad and torch.is_grad_enabled()):
            return self._run
        self._tracked_steps += steps
        in_kernel = self.compiled and state.device.type == "cpu" and not (self._timed or self._closures)
        if in_kernel or _is_transformed() or self._tracked_steps <= 2 * STEPS_PER_CHECKPOINT:
            return self._run
        return lambda *arguments: torch.utils.checkpoint.checkpoint(self._run, *arguments, use_reentrant=False)

    @cached_property
    def _graphs(self) -> StepGraphs:
        return StepGraphs(self._plain_quadratic)

    @cached_property
    def _plain_quadratic(self) -> Callable[[Tensor], Tensor]:
        return self.equation.quadratic.in_torch(self._example)

    def _tableau(self, dt: float, samples: Samples) -> Tableau:
        key = (dt, tuple(samples) if samples is not None and len(self.linear) > 1 else None)
        tableau = self._tableaus.pop(key, None)
        if tableau is None:
            # A table first needed by a trial step under no_grad must still carry the parameters' gradients.
            with torch.set_grad_enabled(self.linear.requires_grad):
                tableau = self.stepper.tableau(rows(self.linear, samples), dt, self._example)
        self._tableaus[key] = tableau
        if len(self._tableaus) > max(2, TABLEAU_CACHE_BYTES // (2 * tableau.weights.nbytes)):
            del self._tableaus[next(iter(self._tableaus))]
        return tableau

    def _source(self, forcings: Sequence[Forcing], time: float) -> Tensor:
        source = total_source(forcings, self.equation, time, self._example)
        if not source.is_cuda and not torch.view_as_real(source).sum().isfinite():
            raise InputError(f"the forcing holds NaN or infinite values at t = {time:.6g}")
        return self._per_sample(source, "the forcing")

    def _per_sample(self, array: Tensor, name: str) -> Tensor:
        """Flatten the leading dimensions of (..., field, *modes) to the samples, or to 1 if all share it."""
        split = array.ndim - self.equation.grid.ndim - 1
        leading, trailing = array.shape[:split], array.shape[split:]
        if math.prod(leading) == 1:
            return array.reshape(1, *trailing)
        if len(leading) > len(self._batch_shape) or any(
            n not in (1, m) for n, m in zip(leading[::-1], self._batch_shape[::-1])
        ):
            raise InputError(
                f"{name} has values for a batch of {tuple(leading)}, but the batch is {tuple(self._batch_shape)}"
            )
        return array.expand(*self._batch_shape, *trailing).reshape(-1, *trailing)


def _is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def _is_plain(*tensors: Tensor | None) -> bool:
    """Whether no derivative of any kind is being taken."""
    return not (
        _is_transformed() or (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors))
    )


def rows(array: Array, samples: Samples) -> Array:
    """The rows of a per-sample array that belong to `samples`. A shared array has one row."""
    return array if samples is None or len(array) == 1 else array[list(samples)]


def quadratic_tendency(equation: Equation, state: Tensor) -> Tensor:
    """N(state) for states with any leading dimensions."""
    flat = state.reshape(-1, *state.shape[-equation.grid.ndim - 1 :])
    term = equation.quadratic
    return (cpu.evaluate(term, flat) if cpu.supports(flat) else term.in_torch(flat)(flat)).view(state.shape)

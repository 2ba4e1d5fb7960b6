"""A short call of `solve` that a loop repeats on a GPU, as one graph from field to field.

Its launches, and the waits for its checks, would otherwise take several times as long as its steps.
"""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_cfd.backends.cuda.capture import Graph
from torch_cfd.derivatives import records_graph
from torch_cfd.equations.base import Equation
from torch_cfd.forcings.base import flat_batch
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.reuse import integrator_for, is_built_in
from torch_cfd.stepping.schedule import Times, round_off, steps_within
from torch_cfd.stepping.short import is_calm, is_usual, power_weights, short_duration, tail_powers

MOST_STEPS = 16
"""More outweigh the rest of a call."""
LARGEST_BYTES = 32 * 1024**2
"""Of the field. The graph keeps the memory of a whole call."""


@dataclass
class _Call:
    """A call that has been made once. Its `graph` is captured when it comes again."""

    key: tuple
    duration: float
    steps: int
    integrator: Integrator
    state: Tensor
    graph: Graph | None = None


class _Last(threading.local):
    call: _Call | None = None


_last = _Last()


def note_call(integrator: Integrator, field: Tensor, state: Tensor, times: Times, dt: Any, t0: float) -> None:
    """Remember a call that `short_run` has served, from its `field` and `state`, in case the next is the same."""
    duration = short_duration(times, t0)
    equation = integrator.equation
    _last.call = None
    if duration is None or not isinstance(dt, float) or field.nbytes > LARGEST_BYTES or not is_built_in(equation):
        return
    steps = steps_within(duration, dt)
    if steps <= MOST_STEPS and integrator.steps_in_place(state):
        _last.call = _Call(_key(equation, field, dt, integrator.stepper_name), duration, steps, integrator, state)


def repeated_call(equation: Equation, field: Tensor, times: Times, dt: Any, stepper: str, t0: float) -> Tensor | None:
    """What `solve` gives for these arguments, if they repeat the last call and the checks find nothing. Else None."""
    call = _last.call
    if call is None or not isinstance(dt, float) or call.key != _key(equation, field, dt, stepper):
        return None
    duration = short_duration(times, t0)
    if duration is None or abs(duration - call.duration) > round_off(t0, t0 + duration) or records_graph(field):
        return None
    if integrator_for(equation, call.state, stepper, compiled=True) is not call.integrator:
        return None
    with torch.cuda.device(field.device):
        call.graph = call.graph or _captured(call, field)
        call.graph.load([field])
        call.graph.replay()
    result, powers = call.graph.result
    own: Tensor = result.clone()
    before, after = powers.tolist()
    return own if is_usual(before) and all(map(is_calm, before, after)) else None


def _key(equation: Equation, field: Tensor, dt: float, stepper: str) -> tuple:
    return id(equation), field.shape, field.dtype, field.device, dt, stepper


def _captured(call: _Call, example: Tensor) -> Graph:
    integrator = call.integrator
    equation = integrator.equation
    batch_shape = integrator.sources.batch_shape
    step = integrator.step_in_place(call.duration / call.steps)
    weights = power_weights(integrator, call.state)
    assert weights is not None  # or `short_run` would not have served the call

    def whole_call(field: Tensor) -> tuple[Tensor, Tensor]:
        state = flat_batch(equation, equation.to_state(field)).contiguous()
        before = tail_powers(state, weights)
        for _ in range(call.steps):
            step(state)
        frames = state.view(*batch_shape, 1, *state.shape[1:])
        return equation.to_field(frames), torch.stack([before, tail_powers(state, weights)])

    return Graph(whole_call, [example])

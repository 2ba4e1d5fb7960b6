"""A short call of `solve` that a loop repeats, as one prepared function from field to field. On a GPU it is a graph.

Choosing its path, or launching its kernels and waiting for its checks, would otherwise outweigh its steps.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from torch_cfd.backends.cpu.planes import plane_transforms
from torch_cfd.backends.cuda.capture import Graph
from torch_cfd.derivatives import records_graph
from torch_cfd.equations.base import Equation
from torch_cfd.forcings.base import flat_batch
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.reuse import is_built_in, is_current
from torch_cfd.stepping.schedule import Times, round_off, steps_within
from torch_cfd.stepping.short import as_numbers, is_calm, is_usual, power_weights, short_duration, tail_powers

MOST_STEPS = 16
"""More outweigh the rest of a call."""
LARGEST_BYTES = 32 * 1024**2
"""Of the field. The graph keeps the memory of a whole call."""
DURATIONS_KEPT = 4
"""As a loop's time advances, its equal intervals round to a few neighbouring numbers."""

WholeCall = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a field to the result of `solve`, and to the `tail_powers` of its first state and then of its last."""


@dataclass
class _Call:
    """A call that has been made once. It is `prepared` when it comes again, for each duration that it then has."""

    key: tuple
    duration: float
    steps: int
    integrator: Integrator
    state: Tensor
    prepared: LRUCache[float, WholeCall]


class _Last(threading.local):
    """The last call on each device."""

    def __init__(self) -> None:
        self.calls: dict[torch.device, _Call] = {}


_last = _Last()


def note_call(integrator: Integrator, field: Tensor, state: Tensor, times: Times, dt: Any, t0: float) -> None:
    """Remember a call that `short_run` has served, from its `field` and `state`, in case the next is the same."""
    duration = short_duration(times, t0)
    equation = integrator.equation
    _last.calls.pop(field.device, None)
    is_usual_field = (field.is_cuda or type(field) is Tensor) and field.nbytes <= LARGEST_BYTES
    if duration is None or not isinstance(dt, float) or not is_usual_field or not is_built_in(equation):
        return
    steps = steps_within(duration, dt)
    if steps <= MOST_STEPS and integrator.steps_in_place(state):
        key = _key(equation, field, dt, integrator.stepper_name)
        _last.calls[field.device] = _Call(key, duration, steps, integrator, state.detach(), LRUCache(DURATIONS_KEPT))


def repeated_call(equation: Equation, field: Tensor, times: Times, dt: Any, stepper: str, t0: float) -> Tensor | None:
    """What `solve` gives for these arguments, if they repeat the last call and the checks find nothing. Else None."""
    call = _last.calls.get(field.device)
    if call is None or not isinstance(dt, float) or call.key != _key(equation, field, dt, stepper):
        return None
    duration = short_duration(times, t0)
    if duration is None or abs(duration - call.duration) > round_off(t0, t0 + duration) or records_graph(field):
        return None
    if steps_within(duration, dt) != call.steps or not is_current(call.integrator, call.state):
        return None
    if field.is_cuda:  # another capture would cost too much. A CPU gives the bits of a first call.
        duration = call.duration
    whole_call = call.prepared.get(duration)
    if whole_call is None:
        whole_call = _whole_call(call, duration)
        if field.is_cuda:
            whole_call = _captured(whole_call, field)
        call.prepared[duration] = whole_call
    result, powers = whole_call(field)
    listed = powers.tolist()
    before = listed[: len(listed) // 2]
    after = listed[len(listed) // 2 :]
    if is_usual(before) and all(map(is_calm, before, after)):
        return result
    del _last.calls[field.device]
    return None


def _key(equation: Equation, field: Tensor, dt: float, stepper: str) -> tuple:
    return id(equation), type(field), field.shape, field.dtype, dt, stepper, torch.get_num_threads()


def _whole_call(call: _Call, duration: float) -> WholeCall:
    integrator = call.integrator
    equation = integrator.equation
    like = flat_batch(equation, call.state)
    take_steps = integrator.in_place(like, duration / call.steps, call.steps)
    weights = power_weights(integrator, call.state)
    assert weights is not None  # or `short_run` would not have served the call
    both = like.new_empty((2, *like.shape))
    numbers = as_numbers(both.flatten(0, 1))
    starts = both.view(2, *call.state.shape)
    state = both[1]
    frames = state.view(*integrator.sources.batch_shape, 1, *like.shape[1:])
    to_state, to_field = _transforms(equation, call.state)

    def whole_call(field: Tensor) -> tuple[Tensor, Tensor]:
        starts.copy_(to_state(field))
        take_steps(state)
        return to_field(frames), tail_powers(numbers, weights)

    return whole_call


def _transforms(equation: Equation, like: Tensor) -> tuple[Callable[[Tensor], Tensor], ...]:
    """`to_state` for states `like` this one, and `to_field` for one frame of them. Compiled ones are prepared."""
    grid = equation.grid
    planes = plane_transforms(grid, like) if like.is_cpu else None
    if planes is None:
        return equation.to_state, equation.to_field
    forward, inverse = planes
    to_modes = forward.prepared(like.shape)
    to_field = inverse.prepared((*like.shape[: -grid.ndim - 1], 1, *equation.field_shape))
    return lambda field: equation.constrained(to_modes(field.resolve_neg().contiguous())), to_field


def _captured(whole_call: WholeCall, example: Tensor) -> WholeCall:
    with torch.cuda.device(example.device):
        graph = Graph(whole_call, [example])

    def replayed(field: Tensor) -> tuple[Tensor, Tensor]:
        with torch.cuda.device(field.device):
            graph.load([field])
            graph.replay()
        result, powers = graph.result
        return result.clone(), powers

    return replayed

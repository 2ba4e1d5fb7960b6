"""The sweep δ_i = Φ′ δ_{i−1} − defect_i, which gives a Gauss–Newton step and an estimate of the error."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from finetune.bridge import Bridge, probed_intervals
from finetune.smaller import smallest_grid
from torch_cfd.grid import Grid, rms
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.precision import fits_single_precision
from torch_cfd.stepping.schedule import steps_within

MOST_GROWTH = 1e15
"""Of δ over the largest defect. Rounding has then reached the size of the flow."""
FLOW_TAIL = 1e-3
"""The most that a smaller grid may lack of the flow itself, whose errors add up in δ's rate of growth."""


@torch.no_grad()
def corrections(bridge: Bridge, frames: Tensor, defects: Tensor, tail: float, halfway: bool) -> Tensor:
    """δ for several kinds of defects, which share one sweep.

    Args:
        bridge: The solver.
        frames: Where to linearise, (time, field, *modes).
        defects: (kind, time, field, *modes). The result has their shape.
        tail: A smaller grid serves if the defects and δ have at most this share near and beyond its limit.
        halfway: Whether to take Φ′ at the frames plus half of the first kind's δ. The error of that δ is then of
            third order, and not of second.
    """
    grid = _sweeping_grid(bridge, frames, defects, tail)
    if grid != bridge.grid:
        inside = grid.retain(defects)
        swept = _swept(bridge, grid, grid.retain(frames), inside, halfway)
        if grid.tail(swept).max() <= tail:
            return bridge.grid.retain(swept + inside) - defects  # the modes beyond are not carried on
    return _swept(bridge, bridge.grid, frames, defects, halfway)


def _sweeping_grid(bridge: Bridge, frames: Tensor, defects: Tensor, tail: float) -> Grid:
    integrator = bridge.integrator
    if integrator.sources.batch_shape or integrator.decay_rates.min() < 0:  # a mode that L amplifies may lie beyond
        return bridge.grid
    for_flow = smallest_grid(bridge.flow, frames[probed_intervals(len(frames))], min(tail, FLOW_TAIL))
    if for_flow == bridge.grid:
        return for_flow
    for_defects = smallest_grid(bridge.flow, defects.flatten(0, 1), tail)
    return max(for_flow, for_defects, key=lambda grid: math.prod(grid.shape))


def _swept(bridge: Bridge, grid: Grid, frames: Tensor, defects: Tensor, halfway: bool) -> Tensor:
    """`corrections` for `frames` and `defects` with the modes of `grid`."""
    kinds = len(defects)
    integrator = _tangent_integrator(bridge, grid)
    dtype = integrator.sources.example.dtype
    tiny = torch.finfo(frames.dtype).tiny
    flow_size = max(rms(frames).max().item(), tiny)
    # In units of its largest defect, δ fits single precision wherever the flow does.
    units = rms(defects.flatten(0, 1)).view(kinds, -1).amax(1).div(flow_size).clamp(min=tiny)
    limits = (flow_size * units.reciprocal().clamp(1, MOST_GROWTH)).tolist()
    shift = min(units[0].item(), 1.0) / 2
    units = units.view(kinds, *[1] * frames.ndim)
    scaled = (defects / -units).transpose(0, 1).to(dtype, memory_format=torch.contiguous_format)
    deltas = scaled.unbind()
    states = frames.to(dtype).expand(kinds, *frames.shape).unbind(1)

    @lru_cache(1)
    def tangent_over(interval: float) -> Callable[[Tensor, Tensor, float], Tensor]:
        steps = steps_within(interval, bridge.tangent_dt)
        return integrator.tangent_steps(deltas[0], interval / steps, steps, [bridge.sample] * kinds)

    for index, time in enumerate(bridge.times[1:-1].tolist()):
        delta = deltas[index]
        state = states[index].add(delta[0], alpha=shift) if halfway else states[index]
        tangent = tangent_over(bridge.intervals[index + 1])(state, delta, time)
        _hold(deltas[index + 1].add_(tangent), limits)
    return scaled.transpose(0, 1).to(defects) * units


def _hold(deltas: Tensor, limits: list[float]) -> None:
    """Far from the solution, hold each kind of δ to its limit, which is about the size of the flow."""
    numbers = torch.view_as_real(deltas)
    if torch.linalg.vector_norm(numbers).item() <= min(limits):
        return
    for own, limit in zip(numbers, limits):
        size = torch.linalg.vector_norm(own, dtype=torch.float64).item()
        if size > limit:
            own.mul_(limit / size)


def _tangent_integrator(bridge: Bridge, grid: Grid) -> Integrator:
    """On `grid`, and in single precision where that is safe, since Φ′ needs only a few digits."""
    integrator = bridge.integrator
    is_lone = not integrator.sources.batch_shape and not integrator.has_closure
    fits = is_lone and fits_single_precision(integrator, bridge.initial[None], bridge.times[0], bridge.times[-1])
    return integrator.relative(grid, torch.complex64 if fits else None)

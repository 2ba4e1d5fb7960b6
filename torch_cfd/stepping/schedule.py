"""Output times, and marching through them with a step that the caller fixes."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.stability import Stability, norms

MAX_STEPS = 10**10
BLOCK_MODES = 2**21
"""Frames are handed over once they hold about this many modes, which bounds temporary memory."""
STEPS_PER_CHECK = 512
"""On the CPU, a blow-up is noticed within this many steps."""

Times = Sequence[float] | np.ndarray | Tensor


class Span(NamedTuple):
    """`count` equal intervals, which end at the output frames from `first_frame` on."""

    start: float
    interval: float
    count: int  # type: ignore[assignment]
    first_frame: int


class Block(NamedTuple):
    """Consecutive frames (sample, frame, field, *modes) of some samples, or of all if `samples` is None."""

    samples: list[int] | None
    first_frame: int
    frames: Tensor


def checked_times(times: Times, start: float = -math.inf) -> np.ndarray:
    values = np.array(times.tolist() if isinstance(times, Tensor) else times, dtype=float)
    if values.ndim != 1 or not values.size or not np.isfinite(values).all():
        raise InputError("times must be a list of one or more finite numbers")
    if (backwards := np.flatnonzero(np.diff(values) <= 0)).size:
        raise InputError(f"times must increase, but {values[backwards[0] + 1]:g} follows {values[backwards[0]]:g}")
    if not values[0] >= start:
        raise InputError(f"times must not lie before t0 = {start:g}; got {values[0]:g}")
    return values


def spans(start: float, times: np.ndarray) -> list[Span]:
    """Group the intervals that differ by round-off only, so that they share one table of weights."""
    edges = [start, *times.tolist()]
    round_off = 4 * np.spacing(max(abs(start), abs(edges[-1])))
    result, first = [], int(edges[1] == start)
    for last in range(first + 1, len(edges)):
        interval = edges[first + 1] - edges[first]
        if last + 1 == len(edges) or abs(edges[last + 1] - edges[last] - interval) > round_off:
            result.append(Span(edges[first], (edges[last] - edges[first]) / (last - first), last - first, first))
            first = last
    return result


def steps_within(interval: float, dt: float) -> int:
    """The fewest equal steps of at most `dt`, up to round-off."""
    if not dt > 0:
        raise InputError(f"dt must be positive; got {dt}")
    if interval / dt > MAX_STEPS:
        raise InputError(f"an interval of {interval:g} needs more than {MAX_STEPS:.0e} steps of {dt:.3g}")
    return max(1, math.ceil(interval / dt * (1 - 1e-9)))


def frames_per_block(state: Tensor) -> int:
    return max(1, BLOCK_MODES // state.numel())


def fixed_steps(integrator: Integrator, state: Tensor, schedule: Sequence[Span], dt: float) -> Iterator[Block]:
    initial_size = norms(state)
    for span in schedule:
        every = steps_within(span.interval, dt)
        step, done, total = span.interval / every, 0, span.count * every
        checked, checked_state = 0, state
        while done < total:
            longest = total if state.is_cuda else STEPS_PER_CHECK
            if every <= longest:
                count = min(total - done, every * min(longest // every, frames_per_block(state)))
            else:
                count = min(longest, every - done % every)
            frames = integrator.advance(state, span.start + done * step, step, count, min(every, count))
            state, done = frames[:, -1], done + count
            if done == total or not state.is_cuda:  # a check makes the host wait for the GPU
                _require_bounded(
                    integrator, checked_state, state, initial_size, span.start + checked * step, step, done - checked
                )
                checked, checked_state = done, state
            if done % every == 0:
                yield Block(None, span.first_frame + done // every - frames.shape[1], frames)


def _require_bounded(
    integrator: Integrator, before: Tensor, after: Tensor, initial_size: np.ndarray, time: float, dt: float, steps: int
) -> None:
    """A sample has blown up if it is not finite, or has grown and is far beyond the stability limit."""
    stability = Stability(integrator)

    def blown_up(state: Tensor, samples: list[int]) -> np.ndarray:
        grown = ~(norms(state) <= 4 * initial_size[samples])
        return grown & ~(dt < 10 * stability.largest_step(state, samples)) if grown.any() else grown

    for sample in np.flatnonzero(blown_up(after, list(range(len(after))))).tolist():
        state = before[sample : sample + 1].detach()
        for step in range(steps):
            state = integrator.advance(state, time + step * dt, dt, 1, samples=[sample])[:, 0].detach()
            if blown_up(state, [sample]).any():
                break
        raise stability.blow_up(sample, time + (step + 1) * dt, before[sample], dt)

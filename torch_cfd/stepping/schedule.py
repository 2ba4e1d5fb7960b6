"""Output times, and marching through them with a step that the caller fixes."""

import math
from collections.abc import Callable, Iterator, Sequence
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
SUSPECT_GROWTH = 4
"""A sample that has grown by this factor is checked against the stability limit."""
FAR_UNSTABLE = 10
"""It has blown up if its step is this many times that limit."""

Times = Sequence[float] | np.ndarray | Tensor
Progress = Callable[[float], object] | None
"""A function that is told the time reached, now and then."""


class Span(NamedTuple):
    """`count` equal intervals, which end at the output frames from `first_frame` on."""

    start: float
    interval: float
    count: int  # type: ignore[assignment]
    first_frame: int

    @property
    def end(self) -> float:
        """The time of the last frame."""
        return self.start + self.count * self.interval


class Block(NamedTuple):
    """Consecutive frames (sample, frame, field, *modes) of some samples, or of all if `samples` is None."""

    samples: list[int] | None
    first_frame: int
    frames: Tensor


def checked_times(times: Times, start: float = -math.inf) -> np.ndarray:
    """`times` as a float64 array (time,), after checking that they increase from `start` on."""
    values = np.array(times.tolist() if isinstance(times, Tensor) else times, dtype=float)
    if values.ndim != 1 or not values.size or not np.isfinite(values).all():
        raise InputError("times must be a list of one or more finite numbers")
    backwards = np.flatnonzero(np.diff(values) <= 0)
    if backwards.size:
        raise InputError(f"times must increase, but {values[backwards[0] + 1]:g} follows {values[backwards[0]]:g}")
    if not values[0] >= start:
        raise InputError(f"times must not lie before t0 = {start:g}; got {values[0]:g}")
    return values


def spans(start: float, times: np.ndarray) -> list[Span]:
    """Group the intervals from `start` through `times` that differ by round-off only, to share their weights."""
    edges = [start, *times.tolist()]
    allowed = round_off(start, edges[-1])
    result = []
    first = 1 if edges[1] == start else 0
    for last in range(first + 1, len(edges)):
        interval = edges[first + 1] - edges[first]
        if last + 1 == len(edges) or abs(edges[last + 1] - edges[last] - interval) > allowed:
            count = last - first
            result.append(Span(edges[first], (edges[last] - edges[first]) / count, count, first))
            first = last
    return result


def round_off(start: float, end: float) -> float:
    """How much rounding can make equal intervals between the times `start` and `end` differ."""
    return 4 * math.ulp(max(abs(start), abs(end)))


def steps_within(interval: float, dt: float) -> int:
    """The fewest equal steps of at most `dt` in `interval`, up to round-off."""
    if not dt > 0:
        raise InputError(f"dt must be positive; got {dt}")
    if interval / dt > MAX_STEPS:
        raise InputError(f"an interval of {interval:g} needs more than {MAX_STEPS:.0e} steps of {dt:.3g}")
    return max(1, math.ceil(interval / dt * (1 - 1e-9)))


def fixed_steps(
    integrator: Integrator, state: Tensor, schedule: Sequence[Span], dt: float, progress: Progress = None
) -> Iterator[Block]:
    """The frames of `schedule` from `state` (sample, field, *modes), in steps of at most `dt`."""
    guard = BlowUpGuard(integrator, state)
    frames_per_block = max(1, BLOCK_MODES // state.numel())
    for span in schedule:
        every = steps_within(span.interval, dt)
        step = span.interval / every
        total = span.count * every
        longest = total if state.is_cuda else STEPS_PER_CHECK
        done = 0
        checked = 0
        while done < total:
            if every <= longest:
                count = min(total - done, every * min(longest // every, frames_per_block))
            else:
                count = min(longest, every - done % every)
            frames = integrator.advance(state, span.start + done * step, step, count, min(every, count))
            state = frames[:, -1]
            done += count
            if done == total or not state.is_cuda:  # a check makes the host wait for the GPU
                guard.check(state, span.start + checked * step, step, done - checked)
                checked = done
            if progress:
                progress(span.start + done * step)
            if done % every == 0:
                yield Block(None, span.first_frame + done // every - frames.shape[1], frames)


class BlowUpGuard:
    """A sample has blown up if it is not finite, or has grown and is far beyond the stability limit."""

    def __init__(self, integrator: Integrator, initial: Tensor) -> None:
        self._integrator = integrator
        self._stability = Stability(integrator)
        self._initial_size = norms(initial)
        self._last_good = initial.detach()

    def check(self, state: Tensor, start: float, dt: float, steps: int) -> None:
        """Raise unless all is well with `state`, which lies `steps` steps after the last check at time `start`."""
        failed = np.flatnonzero(self._blown_up(state, dt, list(range(len(state)))))
        if failed.size:
            sample = int(failed[0])
            time = start + dt * self._steps_to_failure(sample, start, dt, steps)
            raise self._stability.blow_up(sample, time, self._last_good[sample], dt)
        self._last_good = state.detach()

    def _blown_up(self, state: Tensor, dt: float, samples: list[int]) -> np.ndarray:
        grown = ~(norms(state) <= SUSPECT_GROWTH * self._initial_size[samples])  # NaN counts as grown
        if not grown.any():
            return grown
        return grown & ~(dt < FAR_UNSTABLE * self._stability.largest_step(state, samples))

    def _steps_to_failure(self, sample: int, start: float, dt: float, steps: int) -> int:
        state = self._last_good[sample : sample + 1]
        for step in range(steps):
            state = self._integrator.advance(state, start + step * dt, dt, 1, samples=[sample])[:, 0].detach()
            if self._blown_up(state, dt, [sample]).any():
                return step + 1
        return steps

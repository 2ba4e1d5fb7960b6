"""Marching with steps that each sample picks for itself.

A sample advances in segments of equal steps. After each, step doubling measures the error and the
stability bound is evaluated; the two accept or reject the segment, and size the next one's steps.
Steps come from a coarse ladder, so that samples share tables of weights and run together.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.schedule import Block, Span, steps_within
from torch_cfd.stepping.stability import Stability, norms

DEFAULT_TOLERANCE = 1e-6
SEGMENT_STEPS = 128
AIM, REJECT_ABOVE = 0.8, 3.0
"""Errors, as multiples of the tolerance."""
SMALLEST_STEP = 2.0**-32
"""As a fraction of an output interval. Steps this small cross a jump in the forcing."""


class _Segment(NamedTuple):
    dt: float
    steps: int
    every: int
    intervals: Fraction
    time: float  # 0 where the equation does not depend on it, so that more samples share a segment


@dataclass
class _Sample:
    index: int
    state: Tensor
    dt: float = math.inf
    position: Fraction = Fraction(0)  # in intervals of the current span


class AdaptiveSteps:
    """Keeps the error below about `tolerance` times the distance that the field travels."""

    def __init__(self, integrator: Integrator, tolerance: float = DEFAULT_TOLERANCE) -> None:
        self.integrator, self.tolerance, self.stability = integrator, tolerance, Stability(integrator)

    def march(self, state: Tensor, schedule: Sequence[Span]) -> Iterator[Block]:
        samples = [_Sample(index, row) for index, row in enumerate(state)]
        for number, span in enumerate(schedule):
            for sample in samples:
                sample.position = Fraction(0)
            if number == 0:
                self._choose_first_steps(samples, state, span)
            while unfinished := [sample for sample in samples if sample.position < span.count]:
                for segment, group in self._grouped(unfinished, span).items():
                    yield from self._attempt(group, segment, span)

    def _choose_first_steps(self, samples: list[_Sample], state: Tensor, span: Span) -> None:
        longest = span.interval if self.integrator.autonomous else span.interval * span.count / 64
        for sample, stable in zip(samples, self.stability.largest_step(state)):
            sample.dt = min(longest, stable)
        if self.integrator.autonomous:
            for segment, group in self._grouped(samples, span).items():
                errors = self._error_ahead(torch.stack([s.state for s in group]), segment.dt, [s.index for s in group])
                for sample, error in zip(group, errors):
                    sample.dt = min(sample.dt, self._resized(segment.dt, error))

    def _grouped(self, samples: list[_Sample], span: Span) -> dict[_Segment, list[_Sample]]:
        groups = defaultdict(list)
        for sample in samples:
            groups[self._plan(sample, span)].append(sample)
        return groups

    def _plan(self, sample: _Sample, span: Span) -> _Segment:
        """Several whole intervals, or a part of one that is a power of two and aligned."""
        autonomous = self.integrator.autonomous
        needed = steps_within(span.interval, max(sample.dt, SMALLEST_STEP * span.interval))
        part = Fraction(1, max(sample.position.denominator, 1 << ((needed - 1) // SEGMENT_STEPS).bit_length()))
        every = _ladder(max(math.ceil(needed * part), 1 if autonomous else 2))
        count = 1 if part < 1 else min(SEGMENT_STEPS // every, span.count - int(sample.position))
        time = 0.0 if autonomous else span.start + float(sample.position) * span.interval
        return _Segment(span.interval * float(part) / every, count * every, every, count * part, time)

    def _attempt(self, group: list[_Sample], segment: _Segment, span: Span) -> Iterator[Block]:
        (dt, steps, every, intervals, time), indices = segment, [sample.index for sample in group]
        start = torch.stack([sample.state for sample in group])
        frames = self.integrator.advance(start, time, dt, steps, every, indices)
        stable = self.stability.largest_step(frames[:, -1], indices)
        if self.integrator.autonomous:
            errors = self._error_ahead(frames[:, -1], dt, indices)
        else:
            errors = self._error(start, frames[:, -1], time, dt, steps, indices)
        smallest = dt <= SMALLEST_STEP * span.interval
        accepted = ((errors <= REJECT_ABOVE) | smallest) & (dt <= 1.25 * stable)
        for sample, error, limit, ok in zip(group, errors, stable, accepted):
            if smallest and not ok:
                raise self.stability.blow_up(
                    sample.index, span.start + float(sample.position) * span.interval, sample.state, dt
                )
            sample.dt = float(np.fmin(self._resized(dt, error), np.maximum(limit, dt / 2)))
        if not accepted.all():
            group, kept = [sample for sample, ok in zip(group, accepted) if ok], np.flatnonzero(accepted).tolist()
            if group and frames.requires_grad:  # a rejected sample's NaN must stay out of shared gradients
                frames = self.integrator.advance(
                    start[kept], time, dt, steps, every, [sample.index for sample in group]
                )
            else:
                frames = frames[kept]
        finished = defaultdict(list)
        for row, (sample, state) in enumerate(zip(group, frames[:, -1])):
            sample.state, sample.position = state, sample.position + intervals
            if sample.position.denominator == 1:
                finished[span.first_frame + int(sample.position) - frames.shape[1]].append(row)
        for first_frame, done in finished.items():
            yield Block(
                [group[row].index for row in done], first_frame, frames if len(done) == len(group) else frames[done]
            )

    @torch.no_grad()
    def _error_ahead(self, state: Tensor, dt: float, samples: list[int]) -> np.ndarray:
        """Without time dependence, two trial steps stand for the whole segment."""
        state = state.detach()
        return self._error(
            state, self.integrator.advance(state, 0.0, dt, 2, samples=samples)[:, 0], 0.0, dt, 2, samples
        )

    @torch.no_grad()
    def _error(self, start: Tensor, end: Tensor, time: float, dt: float, steps: int, samples: list[int]) -> np.ndarray:
        """The error of `steps` steps from `start` to `end`, as a multiple of what is allowed."""
        fewer = (steps + 1) // 2
        coarse = self.integrator.advance(start.detach(), time, dt * steps / fewer, fewer, samples=samples)[:, 0]
        gain = (steps / fewer) ** self.integrator.stepper.order - 1
        allowed = gain * self.tolerance * (norms(end - start) + 1e-4 * steps * norms(end))
        noise = 2.4 * math.sqrt(steps) * self._round_off(start.detach(), time, dt, samples)
        with np.errstate(all="ignore"):
            return norms(coarse - end) / (allowed + noise + torch.finfo(end.dtype).tiny)

    def _round_off(self, state: Tensor, time: float, dt: float, samples: list[int]) -> np.ndarray:
        """The rounding error of one step, which no smaller step can remove. It grows with the resolution."""
        eps = torch.finfo(state.dtype).eps
        if self.tolerance > 1e5 * eps:
            return eps * norms(state)
        twins = self.integrator.advance(torch.cat([state, state * (1 + eps)]), time, dt, 1, samples=samples * 2)
        return norms(torch.sub(*twins.chunk(2)))

    def _resized(self, dt: float, error: float) -> float:
        if not math.isfinite(error):
            return dt / 2
        return dt * min(4.0, max(1 / 16, (AIM / max(error, 1e-12)) ** (1 / self.integrator.stepper.order)))


def _ladder(steps: int) -> int:
    """Round up to four significant bits."""
    unit = 1 << max(0, steps.bit_length() - 4)
    return -(-steps // unit) * unit

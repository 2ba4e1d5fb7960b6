"""Marching with steps that each sample picks for itself.

A sample advances in segments of equal steps. After each, step doubling measures the error and the
stability bound is evaluated; the two accept or reject the segment, and size the next one's steps.
Steps come from a coarse ladder, so that samples share tables of weights and run together. On a GPU, samples with
different steps run together too.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_cfd.errors import InputError, ReportedError
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.pulses import FEWEST_STEPS, Pulses
from torch_cfd.stepping.schedule import Block, Progress, Span, steps_within
from torch_cfd.stepping.stability import Stability
from torch_cfd.stepping.step_error import StepError
from torch_cfd.stepping.tableau import RowSteps

DEFAULT_TOLERANCE = 1e-6
SEGMENT_STEPS = 128
"""The most steps between checks, which then cost a few per cent."""
STIRRED_STEPS = (32, 256)
"""The most in a first segment and in the others, where steps end on the knots of random stirring."""
STEPS_PER_KNOT = 6
"""The first guess there."""
CHECKED_FRAMES = 4
"""Its patterns are all drawn alike, so the error is measured over this many of a segment's last frames."""
AIM = 0.8
"""The error that steps are sized for, as a multiple of the tolerance."""
REJECT_ABOVE = 3.0
"""The error at which a segment is worth repeating."""
STABILITY_SLACK = 1.25
"""The stability bound takes the fastest point for the whole flow, so a segment may end this far beyond it."""
MOST_GROWTH = 4.0
MOST_SHRINKING = 16.0
"""The error's power law is trusted for changes of the step up to these factors."""
SMALLEST_STEP = 2.0**-32
"""As a fraction of an output interval. Steps this small cross a jump in the forcing."""
COLLAPSE = 1024
"""A step that falls by this factor to the smallest shows a blow-up. Otherwise the interval is just too long."""
LADDER_BITS = 4
"""Step counts are rounded up to this many significant bits, which wastes at most an eighth."""


class _Segment(NamedTuple):
    dt: float
    every: int
    frames: int
    intervals: Fraction
    time: float  # 0 where the equation does not depend on it, so that more samples share a segment


@dataclass
class _Sample:
    index: int
    state: Tensor
    dt: float = math.inf
    longest_dt: float = 0.0  # of the accepted ones
    position: Fraction = Fraction(0)  # in intervals of the current span
    segment: _Segment = field(init=False)  # the one that is planned

    def time(self, span: Span) -> float:
        return span.start + float(self.position) * span.interval


class AdaptiveSteps:
    """Keeps each field's error below about `tolerance` times the distance that it travels.

    Args:
        integrator: Takes the steps.
        tolerance: As in `solve`.
        on_knots: Whether the schedule has a frame at each knot of the forcing.
    """

    def __init__(self, integrator: Integrator, tolerance: float = DEFAULT_TOLERANCE, on_knots: bool = False) -> None:
        self.integrator = integrator
        self.error = StepError(integrator, tolerance)
        self.stability = Stability(integrator)
        self._pulses: Pulses | None = None
        self._checks_whole_segments = True
        self._frames_are_alike = on_knots

    def march(self, state: Tensor, schedule: Sequence[Span], progress: Progress = None) -> Iterator[Block]:
        """The frames of `schedule` from `state` (sample, field, *modes). `progress` gets the mean time reached."""
        if not schedule:
            return
        samples = [_Sample(index, row) for index, row in enumerate(state)]
        self._prepare(samples, state, schedule)
        for span in schedule:
            for sample in samples:
                sample.position = Fraction(0)
            unfinished = samples
            while unfinished:
                for group in self._grouped(unfinished, span):
                    yield from self._attempt(group, span)
                unfinished = [sample for sample in samples if sample.position < span.count]
                if progress:
                    progress(sum(sample.time(span) for sample in samples) / len(samples))

    def _prepare(self, samples: list[_Sample], state: Tensor, schedule: Sequence[Span]) -> None:
        """Choose how to measure errors, and the first steps."""
        integrator = self.integrator
        first = schedule[0]
        if any(not part.smooth for part in integrator.sources.timed):
            self._pulses = Pulses(integrator.sources, first.start, schedule[-1].end, self.error.tolerance)
        # Autonomous advection changes little in a segment that is stable, so two trial steps can stand for it.
        advects = integrator.equation.advecting_velocity(state[:1].detach()) is not None
        reacts = integrator.equation.has_nonlinear or integrator.term.wiring.degree > 2
        self._checks_whole_segments = reacts or not (integrator.autonomous and advects)
        self._frames_are_alike &= advects and not (reacts or integrator.sources.closures)
        longest = first.interval if integrator.autonomous else first.interval * first.count / FEWEST_STEPS
        if self._frames_are_alike:
            longest = (integrator.sources.timed[0].knot_spacing or longest) / STEPS_PER_KNOT
        for sample, stable in zip(samples, self.stability.largest_step(state)):
            sample.dt = min(longest, stable)
        untried = [] if self._checks_whole_segments else samples
        while untried:
            untried = self._try_first_steps(untried, first)

    def _try_first_steps(self, samples: list[_Sample], span: Span) -> list[_Sample]:
        """Shorten the steps by their trial errors. Returns the samples whose errors were too large to judge by."""
        again = []
        for group in self._grouped(samples, span):
            errors = self.error.ahead(_stacked(group), _steps(group), _indices(group))
            for sample, error in zip(group, errors):
                sample.dt = min(sample.dt, self._resized(sample.segment.dt, error))
                trusted = error < AIM * MOST_SHRINKING**self.integrator.stepper.order
                if not trusted and sample.dt > SMALLEST_STEP * span.interval:
                    again.append(sample)
        return again

    def _grouped(self, samples: list[_Sample], span: Span) -> list[list[_Sample]]:
        """Plan each sample's next segment, and group those that can run together."""
        groups = defaultdict(list)
        for sample in samples:
            sample.segment = self._plan(sample, span)
            groups[sample.segment].append(sample)
        if not self.integrator.mixes_steps(samples[0].state):
            return list(groups.values())
        return [samples]

    def _plan(self, sample: _Sample, span: Span) -> _Segment:
        """Several whole intervals, or a part of one that is a power of two and aligned."""
        dt = max(sample.dt, SMALLEST_STEP * span.interval)
        most_intervals = float(span.count - sample.position)
        if self._pulses is not None:
            longest_dt, longest_segment = self._pulses.limits(sample.index, sample.time(span), dt)
            dt = min(dt, longest_dt)
            most_intervals = min(most_intervals, longest_segment / span.interval)
        needed = steps_within(span.interval, dt)
        fewest_parts = math.ceil(max(needed / SEGMENT_STEPS, 1 / most_intervals))
        part = Fraction(1, max(sample.position.denominator, _power_of_two_from(fewest_parts)))
        every = _ladder(max(math.ceil(needed * part), 2 if self._checks_whole_segments else 1))
        most_steps = STIRRED_STEPS[sample.longest_dt > 0] if self._frames_are_alike else SEGMENT_STEPS
        count = 1 if part < 1 else min(max(1, most_steps // every), int(most_intervals))
        time = 0.0 if self.integrator.autonomous else sample.time(span)
        return _Segment(span.interval * float(part) / every, every, count, count * part, time)

    def _attempt(self, group: list[_Sample], span: Span) -> Iterator[Block]:
        """Run the planned segments, move on the samples that pass, and yield the frames that they complete."""
        start = _stacked(group)
        frames = self._advance(group, start)
        accepted = self._judge(group, start, frames, span)
        if not accepted.all():
            kept = np.flatnonzero(accepted).tolist()
            group = [group[row] for row in kept]
            # A rejected sample's NaN must stay out of shared gradients.
            frames = self._advance(group, start[kept]) if group and frames.requires_grad else frames[kept]
        finished = defaultdict(list)
        for row, (sample, state) in enumerate(zip(group, frames[:, -1])):
            segment = sample.segment
            sample.state = state
            sample.position += segment.intervals
            sample.longest_dt = max(sample.longest_dt, segment.dt)
            if sample.position.denominator == 1:
                finished[span.first_frame + int(sample.position) - segment.frames, segment.frames].append(row)
        for (first_frame, count), done in finished.items():
            own = frames[:, :count]
            yield Block([group[row].index for row in done], first_frame, own if len(done) == len(group) else own[done])

    def _advance(self, group: list[_Sample], start: Tensor) -> Tensor:
        return self.integrator.advance_rows(start, _steps(group), _indices(group))

    def _judge(self, group: list[_Sample], start: Tensor, frames: Tensor, span: Span) -> np.ndarray:
        """Which samples pass their segments. It also sizes each one's next step."""
        steps = _steps(group)
        indices = _indices(group)
        stable = self.stability.largest_step(frames[:, -1], indices)
        skipped = frames.shape[1] - CHECKED_FRAMES
        if self._frames_are_alike and skipped > 0:
            time = steps.time + skipped * float(steps.dt[0] * steps.every[0])
            last = steps._replace(time=time, frames=steps.frames - skipped)
            errors = self.error.of(frames[:, skipped - 1], frames[:, skipped:], last, indices)
        elif self._checks_whole_segments:
            errors = self.error.of(start, frames, steps, indices)
        else:
            errors = self.error.ahead(frames[:, -1], steps, indices)
        smallest = steps.dt <= SMALLEST_STEP * span.interval
        crosses_jump = smallest & (not self.integrator.autonomous)
        accepted = ((errors <= REJECT_ABOVE) | crosses_jump) & (steps.dt <= STABILITY_SLACK * stable)
        for sample, error, limit, stuck in zip(group, errors, stable, smallest & ~accepted):
            dt = sample.segment.dt
            if stuck:
                raise self._failure(sample, span, dt)
            stable_or_halved = np.fmax(limit, dt / 2)  # the limit is NaN for a state that overflowed
            sample.dt = float(min(self._resized(dt, error), stable_or_halved))
        return accepted

    def _failure(self, sample: _Sample, span: Span, dt: float) -> ReportedError:
        """Why even the smallest step fails."""
        if sample.longest_dt >= COLLAPSE * dt:
            return self.stability.blow_up(sample.index, sample.time(span), sample.state, dt)
        return InputError(
            f"an interval of {span.interval:g} is too long: sample {sample.index} needs more than "
            f"{1 / SMALLEST_STEP:.0e} steps for it, each shorter than {dt:.3g}"
        )

    def _resized(self, dt: float, error: float) -> float:
        if not math.isfinite(error):
            return dt / 2
        factor = (AIM / float(error)) ** (1 / self.integrator.stepper.order) if error > 0 else MOST_GROWTH
        return dt * min(MOST_GROWTH, max(1 / MOST_SHRINKING, factor))


def _stacked(samples: list[_Sample]) -> Tensor:
    return samples[0].state[None] if len(samples) == 1 else torch.stack([sample.state for sample in samples])


def _indices(samples: list[_Sample]) -> list[int]:
    return [sample.index for sample in samples]


def _steps(samples: list[_Sample]) -> RowSteps:
    dt, every, frames, _, times = zip(*(sample.segment for sample in samples))
    return RowSteps(times[0], np.array(dt), np.array(every), np.array(frames))


def _power_of_two_from(count: int) -> int:
    return 2 ** (count - 1).bit_length()


def _ladder(steps: int) -> int:
    unit = 2 ** max(0, steps.bit_length() - LADDER_BITS)
    return math.ceil(steps / unit) * unit

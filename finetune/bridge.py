"""The solver as a bridge between consecutive frames: its defects and its step."""

import math
from collections import defaultdict
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid, rms
from torch_cfd.stepping.integrator import Integrator, rows
from torch_cfd.stepping.reuse import integrator_for
from torch_cfd.stepping.schedule import spans, steps_within
from torch_cfd.stepping.stability import Stability

MOST_STEPS = 10_000
"""Per interval."""
PROBED_INTERVALS = (2, 5)
INTERVALS_PER_PROBE = 8
"""Steps are chosen from one interval in so many, and from a number between these, spread over the horizon."""
PROBING_STEPS = 1.5
"""A probe compares the stable steps with this many times as many."""
FEWER_STEPS = 2 / 3
FINER_STEPS = 4 / 3
STABLE_MARGIN = 0.9
"""The error of all steps is measured against fewer, if those are this far within the stable step, or else more."""
TINY = 1e-300


class Bridge:
    """The solver Φ from each frame of one trajectory to the next.

    Everywhere, `frames` are the spectra (time, field, *modes) at all times but the first.

    Args:
        integrator: The equation and the scheme.
        initial: The known state (field, *modes) at the first time.
        times: (1 + time,).
        sample: Which of the integrator's samples the trajectory is.

    Attributes:
        dt: Bounds the step of Φ.
        tangent_dt: Bounds that of its linearisation Φ′, which needs less accuracy.
        expected_error: The relative error that Φ's steps add up to at most, by the probes of `choose_steps`.
    """

    def __init__(self, integrator: Integrator, initial: Tensor, times: np.ndarray, sample: int = 0) -> None:
        self.integrator = integrator
        self.initial = initial
        self.times = times
        self.sample = sample
        self.flow = integrator.equation
        self.grid = self.flow.grid
        self.intervals = intervals_between(times)
        self.dt = max(self.intervals)
        self.tangent_dt = self.dt
        self.expected_error = math.inf
        self._stable_dt = 0.0

    @classmethod
    @torch.no_grad()
    def of(cls, flow: Equation, initial: Tensor, times: np.ndarray, stepper: str) -> "Bridge":
        """The bridge of one trajectory's `flow` by a `stepper`, with no derivatives in the equation's parameters."""
        return cls(integrator_for(flow, initial, stepper, compiled=True), initial, times)

    @torch.no_grad()
    def on(self, grid: Grid) -> "Bridge":
        """This bridge of a single trajectory on another `grid`, with steps that are yet to be chosen."""
        if grid == self.grid:
            return self
        return Bridge(self.integrator.relative(grid), grid.retain(self.initial), self.times)

    def step(self, states: Tensor, dt: float) -> Tensor:
        """`states` (row, field, *modes) after one step of `dt` from the first time."""
        return self.integrator.advance(states, float(self.times[0]), dt, 1, samples=[self.sample] * len(states))[:, 0]

    def defects(self, frames: Tensor) -> Tensor:
        """ω_i − Φ(ω_{i−1}) for every interval."""
        return frames - self.propagate(frames)

    def propagate(self, frames: Tensor, refinement: float = 1, subset: list[int] | None = None) -> Tensor:
        """Φ(ω_{i−1}) for the intervals `subset`, with `refinement` times the steps. Equal ones run as one batch."""
        groups = defaultdict(list)
        for index in range(len(frames)) if subset is None else subset:
            start = None if self.integrator.autonomous else index
            groups[self.intervals[index], start].append(index)
        ends = [self._advance(self._starts(frames, group), group[0], refinement) for group in groups.values()]
        if len(ends) == 1:
            return ends[0]
        order = np.argsort([index for group in groups.values() for index in group])
        return torch.cat(ends)[order.tolist()]

    @torch.no_grad()
    def march(self) -> Tensor:
        """The frames whose defects all vanish, found one after another. `dt` shrinks if the flow needs it."""
        while True:
            frames = self.initial.new_empty((len(self.intervals), *self.initial.shape))
            state = self.initial[None]
            for index in range(len(frames)):
                state = self._advance(state, index)
                frames[index] = state[0]
            if rms(frames).isfinite().all():
                return frames
            if self.dt * MOST_STEPS < 2 * max(self.intervals):
                raise too_far_apart()
            self.dt /= 2
            self.tangent_dt = min(self.tangent_dt, self.dt)

    @torch.no_grad()
    def step_errors(self, frames: Tensor, defects: Tensor) -> Tensor:
        """The error of Φ's own steps over each interval, given the `defects` of the `frames`."""
        ends = frames - defects
        has_fewer = all(self._steps(index, FEWER_STEPS) < self._steps(index) for index in range(len(frames)))
        if has_fewer and self.dt / FEWER_STEPS <= STABLE_MARGIN * self._stable_dt:
            errors = self._step_errors(frames, ends, FEWER_STEPS)
            if rms(errors).isfinite().all():
                return errors
        return self._step_errors(frames, ends, FINER_STEPS)

    def linear_response(self, increments: Tensor) -> Tensor:
        """δ_i = exp(L Δt_i) δ_{i−1} + increment_i: the sweep of `corrections` without advection."""
        responses = list(increments.split(1))
        for index in range(1, len(responses)):
            carried = self.integrator.linear_step(responses[index - 1], self.intervals[index], [self.sample])
            responses[index] = responses[index] + carried
        return torch.cat(responses)

    def stable_step(self, frames: Tensor) -> float:
        """The longest step, up to a whole interval, that is stable at the first time and at a few of the `frames`."""
        states = torch.cat([self._starts(frames, probed_intervals(len(frames))), frames[-1:]]).detach()
        stable = float(self._stability.largest_step(states, [self.sample] * len(states)).min())
        longest = max(self.intervals)
        if not stable * MOST_STEPS > longest:
            raise too_far_apart()
        return min(stable, longest)

    @torch.no_grad()
    def choose_steps(self, frames: Tensor, accuracy: float, bound: float | None = None) -> None:
        """Set steps of at most `bound` that are stable around `frames`, and whose errors add up to `accuracy`."""
        frames = frames.detach()
        probed = probed_intervals(len(frames))
        longest = max(self.intervals)
        self._stable_dt = self.stable_step(frames)
        self.dt = self._stable_dt
        # A mode's errors pile up over the frames only for as long as the linear terms let them live.
        decay = rows(self.integrator.decay_rates, [self.sample])[0].clamp(min=1e-30)
        lifetime = (-1 / torch.expm1(-decay * longest)).clamp(max=len(frames))
        ends = self.propagate(frames, subset=probed)
        piled_up = self._step_errors(frames, ends, PROBING_STEPS, probed) * lifetime.to(frames.real)
        flow_size = max(rms(frames[probed]).max().item(), rms(self.initial[None]).item(), TINY)
        error = rms(piled_up).mean().item() / flow_size
        self.expected_error = min(error, accuracy)
        self.tangent_dt = self._step_for(error / math.sqrt(accuracy))
        self.dt = min(self._step_for(error / accuracy), bound or math.inf)

    def shorten_step(self, excess: float) -> bool:
        """Divide Φ's error by `excess`. False if the step is already the shortest."""
        before = self.dt
        self.dt = min(self.dt, self._step_for(excess))
        return self.dt < before

    @cached_property
    def _stability(self) -> Stability:
        return Stability(self.integrator)

    def _step_for(self, excess: float) -> float:
        longest = max(self.intervals)
        steps = steps_within(longest, self.dt) * max(1.0, excess) ** (1 / self.integrator.stepper.order)
        return longest / math.ceil(min(steps, MOST_STEPS))

    def _step_errors(self, frames: Tensor, ends: Tensor, refinement: float, subset: list[int] | None = None) -> Tensor:
        """The error of the `ends` of Φ over each interval of a `subset`, by Richardson's rule."""
        indices = range(len(frames)) if subset is None else subset
        ratios = np.array([self._steps(index) / self._steps(index, refinement) for index in indices])
        gains = torch.from_numpy(1 / (1 - ratios**self.integrator.stepper.order)).to(frames.real)
        return (ends - self.propagate(frames, refinement, subset)) * gains.view(-1, *[1] * (frames.ndim - 1))

    def _starts(self, frames: Tensor, members: list[int]) -> Tensor:
        if len(members) == len(frames):
            return torch.cat([self.initial[None], frames[:-1]])
        return torch.stack([frames[index - 1] if index else self.initial for index in members])

    def _steps(self, index: int, refinement: float = 1) -> int:
        return math.ceil(steps_within(self.intervals[index], self.dt) * refinement)

    def _advance(self, states: Tensor, index: int, refinement: float = 1) -> Tensor:
        steps = self._steps(index, refinement)
        dt = self.intervals[index] / steps
        samples = [self.sample] * len(states)
        return self.integrator.advance(states, float(self.times[index]), dt, steps, samples=samples)[:, 0]


def probed_intervals(intervals: int) -> list[int]:
    """The few among so many `intervals` that stand for all."""
    fewest, most = PROBED_INTERVALS
    count = min(max(intervals // INTERVALS_PER_PROBE, fewest), most)
    return sorted({round(place * (intervals - 1) / (count - 1)) for place in range(count)})


def intervals_between(times: np.ndarray) -> list[float]:
    """The differences of `times`, made equal where only rounding parts them, so that they share their steps."""
    if len(times) < 2:
        return []
    return [span.interval for span in spans(times[0], times[1:]) for _ in range(span.count)]


def too_far_apart() -> InputError:
    """The refusal of frames that would take too many steps."""
    return InputError(
        f"the frames are too far apart, or their values too large: bridging them takes over {MOST_STEPS:,} steps each"
    )

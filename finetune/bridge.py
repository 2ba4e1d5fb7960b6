"""The solver as a bridge between consecutive frames: its defects, their linearisation, and its step."""

import math
from collections import defaultdict
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.grid import Grid, rms, smooth_size
from torch_cfd.stepping.integrator import Integrator, rows
from torch_cfd.stepping.schedule import spans, steps_within
from torch_cfd.stepping.stability import Stability

MOST_STEPS = 10_000
"""Per interval."""
PROBED_INTERVALS = 5
"""Steps are chosen from this many intervals, spread over the horizon."""
COARSE_TAIL = 1e-6
"""A coarser grid serves if it loses less than this share of every frame."""
COARSE_DIVISORS = (16, 12, 8, 6, 4, 3, 2)
COARSEST = 16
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
        coarse: This bridge on a much smaller grid that holds the flow, if there is one.
    """

    def __init__(self, integrator: Integrator, initial: Tensor, times: np.ndarray, sample: int = 0) -> None:
        self.integrator = integrator
        self.initial = initial
        self.times = times
        self.sample = sample
        self.grid = integrator.equation.grid
        self.intervals = intervals_between(times)
        self.dt = max(self.intervals)
        self.tangent_dt = self.dt
        self.coarse: Bridge | None = None

    def defects(self, frames: Tensor) -> Tensor:
        """ω_i − Φ(ω_{i−1}) for every interval."""
        return frames - self.propagate(frames)

    def propagate(self, frames: Tensor, refinement: int = 1, subset: list[int] | None = None) -> Tensor:
        """Φ(ω_{i−1}) for the intervals `subset`, with `refinement` times the steps. Equal ones run as one batch."""
        groups = defaultdict(list)
        for index in range(len(frames)) if subset is None else subset:
            start = None if self.integrator.autonomous else index
            groups[self.intervals[index], start].append(index)
        ends = [self._advance(self._starts(frames, group), group[0], refinement) for group in groups.values()]
        if len(ends) == 1:
            return ends[0]
        order = np.argsort([index for group in groups.values() for index in group])
        return torch.cat(ends)[order]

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
    def correction(self, frames: Tensor, defects: Tensor, negligible: float = 0.0) -> Tensor:
        """The Gauss–Newton step δ_i = Φ′(ω_{i−1}) δ_{i−1} − defect_i, which also estimates the error.

        It runs on the coarse grid if the defects beyond that add up to less than `negligible`.
        Far from the solution, each δ_i is held to the size of the flow.
        """
        if self.coarse is not None:
            inner = self.coarse.grid.retain(defects)
            outer = (rms(defects).square() - rms(inner).square()).clamp(min=0).sqrt()
            if outer.sum() <= negligible:
                carried = self.coarse.correction(self.coarse.grid.retain(frames), inner) + inner
                return self.grid.retain(carried).sub_(defects)
        largest = torch.maximum(rms(frames).max(), rms(defects).max()).clamp(min=torch.finfo(frames.dtype).tiny)
        result = -defects
        for index in range(1, len(frames)):
            steps = steps_within(self.intervals[index], self.tangent_dt)
            _, tangent = self.integrator.advance_tangent(
                frames[index - 1 : index],
                result[index - 1 : index],
                float(self.times[index]),
                self.intervals[index] / steps,
                steps,
                samples=[self.sample],
            )
            result[index] += tangent[0]
            result[index] *= (largest / rms(result[index : index + 1])[0]).clamp(max=1)
        return result

    @torch.no_grad()
    def time_error(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """What the error of Φ's own steps adds to the correction, and the RMS (time,) that each interval adds anew."""
        if self.coarse is not None:
            level = Bridge(self.coarse.integrator, self.coarse.initial, self.times, self.sample)
            level.dt = self.dt
            level.tangent_dt = self.coarse.tangent_dt
            carried, added = level.time_error(level.grid.retain(frames))
            return self.grid.retain(carried), added
        errors = self._step_errors(frames)
        return self.correction(frames, errors), rms(errors)

    def linear_response(self, increments: Tensor) -> Tensor:
        """δ_i = exp(L Δt_i) δ_{i−1} + increment_i: the sweep of `correction` without advection."""
        responses = list(increments.split(1))
        for index in range(1, len(responses)):
            carried = self.integrator.linear_step(responses[index - 1], self.intervals[index], [self.sample])
            responses[index] = responses[index] + carried
        return torch.cat(responses)

    @torch.no_grad()
    def choose_steps(self, frames: Tensor, accuracy: float, bound: float | None = None) -> None:
        """Set steps of at most `bound` that are stable around `frames`, and whose errors add up to `accuracy`."""
        probed = np.unique(np.linspace(0, len(frames) - 1, PROBED_INTERVALS).round().astype(int)).tolist()
        states = torch.cat([self._starts(frames, probed), frames[-1:]]).detach()
        stable = float(self._stability.largest_step(states, [self.sample] * len(states)).min())
        longest = max(self.intervals)
        if not stable * MOST_STEPS > longest:
            raise too_far_apart()
        if self.coarse is not None:
            self.coarse.choose_steps(self.coarse.grid.retain(frames), accuracy, bound)
            self.dt = min(stable, self.coarse.dt)
            self.tangent_dt = min(stable, self.coarse.tangent_dt)
            return
        self.dt = min(stable, longest)
        # A mode's errors pile up over the frames only for as long as the linear terms let them live.
        decay = rows(self.integrator.decay_rates, [self.sample])[0].clamp(min=1e-30)
        lifetime = (-1 / torch.expm1(-decay * longest)).clamp(max=len(frames))
        piled_up = self._step_errors(frames.detach(), probed) * lifetime.to(frames.real)
        error = rms(piled_up).mean().item() / max(rms(states).max().item(), TINY)
        self.tangent_dt = self._step_for(error / math.sqrt(accuracy))
        self.dt = min(self._step_for(error / accuracy), bound or math.inf)

    def shorten_step(self, excess: float) -> bool:
        """Divide Φ's error by `excess`. False if the step is already the shortest."""
        before = self.dt
        self.dt = min(self.dt, self._step_for(excess))
        if self.coarse is not None:
            self.coarse.dt = min(self.coarse.dt, self.dt)
        return self.dt < before

    @torch.no_grad()
    def find_coarse_level(self, frames: Tensor) -> bool:
        """Keep `coarse` if it holds all of `frames`, or else look for one that does. True if it changed."""
        equation = self.integrator.equation
        if not equation.rebuildable or equation.closures or self.integrator.has_closure:
            return False
        if self.coarse is not None and self._holds(self.coarse.grid, frames):
            return False
        previous = self.coarse
        self.coarse = None
        for divisor in COARSE_DIVISORS:
            grid = self.grid.resized([smooth_size(max(n // divisor, COARSEST), 8) for n in self.grid.shape])
            much_smaller = all(2 * m <= n for m, n in zip(grid.shape, self.grid.shape))
            if much_smaller and self._holds(grid, frames[-1:]) and self._holds(grid, frames):
                initial = grid.retain(self.initial)
                integrator = Integrator(equation.on(grid), initial, self.integrator.stepper_name)
                self.coarse = Bridge(integrator, initial, self.times)
                break
        return self.coarse is not previous

    def _holds(self, grid: Grid, frames: Tensor) -> bool:
        return all(self.grid.tail(part, grid.max_modes).max() < COARSE_TAIL for part in (self.initial, frames))

    @cached_property
    def _stability(self) -> Stability:
        return Stability(self.integrator)

    def _step_for(self, excess: float) -> float:
        longest = max(self.intervals)
        steps = steps_within(longest, self.dt) * max(1.0, excess) ** (1 / self.integrator.stepper.order)
        return longest / math.ceil(min(steps, MOST_STEPS))

    def _step_errors(self, frames: Tensor, subset: list[int] | None = None) -> Tensor:
        """The error of Φ over each interval, by Richardson's rule."""
        gain = 2**self.integrator.stepper.order
        return (self.propagate(frames, 1, subset) - self.propagate(frames, 2, subset)) * (gain / (gain - 1))

    def _starts(self, frames: Tensor, members: list[int]) -> Tensor:
        if len(members) == len(frames):
            return torch.cat([self.initial[None], frames[:-1]])
        return torch.stack([frames[index - 1] if index else self.initial for index in members])

    def _advance(self, states: Tensor, index: int, refinement: int = 1) -> Tensor:
        steps = steps_within(self.intervals[index], self.dt) * refinement
        dt = self.intervals[index] / steps
        samples = [self.sample] * len(states)
        return self.integrator.advance(states, float(self.times[index]), dt, steps, samples=samples)[:, 0]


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

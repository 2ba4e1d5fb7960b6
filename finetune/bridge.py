"""The solver as a bridge between consecutive frames: its defects, their linearisation, and its step."""

import dataclasses
import math
from collections import defaultdict
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_cfd.errors import InputError
from torch_cfd.grid import rms, smooth_size
from torch_cfd.stepping.integrator import Integrator, rows
from torch_cfd.stepping.schedule import spans, steps_within
from torch_cfd.stepping.stability import Stability

MOST_STEPS = 10_000
"""Per interval."""
PROBED_INTERVALS = 5
COARSE_TAIL = 1e-6
"""A coarser grid serves if it loses less than this share of every frame."""


class Bridge:
    """Φ for one trajectory. `initial` (field, *modes) is known, at times[0]; `frames` are spectra at the other times.

    `dt` bounds the step of Φ, and `tangent_dt` that of Φ′, which needs less accuracy.
    """

    def __init__(self, integrator: Integrator, initial: Tensor, times: np.ndarray, sample: int = 0) -> None:
        self.integrator, self.initial, self.times, self.sample = integrator, initial, times, sample
        self.grid = integrator.equation.grid
        self.intervals = [span.interval for span in spans(times[0], times[1:]) for _ in range(span.count)]
        self.dt = self.tangent_dt = max(self.intervals)
        self.coarse: Bridge | None = None

    def defects(self, frames: Tensor) -> Tensor:
        """ω_i − Φ(ω_{i−1}) for every interval."""
        return frames - self.propagate(frames)

    def propagate(self, frames: Tensor, refinement: int = 1, subset: list[int] | None = None) -> Tensor:
        """Φ(ω_{i−1}), with `refinement` times the steps. Equal intervals run as one batch."""
        subset = list(range(len(frames))) if subset is None else subset
        groups = defaultdict(list)
        for i in subset:
            groups[self.intervals[i], self.integrator.autonomous or i].append(i)
        ends = [
            self._advance(self._starts(frames, members), members[0], self.dt, refinement) for members in groups.values()
        ]
        return ends[0] if len(ends) == 1 else torch.cat(ends)[np.argsort(sum(groups.values(), []))]  # noqa: RUF017

    @torch.no_grad()
    def correction(self, frames: Tensor, defects: Tensor, negligible: float = 0.0) -> Tensor:
        """The Gauss–Newton step δ_i = Φ′(ω_{i−1}) δ_{i−1} − defect_i, which also estimates the error.

        It runs on the coarse grid if the defects beyond that add up to less than `negligible`.
        Far from the solution, each δ_i is held to the size of the flow.
        """
        if self.coarse is not None:
            inner = self.coarse.grid.retain(defects)
            if (rms(defects).square() - rms(inner).square()).clamp(min=0).sqrt().sum() <= negligible:
                return self.grid.retain(self.coarse.correction(self.coarse.grid.retain(frames), inner) + inner).sub_(
                    defects
                )
        largest = torch.maximum(rms(frames).max(), rms(defects).max()).clamp(min=1e-300)
        result = -defects
        with forward_ad.dual_level():
            for i in range(1, len(frames)):
                dual = forward_ad.make_dual(frames[i - 1 : i].clone(), result[i - 1 : i].clone())
                result[i : i + 1] += forward_ad.unpack_dual(self._advance(dual, i, self.tangent_dt)).tangent
                result[i] *= (largest / torch.linalg.vector_norm(torch.view_as_real(result[i]))).clamp(max=1)
        return result

    @torch.no_grad()
    def time_error(self, frames: Tensor) -> Tensor:
        """What the error of Φ's own steps adds to the correction, by Richardson's rule."""
        if self.coarse is not None:
            level = Bridge(self.coarse.integrator, self.coarse.initial, self.times, self.sample)
            level.dt, level.tangent_dt = self.dt, self.coarse.tangent_dt
            return self.grid.retain(level.time_error(level.grid.retain(frames)))
        return self.correction(frames, self._step_errors(frames))

    def linear_response(self, increments: Tensor) -> Tensor:
        """δ_i = exp(L Δt_i) δ_{i−1} + increment_i: the sweep of `correction` without advection."""
        linear = self._linear()[tuple(map(slice, increments.shape[1:]))]
        factors = {interval: torch.exp(linear * interval) for interval in set(self.intervals)}
        responses = list(increments.unbind())
        for i in range(1, len(responses)):
            responses[i] = responses[i] + factors[self.intervals[i]] * responses[i - 1]
        return torch.stack(responses)

    @torch.no_grad()
    def choose_steps(self, frames: Tensor, accuracy: float, bound: float | None = None) -> None:
        """Set steps that are stable around `frames`, and whose errors add up to about `accuracy`."""
        probed = np.unique(np.linspace(0, len(frames) - 1, PROBED_INTERVALS).round().astype(int)).tolist()
        states = torch.cat([self._starts(frames, probed), frames[-1:]]).detach()
        stable = float(self._stability.largest_step(states, [self.sample] * len(states)).min())
        if not stable * MOST_STEPS > max(self.intervals):
            raise InputError(
                "the frames are too far apart, or their values too large: bridging them takes over "
                f"{MOST_STEPS:,} steps each"
            )
        if self.coarse is not None:
            self.coarse.choose_steps(self.coarse.grid.retain(frames), accuracy, bound)
            self.dt, self.tangent_dt = min(stable, self.coarse.dt), min(stable, self.coarse.tangent_dt)
            return
        self.dt = self.tangent_dt = min(stable, max(self.intervals))
        size = max(rms(states).max().item(), 1e-300)
        # A mode's errors pile up over the frames only for as long as the linear terms let them live.
        lifetime = (-1 / torch.expm1(self._linear().real.clamp(max=-1e-30) * max(self.intervals))).clamp(
            max=len(frames)
        )
        error = rms(self._step_errors(frames.detach(), probed) * lifetime.to(frames.real)).mean().item() / size
        self.tangent_dt = self._step_for(error / math.sqrt(accuracy))
        self.dt = min(self._step_for(error / accuracy), bound or math.inf)

    def shorten_step(self, excess: float) -> bool:
        """Divide Φ's error by `excess`. False if the step is already the shortest."""
        before, self.dt = self.dt, min(self.dt, self._step_for(excess))
        if self.coarse is not None:
            self.coarse.dt = min(self.coarse.dt, self.dt)
        return self.dt < before

    @torch.no_grad()
    def find_coarse_level(self, frames: Tensor) -> None:
        """Set `coarse` to this bridge on the smallest grid that holds the flow, if that is much smaller."""
        equation, ends = self.integrator.equation, torch.stack([self.initial, frames[-1]])
        if not dataclasses.is_dataclass(equation) or self.integrator.has_closure:
            return
        for divisor in (16, 12, 8, 6, 4, 3, 2):
            grid = self.grid.resized([smooth_size(max(n // divisor, 16), 8) for n in self.grid.shape])
            if (
                all(2 * m <= n for m, n in zip(grid.shape, self.grid.shape))
                and self.grid.tail(ends, grid.max_modes).max() < COARSE_TAIL
            ):
                initial = grid.retain(self.initial)
                self.coarse = Bridge(
                    Integrator(equation.on(grid), initial, self.integrator.stepper_name), initial, self.times
                )
                return

    @cached_property
    def _stability(self) -> Stability:
        return Stability(self.integrator)

    def _linear(self) -> Tensor:
        return rows(self.integrator.linear, [self.sample])[0].to(self.initial.device)

    def _step_for(self, excess: float) -> float:
        longest = max(self.intervals)
        steps = steps_within(longest, self.dt) * max(1.0, excess) ** (1 / self.integrator.stepper.order)
        return longest / math.ceil(min(steps, MOST_STEPS))

    def _step_errors(self, frames: Tensor, subset: list[int] | None = None) -> Tensor:
        gain = 2**self.integrator.stepper.order
        return (self.propagate(frames, 1, subset) - self.propagate(frames, 2, subset)) * (gain / (gain - 1))

    def _starts(self, frames: Tensor, members: list[int]) -> Tensor:
        return (
            torch.stack([frames[i - 1] if i else self.initial for i in members])
            if len(members) < len(frames)
            else torch.cat([self.initial[None], frames[:-1]])
        )

    def _advance(self, states: Tensor, i: int, dt: float, refinement: int = 1) -> Tensor:
        steps = steps_within(self.intervals[i], dt) * refinement
        return self.integrator.advance(
            states, float(self.times[i]), self.intervals[i] / steps, steps, samples=[self.sample] * len(states)
        )[:, 0]

"""The error of a run of steps, measured by step doubling, for each field on its own scale."""

import math

import numpy as np
import torch
from torch import Tensor

from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.pulses import STEPS_NEAR_A_JUMP
from torch_cfd.stepping.stability import group_norms
from torch_cfd.stepping.tableau import RowSteps

LEAST_CHANGE = 1e-4
"""The share of its size that a field counts as having changed in each step, so that a steady one can pass."""
NOISE_MARGIN = 2.4
"""Differences up to this multiple of the expected rounding error say nothing about the step."""
FAR_FROM_ROUND_OFF = 1e5
"""A tolerance of this many ε lies beyond the rounding error of any grid that fits in memory."""
CLOSURE_NOISE = 1 / 8
"""The share of its own ε that a less precise forcing or closure leaves in the estimate, however short the step."""


class StepError:
    """Errors as multiples of what is allowed: `tolerance` times the distance that each field travels.

    Args:
        integrator: Takes the steps.
        tolerance: As in `solve`.
    """

    def __init__(self, integrator: Integrator, tolerance: float) -> None:
        self.integrator = integrator
        self.tolerance = tolerance
        self._groups = integrator.equation.field_groups

    @torch.no_grad()
    def ahead(self, state: Tensor, steps: RowSteps, samples: list[int]) -> np.ndarray:
        """The error of two trial `steps` from each row of `state`, where nothing depends on time."""
        state = state.detach()
        trial = steps.instead(every=2)
        round_off = self._round_off(state, trial, samples) if self._is_near_round_off(state) else None  # with room left
        return self.of(state, self.integrator.advance_rows(state, trial, samples), trial, samples, round_off)

    @torch.no_grad()
    def of(
        self, start: Tensor, frames: Tensor, taken: RowSteps, samples: list[int], round_off: np.ndarray | None = None
    ) -> np.ndarray:
        """The largest error in any frame and field, for each row.

        Args:
            start: (row, field, *modes).
            frames: (row, frame, field, *modes).
            taken: The steps that gave them, with 2 or more between frames.
            samples: Which of the batch's samples the rows are.
            round_off: That of one step, if it has been measured.
        """
        start = start.detach()
        frames = frames.detach()
        _, dt, every, counts = taken
        fewer = (every + 1) // 2
        coarse = self.integrator.advance_rows(start, taken._replace(dt=dt * every / fewer, every=fewer), samples)
        difference = self._norms(coarse.sub_(frames))
        del coarse  # a large grid needs the room
        numbers = np.minimum(np.arange(1, frames.shape[1] + 1), counts[:, None])
        steps = (every[:, None] * numbers)[..., None]
        sizes = self._norms(frames)
        distance = self._norms(frames - start[:, None]) + LEAST_CHANGE * steps * sizes
        gain = (every / fewer)[:, None, None] ** self.integrator.stepper.order - 1
        tolerance = self._effective_tolerance
        limits = torch.finfo(frames.dtype)
        # In the tiny steps beside a jump, equal increments round the same way each time.
        beside_jump = not self.integrator.autonomous and steps.max() <= STEPS_NEAR_A_JUMP
        bias = NOISE_MARGIN * steps * limits.eps * sizes if beside_jump else 0.0

        def errors(rounding: np.ndarray) -> np.ndarray:
            noise = NOISE_MARGIN * np.sqrt(steps) * rounding + bias
            return (difference / (gain * tolerance * distance + noise + limits.tiny)).max((1, 2))

        with np.errstate(all="ignore"):
            if self._is_near_round_off(start):
                return errors(self._round_off(start, taken, samples) if round_off is None else round_off)
            result = errors(limits.eps * self._norms(start[:, None]))
            # A field that is zero but for the others' rounding errors would fail at any step.
            faint = (sizes.min(2) < math.sqrt(limits.eps) * sizes.max(2)).any(1) & (result > 1)
            return np.where(faint, errors(self._round_off(start, taken, samples)), result) if faint.any() else result

    @property
    def _effective_tolerance(self) -> float:
        return max(self.tolerance, CLOSURE_NOISE * self.integrator.sources.coarsest_eps)

    def _is_near_round_off(self, like: Tensor) -> bool:
        return self._effective_tolerance <= FAR_FROM_ROUND_OFF * torch.finfo(like.dtype).eps

    def _round_off(self, state: Tensor, taken: RowSteps, samples: list[int]) -> np.ndarray:
        """The rounding error of one step, which no smaller step can remove. It grows with the resolution."""
        one = taken.instead(every=1)
        end = self.integrator.advance_rows(state * (1 + torch.finfo(state.dtype).eps), one, samples)
        return self._norms(end.sub_(self.integrator.advance_rows(state, one, samples)))

    def _norms(self, frames: Tensor) -> np.ndarray:
        """(row, frame, field, *modes) → (row, frame, group)."""
        return group_norms(frames.flatten(0, 1), self._groups).reshape(*frames.shape[:2], -1)

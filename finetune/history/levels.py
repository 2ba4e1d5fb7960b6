"""The solver on a ladder of grids, each with its steps from one frame to the next."""

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from finetune.bridge import MOST_STEPS, intervals_between, too_far_apart
from finetune.smaller import on_grid
from torch_cfd.equations.base import Equation
from torch_cfd.grid import Grid, rms
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.schedule import steps_within
from torch_cfd.stepping.stability import Stability

RUNGS = tuple(map(Fraction, ("1", "4/3", "2", "8/3", "3", "4", "16/3", "6", "8", "12", "16")))
"""How many times the frames' modes each grid keeps. The thirds are the modes of 2, 4 and 8 times the points under the
2/3 rule, so that the ladder holds the grids on which data are usually computed."""
ROUNDING_PER_STEP = 4
"""In units of the precision. A trial step's error below this is rounding, which shorter steps cannot remove."""


class Level:
    """An equation on one grid, with fixed steps between given times.

    Args:
        flow: The equation, on this level's grid.
        times: (time,).
        guide: Spectra (time, field, *any modes) near the flow at those times. They bound the steps, and set the
            precision and the device.
        longest_step: A further bound.
    """

    def __init__(self, flow: Equation, times: np.ndarray, guide: Tensor, longest_step: float = math.inf) -> None:
        self.flow = flow
        self.grid = flow.grid
        self.times = times
        self.guide = guide
        self.longest_step = longest_step
        self.intervals = intervals_between(times)
        states = self.admit(guide)
        with torch.no_grad():
            self.integrator = Integrator(flow, states[0])
        stable = Stability(self.integrator).largest_step(states, [0] * len(states))
        bounds = np.minimum(stable[:-1], stable[1:]).clip(max=longest_step)
        if not (bounds * MOST_STEPS > self.intervals).all():
            raise too_far_apart()
        self.steps = [steps_within(*pair) for pair in zip(self.intervals, bounds.tolist())]

    @property
    def work(self) -> float:
        """The points of the padded grid times the steps, for an average interval."""
        return math.prod(self.grid.padded.shape) * float(np.mean(self.steps or [1]))

    @property
    def shortest_step(self) -> float:
        """The shortest step of any interval."""
        return min(interval / steps for interval, steps in zip(self.intervals, self.steps))

    def admit(self, spectra: Tensor) -> Tensor:
        """Spectra (..., field, *any modes) as states of this level."""
        return self.flow.constrained(self.grid.retain(spectra))

    def advance(self, states: Tensor, index: int) -> Tensor:
        """Take states (member, field, *modes) from times[index] to the next time."""
        steps = self.steps[index]
        return self._step(states, index, self.intervals[index] / steps, steps)

    @torch.no_grad()
    def run(self, states: Tensor, kicks: Tensor | None = None) -> Tensor:
        """The states (member, time − 1, field, *modes) at every later time.

        Args:
            states: (member, field, *modes) at the first time.
            kicks: What to add at each later time, shaped like the result.
        """
        later = []
        for index in range(len(self.intervals)):
            states = self.advance(states, index)
            if kicks is not None:
                states = states + kicks[:, index]
            later.append(states)
        return torch.stack(later, 1)

    def with_equation(self, flow: Equation, times: np.ndarray) -> "Level":
        """This level for other parameters or times. `flow` is on any grid."""
        return Level(on_grid(flow, self.grid), times, self.guide, self.longest_step)

    @torch.no_grad()
    def accurate(self, state: Tensor, observed: Grid, accuracy: float) -> "Level":
        """This level, with steps whose relative error over an interval is at most about `accuracy`.

        Args:
            state: (field, *any modes), typical of the last interval.
            observed: Only this grid's modes count.
            accuracy: The error allowed.
        """
        if not self.intervals:
            return self
        states = self.admit(state[None])
        dt = self.intervals[-1] / self.steps[-1]
        difference = self._step(states, -2, dt, 1) - self._step(states, -2, dt / 2, 2)
        local = (rms(observed.retain(difference)) / rms(states)).item()
        excess = local * self.steps[-1] / accuracy
        if not excess > 1 or local < ROUNDING_PER_STEP * torch.finfo(state.dtype).eps:
            return self
        shorter = dt / excess ** (1 / self.integrator.stepper.order)
        shortest = 2 * max(self.intervals) / MOST_STEPS
        level = Level(self.flow, self.times, self.guide, max(shorter, shortest))
        # Far from the asymptotic regime, the order does not predict the new error.
        return level.accurate(state, observed, accuracy) if shortest < shorter < dt / 2 else level

    def _step(self, states: Tensor, index: int, dt: float, steps: int) -> Tensor:
        return self.integrator.advance(states, float(self.times[index]), dt, steps)[:, 0]


def finer_grids(flow: Equation, than: Grid) -> Iterator[Grid]:
    """The rungs of the ladder above a grid.

    There are none for an equation with a closure, which itself stands for the scales that its grid lacks.

    Args:
        flow: The equation, on the frames' grid.
        than: The grid to start above.
    """
    if not flow.rebuildable or flow.closures:
        return
    for ratio in RUNGS:
        shape = [2 * math.ceil(ratio * n / 2) for n in flow.grid.shape]
        if all((n - 1) // 2 > top for n, top in zip(shape, than.max_modes)):
            than = Grid(shape, flow.grid.length)
            yield than

"""Tune one prediction for a posed problem, on the smallest grid that is shown to hold the flow."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from finetune.bridge import Bridge
from finetune.norms import defect_norm
from finetune.optimizers import Search, sizes
from finetune.problem import Problem, reconsidered
from finetune.settings import Tuning
from finetune.smaller import smallest_grid
from finetune.status import status
from finetune.tuning import Tuned, tune
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid, rms

STATE_SHARE = 0.03
"""A smaller grid is tried if the known state has less than this share of the tolerance near and beyond its limit."""
GRID_SHARE = 0.1
"""Its result stands if the grid's measured error is below this share of the tolerance."""
ROUGH_TAIL = 1e-6
ROUGH_POINTS = 1 / 4
"""A grid with at most this share of the points, which holds the state to `ROUGH_TAIL`, serves for the first updates."""
OUTSIDE_SHARE = 0.1
"""Modes beyond the grid in use count as defects, while that changes the residual's square by this share squared."""
ESTIMATE_TOLERANCE = 1e-5
ESTIMATE_MARGIN = 10
"""An estimate without tuning is made to `ESTIMATE_TOLERANCE`, if every frame's error is this many times larger."""


class Solved(NamedTuple):
    """How tuning went.

    Attributes:
        problem: What was solved.
        predicted: The prediction's spectra, with every mode of the problem's grid.
        tuned: The end of the search. Its spectra may be those of a smaller grid.
        residuals: At the start, and after each update.
        dt: A step at which the solver on the problem's grid is as accurate as the one that bridged the frames.
    """

    problem: Problem
    predicted: Tensor
    tuned: Tuned
    residuals: list[float]
    dt: float

    @property
    def is_untouched(self) -> bool:
        """Whether the prediction is the result."""
        return len(self.residuals) == 1 and self.tuned.failure is not None


def solve_problem(problem: Problem, predict: Callable[[Problem], Tensor], options: Tuning) -> Solved:
    """Tune, and start again on a finer grid if the flow turns out to need one.

    Args:
        problem: As first posed.
        predict: Gives the spectra (time, field, *modes) of the prediction, with every mode of a problem's grid.
        options: How to tune.
    """
    solved = _solved(problem, predict(problem), options)
    if solved.tuned.solution.shape[1:] != problem.state.shape:  # even a smaller grid holds the flow
        return solved
    revised = reconsidered(problem, solved.tuned.solution, options)
    if revised.flow.grid == problem.flow.grid:
        return solved._replace(problem=revised)
    return _solved(revised, predict(revised), options)


def _solved(problem: Problem, predicted: Tensor, options: Tuning) -> Solved:
    if not torch.view_as_real(predicted).sum().isfinite():
        raise InputError("the prediction holds NaN or infinite values")
    status("measuring the residual")
    if not options.budget and problem.tolerance < ESTIMATE_TOLERANCE and problem.dt is None:
        rough = _Attempt(problem, predicted, options.but(tolerance=ESTIMATE_TOLERANCE)).run()
        solution = rough.tuned.solution
        errors = rms(solution - rough.tuned.point.frames) / sizes(solution)
        if errors.min() > ESTIMATE_MARGIN * ESTIMATE_TOLERANCE:
            return rough
    return _Attempt(problem, predicted, options.but(tolerance=problem.tolerance)).run()


class _Attempt:
    """One search, to the tolerance of the `options`."""

    def __init__(self, problem: Problem, predicted: Tensor, options: Tuning) -> None:
        self.problem = problem
        self.predicted = predicted
        self.options = options
        self.whole = Bridge.of(problem.flow, problem.state, problem.times, options.stepper)
        # The floor's step was chosen for the default scheme. Any other needs its own.
        fixed_dt = problem.dt if options.stepper == "etdrk4" else None
        if fixed_dt is not None:
            self.whole.dt = min(fixed_dt, options.dt or math.inf)
            self.whole.tangent_dt = fixed_dt
        self.search = Search(options, fixed_steps=fixed_dt is not None)

    def run(self) -> Solved:
        search = self.search
        whole = self.whole
        bridge = whole.on(self._first_grid())
        frames = self._admitted(bridge, self.predicted)
        search.choose_steps(bridge, frames)
        first = search.evaluate(bridge, frames)
        before = self._residual_before(bridge, first.frames, first.residual)
        tuned = tune(bridge, first, search, self.problem.state_error)
        if bridge is not whole and not self._grid_held(bridge, tuned):
            frames = self._admitted(whole, tuned.point.frames if search.residuals else self.predicted)
            search.choose_steps(whole, frames)
            point = search.evaluate(whole, frames)
            if search.residuals:
                search.residuals[-1] = point.residual
            tuned = tune(whole, point, search, self.problem.state_error)
        whole.integrator.release_tables()
        return Solved(self.problem, self.predicted, tuned, [before, *search.residuals], whole.dt)

    def _first_grid(self) -> Grid:
        flow = self.problem.flow
        state = self.problem.state[None]
        if self.problem.dt is not None:  # recovery chose the smallest grid that it could
            return flow.grid
        grid = smallest_grid(flow, state, STATE_SHARE * self.options.tolerance)
        if grid != flow.grid or not self.options.budget:
            return grid
        rough = smallest_grid(flow, state, ROUGH_TAIL)
        return rough if math.prod(rough.shape) <= ROUGH_POINTS * math.prod(grid.shape) else grid

    def _admitted(self, bridge: Bridge, spectra: Tensor) -> Tensor:
        return bridge.flow.constrained(bridge.grid.retain(spectra)).to(self.problem.state)

    def _residual_before(self, bridge: Bridge, frames: Tensor, inside: float) -> float:
        """That of the whole prediction, from the residual `inside` of the `frames` that the `bridge` has admitted."""
        whole = self.whole
        if frames is self.predicted:
            return inside
        complete = whole.grid.complete
        outside = defect_norm(complete, self.predicted - complete.retain(frames), whole.intervals, self.options.norm)
        if bridge is whole or outside <= OUTSIDE_SHARE * inside:
            return math.hypot(inside, outside)
        frames = self._admitted(whole, self.predicted)
        whole.dt = min(bridge.dt, whole.stable_step(frames))
        return self._residual_before(whole, frames, self.search.evaluate(whole, frames).residual)

    def _grid_held(self, bridge: Bridge, tuned: Tuned) -> bool:
        """Whether the smaller grid of the `bridge` served, by a step on both from the frame with the largest tail."""
        whole = self.whole
        solution = tuned.solution
        worst = int(bridge.grid.tail(solution).amax(1).argmax())
        start = solution[worst : worst + 1]
        whole.dt = min(bridge.dt, whole.stable_step(whole.grid.retain(start)))
        difference = whole.step(whole.grid.retain(start), whole.dt) - whole.grid.retain(bridge.step(start, whole.dt))
        lost = whole.initial - whole.grid.retain(bridge.initial)
        error = rms(difference) * sum(whole.intervals) / whole.dt + rms(lost[None])
        return bool(error * max(tuned.growth, 1.0) <= GRID_SHARE * self.options.tolerance * sizes(solution).min())

"""From known frames to the problem that tuning solves: an equation on a grid, a state, and what limits the answer."""

import time
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from finetune.estimate import OWN_GRID_ERROR, Ladder, outlook
from finetune.history import checks
from finetune.history.findings import Findings
from finetune.history.levels import Level
from finetune.history.observations import Observations
from finetune.history.recovery import level_work, recover
from finetune.history.sampling import Sampling
from finetune.settings import Tuning
from finetune.status import status
from torch_cfd.equations.base import Equation

TUNING_SHARE = 0.03
"""Tuning stops at this share of the error that the known frames leave."""
TAIL_GROWTH = 10.0
"""Exact frames vouch for their grid until the flow's tail has grown this many times."""
STORED_MISFIT = 1e-7
"""A misfit above this is the frames' own error, and not that of the solve which measured it."""


@dataclass(frozen=True)
class Problem:
    """What is to be solved for one trajectory.

    Attributes:
        flow: The equation, on the grid of the refinement.
        state: (field, *modes) at the last known frame.
        times: That frame's, and the future ones.
        sampling: How the frames come from the flow.
        findings: The summary for users.
        floor: (time,): the relative error that no tuning can remove.
        tolerance: The error that tuning may add.
        state_error: For exact frames, the relative error with which they were stored.
        dt: The bridge's step, if the floor makes it needless to measure that step's error.
        seconds: How long reading the known frames took.
    """

    flow: Equation
    state: Tensor
    times: np.ndarray
    sampling: Sampling
    findings: Findings
    floor: Tensor
    tolerance: float
    state_error: float = 0.0
    dt: float | None = None
    seconds: float = 0.0


def pose(flow: Equation, known: Tensor, times: np.ndarray, options: Tuning) -> Problem:
    """Read the known frames.

    Args:
        flow: The equation of one trajectory, on the frames' grid.
        known: (known, *flow.field_shape) in float64, with NaN in any gaps.
        times: Theirs, and then the future ones.
        options: What is stated of the frames, and the tolerance.
    """
    start = time.perf_counter()
    problem = _pose(flow, known, times, options)
    return replace(problem, seconds=time.perf_counter() - start)


def _pose(flow: Equation, known: Tensor, times: np.ndarray, options: Tuning) -> Problem:
    status("reading the known frames")
    observations = Observations.of(flow, known, times[: len(known)])
    future = times[len(known) - 1 :]
    misfit = checks.last_step_misfit(flow, observations)
    if _is_exact(observations, misfit, options):
        single = torch.equal(known[-1].float().double(), known[-1])
        state_error = min(misfit, checks.EXACT_MISFIT) if single or misfit > STORED_MISFIT else 0.0
        state = flow.constrained(flow.grid.retain(observations.spectra[-1]))
        findings = Findings("exact", flow.grid.shape, misfit=misfit)
        floor = torch.zeros(len(future) - 1, dtype=torch.float64)
        sampling = Sampling(observations.grid)
        return Problem(flow, state, future, sampling, findings, floor, options.tolerance, state_error)

    recovery = recover(flow, observations, options, misfit)
    fixed_grid = options.fine_grid is not None or options.sampling == "exact"
    level, state, floor = outlook(recovery, future, options.tolerance, fixed_grid)
    findings = recovery.findings(level.grid)
    problem = Problem(level.flow, state, future, recovery.sweep.sampling, findings, floor, options.tolerance)
    if recovery.keeps_last_frame and level.grid == flow.grid:
        return replace(problem, state=state.to(torch.complex128))
    return _limited_by_floor(problem, level)


@torch.no_grad()
def reconsidered(problem: Problem, solution: Tensor, options: Tuning) -> Problem:
    """Add the grid's own error, where exact frames are followed by finer scales than they ever had.

    Args:
        problem: The problem as first posed.
        solution: Its solution (time, field, *modes).
        options: The tolerance, and the effort.

    Returns:
        The problem with that floor, or on a finer grid if the error is large.
    """
    flow = problem.flow
    if problem.findings.sampling != "exact" or options.sampling == "exact":
        return problem
    vouched_for = TAIL_GROWTH * flow.grid.tail(problem.state).max().item()
    if flow.grid.tail(solution).max() <= max(vouched_for, options.tolerance):
        return problem
    own = Level(flow, problem.times, torch.cat([problem.state[None], solution]))
    ladder = Ladder(flow, problem.sampling, problem.state, own, options.tolerance)
    allowed = torch.full_like(problem.floor, options.tolerance)
    level, error = ladder.climb(ladder.level(flow.grid), allowed, level_work(flow, options), fixed=True)
    if error.max() <= OWN_GRID_ERROR:
        return replace(problem, floor=error)
    level, error = ladder.climb(level, allowed, level_work(flow, options), fixed=False)
    findings = problem.findings._replace(grid=level.grid.shape)
    finer = replace(problem, flow=level.flow, state=level.admit(problem.state), findings=findings, floor=error)
    return _limited_by_floor(finer, level)


def _is_exact(observations: Observations, misfit: float, options: Tuning) -> bool:
    if options.fit or options.noise or options.fine_grid or options.sampling in ("truncated", "points"):
        return False
    untested = not (options.check and observations.tests)
    return misfit <= checks.EXACT_MISFIT or (options.sampling == "exact" and untested and observations.present is None)


def _limited_by_floor(problem: Problem, level: Level) -> Problem:
    tolerance = max(problem.tolerance, TUNING_SHARE * problem.floor.min().item())
    return replace(problem, tolerance=tolerance, dt=level.shortest_step)

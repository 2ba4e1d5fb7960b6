"""Judge closed solvers after the fact: by their forecasts, their long runs and their time."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_cfd.closures.solvers import ClosedSolver, Window, evolve
from torch_cfd.diagnostics import field_spectra
from torch_cfd.equations.base import Equation
from torch_cfd.errors import BlowUpError
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.solver import trajectory

LARGEST_GROWTH = 3.0
"""A long run counts as bounded while its RMS is within this factor of the largest in the data."""
TIMING_ROUNDS = 7


class LongRun(NamedTuple):
    """What became of a long run.

    Attributes:
        bounded_frames: How many of its frames were bounded.
        spectrum: Its mean `shell_powers`, or None unless all were.
    """

    bounded_frames: int
    spectrum: list[float] | None


def shell_powers(flow: Equation, frames: Tensor) -> tuple[Tensor, Tensor]:
    """The whole shells' wavenumbers (shell,), and mean(u²)/2 (..., shell) of `frames` of `flow`, over all fields."""
    wavenumbers, powers = field_spectra(flow, frames)
    whole = (wavenumbers > 0) & (wavenumbers <= min(flow.grid.max_wavenumbers))
    return wavenumbers[whole].cpu(), powers.sum(-2)[..., whole].cpu()


@torch.no_grad()
def long_run(solver: ClosedSolver, windows: Sequence[Window], frames: int) -> LongRun:
    """Run `solver` for so many `frames` from the start of the first of the `windows`, which all set the bound."""
    first = windows[0]
    bound = LARGEST_GROWTH**2 * max(window.frames.square().flatten(1).mean(1).max().item() for window in windows)
    equation = solver.equation(first.flow)
    state = equation.grid.retain(first.flow.to_state(first.frames[:1]))
    start = first.times[0]
    times = start + first.spacing * np.arange(1, frames + 1)
    total = torch.zeros(())
    try:
        for block in trajectory(Integrator(equation, state), state, times, solver.dt, start):
            fields = first.flow.to_field(block.frames[0])
            is_bounded = (fields.square().flatten(1).mean(1) <= bound).tolist()
            if not all(is_bounded):
                return LongRun(block.first_frame + is_bounded.index(False), None)
            total = total + shell_powers(first.flow, fields)[1].double().sum(0)
    except BlowUpError as error:
        return LongRun(int(np.searchsorted(times, error.time)), None)
    return LongRun(frames, (total / frames).tolist())


def spectrum_error(spectrum: Sequence[float], truth: Sequence[float]) -> float:
    """How far a `spectrum` is from the `truth`: the geometric mean over shells of the larger ratio, less 1."""
    tiny = np.finfo(float).tiny
    return math.expm1(np.abs(np.log(np.add(spectrum, tiny)) - np.log(np.add(truth, tiny))).mean())


@torch.no_grad()
def forecast_seconds(solvers: Sequence[ClosedSolver], window: Window) -> list[float]:
    """The least time that each of the `solvers` takes for `window`. They take turns, so that all share any load."""
    equations = [solver.equation(window.flow) for solver in solvers]
    least = [math.inf] * len(solvers)
    for _ in range(TIMING_ROUNDS):
        for index, (solver, equation) in enumerate(zip(solvers, equations)):
            started = time.perf_counter()
            evolve(equation, window.flow, window.frames[0], window.times[1:], solver.dt, window.times[0]).cpu()
            least[index] = min(least[index], time.perf_counter() - started)
    return least


def plain_error_at(seconds: float, plain: Sequence[tuple[float, float]]) -> float | None:
    """The plain solver's error in so many `seconds`, or None beyond the times that were measured.

    Args:
        seconds: The time allowed.
        plain: Its seconds and error on each grid. A power law joins those that no quicker one beats.
    """
    front: list[tuple[float, float]] = []
    for point in sorted(plain):
        if not front or point[1] < front[-1][1]:
            front.append(point)
    if not front or not front[0][0] <= seconds <= max(plain)[0]:
        return None
    times, errors = np.log(np.maximum(front, np.finfo(float).tiny)).T
    return math.exp(np.interp(math.log(seconds), times, errors))

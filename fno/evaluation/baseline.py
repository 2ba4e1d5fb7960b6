"""A model beside the solver, which starts from the same frames: each one's error against its time."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fno.data.compatibility import holds_points
from fno.evaluation.subject import ModelLike, Subject, subject_of
from fno.models import Forecaster
from fno.models.points import at_points, containing
from torch_cfd.closures import best_closure
from torch_cfd.closures.solvers import ClosedSolver, Window, evolve
from torch_cfd.diagnostics import relative_error
from torch_cfd.errors import BlowUpError, InputError
from torch_cfd.grid import smooth_size
from torch_cfd.storage import Dataset

COMPARED_SAMPLES = 8
LADDER = (0.25, 0.375, 0.5, 0.75, 1, 1.5, 2, 3)
"""The solver's grids, in units of the frames'."""
FEWEST_POINTS = 16
"""Per axis, unless the frames have fewer."""
SLOWEST = 20
"""The ladder ends with a solver that takes this many times the model's time."""
CLOSED_POINTS = 128**2
"""On larger frames, fitting a closure takes minutes."""
RESOLVED = 1e-3
"""A plain solver with less error than this leaves nothing for a closure to gain."""


class Point(NamedTuple):
    """A forecaster's `name`, its mean relative L² `error` over all output frames, and its `seconds` a forecast."""

    name: str
    error: float
    seconds: float


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns.

    Attributes:
        model: The model's point.
        plain: The solver's, on a ladder of grids.
        closed: That of the solver with its best cheap closure, if one helps.
        samples: The trajectories that all of them forecast.
        training_seconds: What the model's training took, if that is known.
    """

    model: Point
    plain: list[Point]
    closed: Point | None
    samples: int
    training_seconds: float | None

    @property
    def solver_error(self) -> float:
        """The solver's error in the model's time, between its neighbouring points. Infinite if none is that fast."""
        front = self._front()
        if not front or self.model.seconds < front[0].seconds:
            return math.inf
        return _between(self.model.seconds, [point.seconds for point in front], [point.error for point in front])

    @property
    def solver_seconds(self) -> float:
        """The solver's time for the model's error, in the same way. Infinite if no point is that accurate."""
        front = self._front()[::-1]
        if not front or self.model.error < front[0].error:
            return math.inf
        return _between(self.model.error, [point.error for point in front], [point.seconds for point in front])

    @property
    def break_even(self) -> float | None:
        """The forecasts after which training has paid off, at most. None if that is not known."""
        needed = self.solver_seconds
        if math.isinf(needed):  # a solver that is accurate enough is slower than all that were tried
            needed = max(point.seconds for point in self.plain)
            if needed <= self.model.seconds:
                return None
        if needed <= self.model.seconds:
            return math.inf
        return None if self.training_seconds is None else self.training_seconds / (needed - self.model.seconds)

    def _front(self) -> list[Point]:
        """The solver's points that no faster one beats, from the fastest on."""
        front: list[Point] = []
        for point in sorted([*self.plain, *filter(None, [self.closed])], key=lambda point: point.seconds):
            if point.error < (front[-1].error if front else math.inf):
                front.append(point)
        return front


def compare(
    model: ModelLike,
    data: Path | str,
    *,
    samples: int | None = None,
    in_steps: int | None = None,
    device: torch.device | str | None = None,
    factory: str | None = None,
) -> Comparison:
    """Time and score a model and the solver, one forecast at a time, on the first unseen trajectories.

    Args:
        model: Any module from history to future, or a model folder.
        data: A dataset that states its equation.
        samples: At most this many trajectories, and never more than 8.
        in_steps: As in `evaluate`, like `device` and `factory`.
    """
    with Dataset(data) as dataset:
        most = COMPARED_SAMPLES if samples is None else min(samples, COMPARED_SAMPLES)
        subject = subject_of(model, dataset, most, device, in_steps, factory)
        histories, windows = _windows(subject, dataset)
        forecaster = subject.model
        forecasts = [
            partial(_forecast, forecaster.given(dataset.viscosities([row])), history)
            for row, history in zip(subject.rows, histories)
        ]
        ours = _measured("the model", forecasts, windows)
        points = holds_points(dataset)
        plain = _plain_solvers(windows, points, ours)
        closed = None
        others = sorted(set(range(dataset.samples)) - set(subject.rows))
        if others and math.prod(dataset.shape) <= CLOSED_POINTS and min(point.error for point in plain) > RESOLVED:
            solver = best_closure(dataset, others, device=forecaster.device)
            closed = None if solver.closure is None else _solved(solver, windows, points)
    return Comparison(ours, plain, closed, len(windows), forecaster.provenance.get("seconds"))


def _windows(subject: Subject, data: Dataset) -> tuple[list[Tensor], list[Window]]:
    """Each trajectory's history, and its last frame with those that follow. Both sides work in float32."""
    config = subject.model.config
    last = subject.rows.start + config.in_steps - 1
    if last + config.out_steps >= len(data.times):
        raise InputError(f"{data.path} is too short for {config.in_steps} frames in and {config.out_steps} out")
    times = (data.times[last] + data.spacing * np.arange(config.out_steps + 1)).tolist()
    histories = []
    windows = []
    for row in subject.rows:
        frames = data.read(row, subject.rows.start, last + config.out_steps + 1).to(subject.model.device, torch.float32)
        histories.append(frames[: config.in_steps])
        windows.append(Window(data.equation(row, dealias="3/2"), times, frames[config.in_steps - 1 :]))
    return histories, windows


def _plain_solvers(windows: Sequence[Window], points: bool, model: Point) -> list[Point]:
    """Climb the ladder until the solver's points lie on both sides of the `model`'s, or cannot."""
    solvers = []
    own = windows[0].flow.grid.shape
    for shape in _ladder(own):
        try:
            point = _solved(ClosedSolver(shape).with_longest_step(windows), windows, points)
        except InputError:  # the equation cannot move to this grid
            if shape == own:
                raise
            continue
        solvers.append(point)
        is_beyond = point.error < model.error and point.seconds > model.seconds
        if is_beyond or point.seconds > SLOWEST * model.seconds or point.error < RESOLVED * model.error:
            break
    return solvers


def _ladder(shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    for ratio in LADDER:
        if ratio == 1:
            yield tuple(shape)
        elif ratio > 1 or ratio * min(shape) >= FEWEST_POINTS:
            yield tuple(smooth_size(math.ceil(ratio * points)) for points in shape)


def _forecast(model: Forecaster, history: Tensor) -> Tensor:
    with model.inference():
        future: Tensor = model(history[None])[0]
    return future


def _solved(solver: ClosedSolver, windows: Sequence[Window], points: bool) -> Point:
    return _measured(solver.name, [_solver_forecast(solver, window, points) for window in windows], windows)


def _solver_forecast(solver: ClosedSolver, window: Window, points: bool) -> Callable[[], Tensor]:
    """The work of one forecast, whose frames are sampled as the data's are."""
    flow = window.flow
    own = flow.grid
    shown = containing(own, solver.shape) if points else own
    shown_flow = flow if shown == own else flow.on(shown)
    equation = solver.equation(flow)
    start = shown.resample(window.frames[0])
    return lambda: at_points(evolve(equation, shown_flow, start, window.times[1:], solver.dt, window.times[0]), own)


@torch.no_grad()
def _measured(name: str, forecasts: Sequence[Callable[[], Tensor]], windows: Sequence[Window]) -> Point:
    """The first forecast runs twice, so that no compilation counts. One that blows up has an infinite error."""
    errors = []
    seconds = []
    for forecast, window in [(forecasts[0], windows[0]), *zip(forecasts, windows)]:
        start = time.perf_counter()
        try:
            future = forecast()
            if future.is_cuda:
                torch.cuda.synchronize()
        except BlowUpError:
            future = torch.full_like(window.frames[1:], math.inf)
        seconds.append(time.perf_counter() - start)
        errors.append(relative_error(future, window.frames[1:], future.ndim).nan_to_num(math.inf, math.inf).item())
    return Point(name, statistics.mean(errors[1:]), statistics.median(seconds[1:]))


def _between(value: float, known: list[float], wanted: list[float]) -> float:
    """Interpolate on logarithmic axes. Beyond the `known` values it keeps the nearest."""
    logs = np.log(np.clip([known, wanted], np.finfo(float).tiny, None))
    return math.exp(np.interp(math.log(max(value, np.finfo(float).tiny)), *logs))

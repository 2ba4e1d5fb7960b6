"""Refine trajectories, from a model's last layer or from any prediction, and estimate their errors."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from finetune.bridge import Bridge
from finetune.estimate import LARGEST_ERROR, distance
from finetune.layer import TunedModel, frozen
from finetune.optimizers import Search
from finetune.problem import Problem, pose, reconsidered
from finetune.residuals import checked_trajectories, defect_norm
from finetune.results import Refinement, Report, trusted_until
from finetune.settings import Tuning
from finetune.status import status
from finetune.tuning import Tuned, tune
from fno.models import Forecaster, as_forecaster
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.grid import rms
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.schedule import Times


class _Solved(NamedTuple):
    """A problem, the prediction's spectra with every mode of its grid, and how tuning went."""

    problem: Problem
    predicted: Tensor
    tuned: Tuned
    residuals: list[float]
    dt: float

    @property
    def refined(self) -> Tensor:
        if len(self.residuals) == 1 and self.tuned.failure is not None:
            return self.predicted
        return self.problem.flow.grid.complete.retain(self.tuned.point.frames).to(self.predicted)


def refine(
    model: nn.Module, history: Tensor, flow: Equation, out_steps: int | None = None, *, t0: float = 0.0, **options: Any
) -> list[Refinement]:
    """Fine-tune a copy of a model's last linear spectral layer, for each trajectory of a batch.

    Args:
        model: An ST-FNO, or any module that `fno.train`, `fno.load` or `fno.wrap` has described, which is given
            such a layer. It stays unchanged.
        history: The known frames (batch, time, [field,] *shape). They may be coarse or noisy, and NaN marks a gap.
        flow: The equation, on the frames' grid. Its parameters may differ from sample to sample.
        out_steps: Frames over the model's horizon. By default, as trained.
        t0: The time of the last known frame.
        **options: The fields of `Tuning`.

    Returns:
        One result for each trajectory.
    """
    tuning = Tuning(**options)
    network = frozen(as_forecaster(model))
    steps = network.checked_steps(out_steps)
    flow.grid.require_field(history, "the history")
    frames = network.with_channels(history.detach().double())
    if frames.shape[2] != flow.fields:
        raise InputError(f"the model has {frames.shape[2]} field(s), and the equation {flow.fields}")
    past = t0 + network.config.spacing * np.arange(1 - frames.shape[1], 1)
    times = np.concatenate([past, t0 + network.offsets(steps)])
    results = []
    for sample, known in enumerate(frames.squeeze(2)):
        problem = pose(flow.select(sample, frames.shape[:1]), known, times, tuning)
        results.append(tune_model(network.given(problem.flow.parameters.get("viscosity")), known, problem, tuning))
    return results


def refine_frames(flow: Equation, frames: Tensor, times: Times, known: int = 1, **options: Any) -> list[Refinement]:
    """Refine any model's prediction.

    Args:
        flow: The equation, on the frames' grid. Its parameters may differ from sample to sample.
        frames: (..., time, [field,] *shape): the known frames, and then the predicted ones. The known ones may be
            coarse or noisy, and NaN marks a gap in them.
        times: (time,).
        known: How many of the frames are known.
        **options: The fields of `Tuning`.

    Returns:
        One result for each trajectory, in the order of the flattened batch.
    """
    tuning = Tuning(**options)
    times, trajectories, batch_shape = checked_trajectories(flow, frames, times, known, gaps=True)
    return [
        _refine_prediction(trajectory[:known], trajectory[known:], flow.select(sample, batch_shape), times, tuning)
        for sample, trajectory in enumerate(trajectories.detach().double())
    ]


def estimate_error(flow: Equation, frames: Tensor, times: Times, known: int = 1, **options: Any) -> Tensor:
    """The relative L² distance of each predicted frame from the real flow, without ground truth.

    Args:
        flow: The equation, on the frames' grid.
        frames: (..., time, [field,] *shape), as for `refine_frames`.
        times: (time,).
        known: How many of the frames are known.
        **options: The fields of `Tuning`.

    Returns:
        (..., time − known).
    """
    results = refine_frames(flow, frames, times, known, **options | {"iterations": 0})
    estimates = torch.stack([result.report.estimate_before for result in results])
    return estimates.view(*frames.shape[: -len(flow.field_shape) - 1], -1).to(frames)


def tune_model(network: Forecaster, known: Tensor, problem: Problem, options: Tuning) -> Refinement:
    """The second half of `refine`, for one trajectory whose history has been read.

    Args:
        network: The `frozen` model.
        known: The history (time, [field,] *shape) in float64.
        problem: What `pose` made of it.
        options: How to tune.
    """
    start = time.perf_counter() - problem.seconds
    steps = len(problem.times) - 1
    slope: Tensor | float = 1.0

    def untuned(problem: Problem) -> TunedModel:
        return TunedModel.untuned(network, problem.flow.grid.complete, problem.sampling.points)

    @torch.no_grad()
    def predict(problem: Problem) -> Tensor:
        nonlocal slope
        spectra, slope = untuned(problem).spectra(known[None], steps)
        return spectra[0]

    solved = _solve(problem, predict, options)
    model = untuned(solved.problem).changed_by((solved.refined - solved.predicted)[None], slope)
    with torch.no_grad():
        refined = model.spectra(known[None], steps)[0][0]
    result = _result(solved, solved.problem.sampling.observe(solved.predicted), refined, start)
    result.model = model.simplest(has_gaps=bool(known.isnan().any()))
    return result


def _refine_prediction(
    known: Tensor, prediction: Tensor, flow: Equation, times: np.ndarray, options: Tuning
) -> Refinement:
    start = time.perf_counter()
    prediction = prediction.reshape(len(prediction), -1, *flow.grid.shape)
    spectra = flow.grid.complete.to_spectral(prediction)
    problem = pose(flow, known, times, options)
    solved = _solve(problem, lambda problem: problem.flow.grid.complete.retain(spectra), options)
    return _result(solved, prediction, solved.refined, start)


def _solve(problem: Problem, predict: Callable[[Problem], Tensor], options: Tuning) -> _Solved:
    """Tune, and start again on a finer grid if the flow turns out to need one."""
    solved = _tune(problem, predict(problem), options)
    revised = reconsidered(problem, solved.tuned.solution, options)
    if revised.flow.grid == problem.flow.grid:
        return solved._replace(problem=revised)
    return _tune(revised, predict(revised), options)


def _tune(problem: Problem, predicted: Tensor, options: Tuning) -> _Solved:
    if not rms(predicted).sum().isfinite():
        raise InputError("the prediction holds NaN or infinite values")
    status("measuring the residual")
    flow = problem.flow
    with torch.no_grad():
        bridge = Bridge(Integrator(flow, problem.state, options.stepper), problem.state, problem.times)
    # The floor's step was chosen for the default scheme. Any other needs its own.
    fixed_dt = problem.dt if options.stepper == "etdrk4" else None
    if fixed_dt is not None:
        bridge.dt = min(fixed_dt, options.dt or math.inf)
        bridge.tangent_dt = fixed_dt
    search = Search(options.but(tolerance=problem.tolerance), fixed_steps=fixed_dt is not None)
    admissible = flow.constrained(flow.grid.retain(predicted))
    frames = admissible.to(problem.state)
    search.choose_steps(bridge, frames)
    first = search.evaluate(bridge, frames)

    before = first.residual
    if admissible is not predicted:
        complete = flow.grid.complete
        outside = defect_norm(complete, predicted - complete.retain(admissible), bridge.intervals, options.norm)
        before = math.hypot(before, outside)
    tuned = tune(bridge, first, search, problem.state_error)
    return _Solved(problem, predicted, tuned, [before, *search.residuals], bridge.dt)


def _result(solved: _Solved, prediction: Tensor, refined: Tensor, start: float) -> Refinement:
    """`prediction` is (time, field, *shape), and `refined` the result's spectra."""
    problem, _, tuned, residuals, dt = solved
    untouched = solved.refined is solved.predicted
    trajectory = prediction if untouched else problem.sampling.observe(refined)
    solution = problem.sampling.observe(tuned.solution.to(refined))
    floor = problem.floor.hypot(tuned.inherited).clamp(max=LARGEST_ERROR)
    before = distance(prediction, solution).hypot(floor)
    after = distance(trajectory, solution).hypot(floor)
    report = Report(
        residuals,
        residuals[0] if untouched else tuned.point.residual,
        before,
        after,
        tuned.failure,
        dt,
        floor,
        trusted_until(problem.times, after),
        problem.findings,
    )
    flow = problem.flow
    fine = trajectory if flow.grid.shape == problem.sampling.grid.shape else flow.grid.to_physical(refined)
    state = flow.to_field(problem.state.to(refined))
    prediction, trajectory, fine = (frames.squeeze(1) for frames in (prediction, trajectory, fine))
    seconds = time.perf_counter() - start
    return Refinement(problem.times[1:], prediction, trajectory, fine, state, flow, report, seconds)

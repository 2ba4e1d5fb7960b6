"""Refine trajectories, from a model's last layer or from any prediction, and estimate their errors."""

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from finetune.estimate import LARGEST_ERROR, distance
from finetune.history.sampling import Sampling
from finetune.layer import TunedModel, frozen
from finetune.problem import Problem, pose
from finetune.residuals import checked_trajectories
from finetune.results import Refinement, Report, trusted_until
from finetune.settings import Tuning
from finetune.solving import Solved, solve_problem
from fno.models import STFNO, Forecaster, as_forecaster
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.stepping.schedule import Times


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

    def predict(problem: Problem) -> Tensor:
        nonlocal slope
        model = untuned(problem)
        # Inference mode is faster, but a user's module might keep tensors from it, which no training could use.
        with torch.inference_mode() if isinstance(network, STFNO) else torch.no_grad():
            spectra, slope = model.spectra(known[None], steps)
        return spectra[0].clone()

    solved = solve_problem(problem, predict, options)
    result = _result(solved, solved.problem.sampling.observe(solved.predicted), start)
    model = untuned(solved.problem)
    refined = solved.predicted if solved.is_untouched else model.grid.retain(solved.tuned.point.frames)
    model = model.changed_by((refined - solved.predicted)[None], slope)
    result.model = model.simplest(has_gaps=bool(known.isnan().any()))
    result.seconds = time.perf_counter() - start
    return result


def _refine_prediction(
    known: Tensor, prediction: Tensor, flow: Equation, times: np.ndarray, options: Tuning
) -> Refinement:
    start = time.perf_counter()
    prediction = prediction.reshape(len(prediction), -1, *flow.grid.shape)
    spectra = flow.grid.complete.to_spectral(prediction, repeatable=True)
    problem = pose(flow, known, times, options)
    solved = solve_problem(problem, lambda problem: problem.flow.grid.complete.retain(spectra), options)
    return _result(solved, prediction, start)


def _result(solved: Solved, prediction: Tensor, start: float) -> Refinement:
    """`prediction` is (time, field, *shape)."""
    problem, _, tuned, residuals, dt = solved
    untouched = solved.is_untouched
    refined = solved.predicted if untouched else tuned.point.frames.to(solved.predicted)
    trajectory = prediction if untouched else problem.sampling.observe(refined)
    solution = problem.sampling.observe(tuned.solution.to(refined))
    floor = problem.floor.hypot(tuned.inherited).clamp(max=LARGEST_ERROR)
    before = distance(prediction, solution).hypot(floor)
    after = before if untouched else _distance_after(solved).hypot(floor)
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


def _distance_after(solved: Solved) -> Tensor:
    """Of the tuned frames from the solution. Where a smaller grid than the frames' holds both, its points serve."""
    sampling = solved.problem.sampling
    tuned = solved.tuned
    if tuned.solution.shape[1:] != solved.problem.state.shape and not sampling.points:
        own = sampling.grid.holding(tuned.solution)
        sampling = Sampling(sampling.grid.resized(list(map(min, own.shape, sampling.grid.shape))))
    return distance(
        *(sampling.observe(spectra.to(solved.predicted)) for spectra in (tuned.point.frames, tuned.solution))
    )

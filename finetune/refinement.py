"""Refine one trajectory, from a model's last layer or from any prediction, and estimate its error."""

import copy
import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.bridge import Bridge
from finetune.optimizers import FAR, Iterate, Search, sizes
from finetune.residuals import checked_trajectories, defect_norm
from finetune.settings import Tuning
from fno.models import STFNO, Forecaster
from torch_cfd.consistency import FrameCheck
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.grid import rms
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.schedule import Times

CHECKED_FRAMES = 2


class Report(NamedTuple):
    """Estimates are relative L² errors against the grid's exact-in-time solution, one for each frame."""

    residuals: list[float]  # at the start, and after each update
    residual_after: float
    estimate_before: Tensor
    estimate_after: Tensor
    failure: str | None  # why the tolerance was not met
    dt: float


@dataclass
class Refinement:
    """One trajectory's result. `prediction` and `trajectory` are (time, nx, ny) in float64, at `times`.

    `model` is the tuned model, whose forward pass gives `trajectory`. It owns its last layer, `model.output`.
    """

    times: np.ndarray
    prediction: Tensor
    trajectory: Tensor
    report: Report
    seconds: float
    model: STFNO | None = None

    @property
    def converged(self) -> bool:
        return self.report.failure is None


def refine(
    model: Forecaster, history: Tensor, flow: Equation, out_steps: int | None = None, *, t0: float = 0.0, **options: Any
) -> list[Refinement]:
    """Fine-tune a copy of the model's last layer for each trajectory of `history` (batch, t_in, nx, ny).

    `t0` is the time of the last input frame, and `options` are the fields of `Tuning`. `model` stays unchanged.
    """
    if not isinstance(model, STFNO):
        raise InputError(
            f"only an ST-FNO has a last layer to tune; give this {type(model).__name__}'s prediction instead"
        )
    tuning, steps = Tuning(**options), model.checked_steps(out_steps)
    frozen = model if model.lift.weight.dtype == torch.float64 else copy.deepcopy(model).double().requires_grad_(False)
    past = t0 + model.config.spacing * np.arange(1 - model.with_channels(history).shape[1], 1)
    times, results = np.concatenate([past, t0 + model.offsets(steps)]), []
    for known in history.detach().double():
        start, frames = time.perf_counter(), model.with_channels(known[None])
        grid = frozen.grid_of(frames)
        with torch.no_grad():
            encoded = frozen.encode(frames, grid)
            predicted = frozen.decode(encoded, grid, steps)[0]
        refined, report = _refine(flow, known, predicted, times, tuning)
        with torch.no_grad():
            tuned = frozen.with_output(frozen.output.widened((refined - predicted).div_(encoded.scale[0]), grid))
            prediction, trajectory = (
                grid.to_physical(spectra).squeeze(1) for spectra in (predicted, tuned.decode(encoded, grid, steps)[0])
            )
            results.append(
                Refinement(times[len(past) :], prediction, trajectory, report, time.perf_counter() - start, tuned)
            )
    return results


def refine_frames(flow: Equation, frames: Tensor, times: Times, known: int = 1, **options: Any) -> list[Refinement]:
    """Refine any model's prediction. `frames` is (..., time, nx, ny), and its first `known` frames are true."""
    tuning, results = Tuning(**options), []
    times, trajectories, _ = checked_trajectories(flow, frames, times, known)
    for trajectory in trajectories.detach().double():
        start, prediction = time.perf_counter(), trajectory[known:]
        predicted = flow.grid.complete.to_spectral(prediction.reshape(len(prediction), -1, *flow.grid.shape))
        refined, report = _refine(flow, trajectory[:known], predicted, times, tuning)
        nyquist = prediction - flow.to_field(predicted)
        unseen = nyquist.flatten(1).square().mean(1).sqrt().cpu() * math.sqrt(flow.fields) / sizes(refined).cpu()
        report = report._replace(estimate_before=report.estimate_before.hypot(unseen))
        if not tuning.budget:
            report = report._replace(estimate_after=report.estimate_before)
        result = flow.to_field(refined) if tuning.budget else prediction
        results.append(Refinement(times[known:], prediction, result, report, time.perf_counter() - start))
    return results


def estimate_error(flow: Equation, frames: Tensor, times: Times, known: int = 1, **options: Any) -> Tensor:
    """The relative L² error of each frame after the `known` ones, without ground truth: (..., time − known)."""
    results = refine_frames(flow, frames, times, known, **options | {"iterations": 0})
    estimates = torch.stack([result.report.estimate_before for result in results])
    return estimates.view(*frames.shape[: -len(flow.field_shape) - 1], -1).to(frames)


def _refine(
    flow: Equation, known: Tensor, predicted: Tensor, times: np.ndarray, options: Tuning
) -> tuple[Tensor, Report]:
    """`predicted` and the result are spectra with every mode below Nyquist, which may be more than the solver keeps."""
    initial, complete = flow.to_state(known[-1], "the last known frame"), flow.grid.complete
    if not (known.sum().isfinite() and rms(predicted).sum().isfinite()):
        raise InputError("the known frames or the prediction hold NaN or infinite values")
    if options.check and len(known) > 1:
        _require_consistent(flow, known[-CHECKED_FRAMES:], times[: len(known)][-CHECKED_FRAMES:])
    with torch.no_grad():
        bridge = Bridge(Integrator(flow, initial, options.stepper), initial, times[len(known) - 1 :])
    search, admissible = Search(options), flow.constrained(flow.grid.retain(predicted))
    bridge.find_coarse_level(admissible)
    search.choose_steps(bridge, admissible)
    first = search.evaluate(bridge, admissible)
    before = first.residual
    if admissible is not predicted:
        before = math.hypot(
            before, defect_norm(complete, predicted - complete.retain(admissible), bridge.intervals, options.norm)
        )
    last, truth, failure = _converge(bridge, first, search)
    refined = complete.retain(last.frames) if options.budget else predicted
    estimate_before, estimate_after = (
        (rms(complete.retain(truth) - frames) / sizes(truth)).cpu() for frames in (predicted, refined)
    )
    if failure is None and not estimate_after.max() <= options.tolerance:
        failure = "no iterations were allowed"
    after = last.residual if options.budget else before
    return refined, Report([before, *search.residuals], after, estimate_before, estimate_after, failure, bridge.dt)


def _converge(bridge: Bridge, point: Iterate, search: Search) -> tuple[Iterate, Tensor, str | None]:
    """The final iterate, the best guess of the true frames, and the reason for any failure."""
    tolerance = search.options.tolerance
    if bridge.coarse is not None and search.remaining:
        point = _from_coarse_level(bridge, bridge.coarse, point, search)
    while True:
        point = search.improve(bridge, point)
        correction, size = search.correction(bridge, point), sizes(point.frames)
        if not (rms(correction) / size).max() <= FAR:
            return (
                point,
                _distant_truth(bridge, point._replace(correction=correction), search.options),
                _stalled(search),
            )
        floor = bridge.time_error(point.frames)
        algebraic, temporal = ((rms(part) / size).max().item() for part in (correction, floor))
        correction = floor.add_(correction)
        if (rms(correction) / size).max() <= tolerance:
            return point, correction.add_(point.frames), None
        if algebraic > tolerance / 2 or not search.remaining:
            return point, correction.add_(point.frames), _stalled(search)
        if not bridge.shorten_step(4 * temporal / tolerance):
            return (
                point,
                correction.add_(point.frames),
                f"{search.options.stepper} cannot bridge the frames that accurately",
            )
        point = search.evaluate(bridge, point.frames)


def _from_coarse_level(bridge: Bridge, coarse: Bridge, point: Iterate, search: Search) -> Iterate:
    """Spend the first updates where they are cheap, and keep them if they lower the true residual."""
    result = search.improve(coarse, search.evaluate(coarse, coarse.grid.retain(point.frames)))
    frames = bridge.grid.retain(result.frames)
    if (rms(result.frames - coarse.grid.retain(point.frames)) / sizes(result.frames)).max() > FAR:
        search.choose_steps(bridge, frames)
    candidate = search.evaluate(bridge, frames)
    if search.residuals and candidate.residual < point.residual:
        search.residuals[-1] = candidate.residual
        return candidate
    search.residuals.clear()
    return point


def _distant_truth(bridge: Bridge, point: Iterate, options: Tuning) -> Tensor:
    """One linearisation misjudges a large error, so take trial steps until it is valid. They are not kept."""
    scout = Search(options.but(optimizer="gauss-newton", tolerance=2 * FAR, iterations=10, dt=None))
    steps = bridge.dt, bridge.tangent_dt
    point = scout.improve(bridge, point)
    truth = point.frames + scout.correction(bridge, point)
    bridge.dt, bridge.tangent_dt = steps
    return truth


def _stalled(search: Search) -> str:
    return (
        "no update lowers the residual further"
        if search.remaining
        else f"all {search.options.budget} iterations are spent"
    )


def _require_consistent(flow: Equation, frames: Tensor, times: np.ndarray) -> None:
    mismatch, cause = FrameCheck(flow, frames, times).verdict()
    if cause is not None:
        raise InputError(
            "the input frames do not satisfy the stated equation: the solver misses the next frame by "
            f"{mismatch:.2%} of the "
            f"change. Likely cause: {cause}. Tuning would solve the wrong problem; --no-check (check=False) "
            "does so anyway."
        )

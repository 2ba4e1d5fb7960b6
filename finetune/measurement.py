"""Score a finished refinement against the dataset's future and the plain solver. The refinement saw none of this."""

import math
import time
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.forecasts import Forecasts
from finetune.history.gaps import filled
from finetune.results import Refinement
from finetune.settings import Tuning
from torch_cfd.equations.base import Equation
from torch_cfd.errors import BlowUpError, ResolutionWarning
from torch_cfd.stepping.solver import solve

TRUTH_REFINEMENT = 4
"""A solved truth takes this many steps for each of the residual's."""
SAME_TIME = 1e-4
"""A stored frame is the truth if it lies within this share of the horizon of the final time."""


class LastFrame(NamedTuple):
    """What the solver alone starts from: the equation, the last known frame without gaps, and its time."""

    flow: Equation
    field: Tensor
    time: float

    @classmethod
    def of(cls, forecasts: Forecasts, member: int, device: torch.device) -> "LastFrame":
        """That of one of the `forecasts`."""
        flow = forecasts.data.equation(forecasts.rows[member])
        history = forecasts.history(member, device)
        field = filled(history.reshape(len(history), -1, *flow.grid.shape))[-1]
        return cls(flow, field.view(flow.field_shape), forecasts.start_time)

    def timed_solve(self, times: np.ndarray, **options: Any) -> tuple[Tensor, float]:
        """The frames at `times`, which are infinite after a blow-up, and the seconds taken. `options` go to `solve`."""
        start = time.perf_counter()
        try:
            with warnings.catch_warnings(action="ignore", category=ResolutionWarning):
                frames = solve(self.flow, self.field, times, t0=self.time, **options)
        except BlowUpError:
            frames = self.field.new_full((len(times), *self.field.shape), math.inf)
        return frames, time.perf_counter() - start


def measure(
    forecasts: Forecasts, member: int, result: Refinement, options: Tuning, solve_truth: bool
) -> dict[str, Any]:
    """What the output file holds of one result, besides its frames.

    Args:
        forecasts: Where it came from.
        member: Which of them it is.
        result: The refinement.
        options: Its scheme and tolerance, which the solver alone is given too.
        solve_truth: Measure against a fine solve from the last known frame, where that frame is the whole state.
    """
    last = LastFrame.of(forecasts, member, result.trajectory.device)
    report = result.report
    values: dict[str, Any] = {"initial": last.field}
    truth = stored_truth(forecasts, member)
    solved = solve_truth and _starts_from_last_frame(result, last.flow)
    if solved:
        values["truth"], _ = last.timed_solve(result.times, dt=report.dt / TRUTH_REFINEMENT)
        truth = values["truth"][-1]
    elif solve_truth:
        values["truth"] = torch.full_like(result.trajectory, math.nan)
    direct, seconds = last.timed_solve(result.times, stepper=options.stepper, tolerance=options.tolerance)
    return values | {
        "residual_before": report.residuals[0],
        "residual_after": report.residual_after,
        "estimate_before": report.estimate_before[-1].item(),
        "estimate_after": report.estimate_after[-1].item(),
        "error_before": final_error(result.prediction, truth),
        "error_after": final_error(result.trajectory, truth),
        "iterations": len(report.residuals) - 1,
        "seconds": result.seconds,
        "solver_error": final_error(direct, truth),
        "solver_seconds": seconds,
        "persistence_error": final_error(last.field[None], truth),
        "dt": report.dt,
        "converged": result.converged,
        "floor": report.floor[-1].item(),
        "trusted_until": report.trusted_until,
        "truth_is_solved": solved,
    }


def stored_truth(forecasts: Forecasts, member: int) -> Tensor | None:
    """The dataset's frame at the final time, with NaN in any gaps, or None if it has none then."""
    distances = np.abs(forecasts.data.times - forecasts.start_time - forecasts.offsets[-1])
    frame = int(distances.argmin())
    if distances[frame] >= SAME_TIME * forecasts.offsets[-1]:
        return None
    return forecasts.data.read(forecasts.rows[member], frame, frame + 1, gaps=True)[0]


def final_error(frames: Tensor, truth: Tensor | None) -> float:
    """The relative L² error of the last of `frames` (time, ...) where `truth` (...) has values, or NaN without any."""
    if truth is None:
        return math.nan
    truth = truth.to(frames)
    present = ~truth.isnan()
    return ((frames[-1] - truth)[present].norm() / truth[present].norm()).item()


def _starts_from_last_frame(result: Refinement, flow: Equation) -> bool:
    findings = result.report.findings
    return result.flow.grid == flow.grid and not (findings.noise or findings.missing or findings.fitted)

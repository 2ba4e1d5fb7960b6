"""Every method's error and time on one trajectory."""

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torch_cfd as cfd
from benchmarks.recovery.cases import KNOWN, Case
from finetune.history.gaps import filled
from finetune.layer import frozen
from finetune.measurement import LastFrame, final_error
from finetune.problem import pose
from finetune.refinement import tune_model
from finetune.results import Refinement
from finetune.settings import Tuning

SOLVER_TOLERANCE = 1e-5
METHODS = (
    "network",
    "solver, last frame",
    "finer solver, last frame",
    "finer solver, recovered state",
    "refined, H⁻¹",
    "refined, L²",
)


def score(
    case: Case, network: Any, flow: cfd.Equation, history: Tensor, future: Tensor, times: np.ndarray
) -> tuple[dict[str, Any], Refinement]:
    """The (error, seconds) of each of `METHODS` with the estimate and the findings, and the H⁻¹ refinement.

    Args:
        case: The row.
        network: Its trained model.
        flow: The true equation.
        history: The known frames (time, x, y).
        future: The true frames that follow.
        times: Those of both.
    """
    stated = flow.with_parameters(viscosity=case.viscosity_factor * flow.viscosity)
    options = Tuning(fit=() if case.viscosity_factor == 1 else ("viscosity",))
    whole = filled(history[:, None])[:, 0]
    start = time.perf_counter()
    with torch.no_grad():
        (prediction,) = network(whole[None].float())
    network_seconds = time.perf_counter() - start

    # These are the two halves of `finetune.refine`. The first does not depend on the norm, so it runs once.
    problem = pose(stated, history, times, options)
    h1, l2 = (tune_model(frozen(network), history, problem, options.but(norm=norm)) for norm in ("h-1", "l2"))

    def solved(equation: cfd.Equation, field: Tensor, before: float = 0.0) -> tuple[Tensor, float]:
        origin = LastFrame(equation, equation.grid.resample(field).float(), times[KNOWN - 1])
        frames, seconds = origin.timed_solve(times[KNOWN:], tolerance=SOLVER_TOLERANCE)
        return problem.sampling.observe(equation.grid.complete.to_spectral(frames.double())), before + seconds

    forecasts = (
        (prediction.double(), network_seconds),
        solved(stated, whole[-1]),
        solved(stated.on(h1.flow.grid), whole[-1]),
        solved(h1.flow, h1.fine_state, problem.seconds),
        (h1.trajectory, h1.seconds),
        (l2.trajectory, l2.seconds),
    )
    row: dict[str, Any] = {
        method: (final_error(frames, future[-1]), seconds) for method, (frames, seconds) in zip(METHODS, forecasts)
    }
    findings = h1.report.findings
    row["estimate"] = h1.report.estimate_after[-1].item()
    row["findings"] = str(findings)
    row["grid"] = findings.grid[0]
    row["viscosity error"] = abs(findings.fitted.get("viscosity", flow.viscosity) / flow.viscosity - 1)
    return row, h1

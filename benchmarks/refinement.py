"""Refinement, the estimate and the residual on exact frames, in units of a direct solve."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

import finetune
import fno
from benchmarks.harness import Bench, Row
from torch_cfd.diagnostics import relative_error
from torch_cfd.equations.base import Equation
from torch_cfd.errors import BlowUpError
from torch_cfd.runs import flows
from torch_cfd.runs.presets import PRESETS
from torch_cfd.stepping.solver import solve

TOLERANCE = 1e-6
UNSEEN_SAMPLE = 10_000
IN_STEPS = 10
COARSE_SIZES = (16, 24, 32, 48, 64, 96, 128, 192, 256)
CASES = {
    ("forced-turbulence", 64): {"refine": 6, "estimate_error": 3, "residual_norm": 1.5, "its quadrature": 0.3},
    ("forced-turbulence", 256): {"refine": 2, "estimate_error": 1, "residual_norm": 1.5, "its quadrature": 0.3},
    ("decaying-turbulence", 256): {"refine": 6},
}
"""For each flow and grid, the most direct solves that each piece of work may take."""


def refinement(bench: Bench) -> Iterator[Row]:
    """Work to 1e-6 in float64, the network included, against the cheapest fixed-step solve to 1e-6 on the same grid."""
    for (preset, size), targets in CASES.items():
        model = fno.load(bench.runs / f"{preset}-paper" / "model", bench.device).double()
        settings = PRESETS[preset].settings.but(grid=size, dtype="float64")
        flow = flows.build_equation(settings, settings.computing_shape)
        times = settings.times[:IN_STEPS]
        start = solve(flow, flows.initial_field(settings, UNSEEN_SAMPLE).to(bench.device), times[:1], tolerance=1e-4)
        history = solve(flow, start[0], times, t0=times[0], tolerance=1e-9)
        yield from _rows(bench, model, flow, history, targets, f"{preset}, {size}²")


def _rows(
    bench: Bench, model: fno.Forecaster, flow: Equation, history: Tensor, targets: dict[str, float], label: str
) -> Iterator[Row]:
    (result,) = finetune.refine(model, history[None], flow, tolerance=TOLERANCE)
    truth = solve(flow, history[-1], result.times, result.report.dt / 4)
    frames = torch.cat([history[-1:], result.prediction])
    times = np.r_[0, result.times]
    works = {
        "refine": partial(finetune.refine, model, history[None], flow, tolerance=TOLERANCE),
        "estimate_error": partial(finetune.estimate_error, flow, frames, times),
        "residual_norm": partial(finetune.residual_norm, flow, frames, times, tolerance=TOLERANCE),
        "its quadrature": partial(finetune.residual_norm, flow, frames, times, method="quadrature"),
    }
    residual = finetune.residual_norm(flow, frames, times)
    errors = {
        "refine": relative_error(result.trajectory, truth).max(),
        "estimate_error": (works["estimate_error"]() / relative_error(result.prediction, truth) - 1).abs().max(),
        **{name: (works[name]() / residual - 1).abs() for name in ("residual_norm", "its quadrature")},
    }
    if not errors["refine"] <= TOLERANCE:
        raise SystemExit(f"{label}: the refined error is {errors['refine']:.1e}")
    coarse = _coarsest_flow(flow, history[-1], result.times, truth)
    references = {
        "direct": _cheapest_solve(flow, flow, history[-1], result.times, truth),
        "coarse": _cheapest_solve(coarse, flow, history[-1], result.times, truth),
        "network": torch.no_grad()(partial(model, history[None])),
    }
    seconds = bench.race({name: bench.timer(work) for name, work in (references | works).items()})
    described = {
        "the direct solve": "direct",
        f"the solve on {coarse.grid.shape[0]}²": "coarse",
        "the network": "network",
    }
    for name, key in (described | {name: name for name in targets}).items():
        row = {"case": label, "work": name, "ms": 1e3 * seconds[key], "direct solves": seconds[key] / seconds["direct"]}
        yield row | ({"target": targets[name], "its error": errors[name].item()} if name in targets else {})


def _coarsest_flow(flow: Equation, start: Tensor, times: np.ndarray, truth: Tensor) -> Equation:
    """On the smallest grid whose own error is half the tolerance at most."""
    for size in COARSE_SIZES:
        coarse = flow.on(flow.grid.resized([size, size]))
        frames = solve(coarse, coarse.grid.resample(start), times, tolerance=TOLERANCE / 100)
        if relative_error(flow.grid.resample(frames), truth).max() <= TOLERANCE / 2:
            return coarse
    return flow


def _cheapest_solve(
    own: Equation, flow: Equation, start: Tensor, times: np.ndarray, truth: Tensor
) -> Callable[[], Tensor]:
    """The run of `own` with the fewest fixed steps that meets the tolerance, from and to the grid of `flow`."""

    def run(steps: int) -> Tensor:
        return flow.grid.resample(solve(own, own.grid.resample(start), times, times[0] / steps))

    def is_accurate(steps: int) -> bool:
        try:
            return bool(relative_error(run(steps), truth).max() <= TOLERANCE)
        except BlowUpError:
            return False

    return partial(run, next(filter(is_accurate, itertools.count(1))))

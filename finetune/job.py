"""Refine a dataset's trajectories into a file, and measure each result."""

import math
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor

from finetune.forecasts import Forecasts
from finetune.refinement import Refinement
from finetune.settings import Tuning
from fno.evaluation.forecasts import forecast_blueprint
from torch_cfd._support import cluster
from torch_cfd._support.memory import require_memory
from torch_cfd.diagnostics import relative_error
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError, ResolutionWarning
from torch_cfd.stepping.solver import solve
from torch_cfd.storage import Dataset, Piece, fill
from torch_cfd.storage.writer import progress

COLUMNS = {
    "residual_before": "residual\nbefore",
    "residual_after": "residual\nafter",
    "estimate_before": "estimate\nbefore",
    "estimate_after": "estimate\nafter",
    "error_before": "error\nbefore",
    "error_after": "error\nafter",
    "iterations": "\nupdates",
    "seconds": "\nseconds",
    "solver_error": "solver\nerror",
    "solver_seconds": "solver\nseconds",
}
METRICS = (*COLUMNS, "persistence_error", "dt", "converged")
TRUTH_REFINEMENT = 4
"""A solved truth takes this many steps for each of the residual's."""


def refine_dataset(
    forecasts: Forecasts,
    out: Path,
    options: Tuning,
    device: torch.device,
    solve_truth: bool = False,
    save_layers: bool = False,
    overwrite: bool = False,
) -> bool:
    """Write `out`, or finish it, and print its table. Returns whether every trajectory converged."""
    data = forecasts.data
    data.equation()  # refuses plain arrays before any file is made
    job = options.model_dump() | {"command": "finetune", "prediction": forecasts.fingerprint, "data": data.fingerprint}
    job |= {
        "samples": len(forecasts.rows),
        "out_steps": len(forecasts.offsets),
        "solve_truth": solve_truth,
        "save_layers": save_layers,
    }
    frames = len(forecasts.offsets)
    require_memory(64 * frames * data.channels * math.prod(data.shape), f"a forecast of {frames} frames")
    blueprint = forecast_blueprint(data, forecasts.rows, job, forecasts.in_steps - 1, forecasts.offsets, "float64")
    blueprint.attributes["norm"] = options.norm
    for name in ("prediction", *["truth"] * solve_truth):
        blueprint.add(name, ("sample", "time", *blueprint.stacked_dims))
    for name in METRICS:
        blueprint.add(name, ("sample",))
    blueprint.add("residuals", ("sample", "update"), update=options.budget + 1)

    def compute(members: list[int]) -> Iterator[Piece]:
        (member,) = members
        index, result = blueprint.samples[member], _refined(forecasts, member, options, device)
        if not result.converged:
            warnings.warn(f"sample {index} did not converge: {result.report.failure}", stacklevel=1)
        if save_layers and result.model is not None:
            result.model.output.save(layers_folder(out) / f"{index}.safetensors")
        arrays, residuals = measure(forecasts, member, result, options, solve_truth), result.report.residuals
        arrays |= {
            "prediction": result.prediction,
            "residuals": residuals + [math.nan] * (options.budget + 1 - len(residuals)),
        }
        stored = {
            name: np.asarray(value.cpu() if isinstance(value, Tensor) else value)[None]
            for name, value in arrays.items()
        }
        yield Piece(members, 0, stored | blueprint.split(result.trajectory[None]))

    if (
        save_layers
        and layers_folder(out).exists()
        and not (overwrite or out.exists() or Path(f"{out}.partial").exists())
    ):
        raise InputError(f"{layers_folder(out)} exists. Choose another --out, or pass --overwrite to write into it.")
    wrote = fill(out, blueprint, compute, 1, "finetune", overwrite)
    return cluster.on_leader(lambda: _print_summary(out, options, solve_truth, wrote))


def estimate_dataset(forecasts: Forecasts, options: Tuning, device: torch.device) -> None:
    """Print each prediction's residual and estimated error, without tuning."""
    table = []
    with progress("estimate", len(forecasts.rows), unit="trajectory") as bar:
        for member, row in enumerate(forecasts.rows):
            result = _refined(forecasts, member, options.but(iterations=0), device)
            error = _error(result.prediction, _stored_truth(forecasts, member, result))
            table.append(
                [
                    int(forecasts.data.indices[row]),
                    result.report.residuals[0],
                    result.report.estimate_before[-1].item(),
                    None if math.isnan(error) else error,
                ]
            )
            bar.update()
    headers = ["sample", f"{options.norm} residual", "estimated error", "error"]
    cluster.say(
        f"{tabulate(table, headers, floatfmt='.2e', missingval='-')}\nErrors are relative L2 at the final frame."
    )


def layers_folder(out: Path) -> Path:
    return out.with_name(f"{out.stem}-layers")


def measure(
    forecasts: Forecasts, member: int, result: Refinement, options: Tuning, solve_truth: bool
) -> dict[str, object]:
    """The `METRICS` of a result, with its initial frame and any solved truth. The refinement saw none of this."""
    flow, initial, t0 = problem(forecasts, member, result.trajectory.device)
    report, arrays = result.report, {"initial": initial}
    if solve_truth:
        arrays["truth"] = timed_solve(flow, initial, result.times, t0, dt=report.dt / TRUTH_REFINEMENT)[0]
    truth = arrays["truth"][-1] if solve_truth else _stored_truth(forecasts, member, result)
    direct, seconds = timed_solve(flow, initial, result.times, t0, stepper=options.stepper, tolerance=options.tolerance)
    return {
        **arrays,
        "residual_before": report.residuals[0],
        "residual_after": report.residual_after,
        "estimate_before": report.estimate_before[-1].item(),
        "estimate_after": report.estimate_after[-1].item(),
        "error_before": _error(result.prediction, truth),
        "error_after": _error(result.trajectory, truth),
        "iterations": len(report.residuals) - 1,
        "seconds": result.seconds,
        "solver_error": _error(direct, truth),
        "solver_seconds": seconds,
        "persistence_error": _error(initial[None], truth),
        "dt": report.dt,
        "converged": result.converged,
    }


def problem(forecasts: Forecasts, member: int, device: torch.device) -> tuple[Equation, Tensor, float]:
    """A trajectory's equation, its last known frame in float64, and that frame's time."""
    data, row, last = forecasts.data, forecasts.rows[member], forecasts.in_steps - 1
    return data.equation(row), data.read(row, last, last + 1)[0].to(device, torch.float64), float(data.times[last])


def timed_solve(
    flow: Equation, initial: Tensor, times: np.ndarray, t0: float, **options: object
) -> tuple[Tensor, float]:
    with warnings.catch_warnings(action="ignore", category=ResolutionWarning):
        start = time.perf_counter()
        return solve(flow, initial, times, t0=t0, **options), time.perf_counter() - start  # type: ignore[arg-type]


def read_metrics(path: Path) -> dict[str, np.ndarray]:
    with Dataset(path) as refined:
        return {name: refined.file[name][:] for name in ("sample", *METRICS)}


def _refined(forecasts: Forecasts, member: int, options: Tuning, device: torch.device) -> Refinement:
    try:
        return forecasts.refine(member, options, device)
    except InputError as error:
        raise InputError(f"sample {forecasts.data.indices[forecasts.rows[member]]}: {error}") from None


def _stored_truth(forecasts: Forecasts, member: int, result: Refinement) -> Tensor | None:
    distances = np.abs(forecasts.data.times - result.times[-1])
    frame = int(distances.argmin())
    return (
        forecasts.data.read(forecasts.rows[member], frame, frame + 1)[0]
        if distances[frame] < 1e-4 * forecasts.offsets[-1]
        else None
    )


def _error(frames: Tensor, truth: Tensor | None) -> float:
    return math.nan if truth is None else relative_error(frames[-1], truth.to(frames), truth.ndim).item()


def _print_summary(out: Path, options: Tuning, solve_truth: bool, wrote: bool) -> bool:
    metrics = read_metrics(out)
    values = np.stack([metrics[name] for name in COLUMNS], 1)
    table = [
        [label, *(None if math.isnan(value) else value for value in row)]
        for label, row in zip([*metrics["sample"], "mean", "worst"], [*values, values.mean(0), values.max(0)])
    ]
    formats = ["", *({"iterations": ".3g"}.get(name, ".2f" if "seconds" in name else ".1e") for name in COLUMNS)]
    print(tabulate(table, ["\nsample", *COLUMNS.values()], floatfmt=formats, missingval="-"))
    truth = (
        f"a float64 solve with {TRUTH_REFINEMENT} times finer steps"
        if solve_truth
        else "the dataset's frame, which has an error of its own"
    )
    print(
        f"Residuals are in the {options.norm} norm. Estimates and errors are relative L2 at the final frame; "
        f"the truth is {truth}."
    )
    if wrote:
        print(f"Wrote {out}.")
    if failed := int((metrics["converged"] == 0).sum()):
        print(f"{failed} of {len(values)} trajectories did not converge to the tolerance {options.tolerance:g}.")
    return not failed

"""Refine a dataset's trajectories into a file."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.forecasts import Forecasts
from finetune.measurement import final_error, measure, stored_truth
from finetune.results import Refinement
from finetune.settings import Tuning
from finetune.status import following
from finetune.summary import METRICS, NOTES, Estimate, Summary
from fno.evaluation.forecasts import forecast_blueprint
from torch_cfd._support import cluster
from torch_cfd._support.files import StagedFolder, replacing, require_distinct, unfinished_paths
from torch_cfd._support.jobs import Job
from torch_cfd._support.memory import require_memory
from torch_cfd._support.progress import progress
from torch_cfd.errors import InputError
from torch_cfd.storage import Blueprint, Piece, fill
from torch_cfd.storage.blueprint import AXES

logger = logging.getLogger(__name__)

BYTES_PER_VALUE = 64
"""A refinement holds about eight copies of a forecast, in float64."""
NOTE_BYTES = 400


@dataclass(frozen=True)
class Extras:
    """What is made besides the refined frames.

    Args:
        solve_truth: A fine solve from the last known frame, to measure against.
        save_layers: Each tuned layer, in the folder OUT-layers.
        save_fine: Each trajectory on the grid of its refinement, in the folder OUT-fine.
    """

    solve_truth: bool = False
    save_layers: bool = False
    save_fine: bool = False


def refine_dataset(
    forecasts: Forecasts, out: Path, options: Tuning, device: torch.device, extras: Extras, overwrite: bool = False
) -> Summary:
    """Write the refined forecasts, or finish doing so.

    Args:
        forecasts: The predictions.
        out: The dataset to write.
        options: How to refine.
        device: Where.
        extras: What else to make.
        overwrite: Do the work again, and replace another job's output.
    """
    data = forecasts.data
    data.equation()  # refuses plain arrays before any file is made
    require_distinct(out, data.path, *forecasts.files)
    frames = len(forecasts.offsets)
    require_memory(BYTES_PER_VALUE * frames * data.channels * math.prod(data.shape), f"a forecast of {frames} frames")
    job = Job.of(
        options,
        command="finetune",
        data=data.fingerprint_of(forecasts.rows),
        samples=len(forecasts.rows),
        out_steps=frames,
        solve_truth=extras.solve_truth,
        save_layers=extras.save_layers,
        save_fine=extras.save_fine or None,
        **forecasts.identity,
    )
    blueprint = _blueprint(forecasts, job, options, extras)
    layers = _side_folder(out, "layers", "*.safetensors", job, extras.save_layers, overwrite)
    fine = _side_folder(out, "fine", "*.npz", job, extras.save_fine, overwrite)

    def compute(members: list[int]) -> Iterator[Piece]:
        (member,) = members
        index = blueprint.samples[member]
        result = _refined(forecasts, member, options, device)
        if extras.save_layers and result.model is not None:
            result.model.output.save(layers.staging / f"{index}.safetensors")  # type: ignore[union-attr, operator]
        if extras.save_fine:
            _save_fine(result, forecasts.start_time, fine.staging / f"{index}.npz")
        values = measure(forecasts, member, result, options, extras.solve_truth) | _recorded(result, options)
        arrays = {name: np.asarray(_on_cpu(value))[None] for name, value in values.items()}
        yield Piece(members, 0, arrays | blueprint.split(result.trajectory[None]))

    def publish() -> None:
        earlier = Summary.settings_of(out)
        for folder, flag in ((layers, "save_layers"), (fine, "save_fine")):
            if earlier.get(flag) and not job.settings[flag]:  # they belong to the output that is being replaced
                folder.staging.mkdir(exist_ok=True)
            folder.publish()

    if fill(out, blueprint, compute, 1, "finetune", overwrite, when_whole=publish):
        logger.info("Wrote %s.", out)
    return cluster.on_leader(lambda: Summary.read(out))


def estimate_dataset(forecasts: Forecasts, options: Tuning, device: torch.device) -> list[Estimate]:
    """Each prediction's residual and estimated error, without tuning."""
    estimates = []
    with progress("estimate", len(forecasts.rows), unit="trajectory") as bar:
        for member, row in enumerate(forecasts.rows):
            result = _refined(forecasts, member, options.but(iterations=0), device)
            report = result.report
            error = final_error(result.prediction, stored_truth(forecasts, member))
            sample = int(forecasts.data.indices[row])
            estimate = report.estimate_before[-1].item()
            estimates.append(Estimate(sample, report.residuals[0], estimate, error, str(report.findings)))
            bar.update()
    return estimates


def _refined(forecasts: Forecasts, member: int, options: Tuning, device: torch.device) -> Refinement:
    name = f"sample {forecasts.data.indices[forecasts.rows[member]]}"
    with progress(name, 0, unit="step") as bar:
        bar.leave = False

        def show(text: str) -> None:
            bar.set_postfix_str(text, refresh=False)
            bar.update()

        try:
            with following(show):
                return forecasts.refine(member, options, device)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None


def _blueprint(forecasts: Forecasts, job: Job, options: Tuning, extras: Extras) -> Blueprint:
    blueprint = forecast_blueprint(
        forecasts.data, forecasts.rows, job, forecasts.known[-1], forecasts.offsets, "float64"
    )
    blueprint.attributes["norm"] = options.norm
    frames = ("sample", "time", *blueprint.stacked_dims)
    blueprint.add("prediction", frames)
    if extras.solve_truth:
        blueprint.add("truth", frames)
    blueprint.add("estimate", ("sample", "time"))
    blueprint.add("residuals", ("sample", "update"), update=options.budget + 1)
    for name in (*METRICS, *(f"fitted_{name}" for name in options.fit)):
        blueprint.add(name, ("sample",))
    for name in NOTES:
        blueprint.add(name, ("sample",), f"S{NOTE_BYTES}")
    return blueprint


def _recorded(result: Refinement, options: Tuning) -> dict[str, Any]:
    report = result.report
    residuals = np.full(options.budget + 1, math.nan)
    residuals[: len(report.residuals)] = report.residuals
    return {
        "prediction": result.prediction,
        "estimate": report.estimate_after,
        "residuals": residuals,
        "findings": str(report.findings).encode(),
        "failure": (report.failure or "").encode(),
        **{f"fitted_{name}": report.findings.fitted.get(name, math.nan) for name in options.fit},
    }


def _side_folder(out: Path, name: str, pattern: str, job: Job, wanted: bool, overwrite: bool) -> StagedFolder:
    """The folder OUT-name. One that was there before any output is someone else's."""
    folder = out.with_name(f"{out.stem}-{name}")
    ours = out.exists() or any(path.exists() for path in unfinished_paths(out))
    if wanted and folder.exists() and not (overwrite or ours):
        raise InputError(f"{folder} exists. Choose another --out, or pass --overwrite to write into it.")
    return StagedFolder(folder, pattern, job.key)


def _save_fine(result: Refinement, start_time: float, path: Path) -> None:
    """The recovered state and the future frames, under the names and with the coordinates that an import reads."""
    flow = result.flow
    frames = torch.cat([result.fine_state[None], result.fine_trajectory]).cpu()
    frames = frames.reshape(len(frames), -1, *flow.grid.shape)
    arrays = {name: frames[:, channels].squeeze(1).numpy() for name, channels in flow.channels.items()}
    arrays |= {axis: points.flatten().numpy() for axis, points in zip(AXES, flow.grid.coordinates())}
    arrays["time"] = np.r_[start_time, result.times]
    with replacing(path, locked=True) as temporary:
        np.savez(temporary, **arrays)  # type: ignore[arg-type]


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value

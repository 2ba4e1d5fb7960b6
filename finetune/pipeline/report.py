"""The pipeline's report: every method's errors as data, and their table."""

import json
import platform
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

from finetune.forecasts import ModelForecasts
from finetune.pipeline import figures
from finetune.pipeline.baselines import Baselines
from finetune.pipeline.experiments import Experiment
from finetune.results import without_floor
from finetune.summary import Summary
from torch_cfd._support.files import replacing
from torch_cfd._support.jobs import Job
from torch_cfd.diagnostics import spectrum
from torch_cfd.storage import Dataset

DATA = "report.json"
TEXT = "report.md"
ROUND_OFF = 1e-10
"""Errors and estimates that are both below this agree."""
TRAINED_SHELLS = 31
"""Those of the 64² training grid."""
EMPTY_SHELL = 1e-12
"""A shell with less than this share of the energy holds only rounding."""

Columns = dict[str, Any]
"""A method's figures by name, each with a value for every trajectory."""


def networks(experiment: Experiment) -> dict[str, str]:
    """Each ST-FNO's name in the report, by the suffix of its files."""
    names = {"": "ST-FNO"}
    if experiment.compared_loss:
        names[f"-{experiment.compared_loss}"] = f"ST-FNO ({experiment.compared_loss})"
    return names


def write(experiment: Experiment, folder: Path, forecasts: ModelForecasts, device: torch.device, job: Job) -> None:
    """Run the baselines, draw the figures and write the report.

    Args:
        experiment: What was run.
        folder: Where its files are.
        forecasts: The main network's.
        device: Where the baselines run.
        job: Identifies the refinements that are reported.
    """
    summary = Summary.read(folder / "refined.h5")
    metrics = summary.metrics
    provenance = forecasts.model.provenance
    epochs = len(provenance["history"])
    methods: dict[str, Columns] = {"last frame repeated": {"error": metrics["persistence_error"]}}
    for suffix, name in networks(experiment).items():
        before, after = _network_columns(folder / f"refined{suffix}.h5", spectra=bool(experiment.compared_loss))
        methods[f"{name}, {epochs} epochs"] = before
        methods[f"{name} + {experiment.tuning.optimizer}, {experiment.tuning.norm}"] = after
    methods["solver alone, same tolerance"] = {"error": metrics["solver_error"], "seconds": metrics["solver_seconds"]}
    with Dataset(folder / "refined.h5") as refined:
        if experiment.compared_samples:
            methods |= Baselines(experiment, folder, forecasts, refined, device).all()
        figures.draw_all(folder, forecasts, refined, epochs)

    by_sample = {"sample": summary.samples, **metrics}
    report = {
        "job": job.settings,
        "preset": experiment.preset,
        "test_grid": forecasts.data.shape,
        "machine": f"{platform.machine()}, {device}, {torch.get_num_threads()} threads, torch {torch.__version__}",
        "training": {name: provenance[name] for name in ("job", "history", "seconds")},
        "tuning": experiment.tuning.model_dump(),
        "trajectories": [
            {name: values[row].item() for name, values in by_sample.items()} for row in range(len(summary.samples))
        ],
        "methods": {
            name: {key: np.asarray(values).tolist() for key, values in columns.items()}
            for name, columns in methods.items()
        },
    }
    for name, text in ((TEXT, _text(report)), (DATA, json.dumps(report, indent=1))):
        with replacing(folder / name, locked=True) as temporary:
            temporary.write_text(text + "\n", "utf-8")


def _network_columns(path: Path, spectra: bool) -> tuple[Columns, Columns]:
    """A network's figures before and after tuning."""
    metrics = Summary.read(path).metrics
    before = {"error": metrics["error_before"], "estimate": metrics["estimate_before"]}
    after = {"error": metrics["error_after"], "estimate": without_floor(metrics["estimate_after"], metrics["floor"])}
    if spectra:
        before["spectrum"] = _spectrum_errors(path, "prediction")
        after["spectrum"] = _spectrum_errors(path, None)
    return before, after | {"seconds": metrics["seconds"], "updates": metrics["iterations"]}


def _spectrum_errors(path: Path, variable: str | None) -> np.ndarray:
    """For each trajectory's final frame, the mean over shells of |log₁₀| of its energy over the truth's."""
    errors = []
    with Dataset(path) as refined:
        for member in range(refined.samples):
            truth = torch.from_numpy(refined.file["truth"][member, -1])
            frame = torch.from_numpy(refined.file[variable][member, -1]) if variable else refined.read(member, -1)[0]
            _, shells = spectrum(refined.equation(member), torch.stack([frame, truth]))
            energy, true = shells[:, 1 : TRAINED_SHELLS + 1]
            errors.append((energy / true).log10().abs()[true > EMPTY_SHELL * true.sum()].mean().item())
    return np.array(errors)


def _text(report: dict[str, Any]) -> str:
    methods = report["methods"]
    headers = ["method", "trajectories", "mean error", "worst error", "seconds each", "updates", "estimate within 2x"]
    if any("spectrum" in columns for columns in methods.values()):
        headers.append("log-spectrum error")
    rows = [_row(name, columns)[: len(headers)] for name, columns in methods.items()]
    table = tabulate(rows, headers, "github", floatfmt=["", "", ".1e", ".1e", ".3g", ".3g", "", ".2g"], missingval="-")
    grid = " x ".join(map(str, report["test_grid"]))
    minutes = report["training"]["seconds"] / 60
    return (
        f"{report['preset']}, tested at {grid}. Training took {minutes:.1f} minutes ({report['machine']}).\n"
        f"Errors are relative L2 at the final frame, against a float64 solve from the last input frame.\n\n{table}"
    )


def _row(name: str, columns: Columns) -> list[Any]:
    errors = np.array(columns["error"])
    agreeing = None
    if "estimate" in columns:
        estimates = np.array(columns["estimate"])
        larger = np.maximum(errors, estimates)
        close = (larger <= 2 * np.minimum(errors, estimates)) | (larger < ROUND_OFF)
        agreeing = f"{close.sum()} of {len(errors)}"
    seconds, updates, spectra = (
        np.mean(columns[key]) if key in columns else None for key in ("seconds", "updates", "spectrum")
    )
    return [name, len(errors), errors.mean(), errors.max(), seconds, updates, agreeing, spectra]

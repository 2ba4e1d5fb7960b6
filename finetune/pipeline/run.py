"""Generate, train, refine, compare and draw, in one folder. Every stage resumes, and skips what is finished."""

import json
import platform
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

from data_gen.generation import generate
from finetune.forecasts import ModelForecasts
from finetune.job import read_metrics, refine_dataset
from finetune.pipeline import figures
from finetune.pipeline.baselines import Baselines
from finetune.pipeline.experiments import Experiment
from fno.io import model_files
from fno.models import Forecaster
from fno.training.loop import train
from torch_cfd._support import cluster
from torch_cfd._support.files import replacing, require_writable
from torch_cfd.diagnostics import spectrum
from torch_cfd.storage import Dataset

ROUND_OFF = 1e-10
"""Errors and estimates that are both below this agree."""
TRAINED_SHELLS = 31
"""Those of the 64² training grid."""


def run(experiment: Experiment, folder: Path, device: torch.device, overwrite: bool = False) -> bool:
    """Returns whether every test trajectory converged."""
    data, test, refined = folder / "data.h5", folder / "test.h5", folder / "refined.h5"
    results = [folder / name for name in ("report.json", "report.md", *figures.NAMES)]
    for path in [] if refined.exists() else results:  # without it, these are someone else's
        require_writable(path, overwrite)
    flow = experiment.flow
    options: dict[str, Any] = {"device": device, "overwrite": overwrite}
    held_out = 0 if experiment.test_resolution else experiment.test_samples
    training: dict[str, Any] = experiment.training | options | {"held_out": held_out}
    generate(flow, experiment.samples + held_out, data, preset=experiment.preset, **options)
    if experiment.test_resolution:
        fine = flow.but(resolution=experiment.test_resolution, dtype="float64", frames=20)
        generate(fine, experiment.test_samples, test, experiment.samples, preset=experiment.preset, **options)
    else:
        test = data

    def keep_first_epoch(epoch: int, model: Forecaster) -> None:
        if epoch == 1:
            model_files.save(model, folder / "model-epoch-1", overwrite=True)

    train(data, folder / "model", after_epoch=keep_first_epoch, **training)
    if experiment.compared_samples:
        train(data, folder / "fno3d", model="fno3d", **training, **experiment.fno3d)
    if experiment.compared_loss:
        train(data, folder / f"model-{experiment.compared_loss}", loss=experiment.compared_loss, **training)
    with Dataset(test) as dataset:
        converged, sources = True, [folder / f"refined{suffix}.h5" for suffix in _networks(experiment)]
        for suffix, out in reversed(list(zip(_networks(experiment), sources))):
            forecasts = ModelForecasts(folder / f"model{suffix}", dataset, None, experiment.out_steps, device)
            converged &= refine_dataset(forecasts, out, experiment.tuning, device, True, overwrite=overwrite)
        if cluster.is_leader():
            newest = max(path.stat().st_mtime for path in sources)
            if not all(path.exists() and path.stat().st_mtime >= newest for path in results):
                _write_results(experiment, folder, forecasts, device)
            print(f"\n{(folder / 'report.md').read_text('utf-8')}\nThe report and figures are in {folder}.")
    return converged


def _networks(experiment: Experiment) -> dict[str, str]:
    """Each ST-FNO's name in the report, by the suffix of its files."""
    loss = experiment.compared_loss
    return {"": "ST-FNO"} | ({f"-{loss}": f"ST-FNO ({loss})"} if loss else {})


def _spectrum_errors(path: Path, variable: str | None = None) -> list[float]:
    """For each trajectory's final frame, the mean over shells of |log₁₀| of its energy over the truth's."""
    errors = []
    with Dataset(path) as refined:
        for member in range(refined.samples):
            flow, truth = refined.equation(member), torch.from_numpy(refined.file["truth"][member, -1])
            frame = torch.from_numpy(refined.file[variable][member, -1]) if variable else refined.read(member, -1)[0]
            energy, true = spectrum(flow, torch.stack([frame, truth]))[1][:, 1 : TRAINED_SHELLS + 1]
            errors.append((energy / true).log10().abs()[true > 1e-12 * true.sum()].mean().item())
    return errors


def _write_results(experiment: Experiment, folder: Path, forecasts: ModelForecasts, device: torch.device) -> None:
    metrics, provenance = read_metrics(folder / "refined.h5"), forecasts.model.provenance
    tuning, epochs = experiment.tuning, len(provenance["history"])
    methods: dict[str, dict[str, Any]] = {"last frame repeated": {"error": metrics["persistence_error"]}}
    for suffix, name in _networks(experiment).items():
        own = read_metrics(path := folder / f"refined{suffix}.h5")
        before, after = ({key: own[f"{key}_{stage}"] for key in ("error", "estimate")} for stage in ("before", "after"))
        if experiment.compared_loss:
            before["spectrum"], after["spectrum"] = (np.array(_spectrum_errors(path, v)) for v in ("prediction", None))
        methods[f"{name}, {epochs} epochs"] = before
        costs = {"seconds": own["seconds"], "updates": own["iterations"]}
        methods[f"{name} + {tuning.optimizer}, {tuning.norm}"] = after | costs
    methods["solver alone, same tolerance"] = {"error": metrics["solver_error"], "seconds": metrics["solver_seconds"]}
    with Dataset(folder / "refined.h5") as refined:
        if experiment.compared_samples:
            methods |= Baselines(experiment, folder, forecasts, refined, device).all()
        figures.draw_all(folder, forecasts, refined, epochs)
    report: dict[str, Any] = {
        "preset": experiment.preset,
        "test_grid": forecasts.data.shape,
        "machine": f"{platform.machine()}, {device}, {torch.get_num_threads()} threads, torch {torch.__version__}",
        "training": {name: provenance[name] for name in ("job", "history", "seconds")},
        "tuning": tuning.model_dump(),
        "trajectories": [dict(zip(metrics, row)) for row in zip(*(values.tolist() for values in metrics.values()))],
        "methods": {
            name: {key: np.asarray(values).tolist() for key, values in columns.items()}
            for name, columns in methods.items()
        },
    }
    for name, text in (("report.json", json.dumps(report, indent=1)), ("report.md", _summary(report))):
        with replacing(folder / name, locked=True) as temporary:
            temporary.write_text(text + "\n", "utf-8")


def _summary(report: dict[str, Any]) -> str:
    table = []
    for name, columns in report["methods"].items():
        errors, agreeing = np.array(columns["error"]), None
        if "estimate" in columns:
            estimates = np.array(columns["estimate"])
            close = ((estimates <= 2 * errors) & (errors <= 2 * estimates)) | (
                np.maximum(errors, estimates) < ROUND_OFF
            )
            agreeing = f"{close.sum()} of {len(errors)}"
        costs = (np.mean(columns[key]) if key in columns else None for key in ("seconds", "updates"))
        table.append([name, len(errors), errors.mean(), errors.max(), *costs, agreeing])
        table[-1] += [np.mean(columns["spectrum"])] if "spectrum" in columns else []
    headers = ["method", "trajectories", "mean error", "worst error", "seconds each", "updates", "estimate within 2x"]
    headers += ["log-spectrum error"] * any("spectrum" in columns for columns in report["methods"].values())
    table = [row + [None] * (len(headers) - len(row)) for row in table]
    grid, minutes = " x ".join(map(str, report["test_grid"])), report["training"]["seconds"] / 60
    return (
        f"{report['preset']}, tested at {grid}. Training took {minutes:.1f} minutes ({report['machine']}).\n"
        "Errors are relative L2 at the final frame, against a float64 solve from the last input frame.\n\n"
        + tabulate(table, headers, "github", floatfmt=["", "", ".1e", ".1e", ".3g", ".3g", "", ".2g"], missingval="-")
    )

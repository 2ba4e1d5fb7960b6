"""Generate, train, refine, compare and draw, in one folder. Every stage resumes, and skips what is finished."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from data_gen import generate
from finetune.forecasts import ModelForecasts
from finetune.job import Extras, refine_dataset
from finetune.pipeline import figures, report
from finetune.pipeline.experiments import Experiment
from finetune.summary import Summary
from fno import save, train
from fno.models import Forecaster
from fno.settings import MODEL_SETTINGS, Architecture
from torch_cfd._support import cluster
from torch_cfd._support.files import require_writable
from torch_cfd._support.fingerprints import file_fingerprint
from torch_cfd._support.jobs import Job
from torch_cfd.storage import Dataset


def run(experiment: Experiment, folder: Path, device: torch.device, overwrite: bool) -> tuple[list[Summary], str]:
    """Run an experiment, or finish it.

    Args:
        experiment: What to run.
        folder: Where everything goes.
        device: Where it runs.
        overwrite: Do every stage again, and replace other jobs' outputs.

    Returns:
        The summary of each network's refinement, and the text of the report.
    """
    results = [folder / name for name in (report.DATA, report.TEXT, *figures.NAMES)]
    if not (folder / "refined.h5").exists():  # without it, these are someone else's
        for path in results:
            require_writable(path, overwrite)
    test = _generate(experiment, folder, device, overwrite)
    _train(experiment, folder, device, overwrite)

    with Dataset(test) as data:
        forecasts = {}
        summaries = []
        for suffix in report.networks(experiment):
            forecasts[suffix] = ModelForecasts(folder / f"model{suffix}", data, None, experiment.out_steps, device)
            out = folder / f"refined{suffix}.h5"
            extras = Extras(solve_truth=True)
            summaries.append(refine_dataset(forecasts[suffix], out, experiment.tuning, device, extras, overwrite))

        def write_results() -> str:
            job = Job({f"refined{suffix}": file_fingerprint(folder / f"refined{suffix}.h5") for suffix in forecasts})
            if not (all(path.exists() for path in results) and job.matches(_reported_job(folder))):
                report.write(experiment, folder, forecasts[""], device, job)
            return (folder / report.TEXT).read_text("utf-8")

        return summaries, cluster.on_leader(write_results)


def keep_first_epoch(folder: Path, epoch: int, model: Forecaster) -> None:
    """Store the `model` in an experiment's `folder` if its first `epoch` has just ended. The report shows it too."""
    if epoch == 1:
        save(model, folder / "model-epoch-1", overwrite=True)


def _generate(experiment: Experiment, folder: Path, device: torch.device, overwrite: bool) -> Path:
    """Write the data, and return the file that holds the test trajectories."""
    options: dict[str, Any] = {"preset": experiment.preset, "device": device, "overwrite": overwrite}
    data = generate(experiment.settings, experiment.samples + _held_out(experiment), folder / "data.h5", **options)
    if not experiment.test_resolution:
        return data
    return generate(
        experiment.test_settings, experiment.test_samples, folder / "test.h5", experiment.samples, **options
    )


def _train(experiment: Experiment, folder: Path, device: torch.device, overwrite: bool) -> None:
    data = folder / "data.h5"
    settings: dict[str, Any] = {"held_out": _held_out(experiment), "device": device, "overwrite": overwrite}
    settings |= experiment.training
    train(data, folder / "model", after_epoch=partial(keep_first_epoch, folder), **settings)
    if experiment.fno3d is not None:
        foreign = Architecture.model_fields.keys() - {"in_steps", "out_steps", *MODEL_SETTINGS["fno3d"]}
        shared = {name: value for name, value in settings.items() if name not in foreign}
        train(data, folder / "fno3d", model="fno3d", **shared | experiment.fno3d)
    if experiment.compared_loss:
        train(data, folder / f"model-{experiment.compared_loss}", loss=experiment.compared_loss, **settings)


def _held_out(experiment: Experiment) -> int:
    return 0 if experiment.test_resolution else experiment.test_samples


def _reported_job(folder: Path) -> dict[str, Any]:
    with suppress(ValueError, KeyError, TypeError):
        return dict(json.loads((folder / report.DATA).read_text("utf-8"))["job"])
    return {}

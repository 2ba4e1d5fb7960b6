"""Run a comparison's trainings side by side, and tabulate them. Each finished run is kept."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tabulate import tabulate

from data_gen.generation import generate
from fno.evaluation.figures import FIGURES, draw_rollouts
from fno.evaluation.long_rollouts import LABELS, evaluate_rollout, log_spectrum_error, summary
from fno.evaluation.measurement import Curves
from fno.experiments import sines, wake
from fno.experiments.studies import Study
from fno.experiments.workers import in_parallel
from fno.io.model_files import load
from fno.models import Forecaster
from fno.training.job import train
from torch_cfd._support import cluster
from torch_cfd._support.files import exclusive, replacing, require_writable
from torch_cfd._support.progress import bars_hidden
from torch_cfd.errors import InputError
from torch_cfd.plots import new_figure, save

EARLY_FRAMES = 10
"""The BSP paper compares the airfoil's spectra over these."""


class Run(NamedTuple):
    """One training: a variant's `label`, and a `seed`."""

    label: str
    seed: int


class _Place(NamedTuple):
    """What all runs of an experiment share."""

    folder: Path
    device: torch.device
    overwrite: bool

    def folder_of(self, run: Run) -> Path:
        words = run.label.lower().replace(",", "").split()
        return self.folder / "runs" / "-".join([*words, "seed", str(run.seed)])


Table = dict[Run, dict[str, float]]


def run_experiment(
    name: str, study: Study | None, folder: Path, seeds: int, jobs: int | None, device: torch.device, overwrite: bool
) -> str:
    """Run a comparison, or finish it, and return its table, which is also report.md.

    Args:
        name: The preset of its data.
        study: What to train, or None for the sines.
        folder: For the data, the models, the report and the figures.
        seeds: At most this many runs of each variant.
        jobs: Runs at once. By default one for each thread, or 1 on a GPU.
        device: Where to train.
        overwrite: Do finished runs again, and replace other work.
    """
    if cluster.size() > 1:
        raise InputError("an experiment runs on one machine; use --jobs in place of torchrun")
    jobs = jobs or (torch.get_num_threads() if device.type == "cpu" else 1)
    if not (folder / "runs").exists():  # without it, these are someone else's
        for result in ("report.md", "report.json", "errors.png", *FIGURES):
            require_writable(folder / result, overwrite)
    place = _Place(folder, device, overwrite)
    with exclusive(folder / "report.md"):
        (folder / "runs").mkdir(exist_ok=True)
        table, note = _sines(place, seeds, jobs) if study is None else _study(name, study, place, seeds, jobs)
        text = f"{_markdown(table)}\n\nMean ± standard deviation over seeds. {note}"
        records = [{"loss": run.label, "seed": run.seed, **row} for run, row in table.items()]
        for result, content in (("report.json", json.dumps(records, indent=1)), ("report.md", text)):
            with replacing(folder / result, locked=True) as temporary:
                temporary.write_text(content + "\n", "utf-8")
    return text


def _sines(place: _Place, seeds: int, jobs: int) -> tuple[Table, str]:
    runs = [Run(label, seed) for seed in range(seeds) for label in sines.FITS]
    histories = in_parallel({run: partial(_fitted, place, run, sines.STEPS) for run in runs}, jobs)
    figure, ((axes,),) = new_figure(1, 1, width=5, height=3.3)
    table = {}
    for run, errors in histories.items():
        colour = f"C{list(sines.FITS).index(run.label)}"
        steps = np.linspace(0, sines.STEPS, len(errors))
        axes.semilogy(steps, errors, color=colour, linewidth=0.8, label=None if run.seed else run.label)
        table[run] = {"at half time": errors[len(errors) // 2], "at the last step": errors[-1]}
    axes.set(xlabel="step", ylabel="mean squared error")
    axes.legend(frameon=False)
    save(figure, place.folder / "errors.png")
    return table, f"Errors are mean squares, over {sines.STEPS:,} steps."


def _fitted(place: _Place, run: Run, steps: int) -> list[float]:
    path = place.folder_of(run) / f"errors-{steps}.json"
    if place.overwrite or not path.exists():
        errors = sines.fit(run.label, run.seed, steps, place.device)
        with replacing(path, locked=True) as temporary:
            temporary.write_text(json.dumps(errors))
    return list(json.loads(path.read_text()))


def _study(name: str, study: Study, place: _Place, seeds: int, jobs: int) -> tuple[Table, str]:
    data = place.folder / "data.h5"
    generate(study.settings, study.samples, data, device=place.device, overwrite=place.overwrite, preset=name)
    if study.crop is not None:
        data = wake.cropped(data, place.folder / "wake.h5", study.crop, study.settings.mean_flow, place.overwrite)
    variants = study.variants
    runs = [Run(label, seed) for seed in range(seeds) for label in variants if seed < variants[label].seeds]
    curves = in_parallel({run: partial(_trained, study, data, place, run) for run in runs}, jobs)
    draw_rollouts({label: curves[Run(label, 0)] for label in variants}, place.folder)

    baseline = next(iter(variants))
    table = {}
    for run in runs:
        model = load(place.folder_of(run))
        table[run] = _row(study, model, curves[run], curves[Run(baseline, run.seed)], baseline)
        table[run]["training minutes"] = model.provenance["seconds"] / 60
    last = curves[runs[-1]]
    numbers = summary(last)
    return table, (
        f"Each run rolls {len(last['bounded'])} unseen trajectories out for {study.frames} frames. Repeating the input "
        f"errs by {numbers['persistence_error']:.3g} at the first frame, and the truth's correlation with its start "
        f"is {numbers['true_late_autocorrelation']:.2f} in the second half."
    )


def _row(study: Study, model: Forecaster, ours: Curves, theirs: Curves, baseline: str) -> dict[str, float]:
    numbers = summary(ours)
    row = {}
    for column in study.columns:
        if column == "shared":  # on the frames before either rollout blows up
            frames = np.minimum(ours["bounded"], theirs["bounded"])
            row[f"the same, over {baseline}'s"] = log_spectrum_error(ours, frames) / log_spectrum_error(theirs, frames)
        elif column == "early":
            frames = np.minimum(ours["bounded"], EARLY_FRAMES)
            row[f"log-spectrum error, {EARLY_FRAMES} frames"] = log_spectrum_error(ours, frames)
        elif column == "probe":
            row["distance of the probe's PDF"] = ours["probe_distance"].item()
        elif column == "weights":
            row["million weights"] = sum(weight.numel() for weight in model.parameters()) / 1e6
        else:
            row[LABELS[column]] = numbers[column]
    return row


def _trained(study: Study, data: Path, place: _Place, run: Run) -> Curves:
    out = place.folder_of(run)
    out.mkdir(exist_ok=True)
    settings: dict[str, Any] = study.training | study.variants[run.label].changes | {"seed": run.seed}
    with _logged_to(out / "log.txt"), bars_hidden():
        model = train(data, out, device=place.device, overwrite=place.overwrite, **settings).model
        curves = evaluate_rollout(out, data, out, study.frames, device=place.device, overwrite=place.overwrite)
    return curves if study.crop is None else curves | wake.probed(model, data, study.crop.probe, study.frames)


@contextmanager
def _logged_to(path: Path) -> Iterator[None]:
    """Send the training's log to a file only, so that runs side by side do not mix their lines."""
    logger = logging.getLogger("fno.training")
    with ExitStack() as stack:
        handler = stack.enter_context(closing(logging.FileHandler(path, encoding="utf-8")))
        stack.callback(logger.removeHandler, handler)
        stack.callback(logger.setLevel, logger.level)
        stack.callback(setattr, logger, "propagate", logger.propagate)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        yield


def _markdown(table: Table) -> str:
    rows: list[dict[str, Any]] = []
    for label in dict.fromkeys(run.label for run in table):
        seeds = [row for run, row in table.items() if run.label == label]
        spreads = {name: _spread([row[name] for row in seeds]) for name in seeds[0]}
        rows.append({"": label, "seeds": len(seeds), **spreads})
    return str(tabulate(rows, "keys", "github", disable_numparse=True))


def _spread(values: list[float]) -> str:
    mean = f"{np.mean(values):.3g}"
    return f"{mean} ± {np.std(values, ddof=1):.2g}" if len(values) > 1 else mean

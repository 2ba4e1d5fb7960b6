"""Run a comparison's trainings side by side, and tabulate them. Each finished run is kept."""

import contextlib
import json
import multiprocessing
import operator
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from tabulate import tabulate

from data_gen.generation import generate
from fno.evaluation.figures import FIGURES, draw_rollouts
from fno.evaluation.long_rollouts import LABELS, Curves, evaluate_rollout, log_spectrum_error, summary
from fno.experiments import sines
from fno.experiments.studies import Study
from fno.io.model_files import load
from fno.training.loop import train
from torch_cfd._support import cluster
from torch_cfd._support.files import exclusive, replacing, require_writable
from torch_cfd.errors import InputError
from torch_cfd.plots.trajectory import new_figure, save
from torch_cfd.storage.writer import progress

T = TypeVar("T")
Run = tuple[str, int]
"""A variant's label, and a seed."""
Table = dict[Run, dict[str, float]]


def run_experiment(
    name: str, study: Study | None, folder: Path, seeds: int, jobs: int | None, device: torch.device, overwrite: bool
) -> str:
    """Run a study, or the sines without one. Returns the table, which is also report.md. `jobs` runs go at once."""
    if cluster.size() > 1:
        raise InputError("an experiment runs on one machine; use --jobs in place of torchrun")
    jobs = jobs or (torch.get_num_threads() if device.type == "cpu" else 1)
    if not (folder / "runs").exists():  # without it, these are someone else's
        for result in ("report.md", "report.json", "errors.png", *FIGURES):
            require_writable(folder / result, overwrite)
    with exclusive(folder / "report.md"):
        (folder / "runs").mkdir(exist_ok=True)
        if study is None:
            table, note = _sines(folder, seeds, jobs, device)
        else:
            table, note = _study(name, study, folder, seeds, jobs, device, overwrite)
        text = f"{_markdown(table)}\n\nMean ± standard deviation over seeds. {note}"
        records = [{"loss": label, "seed": seed, **row} for (label, seed), row in table.items()]
        for result, content in (("report.json", json.dumps(records, indent=1)), ("report.md", text)):
            with replacing(folder / result, locked=True) as temporary:
                temporary.write_text(content + "\n", "utf-8")
    return text


def _sines(folder: Path, seeds: int, jobs: int, device: torch.device) -> tuple[Table, str]:
    runs = [(label, seed) for seed in range(seeds) for label in sines.FITS]
    histories = _in_parallel({run: partial(_fitted, folder, run, sines.STEPS, device) for run in runs}, jobs)
    figure, ((axes,),) = new_figure(1, 1, width=5, height=3.3)
    for (label, seed), errors in histories.items():
        colour, steps = f"C{list(sines.FITS).index(label)}", np.linspace(0, sines.STEPS, len(errors))
        axes.semilogy(steps, errors, color=colour, linewidth=0.8, label=None if seed else label)
    axes.set(xlabel="step", ylabel="mean squared error")
    axes.legend(frameon=False)
    save(figure, folder / "errors.png")
    table = {
        run: {"at half time": errors[len(errors) // 2], "at the last step": errors[-1]}
        for run, errors in histories.items()
    }
    return table, f"Errors are mean squares, over {sines.STEPS:,} steps."


def _fitted(folder: Path, run: Run, steps: int, device: torch.device) -> list[float]:
    path = _run_folder(folder, run) / f"errors-{steps}.json"
    if not path.exists():
        errors = sines.fit(*run, steps, device)
        with replacing(path, locked=True) as temporary:
            temporary.write_text(json.dumps(errors))
    return list(json.loads(path.read_text()))


def _study(
    name: str, study: Study, folder: Path, seeds: int, jobs: int, device: torch.device, overwrite: bool
) -> tuple[Table, str]:
    generate(study.flow, study.samples, folder / "data.h5", device=device, overwrite=overwrite, preset=name)
    runs = [(label, seed) for seed in range(seeds) for label, variant in study.variants.items() if seed < variant.seeds]
    curves = _in_parallel({run: partial(_trained, study, folder, run, device, overwrite) for run in runs}, jobs)
    draw_rollouts({label: curves[label, 0] for label in study.variants}, folder)
    baseline, table = next(iter(study.variants)), dict[Run, dict[str, float]]()
    for run, ours in curves.items():
        numbers, theirs, row = summary(ours), curves[baseline, run[1]], table.setdefault(run, {})
        for column in study.columns:
            if column == "shared":  # on the frames before either rollout blows up
                frames = np.minimum(ours["bounded"], theirs["bounded"])
                row[f"the same, over {baseline}'s"] = log_spectrum_error(ours, frames) / log_spectrum_error(
                    theirs, frames
                )
            else:
                row[LABELS[column]] = numbers[column]
        row["training minutes"] = load(_run_folder(folder, run)).provenance["seconds"] / 60
    return table, (
        f"Each run rolls {len(ours['bounded'])} unseen trajectories out for {study.frames} frames. Repeating the input "
        f"errs by {numbers['persistence_error']:.3g} at the first frame, and the truth's correlation with its start "
        f"is {numbers['true_late_autocorrelation']:.2f} in the second half."
    )


def _trained(study: Study, folder: Path, run: Run, device: torch.device, overwrite: bool) -> Curves:
    data, out, (label, seed) = folder / "data.h5", _run_folder(folder, run), run
    out.mkdir(exist_ok=True)
    with (out / "log.txt").open("a") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        settings: dict[str, Any] = study.training | study.variants[label].changes | {"seed": seed}
        train(data, out, device=device, overwrite=overwrite, **settings)
        return evaluate_rollout(out, data, out, study.frames, device=device, overwrite=overwrite)


def _run_folder(folder: Path, run: Run) -> Path:
    return folder / "runs" / "-".join([*run[0].lower().replace(",", "").split(), "seed", str(run[1])])


def _in_parallel(work: Mapping[Run, Callable[[], T]], jobs: int) -> dict[Run, T]:
    jobs, results = min(jobs, len(work)), {}
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(progress("runs", len(work), unit="run"))
        outcomes: Iterator[T] = map(operator.call, work.values())
        if jobs > 1:
            threads = max(1, torch.get_num_threads() // jobs)
            pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(jobs, _start_worker, (threads,)))
            outcomes = pool.imap(operator.call, work.values())
        for run, outcome in zip(work, outcomes):
            results[run] = outcome
            bar.update()
    return results


def _start_worker(threads: int) -> None:
    """The parent takes Ctrl-C, and a worker ends with it even after a kill."""

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()


def _markdown(table: Table) -> str:
    rows: list[dict[str, Any]] = []
    for label in dict.fromkeys(label for label, _ in table):
        seeds = [row for (other, _), row in table.items() if other == label]
        rows.append(
            {"": label, "seeds": len(seeds)} | {name: _spread([row[name] for row in seeds]) for name in seeds[0]}
        )
    return str(tabulate(rows, "keys", "github", disable_numparse=True))


def _spread(values: list[float]) -> str:
    return f"{np.mean(values):.3g}" + (f" ± {np.std(values, ddof=1):.2g}" if len(values) > 1 else "")

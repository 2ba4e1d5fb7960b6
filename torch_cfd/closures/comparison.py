"""Fit every closure to a dataset, and compare them with each other and with the plain solver."""

import inspect
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from pydantic import ValidationError

from torch_cfd._support import plugins
from torch_cfd._support.files import exclusive, partial_path, replacing
from torch_cfd._support.jobs import Job, Stored
from torch_cfd.closures import scores
from torch_cfd.closures.contenders import OWN, PLAIN, Contender, contenders
from torch_cfd.closures.results import Results, Row
from torch_cfd.closures.settings import Comparison
from torch_cfd.closures.solvers import ClosedSolver, Window, windows_of
from torch_cfd.closures.training import TRAINING_WINDOWS
from torch_cfd.errors import InputError
from torch_cfd.runs.parts import to_data
from torch_cfd.storage import Dataset

logger = logging.getLogger(__name__)

RESULTS = "results.json"
FIGURE = "comparison.png"
WEIGHTS = "module.safetensors"
DEFAULTS = Comparison()


def compare(
    data: Path | str,
    folder: Path | str,
    settings: Comparison = DEFAULTS,
    device: torch.device | str = "cpu",
    overwrite: bool = False,
) -> Results:
    """Train or tune each closure on a dataset's first trajectories, and score it on the last. A stopped run continues.

    Args:
        data: A dataset that states its equation.
        folder: It gets `results.json`, a figure, and a TOML file for each closure.
        settings: What to train, and how to judge it.
        device: Where to compute.
        overwrite: Do the work again, and replace a comparison that was made with other settings.
    """
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; the output is a folder")
    path = folder / RESULTS
    module = _own_module(settings.module, device) if settings.module else None
    with Dataset(data) as dataset:
        job = Job.of(settings, command="closures", data=dataset.fingerprint)
        training, test = _split(dataset, settings, device)
    entries = contenders(training, settings, module)
    with exclusive(path):
        # A user's code may have changed unseen, so a comparison with a module is never up to date.
        if job.is_done(path, _stored(path), overwrite) and module is None:
            logger.info("%s is up to date.", folder)
            return Results.model_validate_json(path.read_bytes())
        unfinished = partial_path(path)
        if job.can_resume(unfinished, _stored(unfinished), overwrite):
            results = Results.model_validate_json(unfinished.read_bytes())
        else:
            _require_free(folder, entries, overwrite or path.exists())
            results = _started(job, [*training, *test])

        solvers = {}
        for entry in entries:
            if entry.key in results.rows and entry.model != OWN:
                solvers[entry.key] = results.rows[entry.key].solver()
                continue
            logger.info("Fitting and scoring %s.", entry.key)
            solvers[entry.key] = entry.fit()
            results.rows[entry.key] = _scored(entry, solvers[entry.key], test, settings.long_frames, results.spectrum)
            _write(unfinished, results.model_dump_json(indent=1))
        _add_times(results.rows, solvers, test[0])
        _publish(folder, results, module)
    logger.info("Wrote %s.", folder)
    return results


def _own_module(reference: str, device: torch.device | str) -> torch.nn.Module:
    factory = plugins.load(reference)
    try:
        inspect.signature(factory).bind()
    except (TypeError, ValueError):
        raise InputError(f"{reference} must be a class or a function that needs no arguments") from None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        module = factory()
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{reference} must return an nn.Module; got {type(module).__name__}")
    return module.to(device)


def _split(data: Dataset, settings: Comparison, device: torch.device | str) -> tuple[list[Window], list[Window]]:
    """The windows to fit to and those to score, which share no frame."""
    is_single = data.samples == 1
    count = len(data.times) if is_single else data.samples
    edge = min(count - 1, max(1, round(count * (1 - settings.test_share))))

    def windows(part: slice, most: int) -> list[Window]:
        if is_single:
            return windows_of(data, [0], settings.frames, most, device, span=part)
        return windows_of(data, range(count)[part], settings.frames, most, device)

    return windows(slice(edge), TRAINING_WINDOWS), windows(slice(edge, None), settings.test_windows)


def _stored(path: Path) -> Stored:
    if not path.exists():
        return None
    try:
        return Results.model_validate_json(path.read_bytes()).settings
    except ValidationError:
        return {}


def _require_free(folder: Path, entries: Sequence[Contender], may_replace: bool) -> None:
    for name in (FIGURE, WEIGHTS, *(f"{entry.key}.toml" for entry in entries)):
        if (folder / name).exists() and not may_replace:
            raise InputError(f"{folder / name} exists. Choose another --out, or pass --overwrite to replace it.")


def _started(job: Job, windows: Sequence[Window]) -> Results:
    spectra = [scores.shell_powers(window.flow, window.frames) for window in windows]
    wavenumbers, _ = spectra[0]
    mean = torch.cat([powers for _, powers in spectra]).double().mean(0)
    spacing = windows[0].spacing
    return Results(settings=job.settings, spacing=spacing, wavenumbers=wavenumbers.tolist(), spectrum=mean.tolist())


def _scored(entry: Contender, solver: ClosedSolver, test: Sequence[Window], frames: int, truth: list[float]) -> Row:
    errors = solver.mean_errors(test)
    assert solver.dt is not None
    row = Row(
        model=entry.model,
        shape=entry.shape,
        padded=entry.padded,
        closure=to_data(solver.closure),
        dt=solver.dt,
        errors=errors.tolist() if errors.isfinite().all() else None,
    )
    if frames:
        row.bounded_frames, row.spectrum = scores.long_run(solver, test, frames)
    if row.spectrum:
        row.spectrum_error = scores.spectrum_error(row.spectrum, truth)
    return row


def _add_times(rows: dict[str, Row], solvers: dict[str, ClosedSolver], window: Window) -> None:
    last_errors = {key: row.errors[-1] for key, row in rows.items() if row.errors}
    seconds = dict(zip(last_errors, scores.forecast_seconds([solvers[key] for key in last_errors], window)))
    plain = [(seconds[key], error) for key, error in last_errors.items() if rows[key].is_plain]
    for key, error in last_errors.items():
        rows[key].seconds = seconds[key]
        rival = None if rows[key].is_plain else scores.plain_error_at(seconds[key], plain)
        rows[key].gain = rival / error if rival and error else None


def _publish(folder: Path, results: Results, module: torch.nn.Module | None) -> None:
    """Write the files. The results come last, since they mark the work as done."""
    path = folder / RESULTS
    if _stored(path):  # an earlier comparison's closures would pass for this one's
        earlier = {f"{key}.toml" for key in Results.model_validate_json(path.read_bytes()).rows}
        for file in folder.iterdir():
            if file.name in earlier or file.name == WEIGHTS:
                file.unlink()
    for key, row in results.rows.items():
        if row.closure and row.model not in (PLAIN, OWN):
            lines = [f"grid = {list(row.shape)}", f"dt = {row.dt!r}", 'dealias = "3/2"', "", "[closure]"]
            lines += [f"{name} = {json.dumps(value)}" for name, value in row.closure.items()]
            _write(folder / f"{key}.toml", "\n".join(lines))
    if module is not None:
        from safetensors.torch import save_model

        with replacing(folder / WEIGHTS) as temporary:
            save_model(module, str(temporary))
    results.draw(folder / FIGURE)
    _write(path, results.model_dump_json(indent=1))
    partial_path(path).unlink(missing_ok=True)


def _write(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text + "\n", "utf-8")

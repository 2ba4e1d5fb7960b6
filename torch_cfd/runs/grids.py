"""Choose the computing grid where the user gave none."""

import json
import logging
import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torch_cfd._support import cluster
from torch_cfd._support.files import unfinished_paths
from torch_cfd._support.jobs import Job
from torch_cfd._support.progress import progress
from torch_cfd.errors import BlowUpError
from torch_cfd.grid import smooth_size
from torch_cfd.runs import flows
from torch_cfd.runs.ensemble import Ensemble
from torch_cfd.runs.identity import TRAJECTORY_SETTINGS
from torch_cfd.runs.presets import PRESETS
from torch_cfd.runs.settings import RunSettings
from torch_cfd.runs.statistics import largest_tails
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.resolution import BUILT_UP, UNRESOLVED_TAIL
from torch_cfd.stepping.solver import trajectory
from torch_cfd.storage import Dataset

logger = logging.getLogger(__name__)

REFINEMENTS = (1.5, 2, 3, 4, 6, 8, 12, 16)
MOST_POINTS = {1: 2**16, 2: 1024**2, 3: 192**3}
"""For each number of axes. A larger grid is a decision for the user."""
TRIAL_TAIL = UNRESOLVED_TAIL / 2
"""One sample stands for all, so it must leave room for those with finer scales."""
TRIAL_TOLERANCE = 1e-3
TRIAL_FRAMES = 1000
"""A trial covers at most so many frames. A longer run is one of a statistically steady flow."""
TRIAL_CHECKS = 32


def with_suitable_grid(ensemble: Ensemble, job: Job, path: Path, overwrite: bool, device: torch.device) -> Ensemble:
    """The ensemble on its computing grid: the user's, a preset's, the output's so far, or one that a trial finds.

    Args:
        ensemble: The samples, on the least grid that they may have.
        job: Their job.
        path: The output.
        overwrite: Whether a finished output will be replaced.
        device: Where a trial runs.
    """
    if ensemble.settings.grid is not None:
        return ensemble
    shape = cluster.on_leader(lambda: _earlier_shape(ensemble, job, path, overwrite) or _found_shape(ensemble, device))
    return ensemble if shape == ensemble.shape else ensemble.on(shape)


def is_a_presets_flow(settings: RunSettings) -> bool:
    """Whether `settings` describe a preset's flow, or a more viscous one, on at least the preset's grid."""
    names = TRAJECTORY_SETTINGS - {"seed", "viscosity", "viscosity_max"}
    values = settings.normalised().model_dump(include=names)
    for preset in PRESETS.values():
        if preset.settings.equation != settings.equation:
            continue
        known = flows.resolved(preset.settings)
        if known.normalised().model_dump(include=names) != values:
            continue
        needed = known.min_grid if settings.viscosity == known.viscosity else min(known.computing_shape)
        if settings.viscosity >= known.viscosity and min(settings.computing_shape) >= needed:
            return True
    return False


def _earlier_shape(ensemble: Ensemble, job: Job, path: Path, overwrite: bool) -> tuple[int, ...] | None:
    """The grid of the file that this job continues. Another job's file is refused without a trial."""
    files = unfinished_paths(path)
    if path.exists() and not overwrite:
        files.append(path)
    for file in files:
        with suppress(KeyError, TypeError, ValueError), Dataset(file, allow_unfinished=True) as data:
            if job.differences(json.loads(data.attributes["settings"])).keys() <= {"samples", "frames"}:
                return tuple(np.atleast_1d(data.attributes["grid"]).tolist())
    return ensemble.shape if files and not overwrite else None


def _found_shape(ensemble: Ensemble, device: torch.device) -> tuple[int, ...]:
    if ensemble.example.closure is not None:  # it stands for what the grid lacks
        return ensemble.shape
    if ensemble.is_drawn and is_a_presets_flow(ensemble.settings):
        return ensemble.shape
    least = ensemble.shape
    finer = [tuple(smooth_size(math.ceil(n * factor)) for n in least) for factor in REFINEMENTS]
    *shapes, finest = [least, *(shape for shape in finer if math.prod(shape) <= MOST_POINTS[len(least)])]
    chosen = next((shape for shape in shapes if _suffices(ensemble.on(shape), device)), finest)
    if chosen != least:
        logger.info("This flow needs a finer grid than %s, so it is computed on %s.", *map(shape_text, (least, chosen)))
    return chosen


@torch.no_grad()
def _suffices(ensemble: Ensemble, device: torch.device) -> bool:
    """Run the first sample, at the lowest viscosity, until its outermost modes fill up or the run is over."""
    settings = ensemble.settings
    flow = ensemble.example
    state = ensemble.initial_state(0, device)[None]
    integrator = Integrator(flow, state)
    if flow.grid.ndim > 1 and not _damps_small_scales(integrator):
        return True  # an ideal flow fills any grid, so its truncation is the user's choice

    def tail(spectra: Tensor) -> float:
        if settings.form == "velocity" and flow.grid.ndim == 2:  # both forms of a flow should get one grid
            spectra = spectra.clone()
            spectra[..., :2, :, :] *= flow.grid.wavenumber_squared().sqrt().to(spectra)
        return largest_tails(flow, spectra).item()

    # A user's own field may be rough from the start, and no grid would mend that.
    limit = TRIAL_TAIL if ensemble.is_drawn else max(UNRESOLVED_TAIL, BUILT_UP * tail(state[:, None]))
    end = settings.warmup + (min(settings.frames, TRIAL_FRAMES) - 1) * settings.spacing
    checks = np.unique(np.linspace(ensemble.t0, end, TRIAL_CHECKS + 1))
    blocks = trajectory(integrator, state, checks, None, ensemble.t0, max(settings.tolerance, TRIAL_TOLERANCE))
    with progress(f"try {shape_text(ensemble.shape)}", len(checks), unit="check") as bar, suppress(BlowUpError):
        for block in blocks:  # a blow-up is for the run itself to report
            if tail(block.frames) > limit:
                return False
            bar.update(block.frames.shape[1])
    return True


def _damps_small_scales(integrator: Integrator) -> bool:
    rates = integrator.decay_rates
    return bool((rates.flatten(2).amax(2) > rates.flatten(2).amin(2)).any())


def shape_text(shape: tuple[int, ...]) -> str:
    """A grid's `shape` as in 64 × 64."""
    return " × ".join(map(str, shape))

"""Run an ensemble into a dataset. `simulate` and `data-gen` both go through here."""

import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_cfd._support.jobs import Job
from torch_cfd._support.memory import require_memory
from torch_cfd.errors import BlowUpError, ResolutionWarning
from torch_cfd.grid import Grid
from torch_cfd.runs import flows
from torch_cfd.runs.ensemble import Ensemble, one_thread
from torch_cfd.runs.grids import shape_text
from torch_cfd.runs.identity import trajectory_numbers
from torch_cfd.runs.settings import RunSettings
from torch_cfd.runs.statistics import largest_tails
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.resolution import resolution_warning
from torch_cfd.stepping.solver import trajectory, working_bytes
from torch_cfd.storage import Blueprint, Piece, require_room


def run_blueprint(ensemble: Ensemble, job: Job, indices: Sequence[int], origin: str = "") -> Blueprint:
    """The layout of a run's file.

    Args:
        ensemble: The samples, on their computing grid.
        job: What the file records as its settings.
        indices: Those of the samples that it holds.
        origin: Identifies an initial field that came from a file.
    """
    settings = ensemble.settings
    shape = settings.stored_shape
    variables = ensemble.example.variables
    blueprint = Blueprint(job, variables, indices, settings.times, shape, settings.length, settings.dtype)
    source = flows.steady_source(settings, shape) if ensemble.source is None else Grid(shape).resample(ensemble.source)
    blueprint.describe(settings, source, flows.viscosities(settings, indices))
    blueprint.attributes["grid"] = ensemble.shape
    blueprint.add("spectral_tail", ("sample",), "float64")
    blueprint.constants["trajectory"] = (("sample",), trajectory_numbers(ensemble, job, indices, origin))
    return blueprint


def require_resources(ensemble: Ensemble, samples: int, path: Path) -> None:
    """Refuse, before any work, an `ensemble` that cannot fit in memory, or so many `samples` of it at `path`."""
    settings = ensemble.settings
    grid = Grid(ensemble.shape, settings.length, settings.dealias)
    size = frame_bytes(ensemble, ensemble.shape)
    require_memory(working_bytes(grid, size, size), f"a grid of {shape_text(grid.shape)} points")
    require_room(path, samples * settings.frames * frame_bytes(ensemble, settings.stored_shape))


def frame_bytes(ensemble: Ensemble, shape: Sequence[int]) -> int:
    """The size of one sample of `ensemble` at one time, on the grid `shape`."""
    variables = ensemble.settings.fields if ensemble.flow is None else ensemble.flow.variables
    channels = sum(max(count, 1) for count in variables.values())
    return channels * math.prod(shape) * np.dtype(ensemble.settings.dtype).itemsize


class Recorder:
    """Advances some samples of an ensemble, and hands over their frames on the stored grid.

    Args:
        ensemble: The samples.
        blueprint: Their file's layout.
        rows: The rows of that file to compute.
        device: Where to compute.

    Attributes:
        state: The spectra (row, field, *modes) that the next frames start from.
        tails: The largest `Grid.tail` of each row's frames so far.
    """

    def __init__(self, ensemble: Ensemble, blueprint: Blueprint, rows: Sequence[int], device: torch.device) -> None:
        self.settings = ensemble.settings
        self.blueprint = blueprint
        self.rows = rows
        self.indices = [blueprint.samples[row] for row in rows]
        self.state = torch.stack([ensemble.initial_state(index, device) for index in self.indices])
        self.tails = np.zeros(len(rows))
        self.integrator = Integrator(ensemble.equation(self.indices), self.state, self.settings.stepper)
        self._sampler = Sampler(self.settings, ensemble.shape)

    @torch.no_grad()
    def pieces(self, t0: float, start: int, stop: int) -> Iterator[Piece]:
        """The frames from `start` to before `stop`, from `state` at time `t0`. It ends up at the last of them."""
        times = self.blueprint.times[start:stop]
        blocks = trajectory(self.integrator, self.state, times, self.settings.dt, t0, self.settings.tolerance)
        ends = self.state.clone()
        try:
            for members, first, frames in blocks:
                if members is None:
                    members = list(range(len(self.rows)))
                ends[members] = frames[:, -1]
                yield self._piece(members, start + first, frames)
        except BlowUpError as error:
            raise BlowUpError(self.indices[error.sample], error.time, error.cfl) from None
        self.state = ends

    def _piece(self, members: list[int], first_frame: int, frames: Tensor) -> Piece:
        self.tails[members] = np.maximum(self.tails[members], largest_tails(self.integrator.equation, frames))
        arrays = {"spectral_tail": self.tails[members]} | self.blueprint.split(self._sampler(frames))
        return Piece([self.rows[member] for member in members], first_frame, arrays)


class Sampler:
    """Turns spectra into frames as the file stores them, with bits that depend on neither the batch nor the threads.

    Args:
        settings: They give the stored grid, and how it is sampled.
        computing_shape: The grid of the spectra.
    """

    def __init__(self, settings: RunSettings, computing_shape: Sequence[int]) -> None:
        stored = settings.stored_shape
        strides = [1] * len(stored)
        if settings.sampling == "points":
            strides = [math.ceil(computed / points) for computed, points in zip(computing_shape, stored)]
        self._grid = Grid([points * stride for points, stride in zip(stored, strides)])
        self._kept: tuple[Any, ...] = (..., *(slice(None, None, stride) for stride in strides))

    def __call__(self, spectra: Tensor) -> Tensor:
        """From `spectra` (sample, time, field, *modes) to (sample, time, field, *stored_shape)."""
        with one_thread():
            if spectra.is_cuda or self._grid.ndim == 1:
                return self._sampled(spectra)
            # Along an axis that is not the last, the rounding depends on how many frames share the call.
            frames = [self._sampled(spectrum) for spectrum in spectra.flatten(0, 1)]
        return torch.stack(frames).unflatten(0, spectra.shape[:2])

    def _sampled(self, spectra: Tensor) -> Tensor:
        return self._grid.to_physical(spectra)[self._kept].contiguous()


def warn_if_unresolved(tails: np.ndarray) -> None:
    """Warn if any of a file's `tails`, (sample,), shows that the computing grid was too coarse."""
    message = resolution_warning(float(tails.max()))
    if message:
        warnings.warn(message, ResolutionWarning, stacklevel=3)

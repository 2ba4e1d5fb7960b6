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
from torch_cfd.closures.filters import FILTERS
from torch_cfd.closures.subgrid import coarsened, subgrid_spectrum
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

SUBGRID = "_subgrid"
"""Ends the name of a variable's subgrid term."""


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
    if settings.filter != "none":
        coarsened(ensemble.example, _stored_grid(settings))  # refuses, before any file is made, what cannot be filtered
        for name in variables:
            dims, _ = blueprint.variables[name]
            blueprint.add(name + SUBGRID, dims)
    blueprint.add("spectral_tail", ("sample",), "float64")
    blueprint.constants["trajectory"] = (("sample",), trajectory_numbers(ensemble, job, indices, origin))
    return blueprint


def require_resources(ensemble: Ensemble, samples: int, path: Path) -> None:
    """Refuse, before any work, an `ensemble` that cannot fit in memory, or so many `samples` of it at `path`."""
    settings = ensemble.settings
    grid = Grid(ensemble.shape, settings.length, settings.dealias)
    size = frame_bytes(ensemble, ensemble.shape)
    require_memory(working_bytes(grid, size, size), f"a grid of {shape_text(grid.shape)} points")
    arrays = 1 if settings.filter == "none" else 2
    require_room(path, arrays * samples * settings.frames * frame_bytes(ensemble, settings.stored_shape))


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
        example = self.state.new_zeros(()).expand_as(self.state)  # so that the first state can be freed
        self.integrator = Integrator(ensemble.equation(self.indices), example, self.settings.stepper)
        self._sampler = Sampler(self.settings, ensemble.shape)
        self._filtered = None if self.settings.filter == "none" else Filtered(ensemble, self.indices)

    @torch.no_grad()
    def pieces(self, t0: float, start: int, stop: int) -> Iterator[Piece]:
        """The frames from `start` to before `stop`, from `state` at time `t0`. It ends up at the last of them."""
        times = self.blueprint.times[start:stop]
        blocks = trajectory(self.integrator, self.state, times, self.settings.dt, t0, self.settings.tolerance)
        ends = torch.empty_like(self.state)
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
        arrays = {"spectral_tail": self.tails[members]}
        if self._filtered is not None:
            frames, terms = self._filtered(members, frames)
            arrays |= {name + SUBGRID: term for name, term in self.blueprint.split(self._sampler(terms)).items()}
        arrays |= self.blueprint.split(self._sampler(frames))
        return Piece([self.rows[member] for member in members], first_frame, arrays)


class Filtered:
    """Filters frames, and finds their subgrid terms.

    Args:
        ensemble: Its settings name the filter.
        indices: The samples of a batch.
    """

    def __init__(self, ensemble: Ensemble, indices: Sequence[int]) -> None:
        settings = ensemble.settings
        self._filter = FILTERS[settings.filter](settings.filter_width)
        self._grid = _stored_grid(settings)
        self._flows = [ensemble.equation([index]) for index in indices]
        self._coarse_flows = [coarsened(flow, self._grid) for flow in self._flows]

    def __call__(self, members: Sequence[int], frames: Tensor) -> tuple[Tensor, Tensor]:
        """The spectra of both on the stored grid, for `frames` (member, time, field, *modes) of some `members`."""
        terms = [
            subgrid_spectrum(self._flows[member], self._coarse_flows[member], self._filter, own)
            for member, own in zip(members, frames)
        ]
        return self._filter.on_spectrum(self._grid, frames), torch.stack(terms)


def _stored_grid(settings: RunSettings) -> Grid:
    return Grid(settings.stored_shape, settings.length, settings.dealias)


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


def warn_if_unresolved(ensemble: Ensemble, tails: np.ndarray) -> None:
    """Warn if any of the `tails` (sample,) of `ensemble` shows that its grid was too coarse, and it has no closure."""
    message = resolution_warning(float(tails.max()))
    if message and ensemble.example.closure is None:
        warnings.warn(message, ResolutionWarning, stacklevel=3)

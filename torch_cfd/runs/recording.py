"""Run a flow into a dataset. `simulate` and `data-gen` both go through here."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_cfd.runs import flows
from torch_cfd.equations.base import Equation
from torch_cfd.errors import BlowUpError, ResolutionWarning
from torch_cfd.grid import Grid
from torch_cfd.stepping.integrator import Integrator
from torch_cfd._support.jobs import Job
from torch_cfd._support.memory import require_memory
from torch_cfd.runs.settings import Flow, Physics, RunSettings, canonical
from torch_cfd.stepping.solver import resolution_warning, trajectory, working_bytes
from torch_cfd.storage import Blueprint, Piece
from torch_cfd.storage.blueprint import digest


def flow_blueprint(flow: Flow, samples: Sequence[int], origin: str = "", /, **settings: Any) -> Blueprint:
    """The layout for these samples of a flow. `origin` identifies an initial field that came from a file."""
    blueprint = Blueprint(
        Job(flow.model_dump() | settings, canonical=canonical),
        flow.fields,
        samples,
        flow.times,
        flow.stored_shape,
        flow.length,
        flow.dtype,
    )
    blueprint.describe(flow, flows.steady_source(flow, flow.stored_shape), flows.viscosities(flow, samples))
    blueprint.attributes["grid"] = flow.computing_shape
    blueprint.add("spectral_tail", ("sample",), "float64")
    start = flow.model_dump(
        include={*Physics.model_fields, "initial", "initial_wavenumber", "initial_amplitude", "viscosity_max"}
    )
    for detail in (
        "form",
        "dealias",
        *(["seed"] if flow.initial == "taylor-green" else []),
    ):  # they give no new trajectory
        del start[detail]
    family = digest(start, origin)
    blueprint.constants["trajectory"] = (("sample",), np.array([digest(family, index) for index in samples]))
    return blueprint


def sample_bytes(flow: Flow) -> int:
    """The size of one sample's fields on the computing grid. Refuses a flow that cannot fit in memory."""
    fields = sum(max(count, 1) for count in flow.fields.values())
    size = fields * math.prod(flow.computing_shape) * np.dtype(flow.dtype).itemsize
    grid = Grid(flow.computing_shape, flow.length, flow.dealias)
    require_memory(working_bytes(grid, size, size), f"a grid of {' × '.join(map(str, grid.shape))} points")
    return size


class Recorder:
    """Advances some samples of a flow, and hands over their frames on the stored grid."""

    def __init__(
        self, flow: Flow, blueprint: Blueprint, equation: Equation, state: Tensor, rows: Sequence[int]
    ) -> None:
        self.flow, self.blueprint, self.rows = flow, blueprint, rows
        self.integrator, self.state = Integrator(equation, state, flow.stepper), state
        self.tails = torch.zeros(len(rows), dtype=torch.float64)

    def pieces(self, t0: float, start: int, stop: int) -> Iterator[Piece]:
        """Frames `start` to `stop`, from `state` at time `t0`. It ends up at the last of them."""
        flow, grid = self.flow, self.integrator.equation.grid
        ends = self.state.clone()
        blocks = trajectory(self.integrator, self.state, self.blueprint.times[start:stop], flow.dt, t0, flow.tolerance)
        try:
            for members, first, frames in blocks:
                members = list(range(len(ends))) if members is None else members
                ends[members] = frames[:, -1]
                self.tails[members] = self.tails[members].maximum(grid.tail(frames[:, -1]).amax(1).cpu())
                arrays = {
                    "spectral_tail": self.tails[members].numpy(),
                    **self.blueprint.split(on_stored_grid(flow, frames, grid.shape)),
                }
                yield Piece([self.rows[member] for member in members], start + first, arrays)
        except BlowUpError as error:
            raise BlowUpError(self.blueprint.samples[self.rows[error.sample]], error.time, error.cfl) from None
        self.state = ends


def on_stored_grid(settings: RunSettings, spectra: Tensor, computing_shape: Sequence[int]) -> Tensor:
    """The `spectra` (..., *modes) of the grid `computing_shape` as fields (..., *shape), sampled as `settings` say."""
    stored = settings.stored_shape
    if settings.sampling == "truncated":
        return Grid(stored).to_physical(spectra)
    strides = [math.ceil(computed / points) for computed, points in zip(computing_shape, stored)]
    whole = Grid([points * stride for points, stride in zip(stored, strides)]).to_physical(spectra)
    return whole[(..., *(slice(None, None, stride) for stride in strides))].contiguous()


def warn_if_unresolved(tails: np.ndarray) -> None:
    if message := resolution_warning(float(tails.max())):
        warnings.warn(message, ResolutionWarning, stacklevel=2)

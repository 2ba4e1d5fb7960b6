"""Refinement on a smaller grid than the frames', which must never cost accuracy."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import error, forced_flow, noise, smooth
from hypothesis import given
from hypothesis import strategies as st

import finetune
import torch_cfd as cfd
from finetune import linearisation, optimizers
from finetune.bridge import Bridge
from finetune.smaller import smallest_grid
from torch_cfd.diagnostics import relative_error

TIMES = 0.2 * np.arange(6)


@dataclass
class GrowingBand(cfd.Equation):
    """Only the waves of length 2π/20 grow."""

    grid: cfd.Grid

    def linear(self):
        return 10.0 * (self.grid.wavenumber_squared() == 400)


@pytest.fixture
def swept(monkeypatch):
    """The sizes of the grids of the bridges that are linearised."""
    sizes = []
    corrections = optimizers.corrections

    def recorded(bridge, *more, **options):
        sizes.append(bridge.grid.shape[0])
        return corrections(bridge, *more, **options)

    monkeypatch.setattr(optimizers, "corrections", recorded)
    return sizes


def guess(truth, field):
    return torch.cat([truth[:1], truth[1:] + 0.01 * truth.std() * field])


@given(st.tuples(st.integers(16, 90), st.integers(16, 90)), st.floats(0.3, 3), st.sampled_from([1e-3, 1e-6, 1e-9]))
def test_the_smallest_grid_holds_the_spectra(shape, decay, tail):
    flow = cfd.NavierStokes2D(cfd.Grid(shape), 0.1)
    spectra = flow.to_state(noise(2, *shape)) * torch.exp(-decay * flow.grid.wavenumber_squared().sqrt())
    small = smallest_grid(flow, spectra, tail)
    assert error(flow.grid.retain(small.retain(spectra)), spectra) <= tail
    if decay > 2 and min(shape) > 48:
        assert small != flow.grid


@pytest.mark.parametrize("is_noisy", [False, True])
def test_a_smooth_flow_stays_on_a_smaller_grid_and_reports_the_whole_residual(swept, is_noisy):
    flow = forced_flow(96, viscosity=1e-2)
    truth = cfd.solve(flow, 0.3 * smooth(flow.grid), TIMES + 1, 0.004)
    frames = guess(truth, flow.to_field(flow.to_state(noise(5, 96, 96))) if is_noisy else smooth(flow.grid, 5))
    (result,) = finetune.refine_frames(flow, frames, TIMES, norm="l2")
    assert max(swept) < 96
    assert result.converged
    assert error(result.trajectory, truth[1:]) < 1e-8
    assert error(result.report.residuals[0], finetune.residual_norm(flow, frames, TIMES, "l2")) < 0.01
    assert error(finetune.estimate_error(flow, frames, TIMES), relative_error(frames[1:], truth[1:])) < 0.01


@pytest.mark.parametrize("cause", ["cascade", "source"])
def test_a_flow_that_outgrows_the_smaller_grid_goes_on_on_its_own(swept, cause):
    grid = cfd.Grid((96, 96))
    x, y = grid.coordinates()
    start = torch.cos(x + 2 * y) + torch.sin(3 * x) * torch.cos(y)
    if cause == "cascade":
        flow = cfd.NavierStokes2D(grid, 1e-2)
    else:
        flow = cfd.NavierStokes2D(grid, 1.0, forcing=1e-2 * torch.cos(30 * y).expand(96, 96))
    truth = cfd.solve(flow, start, TIMES, 0.001)
    blurred = grid.resample(cfd.Grid((12, 12)).resample(truth))
    (result,) = finetune.refine_frames(flow, blurred, TIMES)
    assert swept[0] < 96
    assert result.converged
    assert error(result.trajectory, truth[1:]) < 1e-8


def test_a_costly_horizon_that_needs_several_updates_takes_windows_unless_they_are_counted(forced, monkeypatch):
    flow, truth, times = forced
    frames = guess(truth, smooth(flow.grid, 20))
    monkeypatch.setattr(optimizers, "COSTLY_MODE_STEPS", 0)
    windows, counted = (finetune.refine_frames(flow, frames, times, iterations=most)[0] for most in (None, 30))
    assert windows.report.residuals[1] == 0 < counted.report.residuals[1]
    assert max(error(result.trajectory, truth[1:]) for result in (windows, counted)) < 1e-8


@pytest.mark.parametrize("cause", ["none", "noise", "cascade", "instability"])
def test_a_sweep_takes_a_smaller_grid_only_where_that_holds_the_error(cause, monkeypatch):
    grid = cfd.Grid((64, 64))
    x, y = grid.coordinates()
    flow = cfd.NavierStokes2D(grid, 0.05)
    start = torch.cos(x + y) + torch.sin(2 * x)
    wrong = torch.sin(x - 2 * y)
    if cause == "noise":
        wrong = noise(64, 64)
    elif cause == "cascade":  # a steady shear winds the error up, and nothing damps it
        flow = cfd.NavierStokes2D(grid, 0.0)
        start = 4 * torch.cos(y).expand(64, 64)
        wrong = torch.sin(5 * x).expand(64, 64)
    elif cause == "instability":
        flow = GrowingBand(grid)
        wrong = wrong + 1e-3 * torch.cos(20 * x)
    bridge = Bridge.of(flow, flow.to_state(start), TIMES, "etdrk4")
    bridge.dt = bridge.tangent_dt = 0.01
    frames = bridge.march()
    defects = 1e-4 * flow.to_state(wrong).expand_as(frames)[None]
    exact = linearisation.corrections(bridge, frames, defects, tail=0.0, halfway=False)
    sweeps = mock.Mock(wraps=linearisation._swept)
    monkeypatch.setattr(linearisation, "_swept", sweeps)
    assert error(linearisation.corrections(bridge, frames, defects, tail=0.01, halfway=False), exact) < 0.01
    on_smaller_grids = [call.args[1] != grid for call in sweeps.call_args_list]
    assert on_smaller_grids == {"none": [True], "cascade": [True, False]}.get(cause, [False])

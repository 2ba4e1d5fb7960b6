"""Refinement on a smaller grid than the frames', which must never cost accuracy."""

import numpy as np
import pytest
import torch
from helpers import error, forced_flow, noise, smooth
from hypothesis import given
from hypothesis import strategies as st

import finetune
import torch_cfd as cfd
from finetune import optimizers
from finetune.bridge import Bridge
from finetune.smaller import smallest_grid
from torch_cfd.diagnostics import relative_error

TIMES = 0.2 * np.arange(6)


@pytest.fixture
def swept(monkeypatch):
    """The sizes of the grids on which sweeps run."""
    sizes = []
    corrections = Bridge.corrections

    def recorded(bridge, *more):
        sizes.append(bridge.grid.shape[0])
        return corrections(bridge, *more)

    monkeypatch.setattr(Bridge, "corrections", recorded)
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

"""Known frames that are coarse, noisy or gappy."""

import math

import numpy as np
import pytest
import scipy.io
import torch
from helpers import SHARED, error, forced_flow, needs_shared, noise, smooth
from hypothesis import given
from hypothesis import strategies as st

import finetune
import fno
import torch_cfd as cfd
from finetune.history.gaps import filled
from finetune.history.sampling import Sampling
from finetune.status import following
from torch_cfd.diagnostics import relative_error
from torch_cfd.storage import Dataset

KNOWN = 10


@pytest.fixture(scope="module")
def turbulence():
    """Kolmogorov flow on 96², far beyond what 24² holds: its equation on 24², 15 fine frames, and their times."""
    fine = cfd.NavierStokes2D(cfd.Grid((96, 96)), 0.01, 0.1, cfd.Kolmogorov(2))
    times = 6 + 0.25 * np.arange(15)
    initial = cfd.vorticity(fine.grid, cfd.initial.log_normal(fine.grid, 0, 2, 4))
    return fine.on(cfd.Grid((24, 24))), cfd.solve(fine, initial, times), times


def refined(flow, frames, times, known=KNOWN, **options):
    """Refine a prediction that holds the last known frame still, so that no future frame is passed."""
    still = frames[known - 1].nan_to_num().expand_as(frames[known:])
    return finetune.refine_frames(flow, torch.cat([frames[:known], still]), times, known, **options)[0]


def noisy(frames, share, seed=0):
    return frames + share * frames.square().mean().sqrt() * noise(*frames.shape, seed=seed)


def gappy(frames, share):
    return frames.masked_fill(torch.rand(frames.shape, generator=torch.Generator().manual_seed(1)) < share, math.nan)


def solver_error(flow, frames, times):
    return error(cfd.solve(flow, frames[KNOWN - 1], times[-1:], t0=times[KNOWN - 1])[0], frames[-1])


def assert_estimated(result, truth, factor=3.0):
    ratio = result.report.estimate_after[-1].item() / error(result.trajectory[-1], truth[-1])
    assert 1 / factor < ratio < factor


@given(st.integers(4, 12), st.integers(4, 12), st.integers(0, 30), st.booleans())
def test_a_lifted_change_is_observed_as_itself(nx, ny, extra, points):
    grid, fine = cfd.Grid((nx, ny)), cfd.Grid((nx + extra + 2, ny + extra + 3))
    sampling = Sampling(grid, points)
    change = sampling.observe(fine.to_spectral(noise(*fine.shape)))
    assert error(sampling.observe(sampling.lift(change, fine)), change) < 1e-12


def test_point_samples_are_values_of_the_flow():
    fine = cfd.Grid((30, 20))
    x, y = fine.coordinates()
    coarse = cfd.Grid((8, 7))
    spectrum = fine.to_spectral((13 * x + 1).cos() * (9 * y).sin())
    x, y = coarse.coordinates()
    assert error(Sampling(coarse, points=True).observe(spectrum), (13 * x + 1).cos() * (9 * y).sin()) < 1e-13


def test_filling_keeps_known_values_and_borrows_empty_frames():
    frames = smooth(cfd.Grid((32, 32)), 3, 1)
    holed = gappy(frames, 0.5)
    holed[2] = math.nan
    result = filled(holed)
    assert torch.equal(result[~holed.isnan()], frames[~holed.isnan()])
    assert error(result[:2], frames[:2]) < 0.02
    assert torch.equal(result[2], result[1])


@pytest.mark.parametrize("sampling", ["truncated", "points"])
def test_the_history_reveals_the_hidden_scales(turbulence, sampling):
    flow, fine, times = turbulence
    frames = flow.grid.resample(fine) if sampling == "truncated" else fine[:, ::4, ::4]
    result = refined(flow, frames, times, effort=0.3)
    assert (result.report.findings.sampling, result.report.findings.noise, result.converged) == (sampling, 0, True)
    assert error(result.trajectory[-1], frames[-1]) < 0.02 * solver_error(flow, frames, times)
    assert_estimated(result, frames)

    def hidden(field):
        field = cfd.Grid((96, 96)).resample(field)
        return field - cfd.Grid((96, 96)).resample(flow.grid.resample(field))

    assert error(hidden(result.fine_state), hidden(fine[KNOWN - 1])) < 0.05
    assert error(hidden(result.fine_trajectory[-1]), hidden(fine[-1])) < 0.05


@needs_shared
def test_a_file_by_the_fno_papers_recipe_is_refined_on_the_grid_that_made_it():
    frames = scipy.io.loadmat(SHARED / "reference" / "NavierStokes_V1e-5_N3_T20.mat")["u"][2]
    frames = torch.from_numpy(frames).permute(2, 0, 1).double()
    result = refined(forced_flow(64, viscosity=1e-5), frames, 1.0 + np.arange(20))
    assert (result.report.findings.sampling, result.flow.grid.max_modes) == ("points", (85, 85))  # 256², 2/3 rule
    assert error(result.trajectory[-1], frames[-1]) < 3e-3


def test_flags_state_what_is_otherwise_found_out(turbulence):
    flow, fine, times = turbulence
    result = refined(flow, fine[:, ::4, ::4], times, sampling="points", noise=0, fine_grid=96, effort=0.1)
    assert result.fine_trajectory.shape == (5, 96, 96)
    assert error(result.trajectory, fine[KNOWN:, ::4, ::4]) < 5e-3
    whole = refined(flow, flow.grid.resample(fine), times, sampling="exact", check=False)
    assert whole.fine_trajectory.shape == (5, 24, 24)
    with pytest.raises(cfd.InputError, match="fine_grid must be at least"):
        refined(flow, flow.grid.resample(fine), times, fine_grid=16)


@pytest.mark.parametrize("known", [1, 2])
def test_few_frames_that_do_not_resolve_the_flow_get_an_honest_estimate(turbulence, known):
    flow, fine, times = turbulence
    frames = flow.grid.resample(fine[KNOWN - known :])
    result = refined(flow, frames, times[KNOWN - known :], known)
    assert result.converged
    assert_estimated(result, frames)


def test_the_estimate_of_a_prediction_is_its_distance_from_the_real_flow(turbulence):
    flow, fine, times = turbulence
    frames = flow.grid.resample(fine)
    own_grid = cfd.solve(flow, frames[KNOWN - 1], times[KNOWN:], 0.005, t0=times[KNOWN - 1])  # no residual on 24²
    estimate = finetune.estimate_error(flow, torch.cat([frames[:KNOWN], own_grid]), times, KNOWN, effort=0.3)
    assert error(estimate, relative_error(own_grid, frames[KNOWN:])) < 0.05


@pytest.mark.parametrize(("share", "missing"), [(1e-3, 0.0), (0.1, 0.0), (0.05, 0.8)])
def test_noise_is_measured_and_averaged_out(forced, share, missing):
    flow, truth, times = forced
    frames = torch.cat([gappy(noisy(truth[:KNOWN], share), missing), truth[KNOWN:]])
    result = refined(flow, frames, times)
    findings = result.report.findings
    assert (findings.noise, findings.missing) == pytest.approx((share, missing), rel=0.1)
    assert error(result.trajectory[-1], truth[-1]) < 0.1 * share / math.sqrt(1 - missing)
    assert_estimated(result, truth)


def test_two_noisy_frames_are_not_taken_for_a_wrong_equation(forced):
    flow, truth, times = forced
    assert_estimated(refined(flow, noisy(truth, 0.05), times, known=2), truth)


def test_whole_frames_may_be_missing(forced):
    flow, truth, times = forced
    frames = truth.clone()
    frames[[0, 4, KNOWN - 1]] = math.nan
    assert error(refined(flow, frames, times, effort=0.2).trajectory, truth[KNOWN:]) < 1e-6
    frames[:KNOWN] = math.nan
    with pytest.raises(cfd.InputError, match="nothing but NaN"):
        refined(flow, frames, times)


def test_a_noisy_velocity_with_a_scalar_in_other_units():
    flow = cfd.NavierStokesVelocity(cfd.Grid((24, 24)), 0.1, forcing=cfd.Kolmogorov(2), diffusivities=[0.1])
    units = torch.tensor([1, 1, 1e-4]).view(3, 1, 1)
    times = 1 + 0.1 * np.arange(13)
    truth = cfd.solve(flow, smooth(flow.grid, 3) * units, times)
    result = refined(flow, noisy(truth / units, 0.02) * units, times, effort=0.3)
    assert relative_error(result.trajectory[-1], truth[-1]).max() < 0.005


@pytest.mark.parametrize("share", [0.0, 0.02])
def test_a_wrong_viscosity_is_refused_and_can_be_fitted(turbulence, forced, share):
    flow, truth, times = forced if share else turbulence
    truth = flow.grid.resample(truth)
    frames = noisy(truth, share)
    wrong = flow.with_parameters(viscosity=1.3 * flow.viscosity)
    with pytest.raises(cfd.InputError, match="Likely cause: the viscosity is stated as"):
        refined(wrong, frames, times, effort=0.5)
    result = refined(wrong, frames, times, fit=["viscosity"], effort=0.5)
    assert result.report.findings.fitted["viscosity"] == pytest.approx(flow.viscosity, rel=0.01)
    assert result.flow.viscosity == result.report.findings.fitted["viscosity"]
    assert_estimated(result, truth, factor=4)


def test_three_numbers_are_fitted_at_once(forced):
    _, truth, times = forced
    wrong = forced_flow(viscosity=2e-3, drag=0.05, forcing=cfd.DiagonalWave(1, 0.2))
    result = refined(wrong, truth, times, fit=["viscosity", "drag", "forcing"])
    assert result.report.findings.fitted == pytest.approx({"viscosity": 1e-3, "drag": 0, "forcing": 0.5}, abs=1e-6)
    assert error(result.trajectory, truth[KNOWN:]) < 1e-5
    with pytest.raises(cfd.InputError, match="cannot fit 'colour'; choose from viscosity, drag, forcing"):
        refined(wrong, truth, times, fit=["colour"])


def test_swapped_axes_are_refused_under_noise_and_truncation(turbulence, forced):
    for (flow, truth, times), share in ((turbulence, 0.0), (forced, 0.05)):
        with pytest.raises(cfd.InputError, match=r"Likely cause: .*axes"):
            refined(flow, noisy(flow.grid.resample(truth), share).mT, times, effort=0.3)


class Persistence(torch.nn.Module):
    def forward(self, history):
        return history[:, -1:].expand(-1, 5, -1, -1)


@pytest.mark.parametrize("network", ["st-fno", "any module"])
@pytest.mark.parametrize("kind", ["truncated", "points", "gappy"])
def test_the_tuned_models_forward_pass_is_the_result(turbulence, network, kind):
    flow, fine, times = turbulence
    frames = fine[:, ::4, ::4] if kind == "points" else flow.grid.resample(fine)
    history = (gappy(frames, 0.1) if kind == "gappy" else frames)[None, :KNOWN]
    config = fno.ModelConfig(in_steps=KNOWN, out_steps=5, spacing=0.25, length=flow.grid.length, width=4, modes=4)
    model = fno.STFNO(config) if network == "st-fno" else fno.wrap(Persistence(), KNOWN, 5, 0.25, flow.grid)
    (result,) = finetune.refine(model, history, flow, t0=times[KNOWN - 1], fine_grid=64, effort=0.05)
    assert error(result.trajectory, frames[KNOWN:]) < 0.05 < error(result.prediction, frames[KNOWN:])
    assert error(result.model(history)[0], result.trajectory) < 1e-13
    assert result.model.output.bias.shape[-3:-1] == (63, 32)
    if isinstance(result.model, finetune.TunedModel):
        assert error(result.model.fine(history)[0], result.fine_trajectory) < 1e-13


def test_progress_moves_within_a_trajectory(dataset):
    with Dataset(dataset) as data:
        flow, frames, times = data.equation(), data.read(0), data.times
    steps = []
    with following(steps.append):
        refined(flow, noisy(frames, 0.01), times, effort=0.2)
    assert {"fitting the first state", "estimating the error", "update 1"} <= {step.split(",")[0] for step in steps}

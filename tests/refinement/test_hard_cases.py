"""Poor predictions, chaos, grids that the flow outgrows, and equations that are not plain."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import error, forced_flow, noise, smooth

import finetune
import torch_cfd as cfd
from torch_cfd.diagnostics import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::torch_cfd.ResolutionWarning")


def held_still(frames, known=1):
    return torch.cat([frames[:known], frames[known - 1].expand_as(frames[known:])])


def burgers(points, times, viscosity=0.02):
    flow = cfd.Burgers(cfd.Grid((points,)), viscosity)
    return flow, cfd.solve(flow, flow.grid.coordinates()[0].sin(), times, 5e-4)


def test_a_smooth_prediction_does_not_choose_the_coarse_level():
    times = 0.05 * np.arange(41)
    flow, truth = burgers(256, times)
    (result,) = finetune.refine_frames(flow, held_still(truth), times)
    assert result.converged
    assert relative_error(result.trajectory, truth[1:], 1).max() < 1e-8
    real = flow.grid.resample(burgers(1024, times)[1])
    assert 1 / 3 < result.report.estimate_after[-1] / error(result.trajectory[-1], real[-1]) < 3


def test_a_flow_that_outgrows_its_grid_moves_to_a_finer_one():
    times = 0.1 * np.arange(21)
    flow, own = burgers(64, times)
    real = flow.grid.resample(burgers(1024, times)[1])
    (result,) = finetune.refine_frames(flow, held_still(own), times, tolerance=1e-6)
    assert error(result.trajectory[-1], real[-1]) < 1e-5 < 0.02 < error(own[-1], real[-1])
    (stated,) = finetune.refine_frames(flow, held_still(own), times, sampling="exact")
    assert error(stated.trajectory, own[1:]) < 1e-8


def test_barely_resolved_frames_get_an_estimate_near_their_error():
    fine, times = forced_flow(256, viscosity=1e-4), 11.0 + np.arange(9)
    flow = forced_flow(64, viscosity=1e-4)
    frames = flow.grid.resample(cfd.solve(fine, cfd.initial.gaussian_random_field(fine.grid, 0), times))
    (result,) = finetune.refine_frames(flow, held_still(frames, 5), times, known=5)
    own_grid = cfd.solve(flow, frames[4], times[-1:], t0=times[4])
    assert error(result.trajectory[-1], frames[-1]) < 0.05 * error(own_grid[0], frames[-1])
    # From so few frames the estimate errs on the high side, by design.
    assert 1 / 3 < result.report.estimate_after[-1] / error(result.trajectory[-1], frames[-1]) < 10


@pytest.mark.parametrize("factor", [1.02, 1.0005])
def test_a_slightly_wrong_viscosity_is_noticed_or_within_the_estimate(factor):
    flow, times = cfd.NavierStokes2D(cfd.Grid((48, 48)), 1e-2), 1 + 0.055 * np.arange(14)
    truth = cfd.solve(flow, cfd.initial.mcwilliams(flow.grid, 0), times, 0.005)
    wrong = flow.with_parameters(viscosity=factor * 1e-2)
    if factor > 1.001:
        with pytest.raises(cfd.InputError, match=r"stated as 0\.0102, and the frames fit 0\.01\b"):
            finetune.refine_frames(wrong, truth, times, known=4)
    (result,) = finetune.refine_frames(wrong, truth, times, known=4, check=factor < 1.001)
    assert 1 / 3 < result.report.estimate_after[-1] / error(result.trajectory[-1], truth[-1]) < 3


@pytest.fixture(scope="module")
def chaos():
    """Kuramoto–Sivashinsky over so long that single-precision rounding grows to the size of the flow."""
    flow, times = cfd.KuramotoSivashinsky(cfd.Grid((128,), 60.0)), 100 + 4.0 * np.arange(70)
    start = cfd.solve(flow, smooth(flow.grid), [100.0])[0]
    return flow, cfd.solve(flow, start, times, 0.004, t0=100.0), times


def test_early_frames_are_right_where_late_ones_cannot_be(chaos):
    flow, truth, times = chaos
    frames = torch.cat([truth[:2], noise(68, 128)]).float()
    (result,) = finetune.refine_frames(flow, frames, times, known=2)
    errors = relative_error(result.trajectory, truth[2:], 1)
    assert result.converged
    assert errors[:3].max() < 1e-6 and errors[-1] > 0.3
    lost = times[2:][int((errors > 0.1).nonzero()[0])]
    assert result.report.trusted_until == pytest.approx(lost, abs=0.2 * (lost - times[0]))


def test_a_useless_prediction_of_turbulence_ends_as_good_as_the_solver():
    flow, times = cfd.NavierStokes2D(cfd.Grid((32, 32)), 0.02, 0.1, cfd.Kolmogorov(4)), 10.0 + np.arange(27)
    truth = cfd.solve(flow, smooth(flow.grid), times, 0.001)
    (result,) = finetune.refine_frames(flow, held_still(truth, 2), times, known=2, tolerance=1e-6)
    solver = cfd.solve(flow, truth[1], times[2:], t0=times[1])
    assert result.converged
    assert (relative_error(result.trajectory, truth[2:]) < relative_error(solver, truth[2:]).clamp(min=1e-6)).all()
    assert result.report.trusted_until == times[-1]


@dataclass(eq=False)
class KortewegDeVries(cfd.Equation):
    grid: cfd.Grid

    def __post_init__(self):
        (k,) = self.grid.wavenumbers()
        self.quadratic = cfd.QuadraticTerm.of(self.grid, [{0: 1}], lambda u: [u * u], [{0: -3j * k}])

    def linear(self):
        return 1j * self.grid.wavenumbers()[0] ** 3

    def advecting_velocity(self, state):
        return 6 * state


def test_a_users_equation_refines_to_its_soliton():
    flow, times = KortewegDeVries(cfd.Grid((256,), 60.0)), 0.2 * np.arange(6)
    (x,) = flow.grid.coordinates()
    soliton = 0.5 / torch.cosh((x - 28 - torch.from_numpy(times)[:, None]) / 2) ** 2
    (result,) = finetune.refine_frames(flow, held_still(soliton, 2), times, known=2)
    assert error(result.trajectory, soliton[2:]) < 2e-8


def test_a_viscosity_for_each_sample():
    flow, times = forced_flow(24, viscosity=torch.tensor([4e-3, 9e-3])), 1 + 0.2 * np.arange(5)
    truth = cfd.solve(flow, smooth(flow.grid, 2), times, 0.002)
    results = finetune.refine_frames(flow, torch.cat([truth[:, :2], 1.01 * truth[:, 2:]], 1), times, known=2)
    assert error(torch.stack([result.trajectory for result in results]), truth[:, 2:]) < 1e-8


def test_a_closure_in_single_precision():
    closure = torch.nn.Linear(24, 24, bias=False).requires_grad_(False)
    closure.weight.copy_(-0.1 * torch.eye(24))
    times = 1 + 0.2 * np.arange(5)
    truth = cfd.solve(forced_flow(24, viscosity=5e-3, drag=0.1), smooth(cfd.Grid((24, 24))), times, 0.002)
    flow = forced_flow(24, viscosity=5e-3, forcing=[cfd.DiagonalWave(), closure])
    (result,) = finetune.refine_frames(flow, torch.cat([truth[:2], 1.01 * truth[2:]]), times, known=2, tolerance=1e-6)
    assert result.converged
    assert error(result.trajectory, truth[2:]) < 1e-6


def test_four_threads_give_what_one_does(forced):
    flow, truth, times = forced

    def refined(size):
        frames = torch.cat([truth[:2], (1 + size) * truth[2:8]])
        return finetune.refine_frames(flow, frames, times[:8], known=2)[0].trajectory

    sizes = [0.001, 0.002, 0.01, 0.02]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(refined, sizes))
    assert all(torch.equal(result, refined(size)) for result, size in zip(together, sizes))


def test_a_flow_at_rest_and_a_prediction_that_is_not_finite():
    flow, frames = cfd.NavierStokes2D(cfd.Grid((8, 8)), 0.1), torch.zeros(4, 8, 8)
    (result,) = finetune.refine_frames(flow, frames, [0, 1, 2, 3], known=2)
    assert result.converged and not result.trajectory.any()
    frames[3, 0, 0] = math.nan
    with pytest.raises(cfd.InputError, match="NaN or infinite values after the known ones"):
        finetune.refine_frames(flow, frames, [0, 1, 2, 3], known=2)

import math

import numpy as np
import pytest
import torch
from drawn_equation import Drawn
from helpers import error, forced_flow, noise, parameter, smooth
from hypothesis import given
from hypothesis import strategies as st

import finetune
import torch_cfd as cfd


@pytest.mark.parametrize("norm", ["h-1", "l2"])
def test_only_the_true_future_has_a_small_residual(forced, norm):
    flow, truth, times = forced
    futures = [truth[1:], truth[1:].flip(0), truth[:1].expand(20, -1, -1), truth[1:] / 2, 0 * truth[1:]]
    true, *wrong = finetune.residual_norm(
        flow, torch.stack([torch.cat([truth[:1], future]) for future in futures]), times, norm
    )
    assert true < 1e-9
    assert min(wrong) > 1e6 * true


@pytest.mark.parametrize("n", [16, 33])
def test_the_norms_of_a_known_defect_do_not_depend_on_the_grid(n):
    flow = cfd.NavierStokes2D(cfd.Grid((n, n), 1.0), 0.01)
    x, y = flow.grid.coordinates()
    frames = torch.zeros(3, n, n).double()
    frames[2] = 0.3 + torch.cos(2 * math.pi * (3 * x + 4 * y))
    expected = {"l2": math.sqrt(0.09 + 0.5), "h-1": math.sqrt(0.5) / (10 * math.pi)}
    for norm, size in expected.items():
        assert finetune.residual_norm(flow, frames, [0, 1, 1.5], norm).item() == pytest.approx(
            size / 0.5 / math.sqrt(2)
        )


def test_uneven_times_timed_forcing_and_per_sample_viscosity():
    grid = cfd.Grid((16, 16))
    source = smooth(grid, seed=1)
    for forcing in (source, lambda t: t.sin() * source):
        flow, times = cfd.NavierStokes2D(grid, torch.tensor([0.1, 0.2]), forcing=forcing), [1.0, 1.1, 1.4, 1.5, 1.8]
        frames = cfd.solve(flow, smooth(grid, 2), times, 0.002, t0=1.0)
        assert finetune.residual_norm(flow, frames, times).max() < 1e-9
        assert finetune.residual_norm(flow, frames.flip(0), times).min() > 1e-3


def test_gradcheck():
    def norm(frames, viscosity):
        return finetune.residual_norm(cfd.NavierStokes2D(cfd.Grid((7, 8)), viscosity), frames, [0, 0.1, 0.2], dt=0.05)

    assert torch.autograd.gradcheck(norm, (noise(2, 3, 7, 8).requires_grad_(), parameter(0.1)), fast_mode=True)


def test_single_precision_stays_single(forced):
    flow, truth, times = forced
    frames = truth + 0.01 * smooth(flow.grid, 21)
    single = finetune.residual_norm(flow, frames.float(), times)
    assert single.dtype == torch.float32
    assert error(single, finetune.residual_norm(flow, frames, times)) < 1e-4


@pytest.mark.parametrize(
    ("frames", "times", "norm", "cause"),
    [
        (torch.zeros(3, 32, 32), [0, 1], "l2", "for 2 times"),
        (torch.zeros(1, 32, 32), [0], "l2", "one more"),
        (torch.full((2, 32, 32), math.nan), [0, 1], "l2", "NaN"),
        (torch.zeros(2, 32, 32), [0, 1], "h1", "norm"),
    ],
)
def test_bad_arguments_are_named(frames, times, norm, cause):
    with pytest.raises(cfd.InputError, match=cause):
        finetune.residual_norm(forced_flow(), frames, times, norm)


def test_a_tolerance_bounds_the_bridge_s_error_also_on_a_smaller_grid():
    flow, times = forced_flow(96, viscosity=1e-2), 1 + 0.2 * np.arange(6)
    truth = cfd.solve(flow, 0.3 * smooth(flow.grid), times, 0.004)
    rough = flow.with_forcing([flow.forcing, cfd.Kolmogorov(40, 1e-3)])  # which no smaller grid holds
    for equation, frames in ((flow, truth), (flow, truth + 1e-3 * noise(6, 96, 96)), (rough, truth)):
        difference = finetune.residual(equation, frames, times, tolerance=1e-6) - finetune.residual(
            equation, frames, times
        )
        assert 0.2 * difference.norm() < 1e-6 * truth.norm()


def test_the_quadrature_has_the_order_of_its_nodes():
    flow = forced_flow()
    start = cfd.solve(flow, cfd.initial.gaussian_random_field(flow.grid, 0), [15.0])[0]

    def size(spacing):
        times = spacing * np.arange(round(4.8 / spacing) + 1)
        return finetune.residual_norm(flow, cfd.solve(flow, start, times, 0.005), times, method="quadrature").item()

    assert math.log2(size(0.3) / size(0.15)) == pytest.approx(8, abs=0.7)


@pytest.mark.parametrize("more", [{"viscosity": 5.0}, {"viscosity": 0.01, "beta": 40.0}])
def test_the_quadrature_is_exact_for_any_linear_term_and_a_polynomial_source(more):
    grid = cfd.Grid((16, 16))
    wave = sum(torch.cos(k * grid.coordinates()[0]) for k in (1, 3, 7)).expand(16, 16)  # which advects nothing
    flow = cfd.NavierStokes2D(grid, forcing=lambda t: (1 - t + t**3) * wave, **more)
    times = [0.0, 0.1, 0.3, 0.35, 0.6, 0.7]
    frames = cfd.solve(flow, wave, times, 1e-4)
    assert finetune.residual_norm(flow, frames, times, "l2", method="quadrature") < 1e-10


def test_the_quadrature_agrees_with_the_solver_for_coupled_fields_and_has_gradients():
    def norm(frames, beta, method="quadrature"):
        flow = cfd.QuasiGeostrophic(cfd.Grid((8, 8)), [[-2.0, 2.0], [1.0, -1.0]], beta=beta, viscosity=0.1)
        return finetune.residual_norm(flow, frames, 0.002 * np.arange(4), method=method)

    frames = noise(2, 8, 8) + 0.01 * torch.arange(4).view(4, 1, 1, 1) * noise(2, 8, 8, seed=1)
    assert error(norm(frames, 1.0), norm(frames, 1.0, "solver")) < 1e-3
    assert torch.autograd.gradcheck(norm, (frames.requires_grad_(), parameter(1.0)), fast_mode=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"method": "cheap"}, "method"), ({"tolerance": 0}, "tolerance"), ({"method": "quadrature", "dt": 0.1}, "no dt")],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(cfd.InputError, match=cause):
        finetune.residual_norm(forced_flow(), torch.zeros(2, 32, 32), [0, 1], **options)


@given(st.lists(st.integers(4, 9), min_size=1, max_size=3), st.sampled_from(["3/2", "2/3"]), st.integers(1, 2))
def test_the_norm_is_that_of_the_residual_s_values_with_every_mode(shape, dealias, fields):
    grid = cfd.Grid(shape, [1.0, 2.0, 5.0][: len(shape)], dealias)
    flow = Drawn(grid, fields, False, False, [], "linear", 0.01)
    frames = noise(2, 3, *flow.field_shape)
    times = [0.0, 1e-3, 3e-3]
    power, wavenumbers = grid.power(finetune.residual(flow, frames, times, dt=1e-3))
    inverse_square = sum(k**2 for k in wavenumbers).reciprocal().nan_to_num(posinf=0.0)
    for norm, weight in (("l2", 1.0), ("h-1", inverse_square)):
        expected = (power * weight).flatten(2).sum(2).mean(1).sqrt()
        assert error(finetune.residual_norm(flow, frames, times, norm, dt=1e-3), expected) < 1e-12

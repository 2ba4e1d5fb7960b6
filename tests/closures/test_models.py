"""The closures against their formulas, written out with plain derivatives, and on every path of the solver."""

import math
import warnings

import pytest
import torch
from helpers import error, noise, parameter, smooth
from hypothesis import given
from hypothesis import strategies as st

import torch_cfd as cfd
from torch_cfd import closures, diagnostics, operators
from torch_cfd.backends import cpu

PLANE = cfd.Grid((16, 16), (2.0, 3.0))
BOX = cfd.Grid((8, 8, 8))
CELL = math.sqrt(2 / 16 * 3 / 16)

MODELS = {
    "smagorinsky": closures.Smagorinsky(0.4),
    "leith": closures.Leith(0.5),
    "gradient": closures.GradientModel(width=2),
    "spectral": closures.SpectralViscosity(0.01),
    "unpadded": closures.ShellDamping([0.0, -0.1, 2.0], padded=False),
    "dynamic smagorinsky": closures.DynamicSmagorinsky(),
    "dynamic leith": closures.DynamicLeith("gaussian"),
}


def derivative(grid, field, axis):
    return grid.to_physical(1j * grid.wavenumbers()[axis] * grid.to_spectral(field))


def gradient(grid, field):
    """(..., axis, *points)."""
    return torch.stack([derivative(grid, field, axis) for axis in range(grid.ndim)], -grid.ndim - 1)


def divergence(grid, flux):
    return sum(derivative(grid, part, axis) for axis, part in enumerate(flux.unbind(-grid.ndim - 1)))


def on_product_points(flow, field):
    """The grid on which the closure forms its products, and the field there."""
    fine = cfd.Grid(flow.polynomial_term().points, flow.grid.length)
    return fine, fine.resample(field)


def admissible(flow, field):
    return flow.to_field(flow.to_state(flow.grid.resample(field)))


@pytest.mark.parametrize("grid", [PLANE, BOX])
def test_smagorinsky_is_the_divergence_of_its_stress(grid):
    flow = cfd.NavierStokesVelocity(grid, 0.0, diffusivities=[0.0], closure=closures.Smagorinsky(0.17, prandtl=0.6))
    field = admissible(flow, smooth(grid, grid.ndim + 1))
    fine, values = on_product_points(flow, field)
    gradients = gradient(fine, values)
    strain = (gradients[:-1] + gradients[:-1].transpose(0, 1)) / 2
    cell = math.prod(side / n for side, n in zip(grid.length, grid.shape)) ** (1 / grid.ndim)
    viscosity = (0.17 * cell) ** 2 * (2 * strain.square().sum((0, 1))).sqrt()
    expected = divergence(fine, viscosity * torch.cat([2 * strain, gradients[-1:] / 0.6]))
    assert error(closures.modelled_term(flow, field), admissible(flow, expected)) < 1e-12


def test_leith_diffuses_the_vorticity():
    flow = cfd.NavierStokes2D(PLANE, 0.0, closure=closures.Leith(0.3, width=2))
    field = smooth(PLANE)
    fine, values = on_product_points(flow, field)
    slope = gradient(fine, values)
    expected = divergence(fine, (0.3 * 2 * CELL) ** 3 * slope.norm(dim=0) * slope)
    assert error(closures.modelled_term(flow, field), PLANE.resample(expected)) < 1e-12


@pytest.mark.parametrize("kind", [closures.GaussianFilter, closures.BoxFilter])
@pytest.mark.parametrize("ndim", [2, 3])
def test_the_gradient_model_is_the_subgrid_term_of_a_narrow_filter(kind, ndim):
    grid = PLANE if ndim == 2 else BOX
    errors = []
    for width in (0.2, 0.1):
        flow = cfd.NavierStokesVelocity(grid, 0.0, diffusivities=[0.0], closure=closures.GradientModel(width=width))
        field = admissible(flow, smooth(grid, ndim + 1))
        exact = closures.subgrid_term(flow, field, grid, kind(width))
        errors.append(error(closures.modelled_term(flow, kind(width)(grid, field)), exact))
    assert errors[1] < 3e-3
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "unpadded"])
def test_both_forms_of_a_flow_get_the_same_closure(name):
    vorticity = admissible(cfd.NavierStokes2D(PLANE, 0.0), noise(8, 16, 16))
    vorticity = vorticity - vorticity.mean((1, 2), keepdim=True)
    direct = closures.modelled_term(cfd.NavierStokes2D(PLANE, 0.0, closure=MODELS[name]), vorticity)
    flow = cfd.NavierStokesVelocity(PLANE, 0.0, closure=MODELS[name])
    force = closures.modelled_term(flow, cfd.velocity(PLANE, vorticity))
    assert error(cfd.vorticity(PLANE, force), direct) < 1e-12


@pytest.mark.parametrize("model", [closures.DynamicSmagorinsky, closures.DynamicLeith])
def test_a_dynamic_coefficient_solves_germanos_identity(model):
    grid = cfd.Grid((16, 16))
    fine = grid.padded
    flow = cfd.NavierStokes2D(grid, 0.0, closure=model())
    field = admissible(flow, noise(16, 16))

    def test(values):
        return fine.resample(closures.SharpFilter(2)(grid, values))

    def flux_and_model(vorticity):
        u = cfd.velocity(fine, vorticity)
        if model is closures.DynamicLeith:
            slope = gradient(fine, vorticity)
            return u * vorticity, slope.norm(dim=0) * slope
        twice_strain = gradient(fine, u) + gradient(fine, u).transpose(0, 1)
        return u[:, None] * u, (twice_strain.square().sum((0, 1)) / 2).sqrt() * twice_strain

    power = model.fixed.power
    flux, stress = flux_and_model(fine.resample(field))
    test_flux, test_stress = flux_and_model(test(field))
    resolved = grid.resample(test(flux) - test_flux)
    modelled = grid.resample(test(stress) - 2**power * test_stress)
    strength = (resolved * modelled).sum() / modelled.square().sum()
    field = field * strength.sign()  # the fit is odd in the field, and the other sign is clipped
    coefficient = flow.closure.coefficient(flow, torch.stack([field, -field]))
    assert coefficient.tolist() == pytest.approx([strength.abs().item() ** (1 / power) * 16 / (2 * math.pi), 0.0])
    fixed = flow.with_closure(model.fixed(coefficient[0]))
    assert error(closures.modelled_term(flow, field), closures.modelled_term(fixed, field)) < 1e-12


def test_a_dynamic_closure_in_three_dimensions_diffuses_scalars_like_the_fixed_one():
    grid = cfd.Grid((16, 16, 16))
    flow = cfd.NavierStokes3D(grid, 0.0, diffusivities=[0.0], closure=closures.DynamicSmagorinsky(prandtl=0.5))
    field = admissible(flow, smooth(grid, 4))
    fields = torch.stack([field, -field])
    coefficients = flow.closure.coefficient(flow, fields)
    fixed = flow.with_closure(closures.Smagorinsky(coefficients, prandtl=0.5))
    assert error(closures.modelled_term(flow, fields), closures.modelled_term(fixed, fields)) < 1e-12


@pytest.mark.parametrize(
    ("closure", "rate"),
    [
        (closures.ShellDamping([9.0, 1.0, 3.0]), 1 + 2 * (5 / 7 - 0.5) / 0.5),
        (closures.SpectralViscosity(0.02), 0.02 * 25 * math.exp(-(((1 - 5 / 7) / (5 / 7 - 0.5)) ** 2))),
    ],
)
def test_a_damping_decays_a_wave_at_its_rate_and_spares_the_mean(closure, rate):
    grid = cfd.Grid((16, 16))
    x, y = grid.coordinates()
    wave = torch.cos(5 * x - 2 * y)
    result = cfd.solve(cfd.NavierStokes2D(grid, 0.0, closure=closure), 1 + wave, [0.5], 0.05)[0]
    assert error(result, 1 + math.exp(-0.5 * rate) * wave) < 1e-12


@pytest.mark.parametrize("name", ["smagorinsky", "leith", "gradient", "unpadded"])
def test_the_kernel_runs_a_closure_with_the_values_and_derivatives_of_plain_torch(name, monkeypatch):
    flow = cfd.NavierStokes2D(PLANE, 0.01, closure=MODELS[name])
    start = smooth(PLANE, 2).requires_grad_()
    direction = smooth(PLANE, 2, seed=1)
    steps_per_call = []
    march = cpu.march
    monkeypatch.setattr(cpu, "march", lambda *given: steps_per_call.append(given[4]) or march(*given))

    def outcome(equation, **options):
        end = cfd.solve(equation, start, [0.1], 0.02, "rk2-cn", **options)[:, 0]
        return end, *torch.autograd.grad((end * direction).sum(), start)

    compiled = outcome(flow)
    assert steps_per_call == [5]
    for value, reference in zip(compiled, outcome(flow, compiled=False)):
        assert error(value, reference) < 1e-12
    if name != "unpadded":  # whose damping is stepped exactly only as a `closure`
        assert error(compiled[0], outcome(cfd.NavierStokes2D(PLANE, 0.01, forcing=MODELS[name]))[0]) < 1e-12
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(start.detach(), direction)
        _, tangent = torch.autograd.forward_ad.unpack_dual(cfd.solve(flow, dual, [0.1], 0.02, "rk2-cn")[:, 0])
    assert (tangent * direction).sum().item() == pytest.approx((compiled[1] * direction).sum().item(), 1e-11)


@pytest.mark.parametrize("name", ["smagorinsky", "unpadded"])
def test_both_precisions_form_inexact_products_on_the_same_points(name):
    flow = cfd.NavierStokes2D(cfd.Grid((10, 18)), 0.01, closure=MODELS[name])
    start = smooth(flow.grid)
    reference = cfd.solve(flow, start, [0.2], 0.1, "euler-cn", compiled=False)
    assert error(cfd.solve(flow, start.float(), [0.2], 0.1, "euler-cn"), reference) < 1e-6


@pytest.mark.parametrize(
    "model",
    [
        closures.Smagorinsky,
        closures.Leith,
        closures.GradientModel,
        closures.SpectralViscosity,
        lambda value: closures.ShellDamping(torch.stack([0 * value, value, 3 * value])),
    ],
)
def test_a_coefficient_has_a_gradient_and_may_differ_by_sample(model):
    start = smooth(PLANE, 2)

    def solved(value, field=start):
        return cfd.solve(cfd.NavierStokes2D(PLANE, 0.01, closure=model(value)), field, [0.04], 0.02, compiled=False)

    values = parameter([0.2, 0.5])
    assert torch.autograd.gradcheck(lambda value: solved(value).square().sum(), values)
    alone = cfd.NavierStokes2D(PLANE, 0.01, closure=model(values)).select(1, (2,))
    assert error(solved(values)[1], cfd.solve(alone, start[1], [0.04], 0.02, compiled=False)) < 1e-13


@pytest.mark.parametrize("name", MODELS)
def test_a_flow_at_rest_stays_so_and_has_a_finite_gradient(name):
    start = torch.zeros((16, 16), dtype=torch.float64, requires_grad=True)
    end = cfd.solve(cfd.NavierStokes2D(PLANE, 0.01, closure=MODELS[name]), start, [0.02], 0.02, "rk2-cn")
    assert not end.any()
    assert torch.autograd.grad((end * smooth(PLANE)).sum(), start)[0].isfinite().all()


@pytest.mark.parametrize("name", MODELS)
def test_the_budget_closes_with_the_closures_own_term(name):
    flow = cfd.NavierStokes2D(PLANE, 0.01, forcing=cfd.Kolmogorov(2), closure=MODELS[name])
    frames = cfd.solve(flow, noise(4, 16, 16), [0, 1e-5, 2e-5], 1e-5, compiled=False)
    amounts = diagnostics.enstrophy(flow, frames)
    terms = diagnostics.budget(flow, frames[:, 1], quantity="enstrophy")
    rate = terms["injection"] - terms["dissipation"] + terms["closure"]
    assert error(rate, (amounts[:, 2] - amounts[:, 0]) / 2e-5) < 1e-7
    assert torch.equal(terms["dissipation"], diagnostics.dissipation(flow.unclosed(), frames[:, 1], "enstrophy"))


def test_a_module_may_work_on_fields_or_on_spectra():
    class Decay(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = torch.nn.Parameter(torch.tensor(0.3, dtype=torch.float64))

        def forward(self, values):
            return -self.rate * values

    module = Decay()
    wave = torch.sin(math.pi * PLANE.coordinates()[0]).expand(16, 16)
    for closure in (module, closures.OnSpectra(module), lambda w: module(w)):
        flow = cfd.NavierStokes2D(PLANE, 0.0, closure=closure)
        ratio = cfd.solve(flow, wave, [1.0], 0.025, compiled=False).norm() / wave.norm()
        assert torch.autograd.grad(ratio, module.rate)[0].item() == pytest.approx(-math.exp(-0.3))
        assert len(flow.closures) == 1
        assert len(flow.symmetry_group()) == 1


def test_on_another_grid_a_module_keeps_its_own_and_a_model_follows_the_cells():
    finer = PLANE.resized((32, 32))
    field = smooth(finer)
    flow = cfd.NavierStokes2D(PLANE, 0.0, closure=torch.nn.Linear(16, 16).double())
    expected = finer.resample(closures.modelled_term(flow, PLANE.resample(field)))
    assert error(closures.modelled_term(flow.on(finer), field), expected) < 1e-13
    assert flow.with_closure(MODELS["leith"]).on(finer).closure is MODELS["leith"]


def test_a_coefficient_that_changes_in_place_is_read_again():
    coefficient = torch.tensor(0.1, dtype=torch.float64)
    flow = cfd.NavierStokes2D(PLANE, 0.01, closure=closures.Smagorinsky(coefficient))
    cfd.solve(flow, smooth(PLANE), [0.1], 0.02, "rk2-cn")
    coefficient.fill_(0.4)
    expected = cfd.solve(flow.with_closure(MODELS["smagorinsky"]), smooth(PLANE), [0.1], 0.02, "rk2-cn")
    assert torch.equal(cfd.solve(flow, smooth(PLANE), [0.1], 0.02, "rk2-cn"), expected)


def test_a_closed_flow_is_not_called_unresolved():
    flow = cfd.NavierStokes2D(PLANE, 0.0)
    start = PLANE.resample(10 * noise(6, 6))
    with pytest.warns(cfd.ResolutionWarning):
        cfd.solve(flow, start, [1.0], 0.02, compiled=False)
    with warnings.catch_warnings(action="error"):
        cfd.solve(flow.with_closure(closures.SpectralViscosity(1e-4)), start, [1.0], 0.02, compiled=False)


@pytest.mark.parametrize(
    ("closure", "message"),
    [
        (closures.Leith(), "2-D flow"),
        (closures.DynamicLeith(), "2-D flow"),
        (closures.Smagorinsky, "not its class"),
        (closures.Smagorinsky(-1.0), "not negative"),
        (closures.Smagorinsky(width=0), "width"),
        (closures.DynamicSmagorinsky("tophat"), "test filter"),
        (closures.ShellDamping([1.0]), "two or more"),
        (closures.SpectralViscosity(0.1, onset=1), "onset"),
        (cfd.Kolmogorov(), "as `forcing`"),
        (0.17, "a module or a function"),
    ],
)
def test_a_closure_that_cannot_serve_is_refused_at_once(closure, message):
    with pytest.raises(cfd.InputError, match=message):
        cfd.NavierStokes3D(BOX, 0.01, closure=closure)


@given(st.integers(0, 7), st.floats(0.5, 3))
def test_filters_scale_a_wave_as_their_convolutions_do(mode, width):
    fine = cfd.Grid((64,))
    coarse = cfd.Grid((16,))
    size = width * 2 * math.pi / 16
    offsets = (torch.arange(4000, dtype=torch.float64) + 0.5) / 4000 - 0.5
    weights = torch.softmax(-6 * (6 * offsets) ** 2, 0)
    gains = {
        closures.BoxFilter: torch.cos(mode * size * offsets).mean(),
        closures.GaussianFilter: weights @ torch.cos(mode * size * 6 * offsets),
        closures.SharpFilter: float(mode * width < 8 - 1e-8),
    }
    (x,) = fine.coordinates()
    for kind, gain in gains.items():
        filtered = kind(width)(coarse, torch.cos(mode * x) + torch.sin(9 * x))
        assert (filtered - gain * torch.cos(mode * x[::4])).abs().max() < 1e-6


@pytest.mark.parametrize("kind", [closures.SharpFilter, closures.GaussianFilter, closures.BoxFilter])
def test_the_subgrid_term_closes_the_filtered_equation(kind):
    fine = cfd.NavierStokes2D(PLANE, 0.01)
    coarse = fine.on(PLANE.resized((8, 8)))
    smoothed = kind(1.2)
    frames = cfd.solve(fine, noise(16, 16), [0, 1e-4, 2e-4], 1e-4, compiled=False)
    filtered = smoothed(coarse.grid, frames)
    term = closures.subgrid_term(fine, frames[1], coarse.grid, smoothed)
    closed = cfd.solve(coarse.with_forcing(term), filtered[0], [2e-4], 1e-4, compiled=False)[0]
    assert error(closed - filtered[0], filtered[2] - filtered[0]) < 1e-6

    _, enstrophy = closures.subgrid_transfer(coarse, filtered[1], term, "enstrophy")
    _, energy = closures.subgrid_transfer(coarse, filtered[1], term)
    velocities = operators.velocity(coarse.grid, torch.stack([filtered[1], term]))
    assert enstrophy.sum().item() == pytest.approx((filtered[1] * term).mean().item())
    assert energy.sum().item() == pytest.approx(velocities.prod(0).sum(0).mean().item())

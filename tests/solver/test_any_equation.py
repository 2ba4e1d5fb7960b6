"""Equations written by users, against mathematics and other solvers."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.linalg
import torch
from helpers import SHARED, error, needs_shared, noise, parameter, smooth

import torch_cfd as cfd
from torch_cfd import diagnostics
from torch_cfd.stepping.integrator import Integrator

pytestmark = pytest.mark.filterwarnings("ignore::torch_cfd.errors.ResolutionWarning")

LINE = cfd.Grid((16,))
PLANE = cfd.Grid((12, 12))


@dataclass(eq=False)
class GrayScott(cfd.Equation):
    grid: cfd.Grid
    diffusivities: tuple
    feed: float
    kill: float

    unknowns = (cfd.Variable("u"), cfd.Variable("v"))

    def linear(self):
        squared = self.grid.wavenumber_squared()
        return [-self.diffusivities[0] * squared - self.feed, -self.diffusivities[1] * squared - self.feed - self.kill]

    def polynomial(self):
        return cfd.PolynomialTerm.of(
            self.grid, [{0: 1}, {1: 1}], lambda u, v: [u * v**2, 1], [{0: -1, 1: self.feed}, {0: 1}]
        )

    def quantities(self):
        return {"mass": cfd.Quantity(function=lambda fields: fields.sum(-3).mean((-2, -1)))}


@dataclass(eq=False)
class Boussinesq(cfd.Equation):
    grid: cfd.Grid
    viscosity: float
    diffusivity: float
    stratification: float
    forcing: object = None

    unknowns = (cfd.Variable("vorticity", "vorticity"), cfd.Variable("buoyancy"))

    def linear(self):
        ddx = 1j * self.grid.wavenumbers()[0]
        squared = self.grid.wavenumber_squared()
        lift = self.coefficient(self.stratification, "N²", signed=True) * ddx * self.grid.inverse_wavenumber_squared()
        return cfd.Coupled([[-self.viscosity * squared, ddx], [lift, -self.diffusivity * squared]])

    def polynomial(self):
        kx, ky = self.grid.wavenumbers()
        inverse = self.grid.inverse_wavenumber_squared()
        return cfd.PolynomialTerm.of(
            self.grid,
            factors=[{0: 1j * ky * inverse}, {0: -1j * kx * inverse}, {1: 1}],
            products=lambda u, v, b: [v * v - u * u, u * v, u * b, v * b],
            tendencies=[{0: kx * ky, 1: kx**2 - ky**2}, {2: -1j * kx, 3: -1j * ky}],
        )

    def quantities(self):
        return {"energy": cfd.Quantity(lambda squared: {0: 1 / squared, 1: 1 / self.stratification}, conserved=True)}

    def symmetries(self):
        return [self.mirror(0), self.mirror(1, odd=["buoyancy"])]


@dataclass(eq=False)
class Layers(cfd.Equation):
    """Quasi-geostrophic flow, whose factors and linear term both mix the layers."""

    grid: cfd.Grid
    stretching: torch.Tensor
    beta: float
    shear: torch.Tensor
    bottom_drag: float
    viscosity: float = 0.0

    def inversion(self):
        """φ from q, as (layer, layer, *modes)."""
        operator = self.stretching - self.grid.wavenumber_squared()[..., None, None] * torch.eye(len(self.shear))
        return torch.linalg.pinv(operator).movedim((-2, -1), (0, 1))

    def linear(self):
        ddx, squared = 1j * self.grid.wavenumbers()[0], self.grid.wavenumber_squared()
        matrix = -(self.beta - self.stretching @ self.shear)[:, None, None, None] * ddx * self.inversion()
        matrix[-1] += self.bottom_drag * squared * self.inversion()[-1]
        for layer, speed in enumerate(self.shear):
            matrix[layer, layer] -= speed * ddx + self.viscosity * squared
        return cfd.Coupled(matrix)

    def polynomial(self):
        ddx, ddy = (1j * k for k in self.grid.wavenumbers())
        count = len(self.shear)
        velocities = [dict(enumerate(derivative * row)) for row in self.inversion() for derivative in (-ddy, ddx)]
        return cfd.PolynomialTerm.of(
            self.grid,
            factors=[{layer: 1} for layer in range(count)] + velocities,
            products=lambda *f: [f[index // 2] * u for index, u in enumerate(f[count:])],
            tendencies=[{2 * layer: -ddx, 2 * layer + 1: -ddy} for layer in range(count)],
        )


@dataclass(eq=False)
class Magnetic(cfd.Equation):
    grid: cfd.Grid
    viscosity: float
    resistivity: float

    unknowns = (cfd.Variable("vorticity", "vorticity"), cfd.Variable("current", "pseudoscalar"))

    def linear(self):
        return [-self.viscosity * self.grid.wavenumber_squared(), -self.resistivity * self.grid.wavenumber_squared()]

    def polynomial(self):
        kx, ky = self.grid.wavenumbers()
        inverse = self.grid.inverse_wavenumber_squared()
        return cfd.PolynomialTerm.of(
            self.grid,
            factors=[{field: 1j * k * inverse} for field in (0, 1) for k in (ky, -kx)],
            products=lambda u, v, a, b: [v * v - u * u - b * b + a * a, u * v - a * b, u * b - v * a],
            tendencies=[{0: kx * ky, 1: kx**2 - ky**2}, {2: kx**2 + ky**2}],
        )


@dataclass(eq=False)
class AsReleased(cfd.Equation):
    """∂t u + 2c·u ∂x u + c ∂x³ u = 0, with the term set by the constructor."""

    grid: cfd.Grid
    c: float = 1.0

    def __post_init__(self):
        (k,) = self.grid.wavenumbers()
        self.quadratic = cfd.QuadraticTerm.of(self.grid, [{0: 1}], lambda u: [u * u], [{0: -1j * k * self.c}])

    def linear(self):
        return 1j * self.c * self.grid.wavenumbers()[0] ** 3


def equation(grid, **members):
    """An equation whose class has these members."""
    result = type("Custom", (cfd.Equation,), members)()
    result.grid = grid
    return result


def reference(name):
    arrays = np.load(SHARED / "reference" / f"{name}.npz")
    return arrays, cfd.Grid(arrays["initial"].shape[1:], arrays["length"])


@needs_shared
def test_gray_scott_matches_dedalus():
    known, grid = reference("gray-scott")
    flow = GrayScott(grid, (float(known["du"]), float(known["dv"])), float(known["feed"]), float(known["kill"]))
    assert error(cfd.solve(flow, known["initial"], [float(known["time"])])[0], known["final"]) < 1e-5


@needs_shared
def test_boussinesq_matches_dedalus():
    known, grid = reference("boussinesq")
    flow = Boussinesq(grid, *(float(known[name]) for name in ("viscosity", "diffusivity", "stratification")))
    assert error(cfd.solve(flow, known["initial"], [float(known["time"])])[0], known["final"]) < 1e-5


@needs_shared
@pytest.mark.parametrize(("name", "kind"), [("quasi-geostrophic", Layers), ("magnetohydrodynamics", Magnetic)])
def test_flows_whose_symbols_mix_fields_match_other_solvers(name, kind):
    known, grid = reference(name)
    names = {field.name for field in dataclasses.fields(kind)} & set(known)
    flow = kind(grid, **{name: torch.from_numpy(known[name]) for name in names})
    assert error(cfd.solve(flow, known["initial"], [float(known["time"])])[0], known["final"]) < 1e-5


@pytest.mark.parametrize("scale", [1e-3, 1.0, 300.0])
def test_a_coupled_linear_term_is_its_matrix_exponential(scale):
    matrix = scale * np.array([[-1.0, 50, 0], [0, -1, 2], [0, -2, -1e-3]])
    flow = equation(LINE, linear=lambda self: cfd.Coupled(matrix.tolist()))
    initial = smooth(LINE, 3, 3)
    expected = torch.from_numpy(scipy.linalg.expm(0.1 * matrix)) @ initial
    assert (cfd.solve(flow, initial, [0.1], 0.1)[:, 0] - expected).abs().max() < 1e-13
    integrator = Integrator(flow, flow.to_state(initial))
    assert (flow.to_field(integrator.linear_step(flow.to_state(initial), 0.1)) - expected).abs().max() < 1e-13
    assert integrator.decay_rates[0, 0, 0].item() == pytest.approx(-np.linalg.eigvals(matrix).real.max())


@pytest.mark.parametrize("name", cfd.STEPPERS)
def test_steppers_keep_their_order_with_a_coupled_linear_term(name):
    flow, initial = Boussinesq(PLANE, 0.1, 0.2, 4.0), smooth(PLANE, 2)
    exact = cfd.solve(flow, initial, [0.4], 1e-3)
    coarse, fine = (error(cfd.solve(flow, initial, [0.4], dt, name, compiled=False), exact) for dt in (0.02, 0.01))
    assert math.log2(coarse / fine) == pytest.approx(cfd.STEPPERS[name].order, abs=0.15)


def test_a_wave_that_turns_once_in_a_step():
    (x,) = LINE.coordinates()
    flow = AsReleased(LINE, 1.0)
    near, at = (cfd.solve(flow, 1e-3 * x.sin(), [dt], dt) for dt in (2 * math.pi + 1e-7, 2 * math.pi))
    assert error(at, near) < 1e-6


def test_an_undeclared_matrix_is_not_read_as_a_batch():
    flow = equation(LINE, linear=lambda self: -torch.ones(2, 2, 8))
    with pytest.raises(cfd.InputError, match="Coupled"):
        cfd.solve(flow, smooth(LINE, 2, 2), [0.1])


def test_two_samples_of_two_fields_are_still_a_batch():
    viscosities, initial = torch.tensor([0.1, 0.3]), smooth(PLANE, 2, 2)
    flow = cfd.NavierStokes2D(PLANE, viscosities, diffusivities=[0.2])
    assert error(cfd.solve(flow, initial, [0.1])[1], cfd.solve(flow.select(1, (2,)), initial[1], [0.1])) < 1e-14


@pytest.mark.parametrize("products", [None, lambda u: [], lambda u: [0 * u * u], lambda u: [u * u - u * u]])
@pytest.mark.parametrize("dt", [None, 0.3])
def test_no_nonlinear_term(products, dt):
    term = products and cfd.QuadraticTerm.of(LINE, [{0: 1}], products, [dict.fromkeys(range(len(products(1))), 1)])
    flow = equation(LINE, quadratic=term, linear=lambda self: -LINE.wavenumber_squared())
    initial = torch.sin(2 * LINE.coordinates()[0]).requires_grad_()
    result = cfd.solve(flow, initial, [1.0], dt)[0]
    assert error(result, math.exp(-4) * initial) < 1e-13
    assert error(torch.autograd.grad(result, initial, initial)[0], result) < 1e-13


@pytest.mark.parametrize("product", [lambda u: [u.sin()], lambda u: [1 / u], lambda u: [u**0.5], lambda u: [abs(u)]])
def test_what_is_no_polynomial_is_refused(product):
    with pytest.raises(cfd.InputError, match="nonlinear"):
        cfd.PolynomialTerm.of(LINE, [{0: 1}], product, [{0: 1}])


def test_a_mixed_cubic_is_no_quadratic_term():
    with pytest.raises(cfd.InputError, match="PolynomialTerm"):
        cfd.QuadraticTerm.of(LINE, [{0: 1}, {1: 1}], lambda u, v: [u * v * v], [{0: 1}, {}])


@pytest.mark.parametrize(
    "members",
    [
        {"quadratic": cfd.PolynomialTerm.of(LINE, [{0: 1}], lambda u: [u**3], [{0: 1}])},
        {"nonlinear": lambda self, state: LINE.pointwise(lambda u: u**3, state, degree=3)},
        {"forcing": cfd.Closure(lambda u: u**3, degree=3)},
    ],
)
def test_a_cube_has_no_aliasing(members):
    flow, wave = equation(LINE, **members), torch.cos(5 * LINE.coordinates()[0])
    state = flow.to_state(wave[None])
    assert error(flow.to_field(Integrator(flow, state).nonlinear(state))[0], 0.75 * wave) < 1e-14


def test_chosen_steps_follow_a_reaction_that_ignites_and_settles():
    flow = equation(LINE, linear=lambda self: 1.0, nonlinear=lambda self, state: -LINE.pointwise(lambda u: u**3, state))
    times = torch.linspace(1, 40, 40, dtype=torch.float64)
    exact = 1 / torch.sqrt(1 + (1e12 - 1) * torch.exp(-2 * times))
    assert (cfd.solve(flow, torch.full((16,), 1e-6, dtype=torch.float64), times)[:, 0] / exact - 1).abs().max() < 1e-5


def test_any_term_may_have_a_parameter_for_each_sample():
    @dataclass(eq=False)
    class Pendulum(cfd.Equation):
        grid: cfd.Grid
        rate: torch.Tensor

        def nonlinear(self, state):
            return -self.coefficient(self.rate, "rate") * self.grid.pointwise(torch.sin, state)

    rates = torch.tensor([[0.1, 1.0], [3.0, 9.0]], dtype=torch.float64)
    result = cfd.solve(Pendulum(LINE, rates), torch.ones(2, 2, 16, dtype=torch.float64), [0.5])
    assert error(result[:, :, 0, 0], 2 * torch.atan(math.tan(0.5) * torch.exp(-0.5 * rates))) < 1e-5


def test_a_tensor_coefficient_gives_its_own_result():
    def solved(c):
        term = cfd.QuadraticTerm.of(LINE, [{0: 1}], lambda u: [c * u * u], [{0: 1}])
        return cfd.solve(equation(LINE, quadratic=term), torch.ones(16, dtype=torch.float64), [1.0], 0.01)[0, 0]

    for value in (0.100001, 0.100044):
        c = parameter(value)
        assert solved(c.detach()).item() == pytest.approx(1 / (1 - value), abs=1e-12)
        assert torch.autograd.grad(solved(c), c)[0].item() == pytest.approx(1 / (1 - value) ** 2, abs=1e-10)


def test_a_constructor_s_term_follows_its_parameters():
    initial, c = smooth(LINE), parameter(0.3)
    flow = AsReleased(LINE, c)
    for _ in range(2):  # as an optimiser does
        (gradient,) = torch.autograd.grad(cfd.solve(flow, initial, [0.2], 0.01)[0, 3], c)
        above, below = (cfd.solve(AsReleased(LINE, c.item() + h), initial, [0.2], 0.01)[0, 3] for h in (1e-6, -1e-6))
        assert gradient.item() == pytest.approx((above - below).item() / 2e-6, rel=1e-7)
        c.data += 0.1
    flow.c = 0.7
    assert torch.equal(cfd.solve(flow, initial, [0.2]), cfd.solve(AsReleased(LINE, 0.7), initial, [0.2]))


def test_function_transforms_and_inference_mode_leave_nothing_behind():
    initial, c = smooth(LINE), parameter(0.3)

    def value(c):
        return cfd.solve(AsReleased(LINE, c).with_forcing(lambda t: c * t.cos() * initial), initial, [0.2])[0, 3]

    (expected,) = torch.autograd.grad(value(c), c)
    assert error(torch.func.grad(value)(c.detach()), expected) < 1e-12
    assert error(torch.func.jvp(value, (c.detach(),), (torch.ones_like(c),))[1], expected) < 1e-12

    flow = cfd.Burgers(LINE, 0.1)
    with torch.inference_mode():
        cfd.solve(flow, initial, [0.2], 0.1)
    transformed = torch.func.grad(lambda u: cfd.solve(flow, u, [0.2], 0.1)[0, 3])(initial)
    initial.requires_grad_()
    assert error(torch.autograd.grad(cfd.solve(flow, initial, [0.2], 0.1)[0, 3], initial)[0], transformed) < 1e-13
    flow.viscosity = 0.2
    assert torch.equal(cfd.solve(flow, initial, [0.2], 0.1), cfd.solve(cfd.Burgers(LINE, 0.2), initial, [0.2], 0.1))


def test_copies_with_another_grid_or_parameters():
    (x,) = LINE.coordinates()
    fine = cfd.Grid((32,))
    flow = AsReleased(LINE).with_forcing(x.sin()).with_parameters(c=0.1).on(fine)
    assert (flow.parameters, flow.variables) == ({"c": 0.1}, {"u": 0})
    assert error(flow.to_field(flow.source(0.0, flow.to_state(smooth(fine)))), fine.resample(x.sin())) < 1e-14
    with pytest.raises(cfd.InputError, match="no parameter 'd'"):
        flow.with_parameters(d=1)
    with pytest.raises(cfd.InputError, match=r"flow\.on"):
        flow.grid = cfd.Grid((32,), 1.0)


def test_one_sample_s_equation():
    values = torch.tensor([0.1, 0.2, 0.3])
    forcing = [smooth(PLANE, 2, 1, 2), cfd.Kolmogorov(2, values), cfd.RandomRing(3, 0.1, streams=[4, 5, 6])]
    flow = cfd.NavierStokes2D(PLANE, values, forcing=forcing, diffusivities=[values], mean_flow=torch.ones(2))
    initial = smooth(PLANE, 2, 3, 2, seed=1)
    together = cfd.solve(flow, initial, [0.1], 0.02)
    assert error(cfd.solve(flow.select(5, (2, 3)), initial[1, 2], [0.1], 0.02), together[1, 2]) < 1e-14


@pytest.mark.parametrize(
    ("flow", "order"),
    [
        (cfd.KuramotoSivashinsky(LINE), 2),
        (cfd.NavierStokes2D(PLANE, 0.1, diffusivities=[0.1]), 8),
        (cfd.NavierStokes2D(PLANE, 0.1, beta=2.0), 2),
        (cfd.NavierStokesVelocity(cfd.Grid((12, 12), (1.0, 2.0)), 0.1), 4),
        (cfd.NavierStokes3D(cfd.Grid((4, 4, 4)), 0.1), 48),
        (Boussinesq(PLANE, 0.1, 0.1, 2.0), 4),
    ],
)
def test_symmetries_map_solutions_to_solutions(flow, order):
    group = flow.symmetry_group()
    initial = noise(flow.fields, *flow.grid.shape)
    images = torch.stack([symmetry(initial) for symmetry in group])
    ends = cfd.solve(flow, images.view(-1, *flow.field_shape), [0.02], 0.01, compiled=False).view(images.shape)
    assert len(group) == order and torch.equal(images[0], initial)
    assert max(error(end, symmetry(ends[0])) for end, symmetry in zip(ends, group)) < 1e-13


def test_diagnostics_follow_what_is_declared():
    flow, field = Boussinesq(PLANE, 0.0, 0.0, 4.0), smooth(PLANE, 2)
    expected = (cfd.velocity(PLANE, field[0]).square().sum(0) + field[1] ** 2 / 4).mean() / 2
    assert error(diagnostics.report(flow, field)["energy"], expected) < 1e-14
    field = field - field.mean((1, 2), keepdim=True)
    assert max(term.abs() for term in diagnostics.budget(flow, field).values()) < 1e-14

    reaction = GrayScott(PLANE, (0.1, 0.1), 0.04, 0.06)
    terms = diagnostics.budget(reaction, field + 1, quantity="mass")
    assert (terms["transfer"].item(), terms["dissipation"].item()) == pytest.approx((0.04, 0.14))
    assert error(diagnostics.field_spectra(reaction, field)[1].sum(-1), field.square().mean((1, 2)) / 2) < 1e-14
    for unknown in (reaction, equation(PLANE)):
        with pytest.raises(cfd.InputError, match="declares no quantity 'energy'"):
            diagnostics.energy(unknown, field)


def test_a_closure_has_its_own_term_in_the_budget():
    flow = cfd.NavierStokes2D(PLANE, 0.1, forcing=[cfd.Closure(lambda w: -0.3 * w), cfd.ConstantPower(0.2)])
    field = smooth(PLANE)
    terms = diagnostics.budget(flow, field)
    assert terms["injection"].item() == pytest.approx(0.2)
    assert error(terms["closure"], -0.6 * diagnostics.energy(flow, field)) < 1e-14

"""Derivatives, and the compiled path against plain torch."""

import math

import pytest
import torch
from helpers import error, noise, parameter, smooth
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

import torch_cfd as cfd
from torch_cfd.backends.cpu import jit
from torch_cfd.stepping import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::torch_cfd.errors.ResolutionWarning")

PLANE, LINE, BOX = cfd.Grid((7, 8), (2.0, 3.0)), cfd.Grid((13,), 22.0), cfd.Grid((4, 5, 6))
EQUATIONS = {
    "2-D": lambda p, f: cfd.NavierStokes2D(PLANE, p, 2 * p, f),
    "2-D with every term": lambda p, f: cfd.NavierStokes2D(
        PLANE, p, forcing=f, beta=9 * p, mean_flow=(p, 1.0), hyperviscosity=p / 50, diffusivities=[p]
    ),
    "2-D, timed forcing": lambda p, f: cfd.NavierStokes2D(
        PLANE, p, forcing=None if f is None else lambda t: t.cos() * f
    ),
    "2-D velocity": lambda p, f: cfd.NavierStokesVelocity(PLANE, p, forcing=f),
    "3-D": lambda p, f: cfd.NavierStokes3D(BOX, p, forcing=f, diffusivities=[2 * p]),
    "3-D, closures": lambda p, f: cfd.NavierStokes3D(
        BOX, p, forcing=[f, cfd.ConstantPower(0.1), cfd.Reaction([1.0])], diffusivities=[p]
    ),
    "Burgers": lambda p, f: cfd.Burgers(LINE, p, p, f),
    "Kuramoto-Sivashinsky": lambda p, f: cfd.KuramotoSivashinsky(LINE, 1 + p, forcing=f),
}


def problem(name, batch=(), **options):
    shape = EQUATIONS[name](0.1, None).field_shape
    inputs = noise(*batch, *shape).requires_grad_(), parameter(0.05), noise(*shape, seed=1).requires_grad_()
    return lambda w, p, f, **more: cfd.solve(EQUATIONS[name](p, f), w, [0.04, 0.1], 0.03, **options | more), inputs


@pytest.mark.parametrize("name", EQUATIONS)
def test_gradcheck_in_reverse_and_forward_mode(name):
    assert torch.autograd.gradcheck(*problem(name), check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("name", ["2-D", "Burgers"])
def test_second_derivatives(name):
    assert torch.autograd.gradgradcheck(*problem(name), fast_mode=True)


@pytest.mark.parametrize(
    ("name", "stepper"), [*((name, "etdrk4") for name in EQUATIONS), *(("2-D", name) for name in cfd.STEPPERS)]
)
def test_compiled_path_equals_plain_torch(name, stepper):
    function, inputs = problem(name, (5,), stepper=stepper)
    outcomes = []
    for compiled in (True, False):
        result = function(*inputs, compiled=compiled)
        with torch.no_grad(), forward_ad.dual_level():
            dual = forward_ad.make_dual(inputs[0], noise(*inputs[0].shape, seed=3))
            tangent = forward_ad.unpack_dual(function(dual, *inputs[1:], compiled=compiled)).tangent
        outcomes.append([result, tangent, *torch.autograd.grad(result, inputs, noise(*result.shape, seed=2))])
    assert max(error(fast, plain) for fast, plain in zip(*outcomes)) < 1e-13


@given(
    st.integers(4, 130),
    st.integers(4, 130),
    st.sampled_from(["3/2", "2/3"]),
    st.sampled_from([torch.float32, torch.float64]),
    st.integers(1, 3),
)
def test_compiled_path_at_any_size(nx, ny, dealias, dtype, batch):
    flow, initial = cfd.NavierStokes2D(cfd.Grid((nx, ny), dealias=dealias), 0.01), noise(batch, nx, ny, dtype=dtype)
    fast, plain = (cfd.solve(flow, initial, [0.05, 0.1], 0.03, compiled=compiled) for compiled in (True, False))
    assert error(fast, plain) < 20 * torch.finfo(dtype).eps


@pytest.mark.parametrize("shape", [(96, 80), (20, 18, 24)])
def test_the_number_of_threads_changes_nothing(shape):
    grid, before = cfd.Grid(shape), torch.get_num_threads()
    flow = (cfd.NavierStokes2D if len(shape) == 2 else cfd.NavierStokes3D)(grid, 0.01)
    results = []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(cfd.solve(flow, noise(4, *flow.field_shape), [0.02], 0.01))
    finally:
        torch.set_num_threads(before)
    assert max(error(result, results[0]) for result in results) < 1e-15


def test_a_damaged_cached_kernel_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECTRAL_REFINER_CACHE", str(tmp_path))
    function, inputs = problem("Burgers")
    jit.kernel.cache_clear()
    expected = function(*inputs)
    (path,) = tmp_path.iterdir()
    size = path.stat().st_size
    path.write_bytes(path.read_bytes()[:200])
    jit.kernel.cache_clear()
    assert torch.equal(function(*inputs), expected)
    assert path.stat().st_size == size


@pytest.mark.parametrize("dt", [None, 0.1])
def test_derivative_in_the_viscosity(dt):
    grid = cfd.Grid((16, 16))
    x, y = grid.coordinates()
    initial = 2 * x.sin() * y.sin()

    def ratio(viscosity):
        return cfd.solve(cfd.NavierStokes2D(grid, viscosity), initial, [1.0], dt).norm() / initial.norm()

    viscosity = parameter(0.01)
    backward = torch.autograd.grad(ratio(viscosity), viscosity)[0]
    forward = torch.func.jvp(ratio, (viscosity.detach(),), (torch.ones(()).double(),))[1]
    for derivative in (backward, forward, torch.func.grad(ratio)(viscosity.detach())):
        assert derivative.item() == pytest.approx(-1.960397347, abs=1e-8)


def test_gradients_with_chosen_steps_match_those_with_small_ones():
    grid = cfd.Grid((16, 16))
    initial, viscosity = (smooth(grid, 3) * torch.tensor([1.0, 3, 9])[:, None, None]).requires_grad_(), parameter(0.1)
    flow = cfd.NavierStokes2D(grid, viscosity, forcing=cfd.Kolmogorov(2, 10.0))
    chosen, small = (
        torch.autograd.grad(cfd.solve(flow, initial, [0.1, 0.2, 1.5], dt).square().sum(), (initial, viscosity))
        for dt in (None, 2e-3)
    )
    assert max(error(a, b) for a, b in zip(chosen, small)) < 1e-4


def test_vectorised_jacobians():
    function, (initial, *others) = problem("Burgers")

    def of_initial(w):
        return function(w, *(other.detach() for other in others))

    expected = torch.autograd.functional.jacobian(of_initial, initial)
    for jacobian in (
        torch.func.jacrev(of_initial)(initial),
        torch.func.jacfwd(of_initial)(initial),
        torch.autograd.functional.jacobian(of_initial, initial, vectorize=True),
    ):
        assert error(jacobian, expected) < 1e-13


@pytest.mark.parametrize("name", ["2-D", "2-D, timed forcing", "3-D, closures"])
def test_checkpointed_gradient_equals_the_plain_one(name, monkeypatch):
    monkeypatch.setattr(checkpoints, "SMALL_GRAPH_BYTES", 0)
    _, (initial, viscosity, source) = problem(name)

    def loss(w, p, f):
        return cfd.solve(EQUATIONS[name](p, f), w, [1.0], 0.01).square().sum()

    checkpointed = torch.autograd.grad(loss(initial, viscosity, source), (initial, viscosity, source))
    plain = torch.func.grad(loss, (0, 1, 2))(initial.detach(), viscosity.detach(), source.detach())
    assert max(error(a, b) for a, b in zip(checkpointed, plain)) < 1e-12


def test_a_module_of_the_state_is_a_learnable_closure():
    class Damping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = torch.nn.Parameter(torch.tensor(0.3).double())

        def forward(self, field):
            return -self.rate * field

    closure, initial = Damping(), PLANE.coordinates()[0].mul(math.pi).sin().expand(7, 8)
    ratio = cfd.solve(cfd.NavierStokes2D(PLANE, 0.0, forcing=closure), initial, [1.0], 0.02).norm() / initial.norm()
    assert torch.autograd.grad(ratio, closure.rate)[0].item() == pytest.approx(-math.exp(-0.3))


@pytest.mark.parametrize("name", ["2-D with every term", "3-D", "Burgers"])
def test_tiny_cotangents_and_tangents_keep_their_precision(name):
    function, (initial, *others) = problem(name)
    result, direction = function(initial, *others), noise(*initial.shape, seed=4)
    outcomes = []
    for size in (1.0, 1e-30):
        with torch.no_grad(), forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(initial, size * direction), *others)).tangent
        outcomes.append(
            [tangent / size, torch.autograd.grad(result, initial, size * result, retain_graph=True)[0] / size]
        )
    assert max(error(tiny, usual) for usual, tiny in zip(*outcomes)) < 1e-13

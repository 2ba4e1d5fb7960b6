"""Inputs that tempt a solver into a silent wrong answer."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import error, noise, parameter, smooth

import torch_cfd as cfd
from torch_cfd.stepping import checkpoints
from torch_cfd.stepping.integrator import Integrator

pytestmark = pytest.mark.filterwarnings("ignore::torch_cfd.errors.ResolutionWarning")

GRID = cfd.Grid((12, 12))
WAVE = GRID.coordinates()[0].sin().expand(12, 12)


@pytest.fixture
def always_recompute(monkeypatch):
    monkeypatch.setattr(checkpoints, "SMALL_GRAPH_BYTES", 0)


class Damping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = torch.nn.Parameter(torch.tensor(0.3, dtype=torch.float64))
        self.gain = 1.0

    def forward(self, field):
        return -self.gain * self.rate * field


@pytest.mark.usefixtures("always_recompute")
@pytest.mark.parametrize("kind", ["loop variable", "changed in place", "module", "function"])
@pytest.mark.parametrize("compiled", [True, False])
def test_the_gradient_is_that_of_the_loss_that_was_computed(kind, compiled):
    def gradients(at_once):
        initial, module, pattern = smooth(GRID).requires_grad_(), Damping(), smooth(GRID, seed=1)
        forcing = {
            "loop variable": lambda t: gain * module.rate * t.sin() * pattern,
            "changed in place": lambda t: module.rate * t.sin() * pattern,
            "module": module,
            "function": cfd.Closure(lambda w: -gain * module.rate * w),
        }[kind]
        losses = []
        for gain in (1.0, 3.0):
            module.gain = gain
            flow = cfd.NavierStokes2D(GRID, 0.05, forcing=forcing)
            losses.append(cfd.solve(flow, initial, [1.0], 0.01, "rk2-cn", compiled=compiled).square().sum())
            if at_once:
                losses.pop().backward()
            pattern *= 2
        if losses:
            sum(losses).backward()
        return initial.grad, module.rate.grad

    assert max(map(error, gradients(at_once=False), gradients(at_once=True))) < 1e-12


@pytest.mark.usefixtures("always_recompute")
def test_a_closure_whose_weights_changed_gives_no_gradient():
    closure = Damping()
    loss = cfd.solve(cfd.NavierStokes2D(GRID, 0.05, forcing=closure), WAVE, [1.0], 0.01, "rk2-cn").square().sum()
    closure.rate.data *= 2
    with pytest.raises(cfd.InputError, match="other values in the backward pass"):
        loss.backward()


@pytest.mark.parametrize(("start", "width"), [(3.3, 0.05), (7.123, 0.01), (0.0, 0.0101)])
def test_a_short_pulse_is_found(start, width):
    flow = cfd.NavierStokes2D(GRID, 0.01, forcing=lambda t: (start < t < start + width) * WAVE / width)
    amplitude = math.exp(-0.01 * (10 - start)) * math.expm1(0.01 * width) / (0.01 * width)
    assert error(cfd.solve(flow, 0 * WAVE, [10.0])[0], amplitude * WAVE) < 1e-5


def test_a_pulse_in_single_precision():
    flow = cfd.NavierStokes2D(GRID, 0.0, forcing=lambda t: (3.3 < t < 3.311) * WAVE / 0.011)
    assert error(cfd.solve(flow, WAVE.float(), torch.linspace(0.1, 10, 100))[-1], 2 * WAVE) < 2e-5


def test_a_weak_smooth_pulse_is_found_beside_a_strong_forcing():
    flow = cfd.NavierStokes2D(
        GRID, 0.0, forcing=lambda t: (t.cos() + 0.05 * torch.exp(-(((t - 6.1) / 0.01) ** 2))) * WAVE
    )
    amplitude = math.sin(10) + 0.0005 * math.sqrt(math.pi)
    assert error(cfd.solve(flow, 0 * WAVE, [10.0])[0], amplitude * WAVE) < 1e-5


def test_the_tolerance_holds_for_a_faint_scalar():
    grid = cfd.Grid((32, 32))
    x, y = grid.coordinates()
    flow = cfd.NavierStokes2D(grid, 0.01, diffusivities=[0.01])
    initial = torch.stack([2 * x.sin() * y.sin(), 1e-6 * torch.cos(3 * x + y)])
    assert error(cfd.solve(flow, initial, [2.0])[0, 1], cfd.solve(flow, initial, [2.0], 2e-3)[0, 1]) < 2e-5


def test_a_field_that_is_only_rounding_error_does_not_stall_the_steps():
    class Noisy(cfd.Equation):
        grid = cfd.Grid((16,))

        def linear(self):
            return -0.1 * self.grid.wavenumber_squared()

        def polynomial(self):
            products = lambda u, third: [u * u, 9 * third * third]  # noqa: E731
            return cfd.PolynomialTerm.of(self.grid, [{0: 1}, {0: 1 / 3}], products, [{0: 0.1}, {0: 1, 1: -1}])

    reached = []
    flow = Noisy()
    state = flow.to_state(torch.stack([smooth(flow.grid), torch.zeros(16)]))
    for _ in cfd.stepping.solver.trajectory(Integrator(flow, state), state, [1.0], None, progress=reached.append):
        pass
    assert reached[-1] == 1.0 and len(reached) < 20


def test_every_frame_is_checked_for_resolution():
    grid = cfd.Grid((64,))
    with pytest.warns(cfd.ResolutionWarning):
        cfd.solve(cfd.Burgers(grid, 0.01), grid.coordinates()[0].sin(), [2.0, 40.0])


@pytest.mark.parametrize(("size", "length"), [(1e-22, 1.0), (1e20, 1.0), (1.0, 1e-21), (1e-11, 1e-11)])
@pytest.mark.parametrize("dt", [None, 0.05])
def test_single_precision_in_any_units(size, length, dt):
    initial = smooth(GRID)
    expected = cfd.solve(cfd.NavierStokes2D(GRID, 0.05), initial, [1.0], dt)
    flow = cfd.NavierStokes2D(cfd.Grid((12, 12), 2 * math.pi * length), 0.05 * size * length**2)
    result = cfd.solve(flow, (size * initial).float(), [1 / size], dt and dt / size)
    assert result.dtype == torch.float32
    assert error(result.double() / size, expected) < 1e-5


def test_growth_without_bound_is_a_blow_up():
    class Growing(cfd.Equation):
        grid = GRID

        def linear(self):
            return 1.0

    with pytest.raises(cfd.BlowUpError):
        cfd.solve(Growing(), WAVE, [2000.0])


def test_an_interval_that_is_too_long_is_no_blow_up():
    with pytest.raises(cfd.InputError, match=r"interval of 1e\+11 is too long"):
        cfd.solve(cfd.NavierStokes2D(GRID, 1e-3, 0.1, cfd.Kolmogorov(2)), smooth(GRID), [1e11])


@pytest.mark.parametrize("function", [lambda w: -0.1 * w, lambda w: w.roll(1, -1) - w, lambda w: w - w[..., 0, 0]])
def test_a_function_of_the_field_is_told_how_to_be_a_closure(function):
    with pytest.raises(cfd.InputError, match="Closure"):
        cfd.solve(cfd.NavierStokes2D(GRID, 0.1, forcing=function), WAVE, [0.1])


def test_a_single_precision_closure_beside_a_double_state():
    closure = torch.nn.Linear(12, 12, bias=False)
    closure.weight.data = -0.25 * torch.eye(12)
    result = cfd.solve(cfd.NavierStokes2D(GRID, 0.0, forcing=closure), WAVE, [1.0], tolerance=1e-11)[0]
    assert result.dtype == torch.float64
    assert error(result, math.exp(-0.25) * WAVE) < 1e-7
    assert torch.autograd.grad(result.square().mean(), closure.weight)[0].trace() == pytest.approx(math.exp(-0.5), 1e-5)


def test_numpy_arrays_in_and_out():
    initial, source = smooth(GRID), smooth(GRID, seed=1)
    expected = cfd.solve(cfd.NavierStokes2D(GRID, 0.1, forcing=source), initial, [0.5])
    backwards = initial.flip(0).numpy().astype(">f8")[::-1]
    for forcing in (source.numpy(), lambda t: source.numpy()):
        result = cfd.solve(cfd.NavierStokes2D(GRID, parameter(0.1), forcing=forcing), backwards, [0.5], progress=True)
        assert isinstance(result, np.ndarray) and error(result, expected) < 1e-6


def test_four_threads_at_once():
    flow = cfd.NavierStokes2D(GRID, 0.05, forcing=cfd.RandomRing(3, 0.1))
    closed = flow.with_forcing(cfd.Closure(torch.sin))

    def work(seed):
        initial = smooth(GRID, 1, seed=seed).requires_grad_()
        result = cfd.solve(flow, initial, [0.3])
        state = flow.to_state(initial.detach())
        tangents = [Integrator(each, state).advance_tangent(state, state, 0.0, 0.02, 5)[1] for each in (flow, closed)]
        return result, *torch.autograd.grad(result.square().sum(), initial), *tangents

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(8)))
    for seed, outcomes in enumerate(together):
        assert all(map(torch.equal, outcomes, work(seed)))


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda nu: cfd.KuramotoSivashinsky(cfd.Grid((64,), 22.0), 20 * nu), torch.float32),
        (
            lambda nu: cfd.NavierStokes2D(cfd.Grid((64, 64)), nu, forcing=cfd.RandomRing(4, 0.1), beta=3.0),
            torch.float64,
        ),
        (
            lambda nu: cfd.NavierStokes3D(
                cfd.Grid((12, 12, 12)), nu, forcing=[cfd.ConstantPower(0.1), cfd.Reaction([1.0])], diffusivities=[0.1]
            ),
            torch.float64,
        ),
    ],
)
def test_the_same_bits_for_any_thread_count_and_batch(build, dtype):
    flow = build(torch.tensor([0.05, 0.06, 0.07]))
    initial = noise(3, *flow.field_shape, dtype=dtype)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = torch.stack([cfd.solve(flow.select(i, (3,)), initial[i], [0.02, 0.04]) for i in range(3)])
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            assert torch.equal(cfd.solve(flow, initial, [0.02, 0.04]), alone)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("fault", ["sys.modules['llvmlite'] = None", "torch.__file__ = '/elsewhere/torch/__init__.py'"])
def test_without_the_kernel_plain_torch_runs_with_one_notice(fault):
    script = f"""
import sys, torch
{fault}
import torch_cfd as cfd
grid = cfd.Grid((12, 12))
wave = grid.coordinates()[0].sin().expand(12, 12)
for _ in range(2):
    print(cfd.solve(cfd.NavierStokes2D(grid, 0.1), wave, [1.0]).max().item())
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert list(map(float, run.stdout.split())) == pytest.approx([math.exp(-0.1)] * 2)
    (notice,) = run.stderr.splitlines()
    assert "plain torch" in notice


def test_the_pressure_absorbs_a_compressive_force():
    initial = cfd.velocity(GRID, smooth(GRID))
    compressive = torch.stack([WAVE, torch.zeros_like(WAVE)])
    forced = cfd.NavierStokesVelocity(GRID, 0.1, forcing=cfd.Force(compressive))
    assert error(cfd.solve(forced, initial, [0.2]), cfd.solve(forced.with_forcing(None), initial, [0.2])) < 1e-14

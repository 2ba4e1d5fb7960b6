"""The solver on a second device: a GPU if there is one, and otherwise an emulated one, which also counts its costs."""

import contextlib
import importlib.util
import math
from unittest import mock

import pytest
import torch
from drawn_equation import Drawn
from helpers import error, noise, smooth

import torch_cfd as cfd
from data_gen import generate
from fno.training.checkpoint import Progress
from fno.training.loop import Loop
from fno.training.recipes import plan
from torch_cfd.backends.cuda import fused
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.storage import Dataset

pytestmark = pytest.mark.filterwarnings("ignore::torch_cfd.errors.ResolutionWarning")

if torch.cuda.is_available():
    DEVICE = torch.device("cuda")
    counts = None
    emulating = contextlib.nullcontext
else:
    from emulated_gpu import DEVICE, counts, emulating

needs_counts = pytest.mark.skipif(counts is None, reason="only the emulated device counts")
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is absent")
GRID = cfd.Grid((8, 8))
START = noise(3, 8, 8)
FIELD = noise(8, 8, seed=1)


class Damping(torch.nn.Module):
    def __init__(self, field):
        super().__init__()
        self.field = field

    def forward(self, fields):
        return -self.field.square() * fields


SOURCES = {
    "steady": lambda field: {"forcing": [field, cfd.Kolmogorov(2)]},
    "function": lambda field: {"forcing": lambda t: torch.cos(3 * t) * field},
    "ring": lambda field: {"forcing": [field, cfd.RandomRing(2, 1.0, streams=[0, 1, 2])]},
    "power": lambda field: {"forcing": cfd.ConstantPower(field[0, :3].square())},
    "smagorinsky": lambda field: {"forcing": field, "closure": cfd.closures.Smagorinsky(0.3)},
    "module": lambda field: {"closure": Damping(field)},
}


@pytest.fixture(autouse=True)
def device(request):
    """Interpreted kernels are slow, so the emulation has them only in the tests that are named for them."""
    is_plain = "unfused" in request.node.name or (counts is not None and "kernels" not in request.node.name)
    plain = mock.patch.object(fused, "_triton_works", lambda device: False)
    with emulating(), plain if is_plain else contextlib.nullcontext():
        yield


def solved(source, initial, viscosity, field, steps=3, **options):
    flow = cfd.NavierStokes2D(GRID, viscosity, **SOURCES[source](field))
    return cfd.solve(flow, initial, [0.01 * steps, 0.02 * steps], 0.01, "rk2-cn", **options)


def with_gradients(source, device, steps=3, **options):
    inputs = [
        value.to(device, copy=True).requires_grad_() for value in (START, torch.tensor(0.1, dtype=torch.float64), FIELD)
    ]
    result = solved(source, *inputs, steps, **options)
    assert result.device.type == torch.device(device).type
    return [result.detach(), *torch.autograd.grad(result.square().sum(), inputs)]


def counted(work):
    counts.clear()
    work()
    return counts.copy()


@pytest.mark.parametrize("source", SOURCES)
def test_values_and_gradients_match_the_cpu(source):
    expected = with_gradients(source, "cpu", compiled=False)
    for value, reference in zip(with_gradients(source, DEVICE), expected):
        assert error(value.cpu(), reference) < 1e-11
    assert error(solved(source, START.to(DEVICE), 0.1, FIELD.to(DEVICE)).cpu(), expected[0]) < 1e-12


KERNEL_CASES = {
    "coupled waves": (lambda: Drawn(cfd.Grid((5, 6)), 2, True, True, [[0, 1, 2], [1], []], "linear", 0.2), "euler-cn"),
    "own rates": (
        lambda: Drawn(cfd.Grid((9,)), 2, False, True, [[0, 2]], "linear", torch.tensor([0.2, 0.3])),
        "rk2-cn",
    ),
    "vorticity": (lambda: cfd.NavierStokes2D(cfd.Grid((8, 10), dealias="2/3"), 0.1, forcing=noise(8, 10)), "etdrk4"),
    "3-D": (lambda: cfd.NavierStokes3D(cfd.Grid((4, 5, 6)), 0.1), "euler-cn"),
    "leith": (lambda: cfd.NavierStokes2D(GRID, 0.1, closure=cfd.closures.Leith()), "euler-cn"),
    "timed": (lambda: cfd.Burgers(cfd.Grid((300,)), 1e-3, forcing=lambda t: t * noise(300)), "rk2-cn"),
    "power": (lambda: cfd.NavierStokes2D(GRID, 0.1, forcing=cfd.ConstantPower(0.5)), "rk2-cn"),
}


@needs_triton
@pytest.mark.parametrize(
    ("case", "dtype"), [*((case, torch.float64) for case in KERNEL_CASES), ("leith", torch.float32)]
)
def test_the_kernels_give_values_gradients_and_tangents(case, dtype):
    make, stepper = KERNEL_CASES[case]
    flow = make()

    def results(device, compiled):
        state, direction = (flow.to_state(noise(2, *flow.field_shape, seed=seed, dtype=dtype)) for seed in (1, 2))
        state = state.to(device).requires_grad_()
        direction = direction.to(device)
        integrator = Integrator(flow, state, stepper, compiled)
        end = integrator.advance(state, 0.5, 0.01, 2)[:, 0]
        (gradient,) = torch.autograd.grad(end, state, direction)
        if integrator.has_closure:
            return end, gradient
        return end, gradient, integrator.advance_tangent(state, direction, 0.5, 0.01, 1)[1]

    with mock.patch.object(fused, "_launch", wraps=fused._launch) as launch:
        found = results(DEVICE, True)
    assert launch.called
    errors = [error(value.cpu(), reference) for value, reference in zip(found, results("cpu", False))]
    assert max(errors) < 100 * torch.finfo(dtype).eps, errors


def test_unfused_steps_match_the_cpu():
    assert error(solved("ring", START.to(DEVICE), 0.1, FIELD).cpu(), solved("ring", START, 0.1, FIELD)) < 1e-12


def test_second_derivatives_match_the_cpu():
    def second(device, compiled):
        initial = START.to(device, copy=True).requires_grad_()
        result = solved("steady", initial, 0.1, FIELD, steps=1, compiled=compiled)
        (first,) = torch.autograd.grad(result.square().sum(), initial, create_graph=True)
        return torch.autograd.grad(first.square().sum(), initial)[0].cpu()

    assert error(second(DEVICE, True), second("cpu", False)) < 1e-11


@needs_counts
@pytest.mark.parametrize("source", SOURCES)
def test_more_steps_need_no_more_transfers(source):
    few, many = (counted(lambda steps=steps: with_gradients(source, DEVICE, steps)) for steps in (2, 4))
    assert many["uploads"] == few["uploads"]
    assert many["synchronisations"] == few["synchronisations"]
    assert many["captures"] == (0 if source == "module" else 2)  # a step and its adjoint; users' code is never frozen


@needs_counts
def test_a_loop_of_calls_captures_once():
    flow = cfd.NavierStokes2D(GRID, 0.1)
    initial = START.to(DEVICE)
    assert counted(lambda: [cfd.solve(flow, initial, [0.01, 0.02], 0.01) for _ in range(3)])["captures"] == 1


def test_a_repeated_call_is_one_graph_that_keeps_its_checks():
    flow = cfd.NavierStokesVelocity(GRID, 0.1, forcing=cfd.Kolmogorov(2))

    def looped(fields, calls):
        for call in range(calls):
            fields = cfd.solve(flow, fields, [0.1 * call + 0.02], 0.01, t0=0.1 * call)[:, 0]
        return fields

    initial = smooth(GRID, 3, 2)
    on_device = initial.to(DEVICE)
    for viscosity in (0.1, 0.3):
        flow.viscosity = viscosity
        assert error(looped(on_device, 4).cpu(), looped(initial, 4)) < 1e-13
    if counts is not None:
        costs = counted(lambda: looped(on_device, 5))
        assert (costs["replays"], costs["synchronisations"], costs["uploads"]) == (5, 5, 0)
    with pytest.raises(cfd.InputError, match="NaN"):
        looped(math.nan * on_device, 1)
    with pytest.raises(cfd.BlowUpError):
        looped(1e4 * on_device, 3)


@pytest.mark.parametrize("coupled", [False, True])
def test_large_tables_are_computed_on_the_device(coupled):
    flow = Drawn(cfd.Grid((200, 200)), 2, coupled, True, [], "linear", 1e-3)
    initial = noise(2, 200, 200)
    assert error(cfd.solve(flow, initial.to(DEVICE), [0.1], 0.1).cpu(), cfd.solve(flow, initial, [0.1], 0.1)) < 1e-13


@pytest.mark.parametrize("viscosity", [0.1, torch.linspace(0.05, 0.3, 8).double()])
def test_samples_with_their_own_steps_share_one_graph(viscosity):
    flow = cfd.NavierStokes2D(GRID, viscosity, forcing=FIELD)
    initial = noise(8, 8, 8) * torch.logspace(-1, 1.3, 8).double()[:, None, None]
    times = [0.1, 0.2, 0.3]
    expected = cfd.solve(flow, initial, times, tolerance=1e-5)
    if counts is not None:
        counts.clear()
    assert error(cfd.solve(flow, initial.to(DEVICE), times, tolerance=1e-5).cpu(), expected) < 1e-11
    if counts is not None:
        assert counts["captures"] == 1


@pytest.mark.parametrize(
    "forcing", [lambda bad: bad, lambda bad: lambda t: bad if t > 0.015 else torch.zeros_like(bad)]
)
def test_a_forcing_that_is_not_finite_is_named(forcing):
    flow = cfd.NavierStokes2D(GRID, 0.1, forcing=forcing((math.nan * FIELD).to(DEVICE)))
    with pytest.raises(cfd.InputError, match="the forcing holds NaN"):
        cfd.solve(flow, START.to(DEVICE), [0.03], 0.01)


FLOWS = {
    "forced": lambda: cfd.NavierStokes2D(GRID, 0.1, forcing=[cfd.Kolmogorov(2), cfd.RandomRing(2, 1.0)]),
    "closed": lambda: cfd.NavierStokes2D(GRID, 0.1, forcing=cfd.ConstantPower(1.0), closure=cfd.closures.Leith()),
    "layered": lambda: cfd.QuasiGeostrophic(GRID, [[-1.0, 1.0], [1.0, -1.0]], beta=1.0, viscosity=0.1),
}


@pytest.mark.parametrize("name", FLOWS)
def test_the_device_may_be_the_default(name):
    def run():
        flow = FLOWS[name]()
        x, y = GRID.coordinates()
        initial = cfd.initial.mcwilliams(GRID, 0).to(x.device) + torch.sin(x + y)
        result = cfd.solve(flow, initial.expand(flow.field_shape), [0.01], tolerance=1e-2)
        return result, cfd.diagnostics.energy(flow, result), cfd.diagnostics.spectrum(flow, result, "energy")[1]

    expected = run()
    with torch.device(DEVICE):
        results = run()
    assert results[0].device.type == DEVICE.type
    assert max(error(value.cpu(), reference) for value, reference in zip(results, expected)) < 1e-11


@needs_counts
def test_the_emulation_refuses_what_a_gpu_would():
    on_device = FIELD.to(DEVICE)
    with pytest.raises(RuntimeError, match="two devices"):
        on_device + FIELD
    for transfer in (on_device.sum().item, lambda: FIELD.to(DEVICE)):
        with pytest.raises(RuntimeError, match="captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            transfer()


TRAININGS = {
    "carrying": {"carry": True, "width": 4, "layers": 1, "modes": 2, "latent_grid": 6, "out_steps": 2, "unroll": 2},
    "balanced": {"model": "unet", "width": 4, "layers": 2, "loss": "mse+bsp", "rollout": 2},
}


@pytest.mark.parametrize("name", TRAININGS)
def test_a_captured_training_follows_the_cpu(name, tmp_path):
    data = generate(
        cfd.NavierStokes2D(GRID, 0.1),
        3,
        tmp_path / "data.h5",
        frames=5,
        initial=lambda grid, key: noise(8, 8, seed=key[1]),
    )
    settings = {"in_steps": 1, "epochs": 3, "windows": 2, "batch_size": 2, "held_out": 0, "validation": 0}
    settings["optimizer"] = "adamw"  # SOAP's first eigenvectors follow rounding errors
    losses = []
    for device in ("cpu", DEVICE):
        with Dataset(data) as dataset, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            loop = Loop(dataset, plan(dataset, settings | TRAININGS[name]), {}, torch.device(device))
            progress = Progress()
            captures = counts and counts["captures"]
            loop.run(progress, 3, lambda: None, lambda: None)
        losses.append([record["loss"] for record in progress.history])
    assert losses[1] == pytest.approx(losses[0], rel=2e-2)
    if counts is not None:
        assert counts["captures"] - captures == 2  # the windows, or the rollout, grow once

"""Each shortcut gives what the long way gives: reuse, short runs, blends, feedback and compiled transforms."""

import copy
import itertools
import math
import pickle
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from helpers import error, noise, smooth

import torch_cfd as cfd
from torch_cfd.backends.cpu import Run, layout, planes, staged
from torch_cfd.equations import folding
from torch_cfd.stepping import knots, repeated, steppers
from torch_cfd.stepping.integrator import Integrator

pytestmark = pytest.mark.filterwarnings("ignore::torch_cfd.errors.ResolutionWarning")

PLANE = cfd.Grid((12, 10))
FLOWS = {
    1: lambda forcing: cfd.Burgers(cfd.Grid((22,)), 0.1, forcing=forcing),
    2: lambda forcing: cfd.NavierStokes2D(PLANE, 0.1, forcing=forcing),
    3: lambda forcing: cfd.NavierStokes3D(cfd.Grid((6, 8, 6)), 0.1, forcing=forcing),
}


def step(flow, initial=None, **options):
    initial = noise(*flow.field_shape) if initial is None else initial
    return cfd.solve(flow, initial, [0.02], 0.01, "rk2-cn", **options)


@pytest.mark.parametrize("vector_bytes", [layout.NARROW_BYTES, layout.WIDE_BYTES])
@pytest.mark.parametrize(("modes", "dtype"), [((31, 24), torch.float32), ((9, 3), torch.float64)])
def test_compiled_transforms_match_torch(modes, dtype, vector_bytes):
    grid = cfd.Grid((32, 48))
    small = grid.holding(torch.empty(modes))
    values = noise(3, 32, 48).to(dtype)
    forward, inverse = (
        planes.PlaneTransform(planes.PlaneSpec(grid.shape, modes, dtype.itemsize, vector_bytes // dtype.itemsize, way))
        for way in (False, True)
    )
    spectrum = torch.complex(noise(3, *modes), noise(3, *modes, seed=1)).to(dtype.to_complex())
    allowed = 10 * torch.finfo(dtype).eps
    assert error(forward(values), small.retain(grid.to_spectral(values))) < allowed
    assert error(inverse(spectrum), grid.to_physical(spectrum)) < allowed
    assert torch.equal(forward(values)[1], forward(values[1]))


def test_compiled_transforms_have_the_derivatives_of_torch():
    grid = cfd.Grid((32, 48))
    values = noise(32, 48).float().requires_grad_()

    def derivatives(repeatable):
        result = grid.to_physical(1j * grid.to_spectral(values, repeatable) ** 2, repeatable)
        (first,) = torch.autograd.grad((result * values).sum(), values, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), values)

    assert max(map(error, derivatives(True), derivatives(False))) < 1e-5


@pytest.mark.parametrize("vector_bytes", [layout.NARROW_BYTES, layout.WIDE_BYTES])
@pytest.mark.parametrize("shape", [(250,), (16, 16)])
def test_both_vector_widths_match_plain_torch(shape, vector_bytes, monkeypatch):
    def forced_layout(modes, itemsize, points, exact):
        return layout.Layout(modes, itemsize, points, vector_bytes)

    monkeypatch.setattr("torch_cfd.backends.cpu.run.fastest_layout", forced_layout)
    flow = (cfd.Burgers if len(shape) == 1 else cfd.NavierStokes2D)(cfd.Grid(shape), 0.1)
    initial = noise(2, *shape).float()
    assert error(step(flow, initial), step(flow, initial, compiled=False)) < 1e-6


@pytest.mark.parametrize("ndim", FLOWS)
def test_stirring_in_the_kernel_matches_its_definition(ndim):
    ring = cfd.RandomRing(1.5, 2.0, correlation_time=0.015, streams=[3, 4])
    power = cfd.ConstantPower(torch.tensor([1.0, 3.0]))
    flow = FLOWS[ndim](None)
    initial = noise(2, *flow.field_shape)
    flow.forcing = [ring, power, noise(*flow.field_shape, seed=1)]

    state = flow.to_state(initial)
    unforced = Integrator(flow.with_forcing(None), state, compiled=False)
    implicit = 1 - 0.005 * unforced.linear
    for time in (0.0, 0.01, 0.02):
        rate = unforced.nonlinear(state) + flow.source(time, state)
        state = (state * (2 - implicit) + 0.01 * rate) / implicit
    result = cfd.solve(flow, initial, [0.01, 0.02, 0.03], 0.01, "euler-cn")
    assert error(result[:, -1], flow.to_field(state)) < 1e-13
    assert torch.equal(result[1], cfd.solve(flow.select(1, (2,)), initial[1], [0.01, 0.02, 0.03], 0.01, "euler-cn"))


def test_a_function_of_time_may_return_one_buffer_or_change_its_shape():
    field = noise(*PLANE.shape, seed=1)
    buffer = torch.empty_like(field)
    initial = noise(2, *PLANE.shape)
    expected = step(FLOWS[2](lambda t: t * field), initial, compiled=False)
    assert error(step(FLOWS[2](lambda t: torch.mul(t, field, out=buffer)), initial), expected) < 1e-14
    assert error(step(FLOWS[2](lambda t: t * field.expand(2 if t else 1, -1, -1)), initial), expected) < 1e-14


def test_a_subclass_with_its_own_spectrum_loses_the_shortcuts():
    def silenced(kind):
        return type("Silent", (kind,), {"spectrum": lambda self, equation, time, state: torch.zeros_like(state)})

    forcing = [silenced(cfd.RandomRing)(2, 1.0), silenced(cfd.ConstantPower)(1.0)]
    assert error(step(FLOWS[2](forcing)), step(FLOWS[2](None))) < 1e-14


CHANGES = {
    "a number": lambda flow: setattr(flow, "viscosity", 0.3),
    "a tensor through NumPy": lambda flow: flow.drag.numpy().fill(0.7),
    "a list": lambda flow: flow.mean_flow.__setitem__(0, 2.0),
    "a source's data": lambda flow: flow.forcing[0].data.mul_(2),
    "a named forcing": lambda flow: setattr(flow.forcing[1], "seed", 5),
    "a frozen one's tensor": lambda flow: flow.forcing[2].amplitude.mul_(3),
    "the forcings": lambda flow: flow.forcing.pop(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_repeated_call_notices_every_change(change):
    forcing = [noise(*PLANE.shape, seed=1), cfd.RandomRing(2, 1.0), cfd.Kolmogorov(2, torch.tensor(1.0))]
    flow = cfd.NavierStokes2D(PLANE, 0.1, torch.tensor(0.1), forcing, mean_flow=[1.0, 0.0])
    before = step(flow)
    assert torch.equal(step(flow), before)
    CHANGES[change](flow)
    after = step(flow)
    assert error(after, before) > 1e-4
    assert torch.equal(after, step(pickle.loads(pickle.dumps(flow))))


def test_a_repeated_call_notices_what_a_users_class_reads_and_new_gradients():
    outside = {"rate": 1.0}

    @dataclass(eq=False)
    class Decay(cfd.Equation):
        grid: cfd.Grid

        def linear(self):
            return -outside["rate"]

    flow = Decay(cfd.Grid((8,)))
    initial = torch.ones(8, dtype=torch.float64)
    for outside["rate"] in (1.0, 2.0, torch.tensor(2.0, requires_grad=True)):
        result = cfd.solve(flow, initial, [1.0], 0.5).mean()
        assert result.item() == pytest.approx(math.exp(-torch.as_tensor(outside["rate"]).item()))
    assert torch.autograd.grad(result, outside["rate"])[0].item() == pytest.approx(-math.exp(-2))


@pytest.mark.parametrize("size", [0.0, 1e-20, 1.0])
def test_a_short_run_has_the_bits_of_a_long_one(size):
    flow = FLOWS[2](cfd.Kolmogorov(2))
    initial = size * noise(2, 3, *PLANE.shape).float()
    long_way = cfd.solve(copy.copy(flow), initial, [0.0, 0.02], 0.01, "rk2-cn")
    assert torch.equal(step(flow, initial), long_way[:, :, 1:])


def test_a_short_run_keeps_the_checks():
    flow = FLOWS[2](None)
    with pytest.raises(cfd.BlowUpError):
        cfd.solve(flow, 1e3 * noise(*PLANE.shape), [5.0], 1.0, "rk2-cn")
    with pytest.raises(cfd.InputError, match="NaN"):
        step(flow, math.nan * noise(*PLANE.shape))
    with pytest.warns(cfd.errors.ResolutionWarning):
        step(FLOWS[2](cfd.Kolmogorov(4, 100.0)), PLANE.coordinates()[0].sin().expand(PLANE.shape))


@pytest.mark.parametrize("shape", [(8, 10), (6, 7, 8)])
def test_folded_symbols_and_tables_in_pieces_change_nothing(shape, monkeypatch):
    def solved():
        flow = cfd.NavierStokesVelocity(cfd.Grid(shape), 0.1, closure=cfd.closures.Smagorinsky(0.2))
        result = cfd.solve(flow, noise(2, *flow.field_shape), [0.02], 0.01)
        return result, sum(symbol.numel() for symbol in flow.polynomial_term().symbols.stored)

    plain, plain_size = solved()
    monkeypatch.setattr(folding, "LEAST_BYTES", 0)
    monkeypatch.setattr(steppers, "WHOLE_ELEMENTS", 16)
    folded, folded_size = solved()
    assert error(folded, plain) < 1e-15
    assert folded_size < 0.7 * plain_size


def test_a_symbol_without_a_parity_is_stored_whole(monkeypatch):
    monkeypatch.setattr(folding, "LEAST_BYTES", 0)
    kx, ky, kz = cfd.Grid((8, 8, 8)).wavenumbers()
    symbols = [kx * ky**2 + 0 * kz, (kx + 1) * ky * kz, noise(7, 7, 4)]
    kept = folding.SymbolList(symbols)
    assert all(map(torch.equal, kept, symbols))
    assert [tuple(part.shape) for part in kept.stored] == [(4, 4, 4), (7, 4, 4), (7, 7, 4)]


class Mixing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(noise(32, 1, seed=3))

    def forward(self, fields):
        return (self.weight * fields.roll(1, -1).tanh()).mT


@pytest.mark.parametrize("stepper", cfd.STEPPERS)
@pytest.mark.parametrize("more", [{}, {"beta": 1.0, "diffusivities": [0.1], "forcing": cfd.Kolmogorov(2)}])
def test_a_module_s_stages_give_what_plain_torch_does(stepper, more, monkeypatch):
    module = Mixing()
    flow = cfd.NavierStokes2D(cfd.Grid((32, 32)), torch.tensor([0.1, 0.2]).double(), closure=module, **more)
    initial = noise(2, *flow.field_shape).requires_grad_()
    march = mock.create_autospec(staged.Stages.march, side_effect=staged.Stages.march)
    monkeypatch.setattr(staged.Stages, "march", march)

    def results(compiled):
        frames = cfd.solve(flow, initial, [0.02, 0.03], 0.01, stepper, compiled=compiled)
        inputs = (initial, module.weight)
        first = torch.autograd.grad(frames.square().sum(), inputs, retain_graph=True)
        (slope,) = torch.autograd.grad(frames.square().sum(), initial, create_graph=True)
        with torch.no_grad():
            plain = cfd.solve(flow, initial, [0.02, 0.03], 0.01, stepper, compiled=compiled)
        return frames, plain, *first, *torch.autograd.grad(slope.square().sum(), inputs)

    assert max(map(error, results(True), results(False))) < 1e-12
    assert march.called


@pytest.mark.parametrize(("t0", "times"), [(0.0, [0.0, 0.2, 0.6]), (0.013, [1.77]), (0.0, [0.22, 0.44, 0.66])])
def test_chosen_steps_end_on_a_ring_s_knots(t0, times, monkeypatch):
    flow = cfd.NavierStokes2D(cfd.Grid((16, 16)), 0.1, forcing=cfd.RandomRing(3, 0.1, streams=[0, 1]))
    initial = 0.3 * smooth(flow.grid, 2)
    truth = cfd.solve(flow, initial, times, 2e-4, t0=t0)
    advance = mock.create_autospec(Integrator.advance, side_effect=Integrator.advance)
    monkeypatch.setattr(Integrator, "advance", advance)

    def error_and_steps():
        advance.reset_mock()
        return error(cfd.solve(flow, initial, times, t0=t0), truth), sum(
            call.args[4] for call in advance.call_args_list
        )

    aligned_error, aligned_steps = error_and_steps()
    monkeypatch.setattr(knots, "MOST_KNOTS", 0)
    assert aligned_error < 1e-6
    assert error_and_steps()[1] > 1.5 * aligned_steps


LOOPED = {
    "compiled transforms": lambda: cfd.NavierStokes2D(cfd.Grid((16, 32)), 0.1, forcing=cfd.ConstantPower(0.5)),
    "a projection": lambda: cfd.NavierStokesVelocity(cfd.Grid((16, 16)), torch.tensor([0.1, 0.2, 0.3])),
    "one dimension": lambda: cfd.Burgers(cfd.Grid((64,)), 0.1),
}


@pytest.mark.parametrize("name", LOOPED)
def test_a_loop_s_prepared_call_has_the_bits_and_the_checks_of_a_first_call(name, monkeypatch):
    flow = LOOPED[name]()
    prepared = mock.Mock(wraps=repeated._whole_call)
    monkeypatch.setattr(repeated, "_whole_call", prepared)
    frames = [smooth(flow.grid, 2, 3, flow.fields).view(2, 3, *flow.field_shape)]
    for _ in range(4):
        frames.append(step(flow, frames[-1].flip(0))[:, :, 0])
    assert prepared.call_count == 1
    last = frames[-1]
    assert step(flow, last.clone().requires_grad_()).requires_grad
    step(flow, last)
    with pytest.raises(cfd.InputError, match="NaN"):
        step(flow, math.nan * last)
    step(flow, last)
    flow.viscosity = 2 * flow.viscosity
    assert torch.equal(step(flow, last), step(copy.copy(flow), last))
    for before, after in itertools.pairwise(frames):
        assert torch.equal(after, step(LOOPED[name](), before.flip(0))[:, :, 0])


@pytest.mark.parametrize("dt", [0.01, None])
def test_tables_in_the_kernel_s_form_alone_change_no_value_and_no_gradient(dt, monkeypatch):
    def results():
        flow = cfd.NavierStokes2D(PLANE, torch.tensor([0.1, 0.2]), beta=1.0)
        initial = smooth(PLANE, 2)
        plain = cfd.solve(flow, initial, [0.02, 0.04], dt)
        frames = cfd.solve(flow, initial.requires_grad_(), [0.02, 0.04], dt)
        (first,) = torch.autograd.grad(frames.square().sum(), initial, create_graph=True)
        return plain, first, *torch.autograd.grad(first.square().sum(), initial)

    expected = results()
    monkeypatch.setattr("torch_cfd.stepping.integrator.LARGE_TABLE_MODES", 0)
    with mock.patch.object(Run, "packed_table", autospec=True, side_effect=Run.packed_table) as packed:
        assert all(map(torch.equal, results(), expected))
    assert packed.called


def test_a_loop_s_calls_do_not_depend_on_those_before_as_its_time_advances():
    flow = FLOWS[2](None)
    initial = 0.1 * smooth(PLANE)
    for t0 in (1000 + 0.01 * call for call in range(8)):
        times = [t0 + 0.01]
        in_loop = cfd.solve(flow, initial, times, 0.02, t0=t0)
        assert torch.equal(in_loop, cfd.solve(flow, initial, [t0, *times], 0.02, t0=t0)[1:])

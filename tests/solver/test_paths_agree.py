"""Random equations: the kernel, plain torch and finite differences give the same values and derivatives."""

from dataclasses import dataclass

import pytest
import torch
from drawn_equation import Drawn
from helpers import error, noise
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_cfd as cfd
from torch_cfd.stepping.integrator import Integrator

pytestmark = pytest.mark.filterwarnings("ignore::torch_cfd.errors.ResolutionWarning")

FORCINGS = {
    "none": lambda field: None,
    "steady": lambda field: field,
    "timed": lambda field: lambda t: torch.cos(3 * t) * field,
    "closure": lambda field: cfd.Closure(lambda u: field * u.sin()),
}


@st.composite
def problems(draw):
    """A function of the initial field, the parameter and the forcing, and values for the three."""
    ndim = draw(st.sampled_from([1, 2, 2, 3]))
    shape = [draw(st.integers(4, 6 if ndim == 3 else 13)) for _ in range(ndim)]
    grid = cfd.Grid(shape, draw(st.sampled_from([3.0, 7.0])), draw(st.sampled_from(["3/2", "2/3"])))
    monomials = draw(st.lists(st.lists(st.integers(0, 3), max_size=4), max_size=3))
    place = draw(st.sampled_from(["linear", "linear", "symbol", "coefficient"]))
    structure = (grid, draw(st.integers(1, 3)), draw(st.booleans()), draw(st.booleans()), monomials, place)
    forcing = FORCINGS[draw(st.sampled_from(sorted(FORCINGS)))]
    stepper = draw(st.sampled_from(sorted(cfd.STEPPERS)))
    batch = draw(st.integers(1, 3))
    rate = 0.2 + 0.1 * torch.arange(batch, dtype=torch.float64) if draw(st.booleans()) else torch.tensor(0.2).double()
    field_shape = Drawn(*structure, rate).field_shape

    def solved(initial, rate, field, compiled=True):
        flow = Drawn(*structure, rate, forcing(field))
        return cfd.solve(flow, initial, [0.04, 0.1], 0.03, stepper, compiled=compiled)

    return solved, (0.3 * noise(batch, *field_shape), rate, noise(*field_shape, seed=1))


@settings(max_examples=24)
@given(problems(), st.sampled_from([torch.float64, torch.float64, torch.float32]))
def test_values_and_every_gradient(problem, dtype):
    solved, exact_inputs = problem
    allowed = 1e-7 if dtype == torch.float64 else 2e-4
    inputs = [value.to(dtype, copy=True).requires_grad_() for value in exact_inputs]
    with torch.no_grad():
        assert error(solved(*inputs), solved(*exact_inputs, compiled=False)) < 100 * torch.finfo(dtype).eps
    results = [solved(*inputs, compiled=compiled) for compiled in (True, False)]
    cotangent = noise(*results[0].shape, seed=2)
    fast, plain = (torch.autograd.grad(r, inputs, cotangent.to(dtype), materialize_grads=True) for r in results)
    for index, value in enumerate(exact_inputs):
        scale = plain[index].norm() + 1e-3
        assert (fast[index] - plain[index]).norm() < allowed * scale
        step = 1e-5 * noise(*value.shape, seed=3)
        above, below = (
            solved(*exact_inputs[:index], value + sign * step, *exact_inputs[index + 1 :], compiled=False)
            for sign in (1, -1)
        )
        difference = ((above - below) * cotangent).sum() / 2
        assert abs((fast[index] * step).sum() - difference) < allowed * scale * step.norm()


@pytest.mark.parametrize("shape", [(9,), (6, 7)])
@pytest.mark.parametrize("forcing", ["timed", "closure"])
def test_tangents_of_a_coupled_cubic_equation(shape, forcing):
    source = FORCINGS[forcing](noise(2, *shape))
    flow = Drawn(cfd.Grid(shape), 2, True, True, [[0, 1, 2], [1], []], "linear", 0.2, source)
    state, direction = (flow.to_state(noise(3, 2, *shape, seed=seed)) for seed in (1, 2))
    integrator = Integrator(flow, state)
    end, tangent = integrator.advance_tangent(state, direction, 0.5, 0.02, 3)
    above, below = (integrator.advance(state + h * direction, 0.5, 0.02, 3)[:, 0] for h in (1e-6, -1e-6))
    assert error(end, (above + below) / 2) < 1e-10
    assert error(tangent, (above - below) / 2e-6) < 1e-8


def test_fields_of_unlike_size_keep_their_own_precision():
    grid = cfd.Grid((12, 12))

    @dataclass(eq=False)
    class Unlike(cfd.Equation):
        grid: cfd.Grid

        def polynomial(self):
            return cfd.PolynomialTerm.of(grid, [{0: 1}, {1: 1}], lambda u, v: [u * v, u * v], [{0: 1e9}, {1: 1e-3}])

    initial = noise(2, 12, 12) * torch.tensor([1e3, 1e-9])[:, None, None]
    single, double = (cfd.solve(Unlike(grid), field, [0.1], 0.05)[0] for field in (initial.float(), initial))
    assert max(map(error, single, double)) < 1e-6

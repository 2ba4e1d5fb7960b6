import math
from dataclasses import replace
from typing import get_args

import pytest
import torch
from helpers import error

import torch_cfd as cfd
from torch_cfd.runs.settings import StepperName

GRID = cfd.Grid((12, 12))
X, Y = GRID.coordinates()


def manufactured(viscosity, drag):
    """ω = a(t) cos x + b(t) cos 2y, for which −u·∇ω = 1.5 ab sin x sin 2y."""

    def exact(t):
        return 2 * math.cos(t) * X.cos() + (1 + math.sin(2 * t)) * torch.cos(2 * Y)

    def source(t):
        a, b = 2 * math.cos(t), 1 + math.sin(2 * t)
        along_x, along_y = -2 * math.sin(t) + (viscosity + drag) * a, 2 * math.cos(2 * t) + (4 * viscosity + drag) * b
        return along_x * X.cos() + along_y * torch.cos(2 * Y) - 1.5 * a * b * X.sin() * torch.sin(2 * Y)

    return cfd.NavierStokes2D(GRID, viscosity, drag, source), exact


def measured_order(flow, exact, stepper):
    coarse, fine = (
        error(cfd.solve(flow, exact(0.5), [1.5], dt, stepper, t0=0.5)[0], exact(1.5)) for dt in (0.02, 0.01)
    )
    return math.log2(coarse / fine)


@pytest.mark.parametrize("name", cfd.STEPPERS)
def test_declared_order(name):
    assert measured_order(*manufactured(0.2, 0.1), name) == pytest.approx(cfd.STEPPERS[name].order, abs=0.1)


def test_rk4_cn_has_order_four_without_linear_terms():
    assert measured_order(*manufactured(0.0, 0.0), "rk4-cn") == pytest.approx(4, abs=0.1)


def test_the_commands_offer_every_stepper():
    assert set(get_args(StepperName)) == set(cfd.STEPPERS)


@pytest.mark.parametrize("tolerance", [1e-4, 1e-7, 1e-10])
def test_chosen_steps_follow_the_tolerance(tolerance):
    flow, exact = manufactured(0.2, 0.1)
    assert error(cfd.solve(flow, exact(0), [2.0], tolerance=tolerance)[0], exact(2)) < 5 * tolerance


def test_chosen_steps_find_a_forcing_that_switches_on_and_off():
    flow = replace(manufactured(0.0, 0.0)[0], forcing=lambda t: (0.37 < t < 0.61) * X.cos().expand(12, 12))
    assert error(cfd.solve(flow, torch.zeros(12, 12).double(), [1.0])[0], 0.24 * X.cos().expand(12, 12)) < 1e-6


def test_single_precision_rounding_does_not_pile_up():
    initial = (X.cos() * Y.cos()).float()
    result = cfd.solve(cfd.NavierStokes2D(GRID, 0.05), initial, [1.0], 1e-4)[0]
    assert error(result, initial * math.exp(-0.1)) < 5e-6


@pytest.mark.parametrize("name", cfd.STEPPERS)
def test_declared_stability_region(name):
    stepper, damping = cfd.STEPPERS[name], torch.linspace(0, 20, 81).double()[None, None, :, None]
    advection = 1j * (stepper.stability[0] + stepper.stability[1] * damping) * torch.linspace(0, 1, 41)
    ones = torch.ones_like(advection)
    growth = stepper.tableau(-damping, 1.0, ones).march(lambda u, *_: advection * u, ones, None, 1, 1).abs()
    assert growth.max() < 1.02

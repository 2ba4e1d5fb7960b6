import math

import numpy as np
import pytest
import torch
from helpers import error, noise, smooth
from scipy.integrate import solve_ivp

import torch_cfd as cfd
from torch_cfd import diagnostics


def test_burgers_matches_cole_hopf():
    grid, viscosity = cfd.Grid((128,)), 0.1
    (x,) = grid.coordinates()

    def exact(t):
        heat = 0.9 * math.exp(-viscosity * t)
        return 2 * viscosity * heat * x.sin() / (1 + heat * x.cos())

    assert error(cfd.solve(cfd.Burgers(grid, viscosity), exact(0), [3.0], 0.005)[0], exact(3)) < 1e-9


def test_kuramoto_sivashinsky_matches_a_general_purpose_integrator():
    grid = cfd.Grid((48,), 22.0)
    initial, k = smooth(grid), 2 * math.pi / 22 * np.arange(25)

    def tendency(t, u):
        spectrum = np.fft.rfft(u)
        return np.fft.irfft((k**2 - k**4) * spectrum) - u * np.fft.irfft(1j * k * spectrum)

    truth = solve_ivp(tendency, (0, 1), initial.numpy(), "DOP853", rtol=1e-11, atol=1e-12).y[:, -1]
    assert error(cfd.solve(cfd.KuramotoSivashinsky(grid), initial, [1.0], 0.002)[0], truth) < 1e-7


def test_beltrami_flow_decays_in_place():
    grid = cfd.Grid((8, 10, 12))
    x, y, z = torch.broadcast_tensors(*grid.coordinates())
    initial = torch.stack([z.sin() + 0.5 * y.cos(), 0.8 * x.sin() + z.cos(), 0.5 * y.sin() + 0.8 * x.cos()])
    assert error(cfd.solve(cfd.NavierStokes3D(grid, 0.1), initial, [1.0])[0], initial * math.exp(-0.1)) < 1e-12


@pytest.mark.parametrize("plane", [(0, 1), (1, 2), (0, 2)])
def test_a_3d_flow_that_is_2d_carries_its_third_component_as_a_scalar(plane):
    flat = cfd.Grid((12, 12))
    fields = torch.cat([cfd.velocity(flat, smooth(flat)), smooth(flat, 1, seed=1)])
    expected = cfd.solve(cfd.NavierStokesVelocity(flat, 0.1, diffusivities=[0.1]), fields, [0.5], 0.05)[0]
    (normal,) = {0, 1, 2} - set(plane)

    def extruded(values):
        return values[np.argsort([*plane, normal]).tolist()].unsqueeze(1 + normal).expand(3, 12, 12, 12)

    result = cfd.solve(cfd.NavierStokes3D(cfd.Grid((12, 12, 12)), 0.1), extruded(fields), [0.5], 0.05)[0]
    assert error(result, extruded(expected)) < 1e-13


def test_3d_advection_conserves_energy_and_keeps_the_flow_divergence_free():
    flow = cfd.NavierStokes3D(cfd.Grid((8, 10, 12), (1.0, 2.0, 3.0)), 0.0)
    _, flux = diagnostics.flux(flow, noise(3, 8, 10, 12))
    assert flux[-1].abs() < 1e-13 * flux.abs().max()
    spectrum = flow.grid.to_spectral(cfd.solve(flow, noise(3, 8, 10, 12), [0.01], 0.002)[0])
    assert sum(k * part for k, part in zip(flow.grid.wavenumbers(), spectrum)).abs().max() < 1e-14


def test_products_must_be_quadratic():
    with pytest.raises(cfd.InputError, match="quadratic"):
        cfd.QuadraticTerm.of(cfd.Grid((8,)), [{0: 1}], lambda u: [u**3], [{0: 1}])

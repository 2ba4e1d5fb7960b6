import math

import h5py
import pytest
import torch
from helpers import SHARED, error, needs_shared, noise, smooth
from hypothesis import given
from hypothesis import strategies as st

import torch_cfd as cfd
from torch_cfd import diagnostics
from torch_cfd.stepping.integrator import Integrator, quadratic_tendency


def test_advection_has_the_right_sign_axes_and_scale():
    flow = cfd.NavierStokes2D(cfd.Grid((16, 12)), 0.0)
    x, y = flow.grid.coordinates()
    advection = flow.to_field(quadratic_tendency(flow, flow.to_state(x.cos() + torch.cos(2 * y))))
    assert error(advection, 1.5 * x.sin() * torch.sin(2 * y)) < 1e-14


@pytest.mark.parametrize("shape", [(16, 16), (33, 24)])
def test_a_force_and_its_curl_drive_the_same_flow(shape):
    grid = cfd.Grid(shape)
    y = grid.coordinates()[1].expand(shape)
    force = torch.stack([torch.sin(4 * y), 0 * y])
    for forcing in (cfd.Kolmogorov(4), -4 * torch.cos(4 * y), cfd.Force(force), cfd.Force(lambda t: force)):
        result = cfd.solve(cfd.NavierStokes2D(grid, 1e-3, 0.1, forcing), 0 * y, [1.0])[0]
        assert error(result, -3.776716438 * torch.cos(4 * y)) < 1e-9


@given(st.integers(6, 27), st.integers(6, 27), st.sampled_from(["3/2", "2/3"]), st.floats(0.5, 9))
def test_advection_conserves_energy_and_enstrophy(nx, ny, dealias, height):
    flow = cfd.NavierStokes2D(cfd.Grid((nx, ny), (2.0, height), dealias), 0.0)
    for quantity in diagnostics.QUANTITIES:
        _, flux = diagnostics.flux(flow, noise(nx, ny), quantity)
        assert flux[-1].abs() < 1e-12 * flux.abs().max() + 1e-15


def test_fields_stay_real_over_many_steps():
    flow = cfd.NavierStokes2D(cfd.Grid((16, 18)), 1e-3)
    state = flow.to_state(noise(1, 16, 18))
    final = Integrator(flow, state).advance(state, 0.0, 0.02, 200)[0, 0]
    assert error(flow.grid.mean_square(final), flow.to_field(final).square().mean()) < 1e-12


@needs_shared
@pytest.mark.parametrize("name", ["forced-turbulence", "kolmogorov"])
@pytest.mark.parametrize(
    ("stepper", "dt", "dtype", "bound"),
    [
        ("etdrk4", 2e-3, torch.float64, 1e-7),
        ("etdrk4", None, torch.float64, 1e-5),
        ("etdrk4", None, torch.float32, 1e-5),
        ("rk2-cn", None, torch.float64, 1e-5),
        ("rk4-cn", None, torch.float64, 1e-5),
    ],
)
def test_agrees_with_other_solvers(name, stepper, dt, dtype, bound):
    with h5py.File(SHARED / "reference" / f"{name}.h5") as file:
        initial, source, times, truth = (
            torch.tensor(file[key][:]) for key in ("initial", "source", "time", "vorticity")
        )
        grid = cfd.Grid(initial.shape, file.attrs["length"])
        flow = cfd.NavierStokes2D(grid, file.attrs["viscosity"], file.attrs["drag"], source)
    assert diagnostics.relative_error(cfd.solve(flow, initial.to(dtype), times, dt, stepper), truth).max() < bound


def test_rossby_wave_on_a_mean_flow_with_hyperviscosity():
    grid = cfd.Grid((12, 16), (2 * math.pi, 4 * math.pi))
    x, y = grid.coordinates()
    flow = cfd.NavierStokes2D(
        grid, 0.01, 0.02, beta=3.0, mean_flow=(0.5, -1.0), hyperviscosity=1e-4, hyperviscosity_order=3
    )
    k, m = 2, 1.5
    squared = k**2 + m**2
    frequency = 0.5 * k - m - 3.0 * k / squared
    exact = torch.cos(k * x + m * y - frequency) * math.exp(-0.01 * squared - 0.02 - 1e-4 * squared**3)
    assert error(cfd.solve(flow, torch.cos(k * x + m * y), [1.0])[0], exact) < 1e-12


def test_a_scalar_that_starts_as_the_vorticity_stays_equal_to_it():
    grid = cfd.Grid((24, 20))
    initial = smooth(grid)
    result = cfd.solve(
        cfd.NavierStokes2D(grid, 0.05, diffusivities=[0.05, 0.2]), initial.expand(3, 24, 20), [1.0], 0.02
    )[0]
    assert error(result[0], cfd.solve(cfd.NavierStokes2D(grid, 0.05), initial, [1.0], 0.02)[0]) < 1e-13
    assert error(result[1], result[0]) < 1e-13
    assert error(result[2], result[0]) > 0.1


@pytest.mark.parametrize(
    "forcing", [cfd.Kolmogorov(2), cfd.DiagonalWave(), cfd.RandomRing(3, 0.1), cfd.ConstantPower(0.1, 2.5)]
)
def test_velocity_and_vorticity_forms_agree(forcing):
    grid = cfd.Grid((24, 20), (6.0, 5.0))
    vorticity = smooth(grid)
    vorticity -= vorticity.mean()
    scalar, vector = (
        form(grid, 0.05, 0.1, forcing, beta=1.0) for form in (cfd.NavierStokes2D, cfd.NavierStokesVelocity)
    )
    velocity = cfd.solve(vector, cfd.velocity(grid, vorticity), [0.5], 0.02)
    assert error(cfd.vorticity(grid, velocity), cfd.solve(scalar, vorticity, [0.5], 0.02)) < 1e-12


def test_pressure_of_the_taylor_green_vortex():
    grid = cfd.Grid((12, 16))
    x, y = grid.coordinates()
    assert error(cfd.pressure(grid, cfd.initial.taylor_green(grid)), (torch.cos(2 * x) + torch.cos(2 * y)) / 4) < 1e-14

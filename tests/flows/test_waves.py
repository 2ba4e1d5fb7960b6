"""Each equation against its exact waves, growth rates and steady states."""

import math

import pytest
import torch
from helpers import error, smooth
from hypothesis import given
from hypothesis import strategies as st

import torch_cfd as cfd

PLANE = cfd.Grid((12, 12))
BOX = cfd.Grid((8, 8, 8))
TIME = 0.7
modes = st.integers(-3, 3)
positive_modes = st.integers(1, 3)


def phase(grid, *wavenumbers):
    return sum(k * x for k, x in zip(wavenumbers, grid.coordinates()))


def evolved(flow, field, time=TIME):
    """A plane wave does not advect itself, so long steps are exact."""
    return cfd.solve(flow, field, [time], dt=time / 4)[0]


@given(positive_modes, modes, st.floats(-3, 3), st.floats(0, 4))
def test_a_rossby_wave_with_a_deformation_radius(kx, ky, beta, inverse_radius):
    flow = cfd.QuasiGeostrophic(PLANE, [[-(inverse_radius**2)]], beta=beta)
    frequency = -beta * kx / (kx**2 + ky**2 + inverse_radius**2)
    angle = phase(PLANE, kx, ky)
    assert error(evolved(flow, 0.1 * angle.cos()), 0.1 * (angle - frequency * TIME).cos()) < 1e-12


@pytest.mark.parametrize(("kx", "ky", "beta"), [(1, 0, 0.0), (2, 1, 0.0), (3, 0, 3.0), (3, 1, 5.0)])
def test_baroclinic_instability_grows_at_phillips_rate(kx, ky, beta):
    coupling = 8.0  # f²/g′H of two equal layers, which move at ±1
    flow = cfd.QuasiGeostrophicLayers(PLANE, [0.5, 0.5], [1.0], coriolis=2.0, beta=beta, shear=[1.0, -1.0])
    squared = kx**2 + ky**2
    driving = (2 * coupling - squared) / (2 * coupling + squared)
    restraining = (beta * coupling / (squared * (squared + 2 * coupling))) ** 2
    rate = kx * math.sqrt(driving - restraining)
    wave = 1e-30 * phase(PLANE, kx, ky).cos()
    frames = cfd.solve(flow, torch.stack([wave, 0 * wave]), [15.0, 16.0], dt=1.0)
    earlier, later = cfd.diagnostics.energy(flow, frames)
    assert math.log(later / earlier) / 2 == pytest.approx(rate, rel=1e-9)


@pytest.mark.parametrize("mode", [0, 1, 4])
def test_many_layers_have_the_vertical_modes_of_a_uniform_stratification(mode):
    layers = 5
    flow = cfd.QuasiGeostrophicLayers(PLANE, [0.25] * layers, [2.0] * (layers - 1), coriolis=1.0, beta=2.0)
    shape = torch.cos(math.pi * mode * (torch.arange(layers, dtype=torch.float64) + 0.5) / layers).view(-1, 1, 1)
    total_squared = 5 + 4 * math.sin(math.pi * mode / (2 * layers)) ** 2 / (0.25 * 2.0)
    angle = phase(PLANE, 2, 1)
    assert error(evolved(flow, shape * angle.cos()), shape * (angle + 2.0 * 2 / total_squared * TIME).cos()) < 1e-12
    assert error(flow.streamfunction(shape * angle.cos()), -shape * angle.cos() / total_squared) < 1e-14


def test_depths_and_reduced_gravities_give_the_stretching():
    on_a_floor = cfd.QuasiGeostrophicLayers(PLANE, [1.0, 4.0], [0.2], coriolis=-1.0)
    assert on_a_floor.stretching.tolist() == [[-5.0, 5.0], [1.25, -1.25]]
    assert cfd.QuasiGeostrophicLayers(PLANE, [2.0], [0.5], coriolis=3.0).stretching.tolist() == [[-9.0]]
    field = smooth(PLANE, 2)
    from_matrix = cfd.diagnostics.report(cfd.QuasiGeostrophic(PLANE, on_a_floor.stretching), field)
    for quantity, amount in cfd.diagnostics.report(on_a_floor, field).items():
        assert error(from_matrix[quantity], amount) < 1e-14


@given(positive_modes, modes, st.floats(0.1, 9))
def test_an_internal_wave(kx, ky, stratification):
    flow = cfd.Boussinesq2D(PLANE, 0.02, 0.02, stratification)
    squared = kx**2 + ky**2
    frequency = math.sqrt(stratification * kx**2 / squared)

    def wave(time):
        buoyancy = 0.1 * math.exp(-0.02 * squared * time) * (phase(PLANE, kx, ky) - frequency * time).cos()
        return torch.stack([-kx / frequency * buoyancy, buoyancy])

    assert error(evolved(flow, wave(0)), wave(TIME)) < 1e-12


def test_convection_grows_at_rayleighs_rate():
    flow = cfd.Boussinesq2D(PLANE, viscosity=0.1, diffusivity=0.02, stratification=-5.0)
    rate = -5 * (0.1 + 0.02) / 2 + math.sqrt((5 * (0.1 - 0.02) / 2) ** 2 + 5.0 * 4 / 5)
    angle = phase(PLANE, 2, 1)
    mode = 0.01 * torch.stack([-2 / (rate + 5 * 0.1) * angle.sin(), angle.cos()])
    assert error(evolved(flow, mode), math.exp(rate * TIME) * mode) < 1e-12


@given(positive_modes, modes, positive_modes, st.sampled_from([(0.0, 2.0), (4.0, 0.0), (4.0, -1.5)]))
def test_inertial_and_inertia_gravity_waves(kx, ky, kz, background):
    stratification, coriolis = background
    flow = cfd.Boussinesq3D(BOX, 0.0, 0.0, stratification, coriolis=coriolis)
    horizontal = kx**2 + ky**2
    frequency = math.sqrt((stratification * horizontal + coriolis**2 * kz**2) / (horizontal + kz**2))
    turning = 1j * coriolis / frequency
    u = -kz * (kx + turning * ky) / horizontal
    v = -kz * (ky - turning * kx) / horizontal
    amplitudes = torch.tensor([u, v, 1, -1j * stratification / frequency], dtype=torch.complex128).view(4, 1, 1, 1)

    def wave(time):
        return 0.1 * (amplitudes * torch.exp(1j * (phase(BOX, kx, ky, kz) - frequency * time))).real

    assert error(evolved(flow, wave(0)), wave(TIME)) < 1e-12


def test_a_uniform_current_turns_and_a_uniform_buoyancy_moves_nothing():
    flow = cfd.Boussinesq3D(BOX, 0.1, 0.1, stratification=-1.0, coriolis=2.0)
    field = torch.tensor([1.0, 0, 0, 3], dtype=torch.float64).view(4, 1, 1, 1).expand(flow.field_shape)
    assert evolved(flow, field)[:, 0, 0, 0].tolist() == pytest.approx([math.cos(1.4), -math.sin(1.4), 0, 3], abs=1e-13)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_alfven_wave_of_any_shape_and_size_runs_along_the_mean_field(sign):
    flow = cfd.Magnetohydrodynamics2D(PLANE, 0.0, 0.0, mean_field=(2.0, -1.0))
    vorticity = smooth(PLANE)
    wave = torch.stack([vorticity, sign * vorticity])
    time_for_a_cell = 2 * math.pi / 12
    assert error(evolved(flow, wave, time_for_a_cell), wave.roll((-2 * sign, sign), (1, 2))) < 1e-12


def test_surface_buoyancy_is_carried_by_its_own_velocity():
    x, y = PLANE.coordinates()
    flow = cfd.SurfaceQuasiGeostrophic(PLANE, viscosity=0.1)
    buoyancy = x.cos() + (2 * y).cos()  # φ = cos x + cos(2y)/2, so u = sin 2y and v = −sin x
    tendency = -x.sin() * (2 * y).sin() - 0.1 * (x.cos() + 4 * (2 * y).cos())
    assert error((evolved(flow, buoyancy, 1e-6) - buoyancy) / 1e-6, tendency) < 1e-5


@pytest.mark.parametrize(
    ("flow", "ratio"), [(cfd.SurfaceQuasiGeostrophic(PLANE, 0.0), -1 / 2), (cfd.QuasiGeostrophic(PLANE, 0.0), 1)]
)
def test_a_body_force_drives_the_velocity(flow, ratio):
    vorticity = -2 * TIME * phase(PLANE, 0, 2).cos()  # of the force (sin 2y, 0)
    assert error(evolved(flow.with_forcing(cfd.Kolmogorov(2)), 0 * vorticity), ratio * vorticity) < 1e-13


def test_gray_scott_has_turings_instability_about_its_steady_state():
    feed, kill = 0.04, 0.06 - 1e-3
    grid = cfd.Grid((16,), 0.1)
    flow = cfd.GrayScott(grid, (2e-5, 0.5e-5), feed, kill)
    u = (1 - math.sqrt(1 - 4 * (feed + kill) ** 2 / feed)) / 2
    v = (feed + kill) / u
    k = 2 * math.pi / 0.1
    jacobian = [[-2e-5 * k**2 - feed - v**2, -2 * u * v], [v**2, -0.5e-5 * k**2 - feed - kill + 2 * u * v]]
    growth = torch.linalg.matrix_exp(50 * torch.tensor(jacobian, dtype=torch.float64))
    steady = torch.tensor([[u], [v]], dtype=torch.float64)
    ripple = 1e-8 * phase(grid, k).cos().expand(2, -1)
    (result,) = cfd.solve(flow, steady + ripple, [50.0], dt=0.25)
    assert error(result - steady, growth @ ripple) < 1e-5
    assert (result - steady).norm() > 2 * ripple.norm()


def test_a_soliton_keeps_its_shape():
    grid = cfd.Grid((192,), 50.0)
    (x,) = grid.coordinates()
    flow = cfd.KortewegDeVries(grid, advection=6.0)
    (arrived,) = cfd.solve(flow, 0.5 / torch.cosh((x - 23) / 2) ** 2, [4.0], tolerance=1e-8)
    assert error(arrived, 0.5 / torch.cosh((x - 27) / 2) ** 2) < 1e-7

"""Tracers and Lyapunov exponents against exact and published values."""

import math
from dataclasses import dataclass

import pytest
import torch
from helpers import error, noise, parameter, smooth
from hypothesis import given
from hypothesis import strategies as st

import torch_cfd as cfd
from torch_cfd.dynamics.interpolation import FEW_POINTS

GRID = cfd.Grid((24, 24))
COUNTS = pytest.mark.parametrize("count", [5, FEW_POINTS + 1], ids=["series", "spline"])


@given(st.lists(st.integers(-4, 4), min_size=1, max_size=3), st.sampled_from([3, FEW_POINTS + 1]))
def test_interpolation_gives_a_wave_anywhere(modes, count):
    grid = cfd.Grid((34, 35, 36)[: len(modes)], (1.0, 2.0, 3.0)[: len(modes)])
    wavenumbers = [2 * math.pi * mode / length for mode, length in zip(modes, grid.length)]

    def wave(coordinates):
        return torch.sin(0.3 + sum(k * x for k, x in zip(wavenumbers, coordinates)))

    points = 5 * noise(count, len(modes))
    values = cfd.interpolate(grid, torch.stack([wave(grid.coordinates())] * 2), points)
    assert (values - wave(points.T)).abs().max() < (1e-12 if count <= FEW_POINTS else 2e-7 * len(modes))


@COUNTS
def test_tracers_in_a_decaying_wave_that_a_stream_carries(count):
    """v = exp(−νt) cos(x − Ut) is constant but for its decay along each path."""
    flow = cfd.NavierStokes2D(GRID, 0.3, mean_flow=(2.0, 0.5))
    start = 3 * noise(count, 2)
    times = torch.tensor([0.0, 0.7, 5.0], dtype=torch.float64)[:, None]
    vorticity = -GRID.coordinates()[0].sin().expand(GRID.shape)
    paths = cfd.advect(flow, vorticity, start, times[:, 0])
    x, y = start.T
    expected = torch.stack([x + 2 * times, y + 0.5 * times + x.cos() * (1 - torch.exp(-0.3 * times)) / 0.3], -1)
    assert error(paths.positions - start, expected - start) < 1e-6
    assert error(paths.velocities[..., 1], 0.5 + x.cos() * torch.exp(-0.3 * times)) < 1e-6
    assert error(paths.fields, cfd.solve(flow, vorticity, times[:, 0])) < 1e-12


@COUNTS
def test_tracers_keep_their_vorticity_in_an_ideal_flow(count):
    grid = cfd.Grid((64, 64))
    vorticity = smooth(grid, 2)
    start = 3 * noise(count, 2)
    paths = cfd.advect(cfd.NavierStokes2D(grid, 0.0), vorticity, start, [0.6], tolerance=1e-7)
    for sample in range(2):
        carried = cfd.interpolate(grid, paths.fields[sample, 0], paths.positions[sample, 0])
        assert error(carried, cfd.interpolate(grid, vorticity[sample], start)) < 2e-6


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-4)])
def test_tracers_follow_the_streamlines_of_an_abc_flow(dtype, tolerance):
    """With two of its three waves, sin x + cos z is constant along a path, and is the speed along y."""
    grid = cfd.Grid((8, 8, 8))
    x, _, z = torch.broadcast_tensors(*grid.coordinates())
    velocity = torch.stack([z.sin(), x.sin() + z.cos(), x.cos()]).to(dtype)
    start = noise(7, 3, dtype=dtype)
    (end,) = cfd.advect(cfd.NavierStokes3D(grid, 0.0), velocity, start, [6.0], tolerance=tolerance).positions
    assert end.dtype == dtype
    assert error(end[:, 1] - start[:, 1], 6 * (start[:, 0].sin() + start[:, 2].cos())) < 5 * tolerance


def test_tracers_feel_a_force_that_varies_in_time():
    grid = cfd.Grid((4, 4))
    push = torch.stack([torch.ones(4, 4), torch.zeros(4, 4)]).double()
    flow = cfd.NavierStokesVelocity(grid, 1.0, forcing=cfd.Force(lambda t: torch.sin(5 * t) * push))
    paths = cfd.advect(flow, 0 * push, [[0.0, 0.0]], [3.0], t0=1.0)
    expected = (2 * math.cos(5) - (math.sin(15) - math.sin(5)) / 5) / 5
    assert paths.positions.flatten().tolist() == pytest.approx([expected, 0], abs=1e-6)


def test_each_layer_carries_its_own_tracers():
    flow = cfd.QuasiGeostrophic(GRID, [[-1.0, 1.0], [1.0, -1.0]], shear=[0.5, -0.25])
    wave = GRID.coordinates()[1].cos().expand(GRID.shape)
    vorticity = torch.stack([-3 * wave, 3 * wave])  # of the streamfunctions ±cos y
    for layer, speed in enumerate([0.5 + math.sin(1), -0.25 - math.sin(1)]):
        paths = cfd.advect(flow, vorticity, [[0.0, 1.0]], [2.0], layer=layer)
        assert paths.positions.flatten().tolist() == pytest.approx([2 * speed, 1.0])


@COUNTS
@pytest.mark.filterwarnings("ignore::torch_cfd.ResolutionWarning")
def test_gradients_of_paths(count):
    grid = cfd.Grid((12, 12))

    def spread(viscosity, amplitude, shift, stream):
        flow = cfd.NavierStokes2D(grid, viscosity, mean_flow=(stream, 0.0))
        paths = cfd.advect(flow, amplitude * smooth(grid), noise(count, 2) + shift, [0.2, 0.4], tolerance=1e-4)
        return paths.positions.sin().mean()

    assert torch.autograd.gradcheck(spread, tuple(map(parameter, (0.1, 1.0, 0.2, 0.3))), atol=1e-7, rtol=1e-5)


def test_the_flow_map_keeps_areas():
    flow = cfd.NavierStokes2D(GRID, 0.05)
    jacobian = torch.func.jacrev(lambda x: cfd.advect(flow, smooth(GRID), x[None], [1.0]).positions[0, 0])(noise(2))
    assert torch.det(jacobian).item() == pytest.approx(1, abs=1e-5)
    assert error(jacobian, torch.eye(2)) > 0.1


@dataclass(eq=False)
class Lorenz(cfd.Equation):
    """Lorenz's system at each point. Diffusion leaves only its uniform states."""

    grid: cfd.Grid

    def linear(self):
        diffusion = -30 * self.grid.wavenumber_squared()
        return cfd.Coupled([[diffusion - 10, 10, 0], [28, diffusion - 1, 0], [0, 0, diffusion - 8 / 3]])

    def polynomial(self):
        factors = [{0: 1}, {1: 1}, {2: 1}]
        return cfd.PolynomialTerm.of(self.grid, factors, lambda x, y, z: [x * z, x * y], [{}, {0: -1}, {1: 1}])


def test_the_exponents_of_the_lorenz_system():
    """Sprott gives 0.906, 0 and −14.572, and the dimension 2.062. The sum is the divergence."""
    result = cfd.lyapunov_spectrum(Lorenz(cfd.Grid((4,))), torch.ones(3, 4).double(), 200.0, 3, warmup=30.0)
    assert result.exponents.tolist() == pytest.approx([0.906, 0, -14.572], abs=0.06)
    assert result.exponents.sum().item() == pytest.approx(-41 / 3, abs=1e-3)
    assert result.dimension == pytest.approx(2.062, abs=0.005)


def test_the_exponents_of_kuramoto_sivashinsky():
    """Edson, Bunder, Mattner and Roberts, on a box of 22."""
    flow = cfd.KuramotoSivashinsky(cfd.Grid((32,), 22.0))
    start = smooth(flow.grid)
    result = cfd.lyapunov_spectrum(flow, start - start.mean(), 6000.0, 10, warmup=200.0, tolerance=1e-3)
    published = [0.043, 0.003, 0.002, -0.004, -0.008, -0.185, -0.253, -0.296, -0.309, -1.965]
    assert result.exponents.tolist() == pytest.approx(published, abs=0.015)
    assert result.dimension == pytest.approx(5.198, abs=0.08)
    assert 0.001 < result.uncertainty[0] < 0.01


@pytest.mark.parametrize(
    ("kind", "dtype", "expected"),
    [
        (cfd.NavierStokes2D, torch.float64, [-1.1] * 4 + [-2.1] * 2),
        (cfd.NavierStokes2D, torch.float32, [-1.1] * 4 + [-2.1] * 2),
        (cfd.NavierStokesVelocity, torch.float64, [-0.1] * 2 + [-1.1] * 4 + [-2.1]),
    ],
)
def test_at_rest_the_exponents_are_the_decay_rates_of_admissible_modes(kind, dtype, expected):
    flow = kind(cfd.Grid((8, 8)), 1.0, drag=0.1)
    result = cfd.lyapunov_spectrum(flow, torch.zeros(flow.field_shape, dtype=dtype), 40.0, len(expected))
    assert result.exponents.tolist() == pytest.approx(expected, abs=1e-4)
    assert result.dimension == 0
    vectors = result.vectors.flatten(1)
    assert error(vectors @ vectors.T / 64, torch.eye(len(expected))) < 1e-5


def test_a_closure_in_plain_torch_has_exponents_too():
    flow = cfd.Burgers(cfd.Grid((8,)), 1.0, forcing=cfd.Closure(lambda u: u - u**3))
    result = cfd.lyapunov_spectrum(flow, torch.ones(8).double(), 2.0, warmup=6.0)
    assert result.exponents.item() == pytest.approx(-2, abs=1e-3)


def test_an_unbounded_flow_is_reported():
    flow = cfd.Burgers(cfd.Grid((4,)), 1.0, forcing=cfd.Closure(torch.exp))
    with pytest.raises(cfd.BlowUpError):
        cfd.lyapunov_spectrum(flow, torch.zeros(4).double(), 8.0, tolerance=0.1)


def test_both_warn_of_an_unresolved_flow():
    flow = cfd.Burgers(cfd.Grid((16,)), 1e-3)
    wave = flow.grid.coordinates()[0].sin()
    with pytest.warns(cfd.ResolutionWarning):
        cfd.advect(flow, wave, [[1.0]], [2.0])
    with pytest.warns(cfd.ResolutionWarning):
        cfd.lyapunov_spectrum(flow, wave, 2.0)


FLOW = cfd.NavierStokes2D(cfd.Grid((4, 4)), 0.1)
FIELD = smooth(FLOW.grid)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cfd.advect(FLOW, FIELD, noise(5, 3), [1.0]), "point, 2"),
        (lambda: cfd.advect(FLOW, FIELD, noise(3, 5, 2), [1.0]), "batch"),
        (lambda: cfd.advect(FLOW, FIELD, [[math.nan, 0]], [1.0]), "NaN"),
        (lambda: cfd.advect(FLOW, FIELD, noise(5, 2), [1.0], layer=1), "layer"),
        (lambda: cfd.advect(Lorenz(cfd.Grid((4,))), noise(3, 4), noise(5, 1), [1.0]), "no velocity"),
        (lambda: cfd.lyapunov_spectrum(FLOW, FIELD, 1.0, 9), "8 unknowns"),
        (lambda: cfd.lyapunov_spectrum(FLOW, FIELD[None], 1.0), "one finite sample"),
        (lambda: cfd.lyapunov_spectrum(FLOW, FIELD, 0.0), "duration"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(cfd.InputError, match=message):
        call()

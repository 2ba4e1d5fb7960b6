"""Volume penalisation against exact solutions and balances."""

import math

import pytest
import torch
from helpers import error, parameter, smooth
from hypothesis import given
from hypothesis import strategies as st

import torch_cfd as cfd
from torch_cfd.forcings.obstacles.masks import BALANCED_EDGE, wall_offset
from torch_cfd.shapes import Airfoil, Circle, Polygon, Slab
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.stability import Stability

pytestmark = pytest.mark.filterwarnings("ignore::torch_cfd.ResolutionWarning")

BOX = cfd.Grid((24, 16), (6.0, 4.0))
SPONGE = cfd.Sponge(Slab(0, 5.0, 6.0), 3.0, edge=0.3)


def at_rest(flow):
    return torch.zeros(flow.field_shape, dtype=torch.float64)


def stream(body, kind=cfd.NavierStokes2D, **more):
    return kind(BOX, 0.05, mean_flow=(1.0, 0.0), forcing=[body, SPONGE], **more)


def disc(radius=0.6, permeability=0.1):
    return cfd.Obstacle(Circle((2.0, 2.1), radius), permeability)


def poiseuille_error(points, as_array=False):
    """A unit force drives a unit viscosity through the gap 0 < y < 1."""
    grid = cfd.Grid((4, points), (1.0, 2.0))
    half_cell = 1 / points
    y = grid.coordinates()[1].expand(grid.shape) + half_cell
    region = y > 1 if as_array else Slab(1, 1 - half_cell, 2 - half_cell)
    wall = cfd.Obstacle.fitted(region, grid, viscosity=1.0, speed=0.125)
    push = cfd.Force(torch.stack([torch.ones_like(y), torch.zeros_like(y)]))
    flow = cfd.NavierStokesVelocity(grid, 1.0, forcing=[wall, push])
    (steady,) = cfd.solve(flow, at_rest(flow), [1.6], tolerance=1e-3)
    assert wall.force(flow, steady).tolist() == pytest.approx([2.0, 0.0], abs=1e-5)  # it bears the whole push
    inner = (y > 0.24) & (y < 0.76)
    return (steady[0] - y * (1 - y) / 2)[inner].abs().max().item() / 0.125


@pytest.mark.parametrize("as_array", [False, True])
def test_poiseuille_flow_converges_at_second_order(as_array):
    coarse, fine = (poiseuille_error(points, as_array) for points in (64, 128))
    assert fine < 0.004
    assert coarse / fine == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(("shape", "tightening"), [((4, 128), 1), ((4, 128), 4), ((4, 128, 4), 1)])
def test_couette_flow_and_its_wall_stress(shape, tightening):
    """Two walls leave two gaps of width 1. The inset keeps them in place at any permeability."""
    grid = cfd.Grid(shape, (1.0, 4.0, 1.0)[: len(shape)])
    edge = 0.03
    permeability = (edge / BALANCED_EDGE) ** 2 / tightening
    numbers = {"permeability": permeability, "edge": edge, "inset": wall_offset(edge, 1.0, permeability)}
    still = cfd.Obstacle(Slab(1, -1.0, 0.0), **numbers)
    sliding = cfd.Obstacle(Slab(1, 1.0, 2.0), velocity=(1.0, 0.0, 0.0)[: len(shape)], **numbers)
    flow = cfd.NavierStokesVelocity(grid, 1.0, forcing=[still, sliding])
    (steady,) = cfd.solve(flow, at_rest(flow), [1.2], tolerance=1e-3)
    y = grid.coordinates()[1].expand(grid.shape)
    assert (steady[0] - y)[(y > 0.15) & (y < 0.85)].abs().max() < 2e-4
    assert still.force(flow, steady)[0].item() == pytest.approx(2.0, rel=1e-3)
    assert sliding.force(flow, steady)[0].item() == pytest.approx(-2.0, rel=1e-3)


def test_the_wall_offset_has_its_published_limits():
    assert wall_offset(BALANCED_EDGE, 1.0, 1.0) == pytest.approx(0, abs=1e-5)
    assert wall_offset(1e-3, 0.5, 2.0) == pytest.approx(-1, abs=1e-3)  # a sharp mask slips by √(viscosity × η)


def sphere_drag(points):
    """The force over 6πνaU on each sphere of radius ¼ in a cubic array of spacing 1."""
    grid = cfd.Grid((points,) * 3, 1.0)
    sphere = cfd.Obstacle.fitted(Circle((0.5, 0.5, 0.5), 0.25), grid, viscosity=1.0, speed=1e-3)
    push = torch.zeros(3, *grid.shape)
    push[0] = 0.01
    flow = cfd.NavierStokes3D(grid, 1.0, forcing=[sphere, cfd.Force(push)])
    (steady,) = cfd.solve(flow, at_rest(flow).float(), [0.5], tolerance=1e-2)
    return (sphere.force(flow, steady)[0] / (6 * math.pi * 0.25 * steady[0].mean())).item()


def test_stokes_drag_of_a_cubic_array_of_spheres():
    """Against Hasimoto's series, as Sangani and Acrivos extend it."""
    share = 4 / 3 * math.pi * 0.25**3
    published = 1 / (1 - 1.7601 * share ** (1 / 3) + share - 1.5593 * share**2 + 3.9799 * share ** (8 / 3))
    coarse, fine = (abs(sphere_drag(points) / published - 1) for points in (16, 32))
    assert fine < 0.05
    assert fine < coarse / 3


def test_the_fluid_loses_the_momentum_that_the_body_and_the_sponge_take():
    body = disc()
    flow = stream(body, cfd.NavierStokesVelocity)
    times = torch.linspace(0, 0.5, 101, dtype=torch.float64)
    frames = cfd.solve(flow, smooth(BOX, 2), times, tolerance=1e-9)
    forces = body.force(flow, frames) + SPONGE.force(flow, frames)
    impulse = 0.005 / 3 * (forces[:-2:2] + 4 * forces[1::2] + forces[2::2]).sum(0)
    momentum = math.prod(BOX.length) * frames.mean((2, 3))
    assert error(momentum[0] - momentum[-1], impulse) < 1e-6
    report = cfd.diagnostics.report(flow, frames)
    assert torch.equal(torch.stack([report["drag"], report["lift"]], 1), body.force(flow, frames))


def test_a_sponge_damps_what_crosses_it_by_its_strength():
    grid = cfd.Grid((128, 4), (8.0, 1.0))
    flow = cfd.NavierStokesVelocity(grid, 0.0, mean_flow=(2.0, 0.0), forcing=cfd.Sponge(Slab(0, 3, 5), 3.0, edge=0.2))
    x = grid.coordinates()[0].expand(grid.shape)
    jet = torch.stack([0 * x, torch.exp(-16 * (x - 1.5) ** 2)])
    assert error(cfd.solve(flow, jet, [4.0], tolerance=1e-8)[0], math.exp(-3.0) * jet) < 1e-6


@given(st.lists(st.booleans(), min_size=64, max_size=64), st.integers(0, 9))
def test_no_mask_feeds_energy_into_the_flow(cells, seed):
    mask = torch.tensor(cells).view(8, 8).repeat_interleave(6, 0).repeat_interleave(4, 1)
    body = cfd.Obstacle(mask, 0.1)
    assert body.mask(BOX).min() > -0.01
    assert body.mask(BOX).mean().item() == pytest.approx(mask.double().mean().item())
    flow = cfd.NavierStokes2D(BOX, 0.0, forcing=body)
    assert cfd.diagnostics.budget(flow, smooth(BOX, seed=seed))["injection"] <= 0


@pytest.mark.parametrize(
    "flow",
    [
        stream(disc(), diffusivities=[0.1]),
        stream(disc(), cfd.NavierStokesVelocity, closure=cfd.closures.Smagorinsky(0.2)),
        stream(disc()).with_parameters(viscosity=torch.tensor([0.02, 0.2])),
        cfd.Boussinesq2D(BOX, 0.05, 0.05, 1.0, forcing=[disc(), lambda t: t * smooth(BOX, 2)]),
    ],
    ids=["scalar", "closure", "batch", "coupled"],
)
def test_the_kernel_agrees_with_plain_torch(flow):
    start = smooth(BOX, 2, *flow.field_shape[:-2])
    fast, plain = (cfd.solve(flow, start, [0.1, 0.2], dt=0.05, compiled=choice) for choice in (True, False))
    assert error(fast, plain) < 1e-12
    assert error(fast, cfd.solve(flow.with_forcing(None), start, [0.1, 0.2], dt=0.05)) > 0.1


def test_the_penalty_is_not_evaluated_outside_the_kernel(monkeypatch):
    monkeypatch.setattr(cfd.Obstacle, "spectrum", None)
    assert cfd.solve(stream(disc()), smooth(BOX), [0.2]).isfinite().all()


def test_tangents_match_differences():
    flow = stream(disc())
    state, direction = (flow.to_state(smooth(BOX, 1, seed=seed)) for seed in (0, 1))
    integrator = Integrator(flow, state)
    above, below = (integrator.advance(state + step * direction, 0.0, 0.05, 4)[:, 0] for step in (1e-5, -1e-5))
    assert error(integrator.advance_tangent(state, direction, 0.0, 0.05, 4)[1], (above - below) / 2e-5) < 1e-8


@pytest.mark.parametrize("stepper", cfd.STEPPERS)
def test_chosen_steps_respect_the_stiffness(stepper):
    """In a porous box, the flow decays at the rate 1/permeability, far faster than it moves."""
    flow = cfd.NavierStokes2D(BOX, 0.0, forcing=cfd.Obstacle(torch.ones(BOX.shape), 1e-3))
    state = flow.to_state(1e-3 * cfd.initial.mcwilliams(BOX, key=0)[None])
    integrator = Integrator(flow, state, stepper)
    (step,) = Stability(integrator).largest_step(state)
    assert 1e-4 < step < 4e-3
    assert integrator.advance(state, 0.0, step, 50).abs().max() < 0.01 * state.abs().max()


@pytest.mark.parametrize(
    ("make", "values"),
    [
        (lambda x, radius, eta: cfd.Obstacle(Circle((x, 2.1), radius), eta), (2.03, 0.6, 0.1)),
        (lambda a, t, c: cfd.Obstacle(Airfoil((1.0, 2.1), 2.5, a, t, c), 0.1), (8.0, 0.3, 0.04)),
        (lambda x, y: cfd.Obstacle(Polygon([(1.0, 1.1), (x, y), (1.2, 2.9)]), 0.1), (2.9, 2.05)),
        (lambda end, u: cfd.Obstacle(Slab(1, -0.4, end), 0.1, velocity=(u, 0.0)), (0.53, 0.3)),
        (lambda height: cfd.Obstacle(height * torch.sigmoid(3 * smooth(BOX)), 0.1), (0.7,)),
    ],
    ids=["circle", "airfoil", "polygon", "slab", "array"],
)
def test_gradients_of_the_force_reach_the_shape(make, values):
    def force(*numbers):
        body = make(*numbers)
        flow = stream(body)
        return body.force(flow, cfd.solve(flow, at_rest(flow), [0.5], dt=0.05))

    assert torch.autograd.gradcheck(force, tuple(map(parameter, values)), atol=1e-6, rtol=1e-4)


def test_a_shape_that_is_changed_in_place_is_read_again():
    radius = torch.tensor(0.5)
    body = disc(radius)
    before = body.mask(BOX).sum()
    radius *= 2
    assert body.mask(BOX).sum() > 3 * before


@pytest.mark.parametrize(
    ("shape", "area"),
    [
        (Circle((0.1, 1.9), 0.5), math.pi / 4),
        (Slab(1, -0.2, 0.3), 1.0),
        (Polygon([(1.5, 0.5), (2.5, 0.5), (2.5, 1.0), (2.0, 1.0), (2.0, 1.5), (1.5, 1.5)]), 0.75),
        (Airfoil((0.3, 1.0), 1.5, angle=6.0), 0.680883 * 0.12 * 1.5**2),
    ],
)
def test_areas_also_across_the_periodic_sides(shape, area):
    assert 4 * cfd.Obstacle(shape, 1.0).mask(cfd.Grid((256, 256), 2.0)).mean().item() == pytest.approx(area, rel=3e-3)


def test_an_airfoil_has_its_thickness_and_lifts_at_a_positive_angle():
    x, y = Airfoil((0.0, 0.0)).outline().T
    assert (y.max().item(), x[y.argmax()].item()) == pytest.approx((0.06, 0.3), rel=0.04)
    wing = cfd.Obstacle(Airfoil((1.0, 2.3), 2.5, angle=15.0), 0.05)
    flow = stream(wing)
    drag, lift = wing.force(flow, cfd.solve(flow, at_rest(flow), [3.0])[0])
    assert drag > 0 and lift > 0


def test_another_grid_solves_for_the_same_body():
    body = cfd.Obstacle(Circle((2.0, 2.1), 0.6), 0.1, edge=0.25)
    fine = BOX.resized((48, 32))
    direct = cfd.NavierStokes2D(fine, 0.05, mean_flow=(1.0, 0.0), forcing=[body, SPONGE])
    moved = stream(body).on(fine)
    assert torch.equal(cfd.solve(moved, at_rest(direct), [0.5]), cfd.solve(direct, at_rest(direct), [0.5]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: disc(permeability=0.0), "permeability must be positive"),
        (lambda: disc(radius=math.nan), "NaN"),
        (lambda: disc(radius=2.5), "spans 5 along y"),
        (lambda: disc(radius=torch.ones(2)), "all samples share"),
        (lambda: cfd.Obstacle("circle", 0.1), "one of `shapes`"),
        (lambda: cfd.Obstacle(Circle((1.0, 1.0, 1.0), 0.5), 0.1), "3 coordinates"),
        (lambda: cfd.Obstacle(Slab(2, 0.0, 1.0), 0.1), "axis of a slab"),
        (lambda: cfd.Obstacle(Slab(1, 1.0, 0.0), 0.1), "width"),
        (lambda: cfd.Obstacle(Slab(1, 0.0, 1.0), 0.1, velocity=(1.0,)), "2 components"),
        (lambda: cfd.Obstacle(Polygon([(0, 0), (1, 1)]), 0.1), "three or more"),
        (lambda: cfd.Obstacle(255 * torch.ones(8, 8), 0.1), "between 0 and 1"),
        (lambda: cfd.Obstacle(torch.ones(8), 0.1), "2 axes"),
        (lambda: cfd.Obstacle(torch.ones(8, 8), 0.1, inset=0.1), "no surface"),
    ],
)
def test_bad_obstacles_are_refused(make, message):
    with pytest.raises(cfd.InputError, match=message):
        cfd.solve(stream(make()), smooth(BOX), [0.1])

"""What holds for each of the flows: invariants, budgets, symmetries, gradients and checks of its parameters."""

import math

import numpy as np
import pytest
import torch
from helpers import error, noise, smooth
from hypothesis import given
from hypothesis import strategies as st

import torch_cfd as cfd
from torch_cfd import diagnostics

pytestmark = pytest.mark.filterwarnings("ignore::torch_cfd.errors.ResolutionWarning")

LINE = cfd.Grid((12,))
PLANE = cfd.Grid((12, 12))
BOX = cfd.Grid((8, 8, 8))
TWO_LAYERS = [[-4.0, 4.0], [1.0, -1.0]]
HYPER = {"hyperviscosity": 1e-4}

IDEAL = {
    "one layer": (cfd.QuasiGeostrophic(PLANE, -2.0, beta=1.0), {"energy", "enstrophy"}),
    "two layers": (cfd.QuasiGeostrophic(PLANE, TWO_LAYERS, beta=1.0), {"energy", "enstrophy"}),
    "floating layers": (cfd.QuasiGeostrophicLayers(PLANE, [1, 3], [0.5, 2], 1.0), {"energy", "enstrophy"}),
    "five layers": (
        cfd.QuasiGeostrophicLayers(PLANE, [1, 2, 3, 4, 5], [1, 3, 2, 1], 2.0, 1.0),
        {"energy", "enstrophy"},
    ),
    "surface": (cfd.SurfaceQuasiGeostrophic(PLANE, 0.0), {"energy", "hamiltonian"}),
    "unstratified": (cfd.Boussinesq2D(PLANE, 0.0, 0.0), {"buoyancy_variance"}),
    "stratified": (cfd.Boussinesq2D(PLANE, 0.0, 0.0, 2.0), {"energy"}),
    "stratified in 3-D": (cfd.Boussinesq3D(BOX, 0.0, 0.0, 2.0), {"energy"}),
    "rotating": (cfd.Boussinesq3D(BOX, 0.0, 0.0, 2.0, coriolis=1.5), {"energy"}),
    "magnetic": (cfd.Magnetohydrodynamics2D(PLANE, 0.0, 0.0), {"energy", "cross_helicity", "potential_variance"}),
    **{
        f"mean field {field}": (cfd.Magnetohydrodynamics2D(PLANE, 0, 0, mean_field=field), {"energy", "cross_helicity"})
        for field in ((1, 0), (0, 1), (1, 2))
    },
    "reaction": (cfd.GrayScott(PLANE, (0.0, 0.0), 0.0, 0.0), {"mass"}),
    "dispersive": (cfd.KortewegDeVries(LINE, 0.05, advection=2.0), {"mass", "energy", "hamiltonian"}),
}
REAL = {
    "quasi-geostrophic": cfd.QuasiGeostrophic(PLANE, TWO_LAYERS, 1.0, [0.5, 0.0], 0.2, 0.01, **HYPER),
    "layers": cfd.QuasiGeostrophicLayers(PLANE, [1.0, 3.0], [0.5], 1.5, 1.0, [0.5, 0.1], 0.2, 0.01, **HYPER),
    "surface": cfd.SurfaceQuasiGeostrophic(PLANE, 0.01, drag=0.1, **HYPER),
    "boussinesq": cfd.Boussinesq2D(PLANE, 0.01, 0.02, -1.0, drag=0.1, **HYPER),
    "boussinesq-3d": cfd.Boussinesq3D(BOX, 0.01, 0.02, 2.0, coriolis=1.5, drag=0.1, **HYPER),
    "magnetohydrodynamics": cfd.Magnetohydrodynamics2D(PLANE, 0.01, 0.02, mean_field=(0.5, 0.0), drag=0.1, **HYPER),
    "gray-scott": cfd.GrayScott(PLANE, (0.02, 0.01), 0.04, 0.06),
    "korteweg-de-vries": cfd.KortewegDeVries(LINE, 0.05, 0.01, advection=2.0),
}


def admissible(flow, field):
    return flow.to_field(flow.to_state(field.reshape(flow.field_shape)))


def start(flow):
    return admissible(flow, 0.5 * smooth(flow.grid, flow.fields))


def final(flow, field):
    return cfd.solve(flow, field, [0.1], dt=0.05).squeeze(-len(flow.field_shape) - 1)


def tensors(flow):
    names = [name for name in flow.parameters if name not in ("hyperviscosity_order", "closure")]
    return {name: torch.tensor(flow.parameters[name], dtype=torch.float64) for name in names}


@pytest.mark.parametrize("name", IDEAL)
def test_invariants_are_conserved_to_round_off(name):
    flow, invariants = IDEAL[name]
    assert {name for name, quantity in flow.quantities().items() if quantity.conserved} == invariants
    field = admissible(flow, 0.3 * noise(flow.fields, *flow.grid.shape))  # white noise would show any aliasing
    frames = cfd.solve(flow, field, [0.0, 0.25], dt=2.5e-4)
    assert error(*frames) > 0.01
    for quantity, (before, after) in diagnostics.report(flow, frames).items():
        assert (abs(after / before - 1) < 1e-11) == (quantity in invariants), quantity


@pytest.mark.parametrize("name", REAL)
def test_every_budget_closes(name):
    flow = REAL[name].with_forcing(0.1 * start(REAL[name]).flip(-1))
    frames = cfd.solve(flow, start(flow), [0.0, 1e-4, 2e-4], dt=1e-4)
    for quantity, (before, _, after) in diagnostics.report(flow, frames).items():
        terms = diagnostics.budget(flow, frames[1], quantity=quantity)
        rate = terms["injection"] - terms["dissipation"] + terms["transfer"]
        assert rate.item() == pytest.approx((after - before).item() / 2e-4, rel=1e-6, abs=1e-11), quantity
    for quantity in flow.spectral_quantities:
        _, shells = diagnostics.spectrum(flow, frames, quantity)
        assert error(shells.sum(-1), diagnostics.amount(flow, frames, quantity)) < 1e-13


def test_a_background_state_injects_and_only_damping_dissipates():
    field = smooth(PLANE, 2)
    vorticity, buoyancy = field
    terms = diagnostics.budget(cfd.Boussinesq2D(PLANE, 0.1, 0.2, -1.0), field, quantity="kinetic_energy")
    assert terms["injection"] == pytest.approx((cfd.velocity(PLANE, vorticity)[1] * buoyancy).mean())
    assert terms["dissipation"] == pytest.approx(0.1 * vorticity.var(correction=0))

    flow = cfd.QuasiGeostrophic(PLANE, TWO_LAYERS, 1.0, [0.5, 0.0], bottom_drag=0.3)
    upper, lower = flow.streamfunction(field)
    kx, ky = PLANE.wavenumbers()
    lower_v = PLANE.to_physical(1j * kx * PLANE.to_spectral(lower))
    terms = diagnostics.budget(flow, field)
    assert terms["injection"] == pytest.approx(0.2 * 4.0 * 0.5 * (upper * lower_v).mean())  # the heat flux
    assert terms["dissipation"] == pytest.approx(0.8 * 0.3 * PLANE.mean_square(PLANE.to_spectral(lower), kx**2 + ky**2))

    terms = diagnostics.budget(REAL["gray-scott"], field, quantity="mass")
    assert (terms["injection"], terms["transfer"]) == pytest.approx((0.04, 0.0))


@pytest.mark.parametrize("flow", [*REAL.values(), *(flow for flow, _ in IDEAL.values())])
def test_declared_symmetries_map_solutions_to_solutions(flow):
    channels = start(flow).reshape(flow.fields, *flow.grid.shape)
    group = flow.symmetry_group()
    images = torch.stack([symmetry(channels) for symmetry in group])
    results = final(flow, images.reshape(-1, *flow.field_shape)).reshape(images.shape)
    assert error(results, torch.stack([symmetry(results[0]) for symmetry in group])) < 1e-13


@pytest.mark.parametrize("name", REAL)
def test_gradients_reach_every_parameter(name):
    flow = REAL[name]
    values = {name: value.requires_grad_() for name, value in tensors(flow).items()}

    def loss(**changes):
        changed = flow.with_parameters(**changes)
        result = final(changed, start(flow))
        return (result * noise(*result.shape)).sum() + diagnostics.energy(changed, result)

    loss(**values).backward()
    for name, value in values.items():
        direction = 1e-7 * noise(*value.shape, seed=1)
        with torch.no_grad():
            difference = (loss(**{name: value + direction}) - loss(**{name: value - direction})) / 2
        assert error((value.grad * direction).sum(), difference) < 1e-4, name


@pytest.mark.parametrize("name", REAL)
def test_each_sample_may_have_its_own_parameters(name):
    flow = REAL[name]
    pairs = {name: torch.stack([value, 1.25 * value], -1) for name, value in tensors(flow).items()}
    batch = flow.with_parameters(**pairs)
    results = cfd.solve(batch, start(flow).expand(2, *flow.field_shape), [0.1])[:, 0]
    for sample, single in enumerate([flow, batch.select(1, (2,))]):
        assert error(results[sample], cfd.solve(single, start(flow), [0.1])[0]) < 1e-6
        for quantity, amounts in diagnostics.report(batch, results).items():
            assert amounts[sample] == pytest.approx(diagnostics.amount(single, results[sample], quantity))
    assert error(*results) > 1e-4


@pytest.mark.parametrize("flow", [*REAL.values(), cfd.Burgers(LINE, 0.01)])
def test_a_closure_acts_as_the_same_forcing_does(flow):
    damping = cfd.closures.SpectralViscosity(0.3, onset=0.1)
    closed = final(flow.with_parameters(closure=damping), start(flow))
    assert error(closed, final(flow.with_forcing(damping), start(flow))) < 1e-3 * error(
        closed, final(flow, start(flow))
    )
    assert len(flow.with_parameters(closure=torch.relu).symmetry_group()) == 1


def test_a_changed_stretching_takes_effect():
    stretching = torch.tensor(TWO_LAYERS)
    flow = cfd.QuasiGeostrophic(PLANE, stretching)
    final(flow, start(flow))
    stretching *= 2
    assert torch.equal(final(flow, start(flow)), final(cfd.QuasiGeostrophic(PLANE, stretching.tolist()), start(flow)))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("quasi-geostrophic", {"stretching": [[4.0, -4.0], [-1.0, 1.0]]}, "Check its sign"),
        ("quasi-geostrophic", {"stretching": [[-1.0, 1.0]]}, "each row of stretching"),
        ("quasi-geostrophic", {"stretching": np.array([-1.0, 1.0])}, "each row of stretching"),
        ("quasi-geostrophic", {"stretching": []}, "has none"),
        ("quasi-geostrophic", {"stretching": [[math.nan, 0], [0, 0]]}, "finite"),
        ("quasi-geostrophic", {"shear": [1.0]}, "shear must be a list of 2"),
        ("quasi-geostrophic", {"bottom_drag": -1}, "not negative"),
        ("layers", {"depths": [1.0, 0.0]}, "above 0"),
        ("layers", {"reduced_gravities": []}, "one for each interface"),
        ("surface", {"hyperviscosity_order": 0}, "whole number"),
        ("boussinesq", {"diffusivity": -1}, "not negative"),
        ("boussinesq-3d", {"coriolis": math.inf}, "finite"),
        ("magnetohydrodynamics", {"mean_field": 1.0}, "list of 2"),
        ("gray-scott", {"diffusivities": (1, 2, 3)}, "list of 2"),
        ("korteweg-de-vries", {"advection": math.nan}, "finite"),
    ],
)
def test_bad_parameters_are_refused(name, changes, cause):
    with pytest.raises(cfd.InputError, match=cause):
        REAL[name].with_parameters(**changes)


@given(
    st.sampled_from([cfd.Grid((32,)), cfd.Grid((24, 17), (7.0, 3.0)), cfd.Grid((16, 16, 16), 1.0, "2/3")]),
    st.floats(-12, 4),
    st.integers(0, 9),
)
def test_a_power_law_has_its_slope_in_every_shell_of_its_band(grid, slope, key):
    unit = 2 * math.pi / max(grid.length)
    velocity = cfd.initial.power_law(grid, key, slope, lowest=2 * unit, highest=5 * unit, rms=3.0)
    flow = cfd.NavierStokesVelocity(grid, 0.0) if grid.ndim > 1 else cfd.Burgers(grid, 0.0)
    wavenumbers, shells = diagnostics.spectrum(flow, admissible(flow, velocity))
    law = wavenumbers[2:6] ** slope
    assert shells[2:6].tolist() == pytest.approx((4.5 * law / law.sum()).tolist(), rel=1e-9)
    assert shells.sum() == pytest.approx(4.5)


def test_a_power_law_keeps_its_large_scales_on_a_finer_grid():
    coarse, fine = (cfd.initial.power_law(grid, 0, highest=5, fields=2) for grid in (PLANE, cfd.Grid((30, 30))))
    assert error(PLANE.resample(fine), coarse) < 1e-14
    with pytest.raises(cfd.InputError, match="a shell from 9"):
        cfd.initial.power_law(PLANE, 0, lowest=9)

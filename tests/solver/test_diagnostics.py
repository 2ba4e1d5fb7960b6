import math

import pytest
import torch
from helpers import error, noise, smooth
from scipy.integrate import simpson

import torch_cfd as cfd
from torch_cfd import diagnostics

PLANE, BOX = cfd.Grid((24, 24)), cfd.Grid((12, 12, 12))


def test_shells_follow_the_euclidean_norm():
    x, y = PLANE.coordinates()
    flow, field = cfd.NavierStokes2D(PLANE, 0.0), torch.cos(3 * x + 4 * y) - torch.cos(4 * x + 3 * y)
    for quantity, total in (("enstrophy", 0.5), ("energy", 0.02)):
        wavenumbers, spectrum = diagnostics.spectrum(flow, field, quantity)
        assert (wavenumbers[5].item(), spectrum[5].item(), spectrum.sum().item()) == pytest.approx((5, total, total))


@pytest.mark.parametrize("shape", [(15, 15), (16, 16), (16, 24)])
def test_shells_count_every_mode_once(shape):
    field = noise(2, *shape)
    _, spectrum = diagnostics.spectrum(cfd.NavierStokes2D(cfd.Grid(shape), 0.0), field, "enstrophy")
    assert error(spectrum.sum(-1), field.square().mean((1, 2)) / 2) < 1e-14


@pytest.mark.parametrize("quantity", diagnostics.QUANTITIES)
@pytest.mark.parametrize(
    "flow",
    [
        cfd.NavierStokes2D(PLANE, 0.05, 0.1, cfd.Kolmogorov(2), hyperviscosity=1e-4, beta=2.0),
        cfd.NavierStokes2D(PLANE, 0.05, forcing=cfd.RandomRing(4, 0.5, 0.1)),
        cfd.NavierStokes3D(BOX, 0.2, forcing=[cfd.ConstantPower(0.3), cfd.Reaction([1.0])], diffusivities=[0.2]),
        cfd.NavierStokes3D(BOX, 0.2, forcing=cfd.RandomRing(2, 0.5, 0.1)),
        cfd.KuramotoSivashinsky(cfd.Grid((48,), 22.0)),
        cfd.Burgers(cfd.Grid((48,)), 0.1, forcing=cfd.RandomRing(3, 0.5, 0.1)),
    ],
)
def test_budgets_close(flow, quantity):
    times = torch.linspace(0, 0.2, 81, dtype=torch.float64)
    frames = cfd.solve(flow, smooth(flow.grid, *flow.field_shape[: -flow.grid.ndim]), times, 1.0)
    terms = [diagnostics.budget(flow, frame, time, quantity) for frame, time in zip(frames, times.tolist())]
    rates = [(term["injection"] - term["dissipation"] + term["transfer"]).item() for term in terms]
    amounts = getattr(diagnostics, quantity)(flow, frames)
    assert simpson(rates, x=times) == pytest.approx((amounts[-1] - amounts[0]).item(), rel=1e-4)


def test_constant_power_injects_its_rate():
    flow = cfd.NavierStokes3D(BOX, 0.1, forcing=cfd.ConstantPower(0.3))
    assert diagnostics.budget(flow, smooth(BOX, 2, 3))["injection"].tolist() == pytest.approx([0.3, 0.3])


def test_random_forcing_injects_its_rate_and_repeats():
    def run(grid, streams, seed=0):
        flow = cfd.NavierStokes2D(grid, 0.0, forcing=cfd.RandomRing(5, 1e-3, seed=seed, streams=streams))
        return flow, cfd.solve(flow, torch.zeros(len(streams), *grid.shape).double(), [2.0], 0.0125)

    flow, frames = run(PLANE, range(24))
    assert diagnostics.energy(flow, frames).mean().item() == pytest.approx(2e-3, rel=0.1)
    assert error(PLANE.resample(run(cfd.Grid((32, 32)), [7])[1][0]), frames[7]) < 1e-3
    assert error(run(PLANE, [7], seed=1)[1][0], frames[7]) > 1


def test_dissipation_is_twice_viscosity_times_enstrophy():
    flow = cfd.NavierStokes3D(BOX, 0.1)
    velocity = cfd.initial.log_normal(BOX, 0, 2.0)
    assert (
        error(diagnostics.dissipation(flow, velocity), 0.1 * cfd.vorticity(BOX, velocity).square().sum(0).mean())
        < 1e-13
    )


def test_pdf_of_a_normal_sample():
    points = torch.linspace(-3, 3, 31).double()
    assert (
        error(
            diagnostics.pdf(noise(2, 400, 400), points),
            torch.exp(-(points**2) / 2).expand(2, 31) / math.sqrt(2 * math.pi),
        )
        < 0.02
    )


def test_qr_invariants_of_a_known_gradient_and_their_coarse_graining():
    x, y, z = torch.broadcast_tensors(*BOX.coordinates())
    q, r = diagnostics.qr_invariants(BOX, torch.stack([y.sin(), z.sin(), x.sin()]), scale=2.0)
    assert q.abs().max() < 1e-14
    assert error(r, -x.cos() * y.cos() * z.cos() * math.exp(-3 * 4 / 24)) < 1e-13
    q, _ = diagnostics.qr_invariants(BOX, torch.stack([y.sin(), x.sin(), 0 * x]))
    assert error(q, -x.cos() * y.cos()) < 1e-13


def test_diagnostics_are_differentiable():
    flow = cfd.NavierStokes3D(cfd.Grid((4, 5, 6)), 0.1, forcing=cfd.Kolmogorov(1))

    def everything(u):
        parts = [
            diagnostics.energy(flow, u),
            diagnostics.spectrum(flow, u, "enstrophy")[1],
            diagnostics.flux(flow, u)[1],
        ]
        return (
            *parts,
            *diagnostics.budget(flow, u).values(),
            *diagnostics.qr_invariants(flow.grid, u, 1.0),
            diagnostics.pdf(u, torch.linspace(-2, 2, 9), 4),
        )

    assert torch.autograd.gradcheck(everything, noise(2, 3, 4, 5, 6).requires_grad_(), fast_mode=True)

import numpy as np
import pytest
import torch
from helpers import error, noise, smooth
from hypothesis import given
from hypothesis import strategies as st

import fno
import torch_cfd as cfd
from fno.losses.objective import Objective
from fno.training.recipes import plan
from torch_cfd.storage import Dataset


def test_sobolev_loss_weights_each_mode():
    x, y = cfd.Grid((16, 12)).coordinates()
    target = x.cos().expand(1, 1, 16, 12)
    for order in (-1, 0, 1, 2):
        assert fno.SobolevLoss(order)(target + 0.1 * torch.sin(3 * y), target).item() == pytest.approx(
            0.1 * 5 ** (order / 2)
        )


@given(st.lists(st.integers(4, 14), min_size=1, max_size=3), st.sampled_from([0.0, 1e-3]))
def test_bsp_equals_its_definition(shape, eps):
    fields = noise(2, 3, 2, *shape)
    magnitude = np.sqrt(sum(m**2 for m in np.meshgrid(*(np.fft.fftfreq(n, 1 / n) for n in shape), indexing="ij")))
    power = np.abs(np.fft.fftn(fields.numpy(), axes=range(-len(shape), 0), norm="forward")) ** 2 / 2
    predicted, true = np.stack(
        [k**2 * power[..., np.rint(magnitude) == k].mean(-1) for k in range(1, (min(shape) + 1) // 2)], -1
    )
    expected = ((1 - (predicted + eps) / (true + eps)) ** 2).mean(-1).sum(1).mean()
    assert fno.BinnedSpectralPowerLoss(eps, weights=torch.square)(*fields).item() == pytest.approx(expected)


@pytest.mark.parametrize("options", [{}, {"shells": 12, "logarithmic": True}, {"shells": 3}])
def test_bsp_ignores_units_and_phase(options):
    loss, (prediction, target) = fno.BinnedSpectralPowerLoss(**options), noise(2, 2, 1, 24, 16, dtype=torch.float32)
    assert loss(1e-9 * prediction, 1e-9 * target).item() == pytest.approx(loss(prediction, target).item(), rel=1e-4)
    assert loss(target.roll(5, -1), target) < 1e-10
    assert loss(2 * target, target).item() == pytest.approx(9, rel=1e-3)


@pytest.mark.parametrize("sizes", [(1, 1), (1, 0), (0, 0), (0, 1)])
def test_bsp_is_finite_on_empty_shells(sizes):
    prediction = (sizes[0] * noise(2, 1, 64, 64, dtype=torch.float32)).requires_grad_()
    value = fno.BinnedSpectralPowerLoss()(prediction, sizes[1] * smooth(cfd.Grid((64, 64)), 2, 1).float())
    assert value.isfinite()
    assert torch.autograd.grad(value, prediction)[0].isfinite().all()


@pytest.mark.parametrize(
    "loss", [fno.SobolevLoss(), fno.BinnedSpectralPowerLoss(), fno.FourierLoss(1, 0.3), fno.MMDLoss()]
)
def test_gradcheck_and_mismatched_shapes(loss):
    assert torch.autograd.gradcheck(loss, tuple(noise(2, 2, 2, 8, 7).requires_grad_()), fast_mode=True)
    with pytest.raises(cfd.InputError, match="equal shapes"):
        loss(torch.zeros(1, 1, 8), torch.zeros(1, 1, 9))


@given(st.lists(st.integers(4, 11), min_size=1, max_size=3))
def test_the_plain_fourier_loss_is_the_mean_squared_error(shape):
    prediction, target = noise(2, 3, 2, *shape)
    assert fno.FourierLoss()(prediction, target).item() == pytest.approx((prediction - target).square().mean().item())


def test_fourier_losses_weight_cut_and_divide_each_mode():
    x, y = cfd.Grid((16, 18)).coordinates()
    error, target = (x.cos() + 2 * torch.sin(5 * y))[None, None], noise(1, 1, 16, 18)
    assert fno.FourierLoss(order=1)(target + error, target).item() == pytest.approx(2 * 0.5 + 26 * 2)
    assert fno.FourierLoss(cutoff=0.25)(target + error, target).item() == pytest.approx(2)
    for order in (0, 1):
        assert fno.FourierLoss(order, relative=True)(1.1 * target, target).item() == pytest.approx(0.01, rel=1e-3)


def test_mmd_compares_batches_as_sets():
    batch, loss = noise(5, 2, 8, 8), fno.MMDLoss()
    assert abs(loss(batch.flip(0), batch)) < 1e-12
    expected = 2 * sum(1 - a**2 / (a**2 + 0.25) for a in (0.2, 0.5, 0.9, 1.3))
    assert loss(batch[:1] + 0.5, batch[:1]).item() == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(8,), (9,), (7, 8), (4, 6, 5)])
def test_bsp_has_every_kind_of_derivative(shape):
    loss, (prediction, target) = fno.BinnedSpectralPowerLoss(), noise(2, 2, 2, *shape)
    assert torch.autograd.gradcheck(loss, (prediction.requires_grad_(), target), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, (prediction, target), fast_mode=True)
    each = torch.vmap(torch.func.grad(loss))(prediction[:, None], target[:, None])
    assert torch.allclose(each[:, 0] / 2, torch.autograd.grad(loss(prediction, target), prediction)[0])


@pytest.mark.parametrize("roughness", [1e-2, 1e-7])
def test_the_balance_bounds_the_pull_of_bsp_on_each_sample(roughness):
    target = smooth(cfd.Grid((16, 16)), 3, 1, 1)
    module = torch.nn.Module()
    module.frames = torch.nn.Parameter(1.01 * target + roughness * noise(3, 1, 1, 16, 16))
    module.forward = lambda history: 1 * module.frames[:, :, 0]
    model = fno.wrap(module, 1, 1, 1.0, cfd.Grid((16, 16)))

    def gradient(**settings):
        objective = Objective(model, fno.Training(in_steps=1, out_steps=1, **settings), [(target, target)])
        return torch.autograd.grad(objective(target, target, 0.5), module.frames)[0].flatten(1)

    plain = gradient(loss="mse")
    whole = gradient(loss="mse+bsp") - plain
    factors = (0.5 * plain.norm(dim=1) / whole.norm(dim=1)).clamp(max=1)
    assert error(gradient(loss="mse+bsp", bsp_balance=0.5) - plain, factors[:, None] * whole) < 1e-6


def test_bsp_is_balanced_unless_its_weight_is_given(dataset):
    given = {"model": "dcnn", "loss": "mse+bsp"}
    with Dataset(dataset) as data:
        assert plan(data, given).settings.bsp_balance == 0.5
        assert plan(data, given | {"mu": 1}).settings.bsp_balance is None
        with pytest.raises(cfd.InputError, match="would do nothing"):
            plan(data, {"bsp_balance": 1})

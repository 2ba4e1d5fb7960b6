import numpy as np
import pytest
import torch
from helpers import noise, smooth
from hypothesis import given
from hypothesis import strategies as st

import fno
import torch_cfd as cfd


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


@pytest.mark.parametrize("loss", [fno.SobolevLoss(), fno.BinnedSpectralPowerLoss()])
def test_gradcheck_and_mismatched_shapes(loss):
    assert torch.autograd.gradcheck(loss, tuple(noise(2, 2, 2, 8, 7).requires_grad_()), fast_mode=True)
    with pytest.raises(cfd.InputError, match="equal shapes"):
        loss(torch.zeros(1, 1, 8), torch.zeros(1, 1, 9))

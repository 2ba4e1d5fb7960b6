"""Spectral bias in one dimension: a ReLU network fits a sum of sines."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fno.losses.fields import FourierLoss
from fno.losses.objective import FFT_CUTOFF
from fno.models import seeded
from fno.training.updates import descend, find_gradients

POINTS = 200
WIDTH = 256
LAYERS = 6
STEPS = 60_000
RECORDS = 120
COOL_DOWN = 0.1
"""The share of the steps over which the rate falls to zero, so that the last error is not Adam's jitter."""
WAVENUMBERS = range(5, 51, 5)
AMPLITUDES = (0.08, 1.2)
"""They rise evenly over the first half of the wavenumbers, and fall again over the second."""


def amplitude_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """The paper's 1-D form of BSP: amplitudes of the unitary transform, with no shells and ε = 1.

    Args:
        prediction: (..., point).
        target: The same shape.
    """
    predicted = torch.fft.rfft(prediction, norm="ortho").abs() + 1
    true = torch.fft.rfft(target, norm="ortho").abs() + 1
    return (1 - predicted / true).square().mean()


class Fit(NamedTuple):
    """Adam at the learning `rate` on the mean squared error, plus `mu` times `term`."""

    term: Callable[[Tensor, Tensor], Tensor] | None = None
    mu: float = 0
    rate: float = 3e-4


FITS = {
    "MSE": Fit(),
    "FFT": Fit(FourierLoss(cutoff=FFT_CUTOFF), 1),
    "BSP": Fit(amplitude_loss, 5),
    "MSE, rate 1e-3": Fit(rate=1e-3),
}


def fit(label: str, seed: int, steps: int, device: torch.device) -> list[float]:
    """The mean squared error after every `steps`/`RECORDS` steps.

    Args:
        label: A name from `FITS`.
        seed: For the phases and the first weights.
        steps: Of Adam.
        device: Where to train.
    """
    with seeded(seed):
        phases = 2 * math.pi * torch.rand(len(WAVENUMBERS))
        network = _network().to(device)
    x = torch.arange(POINTS)[:, None] / POINTS
    waves = torch.sin(2 * math.pi * torch.tensor(WAVENUMBERS) * x + phases)
    rising = torch.linspace(*AMPLITUDES, len(WAVENUMBERS) // 2)
    target = (waves @ torch.cat([rising, rising.flip(0)])).view(1, 1, -1).to(device)
    x = x.to(device)

    term, mu, rate = FITS[label]
    optimizer = torch.optim.Adam(network.parameters(), rate, fused=True)
    errors = []
    for step in range(steps + 1):
        prediction = network(x).view_as(target)
        error = nn.functional.mse_loss(prediction, target)
        if step % max(1, steps // RECORDS) == 0:
            errors.append(error.item())
        loss = error + mu * term(prediction, target) if term else error
        find_gradients(optimizer, loss)
        descend(optimizer, min(1, (1 - step / steps) / COOL_DOWN))
    return errors


def _network() -> nn.Sequential:
    network = nn.Sequential()
    for inputs, outputs in pairwise([1, *[WIDTH] * (LAYERS - 1)]):
        network.extend([nn.Linear(inputs, outputs), nn.ReLU(inplace=True)])
    return network.append(nn.Linear(WIDTH, 1))

"""Spectral bias in one dimension: a ReLU network fits a sum of sines."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fno.losses.fields import FourierLoss
from fno.losses.objective import FFT_CUTOFF
from fno.training.loop import update

POINTS, WIDTH, LAYERS, STEPS = 200, 256, 6, 60_000
RECORDS = 120
COOL_DOWN = 0.1
"""The share of the steps over which the rate falls to zero, so that the last error is not Adam's jitter."""
WAVENUMBERS = range(5, 51, 5)


def amplitude_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """The paper's 1-D form of BSP: amplitudes of the unitary transform, with no shells and ε = 1."""
    predicted, true = (torch.fft.rfft(values, norm="ortho").abs() + 1 for values in (prediction, target))
    return (1 - predicted / true).square().mean()


class Fit(NamedTuple):
    """Adam on the mean squared error, plus `mu` times `term`."""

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
    """The mean squared error after every `steps`/`RECORDS` steps. The seed sets the phases and the first weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        phases = 2 * math.pi * torch.rand(len(WAVENUMBERS))
        layers = [nn.Linear(*sizes) for sizes in pairwise([1, *[WIDTH] * (LAYERS - 1), 1])]
    network = nn.Sequential(*(module for layer in layers for module in (layer, nn.ReLU(inplace=True))))[:-1].to(device)
    x, rising = torch.arange(POINTS)[:, None] / POINTS, torch.linspace(0.08, 1.2, len(WAVENUMBERS) // 2)
    waves = torch.sin(2 * math.pi * torch.tensor(WAVENUMBERS) * x + phases)
    x, target = x.to(device), (waves @ torch.cat([rising, rising.flip(0)])).view(1, 1, -1).to(device)
    (term, mu, rate), errors = FITS[label], []
    optimizer = torch.optim.Adam(network.parameters(), rate, fused=True)
    for step in range(steps + 1):
        prediction = network(x).view_as(target)
        error = nn.functional.mse_loss(prediction, target)
        if step % max(1, steps // RECORDS) == 0:
            errors.append(error.item())
        loss = error + mu * term(prediction, target) if term else error
        update(optimizer, loss, min(1, (1 - step / steps) / COOL_DOWN))
    return errors

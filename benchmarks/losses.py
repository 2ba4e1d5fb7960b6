"""The Binned Spectral Power loss against the transforms inside it."""

from collections.abc import Iterator

import torch

import fno
from benchmarks.harness import Bench, Row

SHAPES = [
    (256, 1, 1024),
    (32, 2, 64, 64),
    (8, 2, 200, 400),
    (1, 1, 1024, 1024),
    (8, 5, 32, 32, 32),
    (1, 5, 128, 128, 128),
]
ROUNDS = 10


def bsp(bench: Bench) -> Iterator[Row]:
    """Forward and backward, in float32, against `rfftn` of both fields and its own backward pass for one."""
    for shape in SHAPES:
        yield _row(bench, shape)


def _row(bench: Bench, shape: tuple[int, ...]) -> Row:
    prediction, target = torch.randn(2, *shape, device=bench.device)
    prediction.requires_grad_()
    axes = tuple(range(2, len(shape)))
    loss = fno.BinnedSpectralPowerLoss()

    def transforms() -> None:
        predicted, true = (torch.fft.rfftn(fields, dim=axes) for fields in (prediction, target))
        torch.autograd.grad(predicted, prediction, true)

    def whole() -> None:
        torch.autograd.grad(loss(prediction, target), prediction)

    timers = {work.__name__: bench.timer(work) for work in (transforms, whole)}
    rounds = [bench.race(timers) for _ in range(ROUNDS)]
    bare, ours = (1e3 * min(times[name] for times in rounds) for name in timers)
    return {"case": " × ".join(map(str, shape)), "transforms, ms": bare, "loss, ms": ours, "cost": ours / bare}

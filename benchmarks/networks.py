"""ST-FNO against neuraloperator's 3-D FNO."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import Bench, Row
from fno.losses.objective import Objective
from fno.models import Forecaster, build
from fno.settings import ModelConfig, Training
from fno.training.captured import CapturedPasses
from fno.training.updates import descend, find_gradients, new_optimizer

SETTLING_ROUNDS = 3
"""The allocator takes a few steps to find the sizes that it should keep."""


def networks(bench: Bench) -> Iterator[Row]:
    """Width 20, 12 and 5 modes, 4 layers, 10 latent steps. Ours also makes 40 output frames, and trains on them in
    H¹.
    """
    for label, size, batch, training in (
        ("training step, 64², batch 4", 64, 4, True),
        ("inference, 256², batch 1", 256, 1, False),
    ):
        yield from _network_rows(bench, label, size, batch, training)


def _network_rows(bench: Bench, label: str, size: int, batch: int, training: bool) -> Iterator[Row]:
    history = torch.randn(batch, 10, 1, size, size, device=bench.device)
    future = torch.randn(batch, 40, 1, size, size, device=bench.device)
    case = {"peer": "neuraloperator", "n_modes": (9, 25, 24), "width": 20, "layers": 4, "gradient": training}
    timer, parameters = bench.prepare("network", case, history[:, :, 0], torch.zeros(1))
    timers = {"peer": timer}
    for name, latent in (("equal latent shape", size), ("our default latent grid, 32²", None)):
        model = build(ModelConfig(latent_grid=latent)).to(bench.device)
        if abs(sum(p.numel() for p in model.layers.parameters()) / parameters.item() - 1) > 0.01:
            raise SystemExit(f"{label}: the two networks' layers differ in size")
        work = _training_step(model, history, future) if training else torch.no_grad()(partial(model, history))
        work()
        timers[name] = bench.timer(work)
    for timer in [*timers.values()] * SETTLING_ROUNDS:
        timer()
    times = bench.race(timers)
    for name in list(timers)[1:]:
        yield {
            "case": f"{label}, {name}",
            "peer, s": times["peer"],
            "ours, s": times[name],
            "ratio": times["peer"] / times[name],
        }


def _training_step(model: Forecaster, history: Tensor, future: Tensor) -> Callable[[], None]:
    optimizer = new_optimizer(model, Training())
    objective = Objective(model, Training(), [(history, future)])

    captured = CapturedPasses(list(model.parameters()), history.device) if history.is_cuda else None

    def passes(*frames: Tensor) -> Tensor:
        loss = objective(*frames, 0.5)
        find_gradients(optimizer, loss)
        return loss.detach()

    def step() -> None:
        loss = passes(history, future) if captured is None else captured.run(passes, None, history, future)
        descend(optimizer)
        loss.item()

    return step

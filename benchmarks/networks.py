"""ST-FNO against neuraloperator's 3-D FNO, and refinement against the direct solver."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

import finetune
import fno
from benchmarks.harness import Bench, Row
from fno.losses.objective import Objective
from fno.models import Forecaster, build
from fno.settings import ModelConfig, Training
from fno.training.updates import descend, find_gradients, new_optimizer
from torch_cfd.diagnostics import relative_error
from torch_cfd.equations.base import Equation
from torch_cfd.errors import BlowUpError
from torch_cfd.runs import flows
from torch_cfd.runs.presets import PRESETS
from torch_cfd.stepping.solver import solve

TOLERANCE = 1e-6
UNSEEN_SAMPLES = (10_000, 10_001, 10_002)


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

    def step() -> None:
        find_gradients(optimizer, objective(history, future, 0.5))
        descend(optimizer)

    return step


def refinement(bench: Bench) -> Iterator[Row]:
    """`refine` to 1e-6 at 256², 40 frames, network included, against the cheapest fixed-step solve to 1e-6."""
    model = fno.load(bench.run / "model", bench.device).double()
    settings = PRESETS["forced-turbulence"].settings.but(grid=96)
    coarse = flows.build_equation(settings, settings.computing_shape)
    equation = flows.build_equation(settings, (256, 256))
    for index in UNSEEN_SAMPLES:
        past = solve(coarse, flows.initial_field(settings, index).to(bench.device), settings.times[:10])
        yield _refinement_row(bench, model, equation, equation.grid.resample(past)[None], f"trajectory {index}")


def _refinement_row(bench: Bench, model: Forecaster, equation: Equation, history: Tensor, label: str) -> Row:
    def refined() -> finetune.Refinement:
        return finetune.refine(model, history, equation, tolerance=TOLERANCE)[0]

    result = refined()
    truth = solve(equation, history[0, -1], result.times, result.report.dt / 4)

    def direct(steps: int) -> Tensor:
        return solve(equation, history[0, -1], result.times, np.diff(result.times)[0] / steps)

    def error(steps: int) -> float:
        try:
            return relative_error(direct(steps), truth).max().item()
        except BlowUpError:
            return np.inf

    steps = next(steps for steps in itertools.count(1) if error(steps) <= TOLERANCE)
    achieved = relative_error(result.trajectory, truth).max().item()
    if not achieved <= TOLERANCE:
        raise SystemExit(f"{label}: the refined error is {achieved:.1e}")
    times = bench.race({"direct": bench.timer(lambda: direct(steps)), "refine": bench.timer(refined)})
    row = {
        "case": label,
        "refine, s": times["refine"],
        "its error": achieved,
        "solve, s": times["direct"],
        "solve's error": error(steps),
    }
    return row | {"direct solves": times["refine"] / times["direct"]}

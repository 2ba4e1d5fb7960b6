"""Fit closures to data by the error of the solver's own forecasts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torch_cfd._support.progress import progress
from torch_cfd.closures.closed import Closed
from torch_cfd.closures.damping import ShellDamping
from torch_cfd.closures.solvers import ClosedSolver, Window, windows_of
from torch_cfd.equations.terms import WIDEST_VECTOR
from torch_cfd.errors import BlowUpError, InputError
from torch_cfd.grid import Grid, smooth_size

if TYPE_CHECKING:
    from torch_cfd.storage import Dataset

UPDATES = 60
WINDOWS_PER_UPDATE = 2
TRAINING_WINDOWS = 128
TUNING_WINDOWS = 8
ADAM_MEMORY = (0.8, 0.95)
"""Shorter than usual, for a run of few updates."""

LOG_RATE_STEP = 0.2
"""The learning rate of the logarithms of damping rates."""
FIRST_TOP_RATE = {True: 0.2, False: 0.7}
"""The outermost shell's rate before training, per stable step, with and without padding."""
FIRST_PROFILE = 16
"""The rates start as this power of the wavenumber."""
FIRST_FLOOR = 3e-4
"""And they start above this share of the top rate, from which their logarithms can still rise."""
MOST_SHELLS = 64
"""A finer grid shares rates between neighbouring shells."""
CHEAP_REFINEMENT = 1.25
"""A 2-D grid that is so much finer costs, without padding, about what the frames' own does with it."""
ZOOMS = 2
"""How often `tune` halves the ratio between the values that it tries."""


def train(
    solver: ClosedSolver | Callable[[], ClosedSolver],
    parameters: Iterable[Tensor],
    windows: Sequence[Window],
    updates: int = UPDATES,
    learning_rate: float = 1e-3,
    seed: int = 0,
) -> list[float]:
    """Change `parameters` in place by Adam, to lower the mean logarithm of the error of every forecast frame.

    Args:
        solver: Its closure depends on the parameters. A function is called for a new one before each forecast.
        parameters: What to train.
        windows: The data, of which each update draws two.
        updates: How many to make.
        learning_rate: The first. It falls to 0 along a cosine.
        seed: Fixes the order of the windows.

    Returns:
        The geometric mean of the errors before each update. A forecast that blows up is left out.
    """
    optimizer = torch.optim.Adam(parameters, learning_rate, ADAM_MEMORY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    draws = np.random.default_rng(seed).integers(len(windows), size=(updates, WINDOWS_PER_UPDATE))
    history = []
    with torch.enable_grad(), progress("train a closure", updates, unit="update") as bar:
        for indices in draws.tolist():
            optimizer.zero_grad()
            losses = [_backward(solver() if callable(solver) else solver, windows[index]) for index in indices]
            finite = [loss for loss in losses if loss is not None]
            history.append(math.exp(np.mean(finite)) if finite else math.inf)
            optimizer.step()
            schedule.step()
            bar.update()
    if history and not any(map(math.isfinite, history)):
        raise InputError("every forecast blew up in training; give a shorter step, or a closure that starts near 0")
    return history


def fit_damping(
    windows: Sequence[Window], shape: Sequence[int] | None = None, padded: bool = True, updates: int = UPDATES
) -> ClosedSolver:
    """Learn a `ShellDamping`, and the longest step that suits it. No rate is negative, so it never feeds a mode.

    Args:
        windows: The data.
        shape: The computing grid. By default it is the frames'.
        padded: As for `ShellDamping`.
        updates: How many Adam makes.
    """
    shape = tuple(shape or windows[0].flow.grid.shape)
    shares = torch.linspace(0, 1, min(max(Grid(shape).max_modes) + 1, MOST_SHELLS), dtype=torch.float64)
    step = ClosedSolver(shape).stable_step(windows[0].flow, windows[0].frames)
    top = FIRST_TOP_RATE[padded] / min(step, windows[0].spacing)
    first_rates = top * (shares**FIRST_PROFILE + FIRST_FLOOR)
    first = ClosedSolver(shape, ShellDamping(first_rates, padded)).with_longest_step(windows)
    logarithms = first_rates.log().requires_grad_()

    def current() -> ClosedSolver:
        return replace(first, closure=ShellDamping(logarithms.exp(), padded))

    train(current, [logarithms], windows, updates, LOG_RATE_STEP)
    return ClosedSolver(shape, ShellDamping(logarithms.exp().tolist(), padded)).with_longest_step(windows)


def tune(
    model: Callable[[float], Any],
    values: tuple[float, float],
    windows: Sequence[Window],
    shape: Sequence[int] | None = None,
) -> ClosedSolver:
    """Search for the coefficient of a closure with the least error in the last frame, and for its longest step.

    Args:
        model: From a coefficient to a closure, such as `Smagorinsky`.
        values: The lowest and the highest coefficient. Those between are tried in ratios of 2, and then more finely.
        windows: The data.
        shape: The computing grid. By default it is the frames'.
    """
    shape = tuple(shape or windows[0].flow.grid.shape)
    lowest, highest = values
    if not 0 < lowest <= highest < math.inf:
        raise InputError(f"the values must be two positive numbers, the lower first; got {values}")
    middle = ClosedSolver(shape, model(math.sqrt(lowest * highest))).with_longest_step(windows)
    few = spread(windows, TUNING_WINDOWS)
    errors: dict[float, float] = {}
    candidates = [lowest * 2**power for power in range(int(math.log2(highest / lowest)) + 1)]
    for zoom in range(1, ZOOMS + 2):
        errors |= {value: replace(middle, closure=model(value)).mean_errors(few)[-1].item() for value in candidates}
        best = min(errors, key=errors.__getitem__)
        ratio = 2 ** (1 / 2**zoom)
        candidates = [value for value in (best / ratio, best * ratio) if lowest <= value <= highest]
    return ClosedSolver(shape, model(best)).with_longest_step(windows)


def best_closure(
    data: Dataset, samples: Sequence[int], frames: int = 10, device: torch.device | str = "cpu"
) -> ClosedSolver:
    """The most accurate forecaster of a dataset that takes about the plain solver's time on the frames' grid.

    It is a learnt `ShellDamping` on a finer grid without padding. It is the plain solver where that is more accurate,
    as on frames that resolve their flow, and where the equation takes no closure.

    Args:
        data: An open dataset that states its equation.
        samples: The rows to learn from.
        frames: The length of the forecasts to train on, if the trajectories are long enough.
        device: Where to compute.
    """
    windows = windows_of(data, samples, min(frames, len(data.times) - 1), TRAINING_WINDOWS, device)
    solvers = [ClosedSolver(data.shape).with_longest_step(windows)]
    flow = windows[0].flow
    if isinstance(flow, Closed) and flow.rebuildable:
        solvers.append(fit_damping(windows, unpadded_shape(data.shape, CHEAP_REFINEMENT), padded=False))
    return best_of(solvers, windows)


def best_of(solvers: Sequence[ClosedSolver], windows: Sequence[Window]) -> ClosedSolver:
    """The one of the `solvers` with the least error in the last frame, on a few of the `windows`."""
    few = spread(windows, TUNING_WINDOWS)
    return min(solvers, key=lambda solver: solver.mean_errors(few)[-1].item())


def unpadded_shape(shape: Sequence[int], ratio: float) -> tuple[int, ...]:
    """The first grid from `ratio` times `shape` on whose products take no more points than it has."""
    return tuple(smooth_size(math.ceil(ratio * points), 2 * WIDEST_VECTOR) for points in shape)


def spread(windows: Sequence[Window], count: int) -> Sequence[Window]:
    """At most `count` of the `windows`, evenly spaced."""
    return windows[:: math.ceil(len(windows) / count)]


def _backward(solver: ClosedSolver, window: Window) -> float | None:
    """Add one window's share to the gradients, and return its loss. None if the forecast blows up."""
    try:
        errors = solver.errors(window)
    except BlowUpError:
        return None
    loss = (errors + torch.finfo(errors.dtype).eps).log().mean()
    (loss / WINDOWS_PER_UPDATE).backward()
    return loss.item()

"""The solvers that `torch-cfd closures` compares, and how each is fitted."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_cfd.closures.closed import Closed
from torch_cfd.closures.damping import ShellDamping, SpectralViscosity
from torch_cfd.closures.dynamic import DynamicLeith, DynamicSmagorinsky
from torch_cfd.closures.eddy_viscosity import Leith, Smagorinsky
from torch_cfd.closures.gradient_model import GradientModel
from torch_cfd.closures.settings import Comparison
from torch_cfd.closures.solvers import ClosedSolver, Window
from torch_cfd.closures.training import CHEAP_REFINEMENT, best_of, fit_damping, train, tune, unpadded_shape
from torch_cfd.errors import InputError
from torch_cfd.grid import FEWEST_POINTS, Grid

PLAIN = "none"
OWN = "module"
PLAIN_RATIOS = (0.75, 1, 1.25, 1.5, 2)
"""The plain solver's grids, in units of the frames'."""
UNPADDED_RATIOS = (1, CHEAP_REFINEMENT, 1.5)
ONSETS = (0.4, 0.6, 0.8)
TOP_RATES = (0.02, 2.56)
"""The spectral viscosities to try, as the highest mode's damping rate per stable step."""

TUNED: dict[str, tuple[Callable[[float], Any], tuple[float, float]]] = {
    "smagorinsky": (Smagorinsky, (0.04, 0.64)),
    "leith": (Leith, (0.05, 0.8)),
    "gradient-model": (GradientModel, (0.0625, 2.0)),
}
"""The models with one coefficient, and the range that it is sought in."""
DYNAMIC = {"dynamic-smagorinsky": DynamicSmagorinsky, "dynamic-leith": DynamicLeith}


class Contender(NamedTuple):
    """One row of the comparison.

    Attributes:
        model: The closure's name.
        shape: The computing grid.
        padded: Whether products are free of aliasing.
        fit: Trains or tunes it, and chooses its step.
    """

    model: str
    shape: tuple[int, ...]
    padded: bool
    fit: Callable[[], ClosedSolver]

    @property
    def key(self) -> str:
        """Such as "shell-damping-80x80-unpadded". It names the closure's file."""
        return f"{self.model}-{'x'.join(map(str, self.shape))}{'' if self.padded else '-unpadded'}"


def contenders(windows: Sequence[Window], settings: Comparison, module: torch.nn.Module | None) -> list[Contender]:
    """The plain solver on several grids, and the closures that `settings` name.

    Args:
        windows: What they are fitted to.
        settings: The command's.
        module: A user's closure, which is trained in place.
    """
    flow = windows[0].flow
    if not isinstance(flow, Closed):
        raise InputError(f"{type(flow).__name__} takes no closure; derive it from `torch_cfd.closures.Closed`")
    own = flow.grid.shape
    shapes = [tuple(max(FEWEST_POINTS, 2 * math.ceil(ratio * n / 2)) for n in own) for ratio in PLAIN_RATIOS]
    rows = [_as_given(PLAIN, ClosedSolver(shape), windows) for shape in (own, *shapes)]
    rows.sort(key=lambda row: row.shape)
    for model in settings.models:
        rows += _of_model(model, flow, windows, settings.updates)
    if module is not None:
        rows.append(Contender(OWN, own, True, partial(_trained, module, windows, settings)))
    return list({row.key: row for row in rows}.values())


def _of_model(model: str, flow: Closed, windows: Sequence[Window], updates: int) -> Iterator[Contender]:
    own = flow.grid.shape
    cheap = unpadded_shape(own, CHEAP_REFINEMENT)
    if model == "shell-damping":
        undamped = ClosedSolver(cheap, ShellDamping([0.0, 0.0], padded=False))
        yield _as_given(PLAIN, undamped, windows)._replace(padded=False)
        yield Contender(model, own, True, partial(fit_damping, windows, own, True, updates))
        for shape in (unpadded_shape(own, ratio) for ratio in UNPADDED_RATIOS):
            yield Contender(model, shape, False, partial(fit_damping, windows, shape, False, updates))
    elif model == "spectral-viscosity":
        for shape, padded in ((own, True), (cheap, False)):
            yield Contender(model, shape, padded, partial(_tuned_viscosity, windows, shape, padded))
    elif model in TUNED and _admits(flow, TUNED[model][0](1.0)):
        yield Contender(model, own, True, partial(tune, *TUNED[model], windows))
    elif model in DYNAMIC and _admits(flow, DYNAMIC[model]()):
        yield _as_given(model, ClosedSolver(own, DYNAMIC[model]()), windows)


def _as_given(model: str, solver: ClosedSolver, windows: Sequence[Window]) -> Contender:
    return Contender(model, solver.shape, True, partial(solver.with_longest_step, windows))


def _admits(flow: Closed, closure: Any) -> bool:
    try:
        closure.require_fit(flow)
    except InputError:
        return False
    return True


def _tuned_viscosity(windows: Sequence[Window], shape: tuple[int, ...], padded: bool) -> ClosedSolver:
    first = windows[0]
    step = min(ClosedSolver(shape).stable_step(first.flow, first.frames), first.spacing)
    unit = 1 / (step * max(Grid(shape, first.flow.grid.length).max_wavenumbers) ** 2)
    values = (TOP_RATES[0] * unit, TOP_RATES[1] * unit)
    models = [partial(SpectralViscosity, onset=onset, padded=padded) for onset in ONSETS]
    return best_of([tune(model, values, windows, shape) for model in models], windows)


def _trained(module: torch.nn.Module, windows: Sequence[Window], settings: Comparison) -> ClosedSolver:
    solver = replace(ClosedSolver(windows[0].flow.grid.shape).with_longest_step(windows), closure=module)
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if trainable:
        train(solver, trainable, windows, settings.updates, settings.learning_rate)
    module.eval()
    return solver

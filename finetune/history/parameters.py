"""What the innovations say about the equation's parameters, the forcing's size and the frames' spacing."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.history.levels import Level
from finetune.history.sweeps import Sweep
from finetune.status import status
from torch_cfd.stated import Stated

TRIAL_CHANGE = 5e-3
"""The step of the finite differences, in each number's unit. It stands well above single-precision rounding."""
WORTH_A_SWEEP = 25.0
"""An update is tried if it should lower χ² by this much: five standard deviations."""
HALVINGS = 3
LARGEST_UPDATE = 3.0
"""In a number's unit, or times its present value if that is larger."""


class Update(NamedTuple):
    """A Gauss–Newton step: the new values, and the share of the misfit's variance and the χ² that it should remove."""

    values: dict[str, float]
    share: float
    chi_squared: float


class Parameters:
    """Sweeps of one history under other values of its stated numbers.

    Args:
        stated: The numbers.

    Attributes:
        fitted: The values that stand in for stated ones.
    """

    def __init__(self, stated: Stated) -> None:
        self.stated = stated
        self.fitted: dict[str, float] = {}

    def changed(self, sweep: Sweep, values: Mapping[str, float]) -> Sweep:
        """`sweep` with these values, over the `fitted` ones."""
        return sweep.but(level=sweep.level.with_equation(*self.stated.applied({**self.fitted, **values})))

    def sensitivities(self, sweep: Sweep, names: Sequence[str], at: Mapping[str, float] | None = None) -> Tensor:
        """(name, time, field, *shape): the change of the comparable innovations for one unit of each number.

        Args:
            sweep: A sweep under the values `at`.
            names: The numbers.
            at: Values over the `fitted` ones.
        """
        values = {**self.fitted, **(at or {})}
        patterns = []
        for name in names:
            value = values.get(name, self.stated.values[name]) + TRIAL_CHANGE * self.stated.unit(name)
            trial = self.changed(sweep, {**values, name: min(value, self.stated.bounds(name)[1])})
            trial.level.steps = sweep.level.steps  # other steps would add their own error to the difference
            patterns.append((trial.innovations - sweep.innovations) / TRIAL_CHANGE)
        return sweep.observations.comparable(torch.stack(patterns)).nan_to_num(0.0, 0.0, 0.0)

    def update(
        self,
        sweep: Sweep,
        names: Sequence[str],
        patterns: Tensor,
        at: Mapping[str, float] | None = None,
        unabsorbed: float = 1.0,
    ) -> Update:
        """Regress the innovations on their sensitivities, with each frame weighted by its own misfit.

        Args:
            sweep: A sweep under the values `at`.
            names: The numbers.
            patterns: Their `sensitivities`.
            at: Values over the `fitted` ones.
            unabsorbed: The share of the patterns' variance that the sweep's fitted first state cannot imitate.
        """
        observations = sweep.observations
        tests = observations.tests
        misfits = observations.misfits(sweep.innovations)[tests].clip(min=torch.finfo(patterns.dtype).eps)
        weights = torch.from_numpy(1 / misfits).view(-1, *[1] * (patterns.ndim - 2))
        target = (observations.comparable(sweep.innovations)[tests].cpu() * weights).flatten().nan_to_num(0.0)
        columns = (patterns[:, tests].cpu() * weights).flatten(1).T
        steps = torch.linalg.lstsq(columns, -target[:, None], driver="gelsd").solution[:, 0] / unabsorbed

        present = {**self.stated.values, **self.fitted, **(at or {})}
        values = {}
        for index, name in enumerate(names):
            unit = self.stated.unit(name)
            reach = LARGEST_UPDATE * max(unit, abs(present[name]))
            step = np.clip(steps[index].item() * unit, -reach, reach)
            values[name] = float(np.clip(present[name] + step, *self.stated.bounds(name)))
            steps[index] = (values[name] - present[name]) / unit
        change = columns @ steps
        removed = -(2 * target @ change + unabsorbed * change @ change).item()
        return Update(values, removed / float(observations.counts[tests].sum()), removed)

    def uncertainties(self, sweep: Sweep) -> list[dict[str, float]]:
        """Other values for the `fitted` ones, one standard deviation away along each axis of their error ellipsoid."""
        names = list(self.fitted)
        patterns = self.sensitivities(sweep.twin(), names).flatten(1).double().cpu()
        information = patterns @ patterns.T * (1 - sweep.observations.missing) / sweep.misfit**2
        precisions, axes = torch.linalg.eigh(information + torch.eye(len(names)))  # and at most one unit away
        others = []
        for steps in (axes / precisions.sqrt()).T.tolist():
            changes = {name: step * self.stated.unit(name) for name, step in zip(names, steps)}
            sides = [{name: self._bounded(name, sign * change) for name, change in changes.items()} for sign in (1, -1)]
            # A value at its bound can only move one way.
            others.append(max(sides, key=lambda side: sum(side[name] != self.fitted[name] for name in names)))
        return others

    def refit(self, sweep: Sweep, names: Sequence[str], probe: Level, updates: int) -> tuple[Sweep, dict[str, float]]:
        """Lower the misfit by Gauss–Newton steps in the numbers `names`. `fitted` stays as it is.

        Args:
            sweep: A sweep under the `fitted` values.
            names: The numbers that may change.
            probe: A level that is cheap enough for the sensitivities.
            updates: The most steps.

        Returns:
            The best sweep, and its values.
        """
        values = {name: self.fitted.get(name, self.stated.values[name]) for name in names}
        for _ in range(updates):
            status(f"fitting the {', '.join(names)}")
            cheap = sweep if sweep.level.grid == probe.grid else self.changed(sweep.but(level=probe), values)
            update = self.update(sweep, names, self.sensitivities(cheap, names, values), values)
            better = self._line_search(sweep, values, update.values) if update.chi_squared > WORTH_A_SWEEP else None
            if better is None:
                break
            sweep, values = better
        return sweep, values

    def _bounded(self, name: str, change: float) -> float:
        return float(np.clip(self.fitted[name] + change, *self.stated.bounds(name)))

    def _line_search(
        self, sweep: Sweep, old: dict[str, float], new: dict[str, float]
    ) -> tuple[Sweep, dict[str, float]] | None:
        for _ in range(HALVINGS):
            trial = self.changed(sweep, new)
            if trial.misfit < sweep.misfit:
                return trial, new
            new = {name: (old[name] + new[name]) / 2 for name in new}
        return None

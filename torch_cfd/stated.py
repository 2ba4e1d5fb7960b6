"""The numbers that come with some frames and could be wrong: their spacing, the parameters and the forcing's size."""

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np
from torch import Tensor

from torch_cfd.equations.base import Equation
from torch_cfd.forcings.base import Scaled

SPACING = "frame spacing"
FORCING = "forcing factor"
SPACING_RANGE = 50.0
"""A fitted spacing stays within this factor of the stated one."""
TYPICAL_DECAY = 0.1
"""Where drag or viscosity is stated as 0, its unit damps the fastest mode by this much between two frames."""


class Stated:
    """What an equation and the times of its frames state, and the same problem with other values.

    Args:
        equation: The equation of one trajectory.
        times: The times (time,) of two or more of its frames.

    Attributes:
        values: The stated numbers by name. Of the parameters that are 0, only drag and viscosity are listed.
    """

    def __init__(self, equation: Equation, times: np.ndarray) -> None:
        self.equation = equation
        self.times = times
        self.values = {SPACING: float(np.diff(times).mean())}
        if not equation.rebuildable:
            return
        for name, parameter in equation.parameters.items():
            value = _real_number(name, parameter)
            if value is not None and (value or name in ("viscosity", "drag")):
                self.values[name] = value
        if any(not forcing.is_closure for forcing in equation.forcings):
            self.values[FORCING] = 1.0

    def unit(self, name: str) -> float:
        """The natural size of the number `name`, which is never 0."""
        if self.values[name]:
            return abs(self.values[name])
        rate = TYPICAL_DECAY / self.values[SPACING]
        return rate if name == "drag" else rate / max(self.equation.grid.max_wavenumbers) ** 2

    def bounds(self, name: str) -> tuple[float, float]:
        """The lowest and the highest value that `name` may take. A parameter keeps its sign."""
        value = self.values[name]
        if name == SPACING:
            return value / SPACING_RANGE, value * SPACING_RANGE
        if name == FORCING:
            return -math.inf, math.inf
        return (0.0, math.inf) if value >= 0 else (-math.inf, 0.0)

    def applied(self, changes: Mapping[str, float]) -> tuple[Equation, np.ndarray]:
        """The equation and the times (time,) with `changes` to some of the `values`."""
        equation = self.equation
        parameters = {name: value for name, value in changes.items() if name not in (SPACING, FORCING)}
        if parameters:
            equation = equation.with_parameters(**parameters)
        if FORCING in changes:
            factor = changes[FORCING]
            equation = equation.with_forcing([f if f.is_closure else Scaled(f, factor) for f in equation.forcings])
        if SPACING not in changes:
            return equation, self.times
        stretch = changes[SPACING] / self.values[SPACING]
        return equation, self.times[0] + stretch * (self.times - self.times[0])

    def describe(self, changes: Mapping[str, float]) -> str:
        """The `changes` in words, beside what was stated."""
        return "; ".join(
            f"the {name} is stated as {self.values[name]:.4g}, and the frames fit {value:.4g}"
            for name, value in changes.items()
        )


def _real_number(name: str, parameter: object) -> float | None:
    """A parameter that varies continuously, or None for a switch, an order or an array."""
    if isinstance(parameter, Tensor):
        return float(parameter.detach()) if parameter.numel() == 1 and parameter.is_floating_point() else None
    if not isinstance(parameter, Real) or isinstance(parameter, bool):
        return None
    is_order = isinstance(parameter, int) and name not in ("viscosity", "drag")
    return None if is_order else float(parameter)

"""Whether known frames satisfy an equation, and if not, the likely reason."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor

from torch_cfd.equations.base import Equation
from torch_cfd.errors import BlowUpError, InputError
from torch_cfd.grid import rms
from torch_cfd.stated import FORCING, SPACING, Stated
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.solver import trajectory
from torch_cfd.stepping.stability import Stability

# A mismatch is the solver's miss of the next frame, as a share of the change between the two frames.
EXAMINE_ABOVE = 2e-4
"""Below this, the frames pass."""
COARSE_ABOVE = 2e-3
"""Above this, a grid that is too coarse fails."""
FAIL_ABOVE = 1e-2
"""Above this, the frames fail even if no cause is found."""
EXPLAINED = 1 / 3
"""A cause is named if correcting it leaves less than this share of the mismatch."""
ROUND_OFF = 1e-2
"""The share of a field's size that counts as change, so that single-precision frames of a steady flow pass."""
TOLERANCE = 1e-5
"""The solver's, which keeps its own error well below `EXAMINE_ABOVE`."""
MOST_CROSSINGS = 20
"""A flow that crosses its box more often than this between two frames is not solved: it would take very long."""
MOST_CROSSINGS_TO_FIT = 4
"""A fit solves dozens of times, and needs frames that still resemble each other."""
FIT_OPTIONS: dict[str, Any] = {"diff_step": 1e-3, "ftol": 1e-3, "xtol": 1e-5, "gtol": 1e-12, "max_nfev": 12}
"""Differences stay well above the solver's tolerance, and the search stops at the four digits that are printed."""
MOST_DOUBLINGS = 4
"""Of the stable number of steps, in the search for fixed ones."""
STEP_SLACK = 1.002
"""Keeps the number of fixed steps while a difference varies the spacing."""
NEARLY_ZERO = 1e-4
"""Where that update starts for a number that is stated as 0, in its unit. Differences are relative to it."""
JOINTLY_FITTED = 3
"""If no single value explains the frames, the first few are fitted together: the spacing, and two parameters."""
TAIL_EXPLAINS = 0.3
"""The grid is blamed if its outermost modes hold this share of the solver's miss."""


@dataclass(frozen=True)
class Verdict:
    """The outcome of a check. It unpacks as (mismatch, cause).

    Attributes:
        mismatch: The solver's miss of the next frame, as a share of the change. Infinite if it is not solved.
        cause: Why the frames fail, or None if they pass.
        specific: Whether the cause is a wrong statement, such as a swap, a sign or a value, that no finer grid mends.
    """

    mismatch: float
    cause: str | None
    specific: bool = False

    def __iter__(self) -> Iterator[Any]:
        return iter((self.mismatch, self.cause))


class Fit(NamedTuple):
    """The values that best explain some frames.

    Attributes:
        values: Under their names in `FrameCheck.stated`.
        mismatch: What they leave.
    """

    values: dict[str, float]
    mismatch: float


class FrameCheck:
    """Tests consecutive frames of one trajectory against an equation.

    Args:
        equation: The equation of that trajectory, on the frames' grid.
        frames: (time, [field,] *shape), two or more and without gaps.
        times: (time,), evenly spaced or not.

    Attributes:
        stated: What `fit` can vary: the frame spacing, each real parameter that the equation declares, and a
            factor on the forcing.
    """

    def __init__(self, equation: Equation, frames: Tensor, times: Sequence[float] | np.ndarray) -> None:
        self.equation = equation
        self.frames = frames.detach().double()
        self.times = np.asarray(times, float)
        self.states = _states(equation, self.frames)
        self.size = _norm(self.states[1:])
        self.change = _norm(self.states.diff(dim=0)) + ROUND_OFF * self.size or 1.0
        self._stated = Stated(equation, self.times)
        self.stated = self._stated.values
        self.crossings = _crossings(equation, self.states, self.times)

    def mismatch(self) -> float:
        """The solver's miss of each next frame, as a share of the change between the frames."""
        return math.inf if self.crossings > MOST_CROSSINGS else _norm(self._stated_defects) / self.change

    def verdict(self) -> Verdict:
        """The mismatch, and its likely cause if it is too large."""
        mismatch = self.mismatch()
        if mismatch <= EXAMINE_ABOVE:
            return Verdict(mismatch, None)
        if self.crossings > MOST_CROSSINGS_TO_FIT and mismatch > FAIL_ABOVE:
            return Verdict(mismatch, self._too_fast(), specific=math.isinf(mismatch))
        is_explained, cause = self._specific_cause(mismatch)
        if is_explained and cause:
            return Verdict(mismatch, cause, specific=True)
        if mismatch <= (FAIL_ABOVE if is_explained else COARSE_ABOVE):
            return Verdict(mismatch, None)
        otherwise = "the forcing, the box or another term of the equation differs" if mismatch > FAIL_ABOVE else None
        return Verdict(mismatch, self._too_coarse(mismatch) or otherwise)

    def mismatch_if_swapped(self) -> float:
        """The mismatch of a 2-D trajectory with x and y exchanged."""
        grid = self.equation.grid.resized(self.equation.grid.shape[::-1])
        if grid != self.equation.grid and not self.equation.rebuildable:
            return math.inf
        equation = self.equation if grid == self.equation.grid else self.equation.on(grid)
        return self._mismatch_of(equation, _states(equation, self.frames.mT))

    def fit(self, *names: str) -> Fit:
        """The values that best explain the frames.

        Args:
            *names: The keys of `stated` to vary together.
        """
        if self.crossings > MOST_CROSSINGS_TO_FIT:
            return Fit({name: self.stated[name] for name in names}, self.mismatch())
        units = np.array([self._stated.unit(name) for name in names])
        bounds = np.array([self._bounds(name) for name in names]).T / units
        weights = self.equation.grid.complete.multiplicity().sqrt().to(self.states.device)

        # Frames that pass need one small update, for which the stated equation's own steps serve.
        dt = self._sufficient_step() if self.mismatch() <= EXAMINE_ABOVE else None
        options = FIT_OPTIONS if dt is None else FIT_OPTIONS | {"max_nfev": 2}
        for_zero = 1.0 if dt is None else NEARLY_ZERO
        start = np.array([self.stated[name] / unit or for_zero for name, unit in zip(names, units)])

        def residuals(multiples: np.ndarray) -> np.ndarray:
            defects = self._defects_with(dict(zip(names, (multiples * units).tolist())), dt)
            return torch.view_as_real(defects * weights).flatten().cpu().numpy() / self.change

        result = least_squares(residuals, start, bounds=tuple(bounds), method="dogbox", **options)
        return Fit(dict(zip(names, (result.x * units).tolist())), math.sqrt(2 * result.cost))

    @cached_property
    def _stated_defects(self) -> Tensor:
        return _defects(self.equation, self.states, self.times)

    def _bounds(self, name: str) -> tuple[float, float]:
        lowest, highest = self._stated.bounds(name)
        if name == SPACING and self.crossings:
            highest = min(highest, 2 * self.stated[SPACING] * MOST_CROSSINGS_TO_FIT / self.crossings)
        return lowest, highest

    def _sufficient_step(self) -> float | None:
        """A fixed step that gives the defects as accurately as chosen ones, whose trials cost several times more."""
        longest = float(np.diff(self.times).max()) * STEP_SLACK
        fewest = math.ceil(self.crossings * max(self.equation.grid.shape)) or 1
        for doublings in range(MOST_DOUBLINGS):
            dt = longest / (fewest * 2**doublings)
            if _norm(self._defects_with({}, dt) - self._stated_defects) <= TOLERANCE * self.change:
                return dt
        return None

    def _defects_with(self, values: Mapping[str, float], dt: float | None) -> Tensor:
        try:
            equation, times = self._stated.applied(values)
            return _defects(equation, self.states, times, dt)
        except InputError:  # a value that the equation does not allow explains nothing
            return self.states[1:]

    def _mismatch_of(self, equation: Equation, states: Tensor) -> float:
        if _crossings(equation, states, self.times) > MOST_CROSSINGS:
            return math.inf
        return _norm(_defects(equation, states, self.times)) / self.change

    def _specific_cause(self, mismatch: float) -> tuple[bool, str]:
        """Whether another convention or other values explain the frames, and in words if they differ from ours."""
        enough = EXPLAINED * mismatch
        if mismatch > COARSE_ABOVE and (convention := self._other_convention(enough)):
            return True, convention
        fit = min((self.fit(name) for name in self.stated), key=lambda fit: fit.mismatch)
        if fit.mismatch >= enough and mismatch > FAIL_ABOVE and len(self.stated) > 1:
            fit = self.fit(*list(self.stated)[:JOINTLY_FITTED])
        wrong = {
            name: value
            for name, value in fit.values.items()
            if not math.isclose(value, self.stated[name], rel_tol=1e-3, abs_tol=1e-12)
        }
        return fit.mismatch < enough, self._stated.describe(wrong)

    def _too_fast(self) -> str:
        """Units and packing put a field off by a power of ten, so the three that slow it enough are tried."""
        cause = f"the flow would cross its box {self.crossings:.3g} times between two frames"
        least = max(1, math.ceil(math.log10(self.crossings / MOST_CROSSINGS_TO_FIT)))
        for factor in (10.0**power for power in range(least, least + 3)):
            if self._mismatch_of(self.equation, self.states / factor) * factor < FAIL_ABOVE:
                return f"the field is {factor:,.0f} times too large: {cause}"
        return f"{cause}, so the field's units, the box or the frame spacing are wrong, or the frames are too far apart"

    def _other_convention(self, enough: float) -> str | None:
        """Swapping x and y reverses advection, and so does a vorticity's other sign. Only a forcing tells which."""
        causes = []
        if self.equation.grid.ndim == 2 and self.mismatch_if_swapped() < enough:
            causes.append("the x and y axes are swapped (import with --swap-axes)")
        subject = "vorticity" if "vorticity" in self.equation.kinds.values() else "field"
        if self._mismatch_of(self.equation, -self.states) < enough:
            causes.append(f"the {subject} has the opposite sign (import with --flip-sign)")
        elif FORCING in self.stated:
            reversed_forcing = self._stated.applied({FORCING: -1.0})[0]
            if self._mismatch_of(reversed_forcing, -self.states) < enough:
                causes.append(
                    f"the {subject} and its source have the opposite sign (import with --flip-sign, and change the "
                    "sign of --forcing-amplitude)"
                )
        return ", or ".join(causes) or None

    def _too_coarse(self, mismatch: float) -> str | None:
        grid = self.equation.grid
        tail = grid.complete.tail(self.states, [7 * top // 8 for top in grid.max_modes]).max().item()
        if tail * self.size <= TAIL_EXPLAINS * mismatch * self.change:
            return None
        return (
            f"the {' × '.join(map(str, grid.shape))} grid is too coarse for this flow, or the frames are noisy: "
            f"the outermost modes hold {tail:.1e} of the field"
        )


def _states(equation: Equation, frames: Tensor) -> Tensor:
    """Frames as spectra (time, field, *modes) with every mode below Nyquist."""
    grid = equation.grid.complete
    return grid.to_spectral(frames).reshape(len(frames), -1, *grid.spectral_shape)


@torch.no_grad()
def _crossings(equation: Equation, states: Tensor, times: np.ndarray) -> float:
    """Roughly how often the flow crosses its box between two frames: the stable steps, over the points of a side."""
    start = equation.constrained(equation.grid.retain(states[:1]))
    (step,) = Stability(Integrator(equation, start[0])).largest_step(start)
    return float(np.diff(times).max() / max(step, np.finfo(float).tiny ** 0.5) / max(equation.grid.shape))


@torch.no_grad()
def _defects(equation: Equation, states: Tensor, times: np.ndarray, dt: float | None = None) -> Tensor:
    """Each frame but the first, less the solver's step from the one before."""
    starts = equation.constrained(equation.grid.retain(states[:-1]))
    integrator = Integrator(equation, starts[0])
    ends = []
    for start, t0, t1 in zip(starts, times[:-1], times[1:]):
        try:
            (block,) = trajectory(integrator, start, [t1], dt, float(t0), tolerance=TOLERANCE)
            ends.append(block.frames[0, 0])
        except BlowUpError:
            ends.append(-start)
    return states[1:] - equation.grid.complete.retain(torch.stack(ends))


def _norm(states: Tensor) -> float:
    return float(rms(states.flatten(0, 1)[None]))

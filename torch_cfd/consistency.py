"""Whether known frames satisfy an equation, and if not, the likely reason."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor

from torch_cfd.equations.base import Equation
from torch_cfd.errors import BlowUpError
from torch_cfd.forcings.base import Forcing, as_forcings
from torch_cfd.grid import rms
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.solver import trajectory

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


class Verdict(NamedTuple):
    mismatch: float
    cause: str | None  # None if the frames pass


class Fit(NamedTuple):
    values: dict[str, float]
    mismatch: float


@dataclasses.dataclass
class _Scaled(Forcing):
    forcing: Forcing
    factor: float

    def __post_init__(self) -> None:
        self.depends_on_time, self.depends_on_state = self.forcing.depends_on_time, self.forcing.depends_on_state

    def spectrum(self, equation: Equation, time: float, state: Tensor) -> Tensor:
        return self.factor * self.forcing.spectrum(equation, time, state)


class FrameCheck:
    """Tests consecutive `frames` (time, ...) of one trajectory against an equation."""

    def __init__(self, equation: Equation, frames: Tensor, times: Sequence[float] | np.ndarray) -> None:
        self.equation, self.frames, self.times = equation, frames.detach().double(), np.asarray(times, float)
        self.states = equation.grid.complete.to_spectral(self.frames).reshape(
            len(frames), -1, *equation.grid.complete.spectral_shape
        )
        self.size = _norm(self.states[1:])
        self.change = _norm(self.states.diff(dim=0)) + ROUND_OFF * self.size or 1.0
        self.stated = {"frame spacing": float(np.diff(self.times).mean())}
        if dataclasses.is_dataclass(equation):
            self.stated |= {
                name: float(torch.as_tensor(getattr(equation, name)).detach())
                for name in ("viscosity", "drag")
                if hasattr(equation, name)
            }
            self.stated |= {"forcing factor": 1.0} if as_forcings(equation.forcing) else {}

    def mismatch(self) -> float:
        return _norm(self._defects(self.equation, self.states, self.times)) / self.change

    def verdict(self) -> Verdict:
        mismatch = self.mismatch()
        return Verdict(mismatch, None if mismatch <= EXAMINE_ABOVE else self._cause(mismatch))

    def mismatch_if_swapped(self) -> float:
        """The mismatch of a 2-D trajectory with x and y exchanged."""
        grid = self.equation.grid.resized(self.equation.grid.shape[::-1])
        equation = self.equation if grid == self.equation.grid else self.equation.on(grid)
        states = grid.complete.to_spectral(self.frames.mT).reshape(len(self.frames), -1, *grid.complete.spectral_shape)
        return _norm(self._defects(equation, states, self.times)) / self.change

    def fit(self, *names: str) -> Fit:
        """The values of some of the `stated` quantities that best explain the frames."""
        rate = 1 / self.stated["frame spacing"]
        typical = {"drag": 0.1 * rate, "viscosity": 0.1 * rate / max(self.equation.grid.max_wavenumbers) ** 2}
        units = np.array([self.stated[name] or typical[name] for name in names])
        lowest = [{"frame spacing": 0.02, "forcing factor": -np.inf}.get(name, 0.0) for name in names]
        highest = [50 if name == "frame spacing" else np.inf for name in names]

        def residuals(scaled: np.ndarray) -> np.ndarray:
            values = self.stated | dict(zip(names, scaled * units))
            changes: dict[str, Any] = {name: values[name] for name in ("viscosity", "drag") if name in names}
            if "forcing factor" in names:
                changes["forcing"] = [
                    _Scaled(part, values["forcing factor"]) for part in as_forcings(self.equation.forcing)
                ]
            equation = dataclasses.replace(self.equation, **changes) if changes else self.equation  # type: ignore[type-var]
            times = self.times[0] + (self.times - self.times[0]) * values["frame spacing"] * rate
            defects = self._defects(
                equation, self.states, times
            ) * self.equation.grid.complete.multiplicity().sqrt().to(self.states.device)
            return torch.view_as_real(defects).flatten().cpu().numpy() / self.change

        result = least_squares(
            residuals,
            np.ones(len(names)),
            bounds=(lowest, highest),
            method="dogbox",
            diff_step=1e-3,
            ftol=1e-3,
            xtol=1e-5,
            gtol=1e-12,
            max_nfev=12,
        )
        return Fit(dict(zip(names, (result.x * units).tolist())), math.sqrt(2 * result.cost))

    def _cause(self, mismatch: float) -> str | None:
        grid, enough = self.equation.grid, EXPLAINED * mismatch
        if grid.ndim == 2 and mismatch > COARSE_ABOVE:
            if (
                dataclasses.is_dataclass(self.equation) or len(set(grid.shape)) == 1
            ) and self.mismatch_if_swapped() < enough:
                return (
                    "the x and y axes are swapped"
                    + ", or the vorticity has the opposite sign" * self.equation.holds_vorticity
                )
            if _norm(self._defects(self.equation, -self.states, self.times)) < enough * self.change:
                return "the field has the opposite sign"
        fit = min((self.fit(name) for name in self.stated), key=lambda fit: fit.mismatch)
        if fit.mismatch >= enough and mismatch > FAIL_ABOVE and len(self.stated) > 1:
            fit = self.fit(*list(self.stated)[:3])
        if fit.mismatch < enough:
            wrong = {
                name: value
                for name, value in fit.values.items()
                if not math.isclose(value, self.stated[name], rel_tol=1e-3, abs_tol=1e-12)
            }
            if wrong or mismatch <= FAIL_ABOVE:
                return (
                    "; ".join(
                        f"the {name} is stated as {self.stated[name]:.4g}, and the frames fit {value:.4g}"
                        for name, value in wrong.items()
                    )
                    or None
                )
        tail = grid.complete.tail(self.states, [7 * top // 8 for top in grid.max_modes]).max().item()
        if mismatch > COARSE_ABOVE and tail * self.size > 0.3 * mismatch * self.change:
            return (
                f"the {' × '.join(map(str, grid.shape))} grid is too coarse for this flow, or the frames are "
                f"noisy: the outermost modes hold {tail:.1e} of the field"
            )
        return "the forcing, the box or another term of the equation differs" if mismatch > FAIL_ABOVE else None

    @staticmethod
    @torch.no_grad()
    def _defects(equation: Equation, states: Tensor, times: np.ndarray) -> Tensor:
        starts = equation.constrained(equation.grid.retain(states[:-1]))
        integrator, ends = Integrator(equation, starts[0]), []
        for start, t0, t1 in zip(starts, times[:-1], times[1:]):
            try:
                (block,) = trajectory(integrator, start, [t1], None, float(t0), tolerance=1e-5)
                ends.append(block.frames[0, 0])
            except BlowUpError:
                ends.append(-start)
        return states[1:] - equation.grid.complete.retain(torch.stack(ends))


def _norm(states: Tensor) -> float:
    return float(rms(states.flatten(0, 1)[None]))

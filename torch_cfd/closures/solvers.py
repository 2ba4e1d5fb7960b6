"""The solver as a forecaster of stored frames, and the stretches of data that it is trained and judged on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torch_cfd.closures.base import as_closures
from torch_cfd.closures.closed import Closed
from torch_cfd.diagnostics import relative_error
from torch_cfd.equations.base import Equation
from torch_cfd.errors import BlowUpError, InputError
from torch_cfd.grid import Grid
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.schedule import Times
from torch_cfd.stepping.solver import trajectory
from torch_cfd.stepping.stability import Stability

if TYPE_CHECKING:
    from torch_cfd.storage import Dataset

ALL_FRAMES = slice(None)
STEP_SLACK = 1.02
"""A step is short enough if the error is within this factor of that with much shorter ones."""
MOST_DOUBLINGS = 8
"""Of the steps per frame, from the number that advection needs."""
FASTEST_WINDOWS = 4
"""The step is chosen on this many windows, since those with the highest speeds are the first to blow up."""


@dataclass(frozen=True, eq=False)
class Window:
    """Consecutive frames of one trajectory. A forecast starts from the first.

    Attributes:
        flow: Its equation, on the frames' grid.
        times: (time,), evenly spaced.
        frames: (time, *flow.field_shape).
    """

    flow: Equation
    times: Sequence[float]
    frames: Tensor

    @property
    def spacing(self) -> float:
        """The time between frames."""
        return (self.times[-1] - self.times[0]) / (len(self.times) - 1)

    @cached_property
    def stable_step(self) -> float:
        """The step that the plain solver's stability bound allows for these frames, on their own grid."""
        return ClosedSolver(self.flow.grid.shape).stable_step(self.flow, self.frames)


def windows_of(
    data: Dataset,
    samples: Sequence[int],
    frames: int,
    count: int,
    device: torch.device | str = "cpu",
    span: slice = ALL_FRAMES,
) -> list[Window]:
    """Windows that are spread evenly over some trajectories and their times.

    Args:
        data: An open dataset that states its equation.
        samples: The rows to take them from.
        frames: How many follow each window's first.
        count: The most windows.
        device: Where their frames go.
        span: The frames of each trajectory that they may hold.
    """
    usable = range(len(data.times))[span]
    starts = len(usable) - frames
    if frames < 1 or starts < 1 or not len(samples):
        raise InputError(
            f"a forecast of {frames} frames needs {frames + 1} in a row, and {data.path} offers {len(usable)}"
        )
    offsets = data.spacing * np.arange(frames + 1)
    places = np.unique(np.linspace(0, len(samples) * starts - 1, min(count, len(samples) * starts)).round().astype(int))
    flows: dict[int, Equation] = {}
    windows = []
    for place in places.tolist():
        row = int(samples[place // starts])
        start = usable[place % starts]
        if row not in flows:
            flows[row] = data.equation(row, dealias="3/2")
        times = (data.times[start] + offsets).tolist()
        windows.append(Window(flows[row], times, data.read(row, start, start + frames + 1).to(device)))
    return windows


@dataclass(frozen=True)
class ClosedSolver:
    """A grid, a step and a closure with which to forecast frames, differentiably.

    Args:
        shape: The computing grid, which may be finer than the frames'.
        closure: As for an equation. None is the plain solver.
        dt: An upper bound on the step. With None each forecast picks its own.
    """

    shape: tuple[int, ...]
    closure: Any = None
    dt: float | None = None

    @property
    def name(self) -> str:
        """Such as "ShellDamping at 80 × 80"."""
        models = " + ".join(type(part).__name__ for part in as_closures(self.closure))
        return f"{models or 'no closure'} at {' × '.join(map(str, self.shape))}"

    def equation(self, flow: Equation) -> Equation:
        """`flow` on the computing grid, with this closure in place of its own."""
        grid = Grid(self.shape, flow.grid.length)
        moved = flow.unclosed() if grid == flow.grid else flow.unclosed().on(grid)
        if self.closure is None:
            return moved
        if not isinstance(moved, Closed):
            raise InputError(f"{type(flow).__name__} takes no closure; derive it from `closures.Closed`")
        return moved.with_closure(self.closure)

    def forecast(self, flow: Equation, frame: Tensor, times: Times, t0: float = 0.0) -> Tensor:
        """The frames (..., time, *flow.field_shape) at `times`, from a `frame` of `flow` at `t0`."""
        return evolve(self.equation(flow), flow, frame, times, self.dt, t0)

    def errors(self, window: Window) -> Tensor:
        """The relative error (time,) of each frame that is forecast in `window`."""
        forecast = self.forecast(window.flow, window.frames[0], window.times[1:], window.times[0])
        return relative_error(forecast, window.frames[1:], len(window.flow.field_shape))

    @torch.no_grad()
    def mean_errors(self, windows: Sequence[Window]) -> Tensor:
        """The mean of `errors` over `windows`, (time,) on the CPU. It is infinite if any forecast blows up."""
        try:
            return torch.stack([self.errors(window) for window in windows]).mean(0).cpu()
        except BlowUpError:
            return torch.full((len(windows[0].times) - 1,), math.inf)

    @torch.no_grad()
    def stable_step(self, flow: Equation, frames: Tensor) -> float:
        """The step that the solver's stability bound allows for all `frames` (time, *flow.field_shape) of `flow`."""
        equation = self.equation(flow)
        states = equation.grid.retain(flow.to_state(frames))
        return Stability(Integrator(equation, states[:1])).largest_step(states).min().item()

    def with_longest_step(self, windows: Sequence[Window]) -> ClosedSolver:
        """The same with the fewest steps per frame that are stable for `windows`, and leave the last error as it is."""
        spacing = windows[0].spacing
        fastest = sorted(windows, key=lambda window: window.stable_step)[:FASTEST_WINDOWS]

        def error(steps: int) -> float:
            return replace(self, dt=spacing / steps).mean_errors(fastest)[-1].item()

        stable = min(self.stable_step(window.flow, window.frames) for window in fastest)
        steps = max(1, math.ceil(spacing / stable))
        errors = {steps: error(steps)}
        for _ in range(MOST_DOUBLINGS):
            errors[2 * steps] = error(2 * steps)
            if math.isfinite(errors[steps]) and errors[steps] <= STEP_SLACK * errors[2 * steps]:
                break
            steps *= 2
        too_few = steps // 2 if steps // 2 in errors else steps
        allowed = STEP_SLACK * errors[steps]
        while steps - too_few > 1 and math.isfinite(allowed):
            middle = (steps + too_few) // 2
            if error(middle) <= allowed:
                steps = middle
            else:
                too_few = middle
        return replace(self, dt=spacing / steps)


def evolve(equation: Equation, flow: Equation, frame: Tensor, times: Times, dt: float | None, t0: float) -> Tensor:
    """`solve` on another grid than the frames'.

    Args:
        equation: What to solve, on the computing grid.
        flow: The same on the frames' grid.
        frame: (..., *flow.field_shape) at `t0`.
        times: As in `solve`, like `dt` and `t0`.

    Returns:
        (..., time, *flow.field_shape).
    """
    state = equation.grid.retain(flow.to_state(frame, "the frame"))
    if not torch.view_as_real(state).sum().isfinite():
        raise InputError("the frame holds NaN or infinite values")
    batch_shape = state.shape[: -flow.grid.ndim - 1]
    pieces: list[list[Tensor]] = [[] for _ in range(math.prod(batch_shape))]
    for block in trajectory(Integrator(equation, state), state, times, dt, t0):
        for sample, frames in zip(block.samples or range(len(pieces)), flow.to_field(block.frames)):
            pieces[sample].append(frames)
    return torch.stack([torch.cat(own) for own in pieces]).view(*batch_shape, -1, *flow.field_shape)

"""The residual R_i = (ω_i − Φ(ω_{i−1})) / Δt_i, and its norm."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune import quadrature
from finetune.bridge import Bridge
from finetune.norms import NORMS, nyquist_squares, spectral_squares
from finetune.smaller import frames_per_piece, smallest_grid
from torch_cfd.derivatives import is_transformed, records_graph
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.stepping.reuse import integrator_for
from torch_cfd.stepping.schedule import Times, checked_times

METHODS = ("solver", "quadrature")
BRIDGE_ACCURACY = {torch.float32: 1e-6, torch.float64: 1e-10}
"""The error of the solver's steps that is negligible at each precision."""


def residual(
    flow: Equation,
    frames: Tensor,
    times: Times,
    dt: float | None = None,
    stepper: str = "etdrk4",
    *,
    tolerance: float | None = None,
    method: str = "solver",
) -> Tensor:
    """The residual of every frame but the first. It is differentiable.

    Args:
        flow: The equation.
        frames: (..., time, [field,] *shape), of which the first is known.
        times: (time,).
        dt: Bounds Φ's step. By default each trajectory gets steps that meet the `tolerance`.
        stepper: A name from `torch_cfd.STEPPERS`.
        tolerance: The relative error that Φ may add up to. By default it is negligible at the frames' precision.
        method: "solver" takes the solver as Φ. "quadrature" integrates N through its values at the frames, which is
            many times cheaper, and as accurate as the frames resolve time.

    Returns:
        (..., time − 1, [field,] *shape).
    """
    bridged = _Bridged(flow, frames, times, dt, stepper, tolerance, method)
    result = _joined([flow.to_field(_joined(list(pieces)))[None] for pieces in bridged.ends()])
    intervals = bridged.intervals.view(-1, *[1] * len(flow.field_shape))
    result = result.sub_(bridged.trajectories[:, 1:]).div_(-intervals)
    bridged.require_finite(result)
    return result.view(*bridged.batch_shape, *result.shape[1:])


def residual_norm(
    flow: Equation,
    frames: Tensor,
    times: Times,
    norm: str = "h-1",
    dt: float | None = None,
    stepper: str = "etdrk4",
    **options: Any,
) -> Tensor:
    """The RMS over frames of |R_i|, with |R|² = Σ_k w(k) |R̂(k)|². It is differentiable.

    Args:
        flow: The equation.
        frames: (..., time, [field,] *shape), of which the first is known.
        times: (time,).
        norm: "l2" for w = 1, or "h-1" for w = |k|⁻² and no mean.
        dt: As for `residual`.
        stepper: As for `residual`.
        **options: `tolerance` and `method`, as for `residual`.

    Returns:
        (...).
    """
    if norm not in NORMS:
        raise InputError(f"norm must be 'h-1' or 'l2'; got {norm!r}")
    bridged = _Bridged(flow, frames, times, dt, stepper, **options)
    grid = flow.grid.complete
    squares = []
    for ends, fields, spectra in zip(bridged.ends(), bridged.fields, bridged.spectra):
        inside = []
        done = 1
        for piece in ends:
            inside.append(spectral_squares(grid, spectra[done : done + len(piece)] - grid.retain(piece), norm))
            done += len(piece)
        squares.append(torch.cat(inside) + nyquist_squares(grid, fields[1:], norm))
    square = (torch.stack(squares) / bridged.intervals.square()).mean(1).view(bridged.batch_shape)
    bridged.require_finite(square)
    positive = square > 0
    root = torch.where(positive, square, 1.0).sqrt()  # the root has no gradient at 0
    return torch.where(positive, root, 0.0)


class _Bridged:
    """The checked arguments of `residual`, and Φ of their frames.

    Attributes:
        trajectories: The frames as (trajectory, time, [field,] *shape).
        fields: The same, always with the field axis.
        spectra: Theirs, with every mode below Nyquist.
        intervals: (time − 1,).
    """

    def __init__(
        self,
        flow: Equation,
        frames: Tensor,
        times: Times,
        dt: float | None,
        stepper: str,
        tolerance: float | None = None,
        method: str = "solver",
    ) -> None:
        self.times, self.trajectories, self.batch_shape = checked_trajectories(flow, frames, times)
        if method not in METHODS:
            raise InputError(f"method must be 'solver' or 'quadrature'; got {method!r}")
        if tolerance is not None and not 0 < tolerance < 1:
            raise InputError(f"tolerance must lie between 0 and 1; got {tolerance}")
        if method == "quadrature" and (dt, stepper, tolerance) != (None, "etdrk4", None):
            raise InputError("the quadrature takes no steps, so it has no dt, stepper or tolerance")
        self.flow = flow
        self.dt = dt
        self.stepper = stepper
        self.tolerance = tolerance
        self.method = method
        self.fields = self.trajectories.view(*self.trajectories.shape[:2], -1, *flow.grid.shape)
        self.spectra = flow.grid.complete.to_spectral(self.fields, repeatable=True)
        self.intervals = torch.from_numpy(np.diff(self.times)).to(frames)

    def ends(self) -> Iterator[Iterator[Tensor]]:
        """For each trajectory, Φ(ω_{i−1}) in pieces (time, field, *modes), which may lack the highest modes."""
        flow = self.flow
        states = flow.constrained(flow.grid.retain(self.spectra))
        example = states[:, 0].reshape(*self.batch_shape, *states.shape[2:])
        integrator = integrator_for(flow, example, self.stepper, compiled=True)
        for sample, own in enumerate(states):
            if self.method == "quadrature":
                yield quadrature.propagate(integrator, own, self.times, sample)
            else:
                ends = _solver_ends(Bridge(integrator, own[0], self.times, sample), own, self.dt, self.tolerance)
                yield iter(ends.split(frames_per_piece(own)))
        integrator.release_tables()

    def require_finite(self, result: Tensor) -> None:
        """Refuse a `result` in which Φ has overflowed."""
        if not math.isfinite(result.sum().item()):
            raise InputError(f"the solver blew up between two frames; use a smaller {'dt' if self.dt else 'tolerance'}")


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _solver_ends(bridge: Bridge, states: Tensor, dt: float | None, tolerance: float | None) -> Tensor:
    """Φ of the `states` (time, field, *modes) by the solver, with `dt` and `tolerance` as for `residual`."""
    if dt is not None:
        bridge.dt = dt
        return bridge.propagate(states[1:])
    if tolerance is None:
        return _bridged(bridge, states, BRIDGE_ACCURACY[states.dtype.to_real()])
    ends = _on_smaller_grid(bridge, states, tolerance)
    return _bridged(bridge, states, tolerance) if ends is None else ends


def _bridged(bridge: Bridge, states: Tensor, tolerance: float) -> Tensor:
    bridge.choose_steps(states[1:], tolerance)
    return bridge.propagate(states[1:])


def _on_smaller_grid(bridge: Bridge, states: Tensor, tolerance: float) -> Tensor | None:
    """Φ of the `states` (time, field, *modes), if a smaller grid holds them, the source and the result. Else None."""
    integrator = bridge.integrator
    sources = integrator.sources
    is_tracked = integrator.term.tracked or records_graph(states, integrator.linear, *sources.tensors)
    if is_tracked or is_transformed() or math.prod(sources.batch_shape) > 1:
        return None
    held = states if sources.steady is None else torch.cat([states, sources.steady])
    grid = smallest_grid(bridge.flow, held, tolerance)
    if grid == bridge.grid:
        return None
    ends = _bridged(bridge.on(grid), grid.retain(states), tolerance)
    return ends if grid.tail(ends).max() <= tolerance else None


def checked_trajectories(
    flow: Equation, frames: Tensor, times: Times, known: int = 1, gaps: bool = False
) -> tuple[np.ndarray, Tensor, torch.Size]:
    """Check a batch of trajectories.

    Args:
        flow: The equation.
        frames: (..., time, [field,] *shape).
        times: (time,).
        known: How many of the frames are known.
        gaps: Whether those may hold NaN.

    Returns:
        The times, the frames as (trajectory, time, [field,] *shape), and their batch shape.
    """
    times = checked_times(times)
    expected = (len(times), *flow.field_shape)
    flow.grid.require_field(frames, "frames")
    if frames.shape[-len(expected) :] != expected or not frames.numel():
        raise InputError(f"frames has shape {tuple(frames.shape)}, which must end in {expected} for {len(times)} times")
    if not 1 <= known < len(times):
        raise InputError(f"there must be at least one known frame and one more; got {known} known of {len(times)}")
    trajectories = frames.reshape(-1, *expected)
    if not math.isfinite(trajectories[:, known if gaps else 0 :].sum().item()):
        raise InputError("frames holds NaN or infinite values" + (" after the known ones" if gaps else ""))
    return times, trajectories, frames.shape[: -len(expected)]

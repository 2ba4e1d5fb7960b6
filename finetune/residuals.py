"""The residual R_i = (ω_i − Φ(ω_{i−1})) / Δt_i, and its norms."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune import quadrature
from finetune.bridge import Bridge
from finetune.smaller import smallest_grid
from torch_cfd.derivatives import is_transformed, records_graph
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.stepping.reuse import integrator_for
from torch_cfd.stepping.schedule import Times, checked_times

NORMS = ("h-1", "l2")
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
    times, trajectories, batch_shape = checked_trajectories(flow, frames, times)
    if method not in METHODS:
        raise InputError(f"method must be 'solver' or 'quadrature'; got {method!r}")
    if tolerance is not None and not 0 < tolerance < 1:
        raise InputError(f"tolerance must lie between 0 and 1; got {tolerance}")
    if method == "quadrature" and (dt, stepper, tolerance) != (None, "etdrk4", None):
        raise InputError("the quadrature takes no steps, so it has no dt, stepper or tolerance")
    states = flow.to_state(trajectories)
    integrator = integrator_for(flow, states[:, 0].reshape(*batch_shape, *states.shape[2:]), stepper, compiled=True)
    ends = []
    for sample, state in enumerate(states):
        if method == "quadrature":
            ends.append(quadrature.propagate(integrator, state, times, sample))
        else:
            ends.append(_solver_ends(Bridge(integrator, state[0], times, sample), state, dt, tolerance))
    integrator.release_tables()
    intervals = torch.from_numpy(np.diff(times)).to(frames).view(-1, *[1] * len(flow.field_shape))
    result = flow.to_field(torch.stack(ends) if len(ends) > 1 else ends[0][None])
    result = result.sub_(trajectories[:, 1:]).div_(-intervals)
    if not result.sum().isfinite():
        raise InputError(f"the solver blew up between two frames; use a smaller {'dt' if dt else 'tolerance'}")
    return result.view(*batch_shape, *result.shape[1:])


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
    power, wavenumbers = flow.grid.power(residual(flow, frames, times, dt, stepper, **options))
    if norm == "h-1":
        squared = torch.as_tensor(sum(k**2 for k in wavenumbers))
        power = power * squared.reciprocal().nan_to_num(posinf=0.0).to(power)
    square = power.flatten(-len(flow.field_shape)).sum(-1).mean(-1)
    positive = square > 0
    root = torch.where(positive, square, 1.0).sqrt()  # the root has no gradient at 0
    return torch.where(positive, root, 0.0)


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


def defect_norm(grid: Grid, defects: Tensor, intervals: list[float], norm: str) -> Tensor:
    """`residual_norm` from the spectra (time, field, *modes) of ω_i − Φ(ω_{i−1})."""
    weight = grid.multiplicity() * (grid.inverse_wavenumber_squared() if norm == "h-1" else 1.0)
    # As one product of real numbers, which makes no complex temporaries.
    weights = weight.expand(grid.spectral_shape).repeat_interleave(2).to(defects.real)
    squares = (torch.view_as_real(defects).flatten(-grid.ndim - 1).square() @ weights).sum(1)
    return (squares / squares.new_tensor(intervals).square()).mean().sqrt()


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
    if not trajectories[:, known if gaps else 0 :].sum().isfinite():
        raise InputError("frames holds NaN or infinite values" + (" after the known ones" if gaps else ""))
    return times, trajectories, frames.shape[: -len(expected)]

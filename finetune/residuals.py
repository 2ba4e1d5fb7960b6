"""The residual R_i = (ω_i − Φ(ω_{i−1})) / Δt_i, and its norms."""

import numpy as np
import torch
from torch import Tensor

from finetune.bridge import Bridge
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.schedule import Times, checked_times

NORMS = ("h-1", "l2")
BRIDGE_ACCURACY = {torch.float32: 1e-6, torch.float64: 1e-10}


def residual(flow: Equation, frames: Tensor, times: Times, dt: float | None = None, stepper: str = "etdrk4") -> Tensor:
    """R for `frames` (..., time, nx, ny), of which the first is known: (..., time − 1, nx, ny).

    Φ is the solver, in steps of at most `dt`. By default each trajectory gets steps whose error is
    negligible at its precision. The result is differentiable.
    """
    times, trajectories, batch_shape = checked_trajectories(flow, frames, times)
    states = flow.to_state(trajectories)
    integrator, ends = Integrator(flow, states[:, 0].reshape(*batch_shape, *states.shape[2:]), stepper), []
    for sample, state in enumerate(states):
        bridge = Bridge(integrator, state[0], times, sample)
        if dt is None:
            bridge.choose_steps(state[1:], BRIDGE_ACCURACY[frames.dtype])
        else:
            bridge.dt = dt
        ends.append(bridge.propagate(state[1:]))
    intervals = torch.from_numpy(np.diff(times)).to(frames).view(-1, *[1] * len(flow.field_shape))
    result = (trajectories[:, 1:] - flow.to_field(torch.stack(ends))) / intervals
    if not result.sum().isfinite():
        raise InputError(f"the solver blew up between two frames; use a smaller dt than {dt or bridge.dt:g}")
    return result.view(*batch_shape, *result.shape[1:])


def residual_norm(
    flow: Equation, frames: Tensor, times: Times, norm: str = "h-1", dt: float | None = None, stepper: str = "etdrk4"
) -> Tensor:
    """The RMS over frames of |R_i|, for `frames` (..., time, nx, ny) with one time each, the first known: (...).

    |R|² = Σ_k w(k) |R̂(k)|², with w = 1 for "l2", and for "h-1" w = |k|⁻² and no mean.
    """
    if norm not in NORMS:
        raise InputError(f"norm must be 'h-1' or 'l2'; got {norm!r}")
    power, wavenumbers = flow.grid.power(residual(flow, frames, times, dt, stepper))
    if norm == "h-1":
        power = power * torch.as_tensor(sum(k**2 for k in wavenumbers)).reciprocal().nan_to_num(posinf=0.0).to(power)
    square = power.flatten(-len(flow.field_shape)).sum(-1).mean(-1)
    return torch.where(square > 0, square, 1.0).sqrt() * (square > 0)  # the root has no gradient at 0


def defect_norm(grid: Grid, defects: Tensor, intervals: list[float], norm: str) -> Tensor:
    """`residual_norm` from the spectra (time, field, *modes) of ω_i − Φ(ω_{i−1})."""
    weight = grid.multiplicity() * (grid.inverse_wavenumber_squared() if norm == "h-1" else 1.0)
    weighted = torch.view_as_real(defects).flatten(-grid.ndim - 1).square() @ weight.expand(
        grid.spectral_shape
    ).repeat_interleave(2).to(defects.real)
    return (weighted.sum(1) / weighted.new_tensor(intervals).square()).mean().sqrt()


def checked_trajectories(
    flow: Equation, frames: Tensor, times: Times, known: int = 1
) -> tuple[np.ndarray, Tensor, torch.Size]:
    """The times, the frames as (trajectory, time, ...), and their batch shape."""
    times, trailing = checked_times(times), len(flow.field_shape) + 1
    flow.grid.require_field(frames, "frames")
    if frames.shape[-trailing:] != (len(times), *flow.field_shape) or not frames.numel():
        raise InputError(
            f"frames has shape {tuple(frames.shape)}, which must end in {(len(times), *flow.field_shape)} for "
            f"{len(times)} times"
        )
    if not 1 <= known < len(times):
        raise InputError(f"there must be at least one known frame and one more; got {known} known of {len(times)}")
    if not frames.sum().isfinite():
        raise InputError("frames holds NaN or infinite values")
    return times, frames.reshape(-1, *frames.shape[-trailing:]), frames.shape[:-trailing]

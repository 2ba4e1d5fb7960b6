"""`solve`: from an initial field to a trajectory."""

import math
import warnings
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from torch_cfd._support.memory import require_memory
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError, ResolutionWarning
from torch_cfd.grid import Grid
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.schedule import Block, Times, checked_times, fixed_steps, spans
from torch_cfd.stepping.step_control import DEFAULT_TOLERANCE, AdaptiveSteps

UNRESOLVED_TAIL = 0.02
TRANSFORM_POINTS = 2**18
"""Frames go to physical space in pieces of this size, whose temporaries stay in the cache."""


def solve(
    equation: Equation,
    initial: Tensor,
    times: Times,
    dt: float | None = None,
    stepper: str = "etdrk4",
    *,
    t0: float = 0.0,
    tolerance: float = DEFAULT_TOLERANCE,
    compiled: bool = True,
) -> Tensor:
    """Evolve `initial` (..., nx, ny) from `t0`, and return the fields (..., len(times), nx, ny).

    The result has the dtype and device of `initial`, and is differentiable in it, in the equation's
    parameters and in the forcing. Only the grid's retained modes of `initial` are used, also at `t0`.

    Args:
        times: Absolute and increasing. They may include `t0`.
        dt: An upper bound on the step: each interval between outputs is split evenly. With None,
            each sample picks its own steps, whatever its batch.
        stepper: A name from `STEPPERS`.
        tolerance: With `dt=None`, the relative error that may be added while the field changes by its
            own size. A chaotic flow then amplifies it.
        compiled: False keeps to plain torch operations on the CPU too.

    Raises:
        BlowUpError: A sample became unbounded.
    """
    times = checked_times(times, t0)
    equation.grid.require_field(initial, "the initial field")
    batch_shape = initial.shape[: -len(equation.field_shape)]
    if not initial.is_cuda:
        working = working_bytes(equation.grid, initial.nbytes, initial.itemsize * math.prod(equation.field_shape))
        require_memory(
            initial.nbytes * len(times) + working, f"solving for {len(times)} frames of {tuple(initial.shape)}"
        )
    result = initial.new_empty((math.prod(batch_shape), len(times), *equation.field_shape))
    if result.numel():
        state = equation.to_state(initial, "the initial field")
        if not torch.view_as_real(state).sum().isfinite():
            raise InputError("the initial field holds NaN or infinite values")
        blocks = trajectory(Integrator(equation, state, stepper, compiled), state, times, dt, t0, tolerance)
        result = _assemble(equation, blocks, result)
        _warn_if_unresolved(equation, state, result[:, -1])
    return result.view(*batch_shape, *result.shape[1:])


def trajectory(
    integrator: Integrator,
    state: Tensor,
    times: Times,
    dt: float | None,
    t0: float = 0.0,
    tolerance: float = DEFAULT_TOLERANCE,
) -> Iterator[Block]:
    """The spectra of `solve`, in blocks as they become ready, with the batch flattened."""
    times = checked_times(times, t0)
    if not 0 < tolerance < 1:
        raise InputError(f"tolerance must lie between 0 and 1; got {tolerance}")
    state = state.reshape(-1, *state.shape[-integrator.equation.grid.ndim - 1 :])
    if times[0] == t0:
        yield Block(None, 0, state[:, None])
    if dt is None:
        yield from AdaptiveSteps(integrator, tolerance).march(state, spans(t0, times))
    else:
        yield from fixed_steps(integrator, state, spans(t0, times), float(dt))


def working_bytes(grid: Grid, batch_bytes: int, sample_bytes: int) -> float:
    """Roughly the memory that stepping takes, for fields of these sizes."""
    return (8 * batch_bytes + 14 * sample_bytes) * 2 * math.prod(grid.spectral_shape) / math.prod(grid.shape)


def resolution_warning(tail: float) -> str | None:
    """What to tell the user about a flow with this `Grid.tail`."""
    if tail <= UNRESOLVED_TAIL:
        return None
    return (
        f"the grid does not resolve the flow: its outermost modes hold {tail:.1%} of the field. Use a finer grid "
        "or more viscosity."
    )


@torch.no_grad()
def _warn_if_unresolved(equation: Equation, initial_state: Tensor, final: Tensor) -> None:
    """Only a tail that the flow built up counts: a noisy initial field is the caller's choice."""
    tail = equation.grid.tail(equation.grid.to_spectral(final.detach())).max().item()
    if (message := resolution_warning(tail)) and tail > 2 * equation.grid.tail(initial_state.detach()).max().item():
        warnings.warn(message, ResolutionWarning, stacklevel=4)


def _assemble(equation: Equation, blocks: Iterable[Block], result: Tensor) -> Tensor:
    """Fill `result` (sample, time, ...). Frames with a graph go in at once, to keep the backward pass linear."""
    flat, tracked_rows, tracked = result.flatten(0, 1), [], []
    piece = max(1, TRANSFORM_POINTS // flat[0].numel())
    for samples, first_frame, frames in blocks:
        starts = torch.tensor(range(len(result)) if samples is None else samples) * result.shape[1] + first_frame
        targets, frames = (
            (starts[:, None] + torch.arange(frames.shape[1])).flatten().to(result.device, non_blocking=True),
            frames.flatten(0, 1),
        )
        if frames.requires_grad:
            tracked_rows.append(targets)
            tracked.append(equation.to_field(frames))
            continue
        size = len(frames) if result.is_cuda else piece
        for part, spectra in zip(targets.split(size), frames.split(size)):
            flat.index_copy_(0, part, equation.to_field(spectra))
    if tracked:
        flat = flat.index_copy(0, torch.cat(tracked_rows), torch.cat(tracked))
    return flat.view(result.shape)

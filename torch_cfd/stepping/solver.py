"""`solve`: from an initial field to a trajectory."""

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from torch_cfd._support.memory import require_memory
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError, ResolutionWarning
from torch_cfd.forcings.base import flat_batch
from torch_cfd.grid import Grid, as_tensor
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.knots import own_frames, with_knots
from torch_cfd.stepping.precision import fits_single_precision
from torch_cfd.stepping.repeated import note_call, repeated_call
from torch_cfd.stepping.resolution import UNRESOLVED_TAIL, TailWatch, resolution_warning
from torch_cfd.stepping.reuse import integrator_for
from torch_cfd.stepping.schedule import Block, Progress, Times, checked_times, fixed_steps, spans
from torch_cfd.stepping.short import short_run
from torch_cfd.stepping.step_control import DEFAULT_TOLERANCE, AdaptiveSteps

__all__ = ["UNRESOLVED_TAIL", "resolution_warning", "solve", "trajectory", "working_bytes"]

TRANSFORM_POINTS = 2**18
"""Frames go to physical space in pieces of this size, whose temporaries stay in the cache."""
SMALL_POINTS = 2**19
"""A field of this size is transformed before the memory for its run is known to suffice."""
BATCH_COPIES = 8
SAMPLE_COPIES = 14
"""Stepping holds about this many states of the whole batch, and of one sample for its tables and the kernel."""


@overload
def solve(equation: Equation, initial: Tensor, times: Times, *args: Any, **options: Any) -> Tensor: ...
@overload
def solve(equation: Equation, initial: np.ndarray, times: Times, *args: Any, **options: Any) -> np.ndarray: ...
def solve(
    equation: Equation,
    initial: Tensor | np.ndarray,
    times: Times,
    dt: float | None = None,
    stepper: str = "etdrk4",
    *,
    t0: float = 0.0,
    tolerance: float = DEFAULT_TOLERANCE,
    compiled: bool = True,
    progress: bool = False,
) -> Tensor | np.ndarray:
    """Evolve a field, and return it at the given times.

    Args:
        equation: What to solve.
        initial: The fields at `t0`, (..., *equation.field_shape), in float32 or float64. Only the grid's retained
            modes are used, also for a frame at `t0`.
        times: Absolute and increasing. They may include `t0`.
        dt: An upper bound on the step: each interval between outputs is split evenly. With None,
            each sample picks its own steps, whatever its batch.
        stepper: A name from `STEPPERS`.
        t0: The time of `initial`.
        tolerance: With `dt=None`, the relative error that may be added to each field while it changes by its
            own size. A chaotic flow then amplifies it.
        compiled: False keeps to plain torch operations.
        progress: Whether to show a progress bar on a terminal.

    Returns:
        (..., len(times), *equation.field_shape), of the type and on the device of `initial`. A tensor is
        differentiable in `initial`, in the equation's parameters and in the forcing. An array gives an array.

    Raises:
        BlowUpError: A sample became unbounded.
    """
    wants_array = isinstance(initial, np.ndarray)
    field = as_tensor(initial)
    equation.grid.require_field(field, "the initial field")
    with torch.no_grad() if wants_array else contextlib.nullcontext():
        result, tail = _solved(equation, field, times, dt, stepper, t0, tolerance, compiled, progress)
    message = resolution_warning(tail)
    if message and equation.closure is None:  # a closure stands for what the grid lacks
        warnings.warn(message, ResolutionWarning, stacklevel=2)
    return result.numpy() if wants_array else result


def _solved(
    equation: Equation,
    field: Tensor,
    times: Times,
    dt: float | None,
    stepper: str,
    t0: float,
    tolerance: float,
    compiled: bool,
    progress: bool,
) -> tuple[Tensor, float]:
    """The result of `solve` for a tensor, and the largest tail that it has built up."""
    is_plain = 0 < tolerance < 1 and not progress
    if is_plain and compiled:
        repeated = repeated_call(equation, field, times, dt, stepper, t0)
        if repeated is not None:
            return repeated, 0.0
    is_small = field.numel() > 0 and (field.is_cuda or field.numel() <= SMALL_POINTS)
    start = _start(equation, field, stepper, compiled) if is_small else None
    if start is not None and is_plain:
        integrator, state = start
        short = short_run(integrator, flat_batch(equation, state), times, dt, t0)
        if short is not None:
            frames, tail = short
            if not tail:  # a repeat would only find it again, and leave the work to this path
                note_call(integrator, field, state, times, dt, t0)
            return equation.to_field(frames.view(*integrator.sources.batch_shape, *frames.shape[1:])), tail
    times = checked_times(times, t0)
    batch_shape = field.shape[: -len(equation.field_shape)]
    result = _allocated(equation, field, math.prod(batch_shape), len(times))
    if not result.numel():
        return result.view(*batch_shape, *result.shape[1:]), 0.0
    integrator, state = start or _start(equation, field, stepper, compiled)
    if not torch.view_as_real(state).sum().isfinite():
        raise InputError("the initial field holds NaN or infinite values")
    watch = TailWatch(equation, flat_batch(equation, state))
    with _bar(progress, t0, times[-1]) as report:
        result = _assemble(equation, trajectory(integrator, state, times, dt, t0, tolerance, report), result, watch)
    integrator.release_tables()
    return result.view(*batch_shape, *result.shape[1:]), watch.largest()


def _start(equation: Equation, field: Tensor, stepper: str, compiled: bool) -> tuple[Integrator, Tensor]:
    state = equation.to_state(field, "the initial field")
    return integrator_for(equation, state, stepper, compiled), state


def trajectory(
    integrator: Integrator,
    state: Tensor,
    times: Times,
    dt: float | None,
    t0: float = 0.0,
    tolerance: float = DEFAULT_TOLERANCE,
    progress: Progress = None,
) -> Iterator[Block]:
    """The spectra of `solve`, in blocks as they become ready, with the batch flattened.

    Args:
        integrator: Takes the steps.
        state: (..., field, *modes) at `t0`.
        times: As in `solve`, like `dt`, `t0` and `tolerance`.
        progress: Is told the time reached, now and then.
    """
    times = checked_times(times, t0)
    if not 0 < tolerance < 1:
        raise InputError(f"tolerance must lie between 0 and 1; got {tolerance}")
    state = flat_batch(integrator.equation, state)
    dtype = state.dtype
    if times[0] == t0:
        yield Block(None, 0, state[:, None])
    schedule = spans(t0, times)
    if dtype == torch.complex64 and schedule and not fits_single_precision(integrator, state, t0, times[-1]):
        integrator = integrator.relative(dtype=torch.complex128)
        state = state.to(torch.complex128)
    knotted = with_knots(integrator, t0, times) if dt is None else None
    if dt is not None:
        blocks = fixed_steps(integrator, state, schedule, float(dt), progress)
    elif knotted is None:
        blocks = AdaptiveSteps(integrator, tolerance).march(state, schedule, progress)
    else:
        stops, is_own = knotted
        steps = AdaptiveSteps(integrator, tolerance, on_knots=True)
        blocks = own_frames(steps.march(state, spans(t0, stops), progress), is_own)
    for block in blocks:
        yield block._replace(frames=block.frames.to(dtype))


def working_bytes(grid: Grid, batch_bytes: int, sample_bytes: int) -> float:
    """Roughly the memory that stepping on `grid` takes, if the whole batch's fields and one sample's take these."""
    state_per_field = 2 * math.prod(grid.spectral_shape) / math.prod(grid.shape)
    return (BATCH_COPIES * batch_bytes + SAMPLE_COPIES * sample_bytes) * state_per_field


def _allocated(equation: Equation, initial: Tensor, samples: int, frames: int) -> Tensor:
    """Room for the result (sample, time, ...), if the run fits in memory."""
    shape = equation.field_shape
    if not initial.is_cuda:
        working = working_bytes(equation.grid, initial.nbytes, initial.itemsize * math.prod(shape))
        require_memory(initial.nbytes * frames + working, f"solving for {frames} frames of {tuple(initial.shape)}")
    return initial.new_empty((samples, frames, *shape))


@contextlib.contextmanager
def _bar(shown: bool, start: float, end: float) -> Iterator[Progress]:
    """A function that moves a progress bar to a time, or None."""
    if not shown or end == start:
        yield None
        return
    from torch_cfd._support.progress import progress

    with progress("solve", 100, unit="%") as bar:
        yield lambda time: bar.update(round(100 * (time - start) / (end - start)) - bar.n)


def _assemble(equation: Equation, blocks: Iterable[Block], result: Tensor, watch: TailWatch) -> Tensor:
    """Fill `result` (sample, time, ...). Frames with a graph go in at once, to keep the backward pass linear."""
    flat = result.flatten(0, 1)
    frames_per_piece = max(1, TRANSFORM_POINTS // flat[0].numel())
    tracked_rows = []
    tracked = []
    for block in blocks:
        watch.see(block)
        samples = np.arange(len(result)) if block.samples is None else np.array(block.samples)
        starts = samples * result.shape[1] + block.first_frame
        targets = torch.from_numpy(np.add.outer(starts, np.arange(block.frames.shape[1])).flatten()).to(result.device)
        frames = block.frames.flatten(0, 1)
        if frames.requires_grad:
            tracked_rows.append(targets)
            tracked.append(equation.to_field(frames))
            continue
        size = len(frames) if result.is_cuda else frames_per_piece
        for part, spectra in zip(targets.split(size), frames.split(size)):
            flat.index_copy_(0, part, equation.to_field(spectra))
    if tracked:
        flat = flat.index_copy(0, torch.cat(tracked_rows), torch.cat(tracked))
    return flat.view(result.shape)

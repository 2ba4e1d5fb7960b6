"""A small run to a single frame, as in a loop that calls `solve` for each step.

The checks of a whole run would cost many such steps. Here two sums of each state show that none of them could find
anything, and the full checks take over wherever they do not.
"""

import math
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from torch_cfd.derivatives import is_transformed
from torch_cfd.spectra import default_inner, tail_weights
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.precision import fits_at_sizes
from torch_cfd.stepping.resolution import BUILT_UP, UNRESOLVED_TAIL, TailWatch
from torch_cfd.stepping.schedule import STEPS_PER_CHECK, SUSPECT_GROWTH, Block, BlowUpGuard, Times, steps_within

MOST_MODES = 2**17
MOST_GPU_MODES = 2**23
"""In a batch. The steps of a larger one outweigh the checks."""
USUAL_SIZES = (1e-5, 1e5)
USUAL_DURATIONS = (1e-12, 1e12)
"""Runs between these bounds are shown once, for each equation, to fit single precision."""
MARGIN = 0.9
"""Leaves room for sums that round differently from those of the full checks."""

_powers: WeakKeyDictionary[Integrator, Tensor | None] = WeakKeyDictionary()


def short_run(
    integrator: Integrator, state: Tensor, times: Times, dt: float | None, t0: float
) -> tuple[Tensor, float] | None:
    """The result of `trajectory` for a small and usual run to one time, and None for any other.

    Args:
        integrator: Takes the steps.
        state: (sample, field, *modes) at `t0`.
        times: As in `solve`, like `dt` and `t0`. They have not been checked.

    Returns:
        The frames (sample, 1, field, *modes), and what `TailWatch.largest` gives for them.
    """
    duration = short_duration(times, t0)
    if duration is None or dt is None or is_transformed():
        return None
    if state.numel() > (MOST_MODES if state.is_cpu else MOST_GPU_MODES):
        return None
    steps = steps_within(duration, float(dt))
    weights = power_weights(integrator, state)
    if weights is None or steps > STEPS_PER_CHECK:
        return None
    before = tail_powers(as_numbers(state), weights).tolist()
    if not is_usual(before):
        return None
    frames = integrator.advance(state, t0, duration / steps, steps)
    if all(map(is_calm, before, tail_powers(as_numbers(frames), weights).tolist())):
        return frames, 0.0
    BlowUpGuard(integrator, state).check(frames[:, -1], t0, duration / steps, steps)
    watch = TailWatch(integrator.equation, state)
    watch.see(Block(None, 0, frames))
    return frames, watch.largest()


def short_duration(times: Times, t0: float) -> float | None:
    """The time from `t0` to the only one of `times`, if all are plain numbers and it is usual."""
    values = times.tolist() if isinstance(times, Tensor | np.ndarray) else times
    if not isinstance(values, list | tuple) or len(values) != 1:
        return None
    if not (isinstance(values[0], int | float) and isinstance(t0, int | float)):
        return None
    duration = float(values[0]) - t0
    return duration if USUAL_DURATIONS[0] < duration < USUAL_DURATIONS[1] else None


def is_usual(powers: list[list[float]]) -> bool:
    """Whether all fields with these `tail_powers` are of usual size."""
    return all(USUAL_SIZES[0] ** 2 < total < USUAL_SIZES[1] ** 2 for _, total in powers)


def is_calm(before: list[float], after: list[float]) -> bool:
    """Whether a group of fields has neither grown much nor built up a tail, from its `tail_powers`."""
    outer, total = after
    first_outer, first_total = before
    # The guard's norm counts each stored mode once, which changes a ratio of powers by at most 2.
    has_not_grown = total < MARGIN * SUSPECT_GROWTH**2 / 2 * first_total
    harmless_tail = max(UNRESOLVED_TAIL**2, BUILT_UP**2 * first_outer / first_total)
    return has_not_grown and outer < MARGIN * harmless_tail * total


def as_numbers(state: Tensor) -> Tensor:
    """The real numbers (sample, rest) of a `state`. They are a view if it is contiguous."""
    return torch.view_as_real(state.detach()).reshape(len(state), -1)


def tail_powers(numbers: Tensor, weights: Tensor) -> Tensor:
    """`Grid.tail_powers` for each sample and group of fields, (sample × group, 2).

    Args:
        numbers: A state `as_numbers`.
        weights: Its `power_weights`.
    """
    return torch.nn.functional.linear(numbers * numbers, weights).view(-1, 2)


def power_weights(integrator: Integrator, like: Tensor) -> Tensor | None:
    """What `tail_powers` multiplies by. None if usual sizes may be too large or small for the precision of `like`."""
    if integrator not in _powers:
        # The norm that decides on the precision is up to √2 times smaller than the root of a power.
        sizes = (USUAL_SIZES[0] / math.sqrt(2), USUAL_SIZES[1])
        fits = like.dtype == torch.complex128 or fits_at_sizes(integrator, sizes, USUAL_DURATIONS)
        equation = integrator.equation
        modes = equation.grid.max_modes
        one_field = tail_weights(modes, default_inner(modes)).repeat(2, -1)
        weights = np.zeros((len(equation.field_groups), 2, equation.fields, one_field.shape[-1]), np.uint8)
        for own, group in zip(weights, equation.field_groups):
            own[:, group] = one_field[:, None]
        bits = torch.from_numpy(weights).flatten(2).flatten(0, 1).to(like.device)
        _powers[integrator] = bits.to(like.dtype.to_real()) if fits else None
    return _powers[integrator]

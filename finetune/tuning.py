"""Drive the residual of a prediction down, and find how far the result is from the solution on its grid."""

from typing import NamedTuple

import torch
from torch import Tensor

from finetune.bridge import Bridge
from finetune.optimizers import FAR, Iterate, Search, is_near, largest_share, sizes
from torch_cfd.grid import rms

ROUNDING = 1e-14
"""Shorter steps cannot take an interval's relative error below this."""
SAFETY = 4.0
"""A shortened step aims this many times below the tolerance."""
DATA_SHARE = 0.1
"""No step is shortened for an error below this share of what the known state's own error causes."""
DWARFING = 100.0
"""Beside defects this many times as large, the steps change an estimate by 1% at most."""


class Tuned(NamedTuple):
    """The end of a search.

    Attributes:
        point: The last iterate.
        solution: The best guess (time, field, *modes) of the solution on this grid, exact in time.
        inherited: (time,): what the flow adds to the known state's own relative error.
        failure: Why the tolerance was not met, unless the flow itself is the reason.
        growth: The most by which the flow amplifies the errors of its steps, where that was measured.
    """

    point: Iterate
    solution: Tensor
    inherited: Tensor
    failure: str | None
    growth: float = 1.0


def tune(bridge: Bridge, point: Iterate, search: Search, state_error: float = 0.0) -> Tuned:
    """Improve `point`, and shorten the bridge's step, until the error is within the tolerance or cannot be.

    Args:
        bridge: The solver, with steps chosen for `point`.
        point: The prediction.
        search: The optimiser, which records the updates.
        state_error: The relative error of the bridge's initial state.
    """
    tolerance = search.options.tolerance
    nothing = torch.zeros(len(point.frames), dtype=torch.float64)
    while True:
        point = search.improve(bridge, point)
        if is_near(point):
            is_timed = search.options.budget > 0 or state_error > 0 or not _dwarfs_time_error(bridge, point)
            point = search.linearised(bridge, point, with_time_error=is_timed)
        correction = point.correction
        if correction is None or not largest_share(correction, point.frames) <= FAR:
            return Tuned(point, _distant_solution(bridge, search), nothing, _stalled(search))
        solved = largest_share(correction, point.frames) <= tolerance / 2
        if point.time_error is None:  # the steps are fixed, or their error is negligible
            return Tuned(point, point.frames + correction, nothing, None if solved else _stalled(search))

        temporal, added = point.time_error
        size = sizes(point.frames)
        growth = rms(temporal) / added.cumsum(0).clamp(min=ROUNDING * size)
        inherited = state_error * (growth - 1).clamp(min=0)
        allowed = (DATA_SHARE * inherited).clamp(min=tolerance)
        result = Tuned(point, point.frames + correction + temporal, inherited.cpu(), None, growth.max().item())
        if (rms(correction + temporal) / size <= allowed).all():
            return result
        if not solved or not search.remaining:
            return result._replace(failure=_stalled(search))
        excess = SAFETY * (rms(temporal) / size / allowed).max().item()
        room = (added / size).max().item() / ROUNDING
        if room < SAFETY:  # the flow amplifies rounding beyond the tolerance
            return result
        if not bridge.shorten_step(min(excess, room)):
            return result._replace(failure=f"{search.options.stepper} cannot bridge the frames that accurately")
        point = search.evaluate(bridge, point.frames)


def _dwarfs_time_error(bridge: Bridge, point: Iterate) -> bool:
    """Whether every defect is so large that an estimate need not measure the error of Φ's steps."""
    return bool((rms(point.defects) / sizes(point.frames)).min() > DWARFING * bridge.expected_error)


def _distant_solution(bridge: Bridge, search: Search) -> Tensor:
    """One linearisation misjudges a large error, so solve for the frames. They are not kept."""
    steps = bridge.dt, bridge.tangent_dt
    solution = search.frame_by_frame(bridge, chosen_for_flow=False).frames
    bridge.dt, bridge.tangent_dt = steps
    return solution


def _stalled(search: Search) -> str:
    if not search.options.budget:
        return "no iterations were allowed"
    if search.remaining:
        return "no update lowers the residual further"
    return f"all {search.options.budget} iterations are spent"

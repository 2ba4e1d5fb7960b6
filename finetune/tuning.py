"""Drive the residual of a prediction down, and find how far the result is from the solution on its grid."""

from typing import NamedTuple

import torch
from torch import Tensor

from finetune.bridge import Bridge
from finetune.optimizers import FAR, Iterate, Search, is_near, largest_share, sizes
from finetune.status import status
from torch_cfd.grid import rms

ROUNDING = 1e-14
"""Shorter steps cannot take an interval's relative error below this."""
SAFETY = 4.0
"""A shortened step aims this many times below the tolerance."""
DATA_SHARE = 0.1
"""No step is shortened for an error below this share of what the known state's own error causes."""


class Tuned(NamedTuple):
    """The end of a search.

    Attributes:
        point: The last iterate.
        solution: The best guess (time, field, *modes) of the solution on this grid, exact in time.
        inherited: (time,): what the flow adds to the known state's own relative error.
        failure: Why the tolerance was not met, unless the flow itself is the reason.
    """

    point: Iterate
    solution: Tensor
    inherited: Tensor
    failure: str | None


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
    if bridge.coarse is not None and search.remaining and is_near(point):
        point = _from_coarse_level(bridge, bridge.coarse, point, search)
    while True:
        point = search.improve(bridge, point)
        if not search.fixed_steps and is_near(point) and bridge.find_coarse_level(point.frames):
            search.choose_steps(bridge, point.frames)  # the prediction was smoother or rougher than the flow
            point = search.evaluate(bridge, point.frames)
            continue
        correction = search.correction(bridge, point) if is_near(point) else None
        if correction is None or not largest_share(correction, point.frames) <= FAR:
            return Tuned(point, _distant_solution(bridge, search), nothing, _stalled(search))
        solved = largest_share(correction, point.frames) <= tolerance / 2
        if search.fixed_steps:
            return Tuned(point, point.frames + correction, nothing, None if solved else _stalled(search))

        status("measuring the time steps' error")
        temporal, added = bridge.time_error(point.frames)
        size = sizes(point.frames)
        growth = rms(temporal) / added.cumsum(0).clamp(min=ROUNDING * size)
        inherited = state_error * (growth - 1).clamp(min=0)
        allowed = (DATA_SHARE * inherited).clamp(min=tolerance)
        result = Tuned(point, point.frames + correction + temporal, inherited.cpu(), None)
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


def _from_coarse_level(bridge: Bridge, coarse: Bridge, point: Iterate, search: Search) -> Iterate:
    """Spend the first updates where they are cheap, and keep them if they lower the true residual."""
    result = search.improve(coarse, search.evaluate(coarse, coarse.grid.retain(point.frames)))
    frames = bridge.grid.retain(result.frames)
    if largest_share(result.frames - coarse.grid.retain(point.frames), result.frames) > FAR:
        search.choose_steps(bridge, frames)
    candidate = search.evaluate(bridge, frames)
    if search.residuals and candidate.residual < point.residual:
        search.residuals[-1] = candidate.residual
        return candidate
    search.residuals.clear()
    return point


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

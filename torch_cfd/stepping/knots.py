"""End chosen steps on the knots of a forcing that is smooth only between them.

A step across a knot loses the scheme's order, and would have to be several times shorter. So the knots become output
times, whose frames are dropped.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.schedule import Block, round_off

MOST_MODES = 2**16
"""Of a sample. A larger grid's steps are short anyway, and its dropped frames would take much memory."""
MOST_KNOTS = 10**6
SPARSE_OUTPUTS = 4
"""Outputs that lie between knots each need odd steps, which repays only with this many knots for each."""


def with_knots(integrator: Integrator, start: float, times: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The `times` of a run from `start`, with its forcing's knots, and which are its own. None if they do not help."""
    spacings = {part.knot_spacing for part in integrator.sources.timed}
    spacing = spacings.pop() if len(spacings) == 1 else None
    equation = integrator.equation
    if spacing is None or equation.fields * math.prod(equation.grid.spectral_shape) > MOST_MODES:
        return None
    if (times[-1] - start) / spacing > MOST_KNOTS:
        return None
    edges = np.r_[start, times]
    nearest = np.round(edges / spacing)
    on_knot = np.abs(edges - nearest * spacing) <= round_off(start, times[-1])
    numbers = np.setdiff1d(np.arange(math.ceil(start / spacing), math.floor(times[-1] / spacing) + 1), nearest[on_knot])
    if len(numbers) < SPARSE_OUTPUTS * np.count_nonzero(~on_knot):
        return None
    merged = np.r_[times, numbers * spacing]
    order = np.argsort(merged)
    return merged[order], order < len(times)


def own_frames(blocks: Iterable[Block], is_own: np.ndarray) -> Iterator[Block]:
    """The `blocks` with only the frames that `is_own` marks, numbered among those."""
    before = np.cumsum(is_own) - is_own
    for samples, first, frames in blocks:
        kept = np.flatnonzero(is_own[first : first + frames.shape[1]]).tolist()
        if kept:
            yield Block(samples, int(before[first]), frames if len(kept) == frames.shape[1] else frames[:, kept])

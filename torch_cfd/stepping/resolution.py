"""Notice a flow that develops scales which its grid cannot hold."""

import numpy as np
import torch
from torch import Tensor

from torch_cfd.equations.base import Equation
from torch_cfd.parameters import rows
from torch_cfd.stepping.schedule import Block
from torch_cfd.stepping.stability import to_numpy

UNRESOLVED_TAIL = 0.02
"""The `Grid.tail` above which a field counts as unresolved."""
BUILT_UP = 2
"""A tail counts once it is this many times the initial one: a noisy initial field is the caller's choice."""
NOISE_EPS = 1000
"""A field that began at zero and stays within this many ε of the largest one is only its rounding error."""


def resolution_warning(tail: float) -> str | None:
    """What to tell the user about a flow with this `Grid.tail`, if anything."""
    if tail <= UNRESOLVED_TAIL:
        return None
    return (
        f"the grid does not resolve the flow: its outermost modes hold {tail:.1%} of the field. Use a finer grid "
        "or more viscosity."
    )


class TailWatch:
    """Follows the tail of every frame, sample and field of a run.

    Args:
        equation: What is solved.
        initial: The first state, (sample, field, *modes).

    Attributes:
        largest: The largest tail that the flow has built up so far.
    """

    def __init__(self, equation: Equation, initial: Tensor) -> None:
        self.largest = 0.0
        self._grid = equation.grid
        self._group_starts = [group.start for group in equation.field_groups]
        self._initial = initial

    @torch.no_grad()
    def see(self, block: Block) -> None:
        """Take the frames of `block` into account."""
        tails, sizes = self._tails(block.frames)
        if not (tails > max(self.largest, UNRESOLVED_TAIL)).any():
            return
        first_tails, first_sizes = self._tails(rows(self._initial, block.samples)[:, None])
        noise = NOISE_EPS * torch.finfo(block.frames.dtype).eps * sizes.max(-1, keepdims=True)
        real = (first_sizes > 0) | (sizes > noise)
        self.largest = tails[real & (tails > BUILT_UP * first_tails)].max(initial=self.largest)

    def _tails(self, frames: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The tail and the size of each group of fields, (sample, frame, group)."""
        by_field = to_numpy(self._grid.tail_powers(frames.detach()))
        outer, total = np.moveaxis(np.add.reduceat(by_field, self._group_starts, axis=2), -1, 0)
        with np.errstate(invalid="ignore"):
            return np.sqrt(np.nan_to_num(outer / total)), np.sqrt(total)

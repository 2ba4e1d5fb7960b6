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
SAFE_POWERS = (1e-26, 1e26)
"""Mean squares that float32 can split into their parts."""
PIECE_MODES = 2**16
"""Frames are measured in pieces of this size, whose temporaries stay in the cache."""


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
        by_field = self._powers(frames)
        if not SAFE_POWERS[0] < by_field.max() < SAFE_POWERS[1]:
            by_field = self._powers(frames.to(torch.complex128))
        outer, total = np.moveaxis(np.add.reduceat(by_field, self._group_starts, axis=2), -1, 0)
        with np.errstate(invalid="ignore"):
            return np.sqrt(np.nan_to_num(outer / total)), np.sqrt(total)

    def _powers(self, frames: Tensor) -> np.ndarray:
        flat = frames.detach().flatten(0, 1)
        pieces = [flat] if flat.is_cuda else flat.split(max(1, PIECE_MODES // flat[0].numel()))
        powers = torch.cat([self._grid.tail_powers(piece) for piece in pieces])
        return to_numpy(powers).reshape(*frames.shape[:3], 2)

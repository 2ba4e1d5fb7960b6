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
    """

    def __init__(self, equation: Equation, initial: Tensor) -> None:
        self._grid = equation.grid
        self._group_starts = [group.start for group in equation.field_groups]
        self._initial = initial
        self._samples: list[list[int] | None] = []
        self._seen: list[Tensor] = []

    def see(self, block: Block) -> None:
        """Take the frames of `block` into account, without waiting for a GPU."""
        self._samples.append(block.samples)
        self._seen.append(self._powers(block.frames))

    def largest(self) -> float:
        """The largest tail beyond `UNRESOLVED_TAIL` that the flow has built up, or 0."""
        largest = 0.0
        first = None
        for samples, powers in zip(self._samples, self._seen):
            tails, sizes = self._tails(powers)
            if not (tails > UNRESOLVED_TAIL).any():
                continue
            first = first or self._tails(self._powers(self._initial[:, None]))
            first_tails, first_sizes = (rows(values, samples) for values in first)
            noise = NOISE_EPS * torch.finfo(self._initial.dtype).eps * sizes.max(-1, keepdims=True)
            real = (first_sizes > 0) | (sizes > noise)
            largest = tails[real & (tails > BUILT_UP * first_tails)].max(initial=largest)
        return largest

    @torch.no_grad()
    def _powers(self, frames: Tensor) -> Tensor:
        """`Grid.tail_powers` of frames (sample, frame, field, *modes), in double precision where single may fail."""
        flat = frames.detach().flatten(0, 1)
        if flat.is_cpu:
            pieces = flat.split(max(1, PIECE_MODES // flat[0].numel()))
            powers = torch.cat([self._grid.tail_powers(piece) for piece in pieces])
            if SAFE_POWERS[0] < powers.max().item() < SAFE_POWERS[1]:
                return powers.unflatten(0, frames.shape[:2])
        return self._grid.tail_powers(frames.detach().to(torch.complex128))

    def _tails(self, powers: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The tail and the size of each group of fields, (sample, frame, group)."""
        by_group = np.add.reduceat(to_numpy(powers), self._group_starts, axis=2)
        total = by_group[..., 1]
        return np.sqrt(by_group[..., 0] / np.where(total > 0, total, 1.0)), np.sqrt(total)

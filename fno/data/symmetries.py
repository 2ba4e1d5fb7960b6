"""The symmetries of a dataset's equation, which turn one trajectory into many."""

import logging
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_cfd.equations.base import Equation
from torch_cfd.equations.symmetries import Symmetry
from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset

logger = logging.getLogger(__name__)

SAME_SOURCE = 1 - 1e-10
"""A source is unchanged if its correlation with its image is at least this."""
SAME_TENDENCY = 1e-6
"""Relative. A forcing that depends on the state or the time must commute with a symmetry to this accuracy."""
CHECKED_TIMES = 5
STEADY_FORCINGS = ("kolmogorov", "diagonal-wave")


class Symmetries:
    """Those of an equation's declared symmetries, joined to shifts by whole cells, that leave its forcing unchanged.

    Args:
        data: A dataset that states its equation.

    Attributes:
        shifts: Pairs of a symmetry and the shifts that may follow it. A shift is the flat index of the point to
            which it takes the origin.
    """

    def __init__(self, data: Dataset) -> None:
        self.shifts: list[tuple[Symmetry, Sequence[int]]] = []
        self.shape = data.shape
        flow = data.equation()
        forcing = data.physics.forcing if data.physics else "none"
        stored = data.source
        if stored is None and forcing in STEADY_FORCINGS:
            return  # the stored grid cannot hold the source, so nothing shows what keeps it
        source = None if stored is None or not stored.any() else stored.reshape(-1, *data.shape)
        for symmetry in flow.symmetry_group():
            shifts = range(math.prod(data.shape)) if source is None else _shifts_between(symmetry(source), source)
            if not flow.homogeneous:
                shifts = [0] if 0 in shifts else []
            if shifts:
                self.shifts.append((symmetry, shifts))
        is_in_the_file = stored is not None and len(flow.forcings) == 1
        # Random stirring is another draw of the same process under any symmetry.
        if flow.forcings and not is_in_the_file and forcing != "random-ring":
            self._keep_those_of_the_whole_forcing(flow, data)

    def apply(self, fields: Tensor, pick: float) -> Tensor:
        """Transform fields by one of the symmetries.

        Args:
            fields: (..., channel, *space).
            pick: A number in [0, 1) that selects it.
        """
        if not self.shifts:
            return fields
        index, rest = divmod(pick * len(self.shifts), 1)
        symmetry, shifts = self.shifts[int(index)]
        return self._transformed(fields, symmetry, shifts[int(rest * len(shifts))])

    def _transformed(self, fields: Tensor, symmetry: Symmetry, shift: int) -> Tensor:
        cells = [int(count) for count in np.unravel_index(shift, self.shape)]
        return symmetry(fields).roll(cells, tuple(range(-len(cells), 0)))

    def _keep_those_of_the_whole_forcing(self, flow: Equation, data: Dataset) -> None:
        """An equation's class may bring a forcing that the file does not hold as a source. Try it on a frame."""
        frame = data.read(0, -1, gaps=True).nan_to_num().double().reshape(-1, *data.shape)
        times = torch.linspace(data.times[0], data.times[-1], CHECKED_TIMES).tolist()

        def sources(field: Tensor) -> Tensor:
            state = flow.to_state(field.reshape(flow.field_shape))
            return flow.grid.to_physical(torch.stack([flow.source(time, state).expand_as(state) for time in times]))

        plain = sources(frame)

        def commutes(symmetry: Symmetry, shift: int) -> bool:
            miss = sources(self._transformed(frame, symmetry, shift)) - self._transformed(plain, symmetry, shift)
            return bool(miss.norm() <= SAME_TENDENCY * plain.norm())

        kept = []
        for symmetry, shifts in self.shifts:
            # The first shifts and the last move by the least that they can, which no pattern survives by chance.
            if all(commutes(symmetry, shift) for shift in (*shifts[:2], shifts[-1])):
                kept.append((symmetry, shifts))
            elif shifts[0] == 0 and commutes(symmetry, 0):
                kept.append((symmetry, shifts[:1]))
        self.shifts = kept


def knows_equation(data: Dataset, required: bool = False) -> bool:
    """Whether a dataset's equation can be built, as `Symmetries` needs.

    Args:
        data: The dataset.
        required: Raise, and do not just warn, if the file names a user's equation whose class is not at hand.
    """
    if data.physics is None:
        return False
    try:
        data.equation()
    except InputError as error:
        if required:
            raise
        logger.warning("the windows are not augmented: %s", error)
        return False
    return True


def _shifts_between(image: Tensor, source: Tensor) -> Sequence[int]:
    """The shifts that take `image` to `source`, both (channel, *space)."""
    axes = tuple(range(1, source.ndim))
    product = torch.fft.rfftn(source, dim=axes) * torch.fft.rfftn(image, dim=axes).conj()
    overlap = torch.fft.irfftn(product, source.shape[1:]).sum(0)
    return (overlap.flatten() >= SAME_SOURCE * source.square().sum()).nonzero()[:, 0].tolist()

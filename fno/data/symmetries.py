"""The symmetries of a 2-D equation, which turn one trajectory into many."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from torch_cfd.storage import Dataset


class Reflection(NamedTuple):
    """One of the square's eight: reverse x, reverse y, and then swap them."""

    reverse_x: bool
    reverse_y: bool
    swap: bool

    def __call__(self, fields: Tensor, velocity: bool) -> Tensor:
        """`fields` is (..., channel, nx, ny): a vorticity or a velocity, and then scalars."""
        signs = torch.ones(fields.shape[-3], 1, 1, dtype=fields.dtype)
        for component, (axis, reverse) in enumerate(((-2, self.reverse_x), (-1, self.reverse_y))):
            if reverse:
                fields = fields.flip(axis).roll(1, axis)
                signs[component if velocity else 0] *= -1
        if self.swap and not velocity:
            signs[0] *= -1
        fields = fields * signs
        if self.swap and velocity:
            fields = fields[..., [1, 0, *range(2, len(signs))], :, :]
        return fields.mT if self.swap else fields


class Symmetries:
    """The reflections and grid shifts that leave a dataset's forcing unchanged. Only the identity without an
    equation.
    """

    def __init__(self, data: Dataset) -> None:
        physics, source = data.physics, data.source
        self.velocity = "velocity" in data.fields
        self.shifts = {Reflection(False, False, False): torch.zeros((1, 2), dtype=torch.long)}
        if physics is None or (source is None and physics.forcing in ("kolmogorov", "diagonal-wave")):
            return
        source = torch.zeros((data.channels, *data.shape)) if source is None else source.reshape(-1, *data.shape)
        isotropic, square = not (physics.beta or any(physics.mean_flow)), len({*zip(data.shape, data.length)}) == 1
        for reflection in itertools.starmap(Reflection, itertools.product((False, True), repeat=3)):
            if (isotropic or not any(reflection)) and (square or not reflection.swap):
                reflected = torch.fft.rfft2(reflection(source, self.velocity))
                overlap = torch.fft.irfft2(torch.fft.rfft2(source) * reflected.conj(), data.shape).sum(0)
                if len(matches := (overlap >= (1 - 1e-10) * source.square().sum()).nonzero()):
                    self.shifts[reflection] = matches

    def apply(self, fields: Tensor, pick: float) -> Tensor:
        """The one that `pick`, in [0, 1), selects, on fields (..., channel, nx, ny)."""
        index, rest = divmod(pick * len(self.shifts), 1)
        reflection, shifts = list(self.shifts.items())[int(index)]
        return reflection(fields, self.velocity).roll(shifts[int(rest * len(shifts))].tolist(), (-2, -1))

"""How the CPU kernel arranges spectra in memory. docs/kernel.md draws it."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torch_cfd.spectra import smooth_size, spectral_shape

VECTOR_BYTES = 32
"""The width of an AVX register. LLVM splits vectors on processors with narrower ones."""
PLANES_AT_ONCE = 2
"""In three dimensions, neighbouring planes move together to use whole pairs of cache lines."""


@dataclass(frozen=True)
class Layout:
    """Spectra (*leading, lead, middle, last) are packed as (*leading, column, lead, part, lane).

    Vector lanes run along the last axis, and a column is one vector's width of it at one middle
    index. `middle` has size 1 below three dimensions. In one dimension, `lead` counts samples that
    share a vector during the transform. `part` is real and imaginary, or of size 1 for real arrays.

    Attributes:
        max_modes: The grid's highest mode on each axis.
        itemsize: 4 for float32, or 8 for float64.
        least_points: What the products need on each axis.
    """

    max_modes: tuple[int, ...]
    itemsize: int
    least_points: tuple[int, ...]

    @cached_property
    def lanes(self) -> int:
        """Numbers in a vector."""
        return VECTOR_BYTES // self.itemsize

    @cached_property
    def modes(self) -> tuple[int, ...]:
        """The trailing dimensions of the arrays that the kernel takes."""
        shape = spectral_shape(self.max_modes)
        return shape if len(shape) > 1 else (self.lanes, *shape)

    @cached_property
    def blocks(self) -> int:
        """Vectors along the last axis."""
        return math.ceil(self.modes[-1] / self.lanes)

    @cached_property
    def columns(self) -> int:
        """Columns in one packed array."""
        return math.prod(self.modes[1:-1]) * self.blocks

    @cached_property
    def vectors(self) -> int:
        """Vectors in one packed real array."""
        return self.columns * self.modes[0]

    @cached_property
    def points(self) -> tuple[int, ...]:
        """The padded size of each of `modes`: what the products need, in whole vectors."""
        *others, last = self.least_points
        last = smooth_size(max(last, 2 * self.blocks * self.lanes))
        if not others:
            return (self.lanes, last)
        return (*map(smooth_size, others[:-1]), smooth_size(others[-1], self.lanes), last)

    @cached_property
    def slabs(self) -> int:
        """The number of independent slabs along the first axis."""
        return self.points[0] // (PLANES_AT_ONCE if len(self.modes) == 3 else self.lanes)

    def line(self, axis: int) -> int:
        """Vectors between padded complex lines along `axis`. The spare item keeps them off a power of two."""
        return 2 * (self.points[axis] + 1)

    def pack(self, array: Tensor) -> Tensor:
        """A real or complex `array` (*leading, *modes) as (*leading, column, lead, part, lane)."""
        leading = array.shape[: -len(self.modes)]
        parts = torch.view_as_real(array.resolve_conj()) if array.is_complex() else array[..., None]
        padded = parts.new_zeros((*leading, *self.modes[:-1], self.blocks * self.lanes, parts.shape[-1]))
        padded[..., : self.modes[-1], :] = parts
        blocked = padded.view(*leading, self.modes[0], self.columns, self.lanes, -1)
        return blocked.transpose(-4, -3).transpose(-2, -1).contiguous()

    def unpack(self, packed: Tensor) -> Tensor:
        """The inverse of `pack`."""
        part_count = packed.shape[-2]
        blocked = packed.transpose(-4, -3).transpose(-2, -1)
        padded = blocked.reshape(*packed.shape[:-4], *self.modes[:-1], -1, part_count)
        parts = padded[..., : self.modes[-1], :]
        return torch.complex(*parts.unbind(-1)) if part_count == 2 else parts[..., 0]

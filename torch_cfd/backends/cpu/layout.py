"""How the CPU kernel arranges spectra in memory."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torch_cfd.backends.cpu.simd import VECTOR_BYTES
from torch_cfd.grid import smooth_size, spectral_shape


@dataclass(frozen=True)
class Layout:
    """Spectra (*leading, lead, middle, last) are packed as (*leading, column, lead, part, lane).

    Vector lanes run along the last axis, and a column is one vector's width of it at one middle
    index. `middle` has size 1 below three dimensions. In one dimension, `lead` counts samples that
    share a vector during the transform. `part` is real and imaginary, or absent for real arrays.
    """

    max_modes: tuple[int, ...]
    itemsize: int

    @cached_property
    def lanes(self) -> int:
        return VECTOR_BYTES // self.itemsize

    @cached_property
    def modes(self) -> tuple[int, ...]:
        """The trailing dimensions of the arrays that the kernel takes."""
        shape = spectral_shape(self.max_modes)
        return shape if len(shape) > 1 else (self.lanes, *shape)

    @cached_property
    def blocks(self) -> int:
        """Vectors along the last axis."""
        return -(-self.modes[-1] // self.lanes)

    @cached_property
    def columns(self) -> int:
        return math.prod(self.modes[1:-1]) * self.blocks

    @cached_property
    def vectors(self) -> int:
        """Vectors in one packed real array."""
        return self.columns * self.modes[0]

    @cached_property
    def points(self) -> tuple[int, ...]:
        """The padded size of each of `modes`: free of aliasing, and in whole vectors."""
        *others, last = (3 * m + 1 for m in self.max_modes)
        last = smooth_size(max(last, 2 * self.blocks * self.lanes))
        if not others:
            return (self.lanes, last)
        return (*map(smooth_size, others[:-1]), smooth_size(others[-1], self.lanes), last)

    def line(self, axis: int) -> int:
        """Vectors between padded complex lines. The spare item keeps them off a power of two."""
        return 2 * (self.points[axis] + 1)

    def pack(self, array: Tensor) -> Tensor:
        leading, last = array.shape[: -len(self.modes)], self.modes[-1]
        parts = torch.view_as_real(array.resolve_conj()) if array.is_complex() else array[..., None]
        padded = parts.new_zeros((*leading, *self.modes[:-1], self.blocks * self.lanes, parts.shape[-1]))
        padded[..., :last, :] = parts
        blocked = padded.view(*leading, self.modes[0], self.columns, self.lanes, -1)
        return blocked.transpose(-4, -3).transpose(-2, -1).contiguous()

    def unpack(self, packed: Tensor) -> Tensor:
        blocked = packed.transpose(-4, -3).transpose(-2, -1)
        parts = blocked.reshape(*packed.shape[:-4], *self.modes[:-1], -1, packed.shape[-2])[..., : self.modes[-1], :]
        return torch.complex(*parts.unbind(-1)) if packed.shape[-2] == 2 else parts[..., 0]

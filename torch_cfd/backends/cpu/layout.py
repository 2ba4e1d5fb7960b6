"""How the CPU kernel arranges spectra in memory. docs/kernel.md draws it."""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from torch_cfd.spectra import smooth_size, spectral_shape

NARROW_BYTES = 32
"""The width of an AVX register. LLVM splits vectors on processors with narrower ones."""
WIDE_BYTES = 64
"""The width of an AVX-512 register."""
WIDE_PADDING = 1.25
"""Wide vectors are about half as fast again, which repays this many times the points."""
PLANES_AT_ONCE = 2
"""In three dimensions, neighbouring planes move together to use whole pairs of cache lines."""


@dataclass(frozen=True)
class Layout:
    """Spectra (*leading, lead, middle, last) are packed as (*leading, column, lead, part, lane).

    Vector lanes run along the last axis, and a column is one vector's width of it at one middle index. `middle` has
    size 1 below three dimensions. In one dimension there is one column, and `lead` counts its vectors. `part` is real
    and imaginary, or of size 1 for real arrays.

    Attributes:
        max_modes: The grid's highest mode on each axis.
        itemsize: 4 for float32, or 8 for float64.
        least_points: What the products need on each axis.
        vector_bytes: The width of a vector.
    """

    max_modes: tuple[int, ...]
    itemsize: int
    least_points: tuple[int, ...]
    vector_bytes: int

    @cached_property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.max_modes)

    @cached_property
    def lanes(self) -> int:
        """Numbers in a vector."""
        return self.vector_bytes // self.itemsize

    @cached_property
    def modes(self) -> tuple[int, ...]:
        """The trailing dimensions of the arrays that the kernel takes."""
        return spectral_shape(self.max_modes)

    @cached_property
    def blocks(self) -> int:
        """Vectors along the last axis."""
        return math.ceil(self.modes[-1] / self.lanes)

    @cached_property
    def lead(self) -> int:
        """Items in a column."""
        return self.blocks if self.ndim == 1 else self.modes[0]

    @cached_property
    def columns(self) -> int:
        """Columns in one packed array."""
        return 1 if self.ndim == 1 else math.prod(self.modes[1:-1]) * self.blocks

    @cached_property
    def vectors(self) -> int:
        """Vectors in one packed real array."""
        return self.columns * self.lead

    @cached_property
    def points(self) -> tuple[int, ...]:
        """The padded size of each axis: what the products need, in whole vectors, or in 1-D in whole tiles."""
        *others, last = self.least_points
        last = max(last, 2 * self.blocks * self.lanes)
        if not others:
            return (smooth_size(last, self.lanes**2),)
        return (*map(smooth_size, others[:-1]), smooth_size(others[-1], self.lanes), smooth_size(last))

    @cached_property
    def slabs(self) -> int:
        """The number of independent slabs along the first axis."""
        return 1 if self.ndim == 1 else self.points[0] // (PLANES_AT_ONCE if self.ndim == 3 else self.lanes)

    @cached_property
    def product_scale(self) -> float:
        """What turns the kernel's products into amplitudes: the transforms' 1/N, and ½ from parting each pair."""
        return 0.5 / math.prod(self.points)

    def line(self, axis: int) -> int:
        """Vectors between padded complex lines along `axis`. The spare item keeps them off a power of two."""
        items = self.points[0] // self.lanes if self.ndim == 1 else self.points[axis]
        return 2 * (items + 1)

    def pack(self, array: Tensor) -> Tensor:
        """A real or complex `array` (*leading, *modes) as (*leading, column, lead, part, lane)."""
        leading = array.shape[: -self.ndim]
        parts = torch.view_as_real(array.resolve_conj()) if array.is_complex() else array[..., None]
        missing = self.blocks * self.lanes - self.modes[-1]
        padded = torch.nn.functional.pad(parts, (0, 0, 0, missing)) if missing else parts
        blocked = padded.reshape(*leading, self.lead, self.columns, self.lanes, -1)
        return blocked.transpose(-4, -3).transpose(-2, -1).contiguous()

    def unpack(self, packed: Tensor) -> Tensor:
        """The inverse of `pack`."""
        part_count = packed.shape[-2]
        blocked = packed.transpose(-4, -3).transpose(-2, -1)
        padded = blocked.reshape(*packed.shape[:-4], *self.modes[:-1], -1, part_count)
        parts = padded[..., : self.modes[-1], :]
        return torch.complex(*parts.unbind(-1)) if part_count == 2 else parts[..., 0]


def widest_vector() -> int:
    """The bytes in this processor's widest registers."""
    return WIDE_BYTES if torch.backends.cpu.get_cpu_capability() == "AVX512" else NARROW_BYTES


@cache
def fastest_layout(max_modes: tuple[int, ...], itemsize: int, points: tuple[int, ...], exact: bool) -> Layout:
    """The `Layout` with these first three attributes. If the `points` are `exact`, speed is no reason to add any."""
    narrow = Layout(max_modes, itemsize, points, NARROW_BYTES)
    wide = Layout(max_modes, itemsize, points, widest_vector())
    allowed = math.prod(narrow.points) * (1 if exact else WIDE_PADDING)
    return wide if math.prod(wide.points) <= allowed else narrow

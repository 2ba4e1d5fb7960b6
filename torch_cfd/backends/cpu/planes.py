"""Compiled transforms of 2-D fields, which touch the retained modes only and cost little to call."""

import array
import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Final

import torch
from torch import Tensor

from torch_cfd.backends.cpu.layout import NARROW_BYTES, widest_vector
from torch_cfd.backends.cpu.runtime import available, compiled, own_memory, parallel_for_address, working_memory
from torch_cfd.grid import Grid
from torch_cfd.spectra import smooth_size

FEWEST_POINTS = 16
"""On each axis. Smaller grids would not repay compiling."""
POINTS_PER_THREAD = 2**15
"""Fewer would not repay waking a thread."""
ARGUMENTS: Final = ("parallel_for", "workers", "fields", "values", "modes", "scratch")


@dataclass(frozen=True)
class PlaneSpec:
    """All that shapes the code of a transform.

    Attributes:
        shape: The points on each axis, in whole vectors.
        modes: The shape of the spectrum.
        itemsize: 4 for float32, or 8 for float64.
        lanes: Numbers in a vector.
        inverse: Whether it goes from modes to values.
    """

    shape: tuple[int, ...]
    modes: tuple[int, ...]
    itemsize: int
    lanes: int
    inverse: bool

    def build(self) -> Any:
        """The kernel's code. A run from the cache need not load its generator."""
        return importlib.import_module("torch_cfd.backends.cpu.plane_code").build(self)

    @property
    def blocks(self) -> int:
        """Vectors along the spectrum's last axis."""
        return math.ceil(self.modes[1] / self.lanes)

    @property
    def row_vectors(self) -> int:
        """Vectors in a complex line along y."""
        return 2 * self.shape[1]

    @property
    def column_vectors(self) -> int:
        """Vectors between complex lines along x. The spare item keeps them off a power of two."""
        return 2 * (self.shape[0] + 1)

    @property
    def scratch_bytes(self) -> int:
        """A thread's private memory: one row, and every column."""
        return (self.row_vectors + self.blocks * self.column_vectors) * self.lanes * self.itemsize


class PlaneTransform:
    """The transform of `spec`, for CPU tensors without derivatives. Each field's bits are its own."""

    def __init__(self, spec: PlaneSpec) -> None:
        self._function = compiled(spec)
        self._inverse = spec.inverse
        self._result_shape = spec.shape if spec.inverse else spec.modes
        real = torch.float32 if spec.itemsize == 4 else torch.float64
        self._result_type = real if spec.inverse else real.to_complex()
        self._points = math.prod(spec.shape)
        self._scratch_bytes = spec.scratch_bytes

    def __call__(self, given: Tensor) -> Tensor:
        """The modes (..., *modes) of the `given` values (..., *shape), or the reverse."""
        given = (given.resolve_conj() if self._inverse else given).resolve_neg().contiguous()
        return self.prepared((*given.shape[:-2], *self._result_shape), working_memory)(given)

    def prepared(
        self, result_shape: Sequence[int], memory: Callable[[int], Tensor] = own_memory
    ) -> Callable[[Tensor], Tensor]:
        """The transform of plain contiguous tensors into this `result_shape`, with scratch from `memory`."""
        fields = math.prod(result_shape[:-2])
        workers = min(torch.get_num_threads(), fields, 1 + fields * self._points // POINTS_PER_THREAD)
        scratch = memory(workers * self._scratch_bytes)
        arguments = array.array("q", (parallel_for_address(), workers, fields, 0, 0, 0))
        source, target = map(ARGUMENTS.index, ("modes", "values") if self._inverse else ("values", "modes"))

        def transform(given: Tensor) -> Tensor:
            result = given.new_empty(result_shape, dtype=self._result_type)
            arguments[source] = given.data_ptr()
            arguments[target] = result.data_ptr()
            arguments[-1] = scratch.data_ptr()
            self._function(arguments.buffer_info()[0])
            return result

        return transform


@cache
def plane_transform(
    shape: tuple[int, ...], modes: tuple[int, ...], itemsize: int, inverse: bool
) -> PlaneTransform | None:
    """The transform with these attributes of a `PlaneSpec`, or None for sizes that the kernel does not serve."""
    if len(shape) != 2 or min(shape) < FEWEST_POINTS:
        return None
    below_nyquist = modes[0] % 2 == 1 and modes[0] < shape[0] and 0 < 2 * modes[1] <= shape[1]
    for lanes in (widest_vector() // itemsize, NARROW_BYTES // itemsize):
        if below_nyquist and all(size == smooth_size(size, lanes) for size in shape) and available():
            return PlaneTransform(PlaneSpec(shape, tuple(modes), itemsize, lanes, inverse))
    return None


def plane_transforms(grid: Grid, like: Tensor) -> tuple[PlaneTransform, PlaneTransform] | None:
    """The forward and the inverse transform on `grid` for spectra `like` this one, or None as in `plane_transform`."""
    forward, inverse = (
        plane_transform(grid.shape, grid.spectral_shape, like.itemsize // 2, is_inverse) for is_inverse in (False, True)
    )
    return None if forward is None or inverse is None else (forward, inverse)

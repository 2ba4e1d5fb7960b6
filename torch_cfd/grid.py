"""The periodic grid, and every Fourier convention of the project."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torch_cfd import transforms
from torch_cfd._support.memory import require_memory
from torch_cfd.errors import InputError
from torch_cfd.spectra import (
    default_inner,
    mode_numbers,
    retained,
    rms,
    smooth_size,
    spectral_shape,
    squared_magnitude,
    tail_weights,
    unaliased_size,
)

__all__ = ["Dealias", "Grid", "as_tensor", "rms", "smooth_size", "squared_magnitude"]

Dealias = Literal["3/2", "2/3"]

FEWEST_POINTS = 4
BYTES_PER_POINT = 40
"""What the least work on a grid takes: a float64 field, its spectrum and a few symbols."""
WHOLE_CELL_TOLERANCE = 1e-4
"""A shift this close to whole cells, as one read from single-precision coordinates is, counts as whole."""


@dataclass(frozen=True, init=False)
class Grid:
    """A periodic box in one to three dimensions, with points at x_i = i L / n.

    A spectrum holds the retained modes only, as complex amplitudes that do not depend on the
    resolution. With K = `max_modes`, the last axis runs over the modes 0…K and every other axis over
    0…K, −K…−1. `dealias="3/2"` retains every mode below Nyquist, and `"2/3"` those up to (n − 1)//3.
    Products are free of aliasing under both rules.

    Args:
        shape: The points on each axis, at least 4.
        length: The box's side: one number, or one for each axis.
        dealias: Which modes are retained.
    """

    shape: tuple[int, ...]
    length: tuple[float, ...]
    dealias: Dealias

    def __init__(
        self, shape: Sequence[int], length: float | Sequence[float] = 2 * math.pi, dealias: Dealias = "3/2"
    ) -> None:
        if np.ndim(shape) != 1 or not 1 <= len(shape) <= 3:
            raise InputError(f"shape must list one to three sizes, such as (64, 64); got {shape!r}")
        if not all(isinstance(n, Integral) and n >= FEWEST_POINTS for n in shape):
            raise InputError(f"each axis needs a whole number of at least {FEWEST_POINTS} points; got {tuple(shape)}")
        lengths = np.asarray(length, dtype=float).reshape(-1)
        if lengths.size not in (1, len(shape)) or not (np.isfinite(lengths) & (lengths > 0)).all():
            raise InputError(f"length must be one positive number, or one per axis; got {length!r}")
        if dealias not in ("3/2", "2/3"):
            raise InputError(f"dealias must be '3/2' or '2/3'; got {dealias!r}")
        require_memory(BYTES_PER_POINT * math.prod(map(int, shape)), f"a grid of {' × '.join(map(str, shape))} points")
        object.__setattr__(self, "shape", tuple(int(n) for n in shape))
        object.__setattr__(self, "length", tuple(np.broadcast_to(lengths, len(shape)).tolist()))
        object.__setattr__(self, "dealias", dealias)
        self._max_modes: tuple[int, ...]
        self._spectral_shape: tuple[int, ...]
        object.__setattr__(self, "_max_modes", tuple((n - 1) // (2 if dealias == "3/2" else 3) for n in self.shape))
        object.__setattr__(self, "_spectral_shape", spectral_shape(self._max_modes))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def axes(self) -> tuple[int, ...]:
        """The trailing dimensions of a field or spectrum that belong to the grid."""
        return tuple(range(-self.ndim, 0))

    @property
    def max_modes(self) -> tuple[int, ...]:
        """The highest retained mode number on each axis."""
        return self._max_modes

    @property
    def spectral_shape(self) -> tuple[int, ...]:
        """The trailing dimensions of a spectrum, written `modes` in shapes."""
        return self._spectral_shape

    @property
    def max_wavenumbers(self) -> tuple[float, ...]:
        """The highest retained physical wavenumber on each axis."""
        return tuple(2 * math.pi * m / length for m, length in zip(self.max_modes, self.length))

    @property
    def padded(self) -> "Grid":
        """The smallest grid with fast transforms on which a product of two fields has no aliasing."""
        return self.padded_for(2)

    def padded_for(self, degree: int) -> "Grid":
        """The smallest grid with fast transforms on which a product of `degree` fields has no aliasing."""
        return _padded(self, degree)

    def pointwise(self, function: Callable[[Tensor], Tensor], spectrum: Tensor, degree: int = 1) -> Tensor:
        """Apply a function in physical space.

        Args:
            function: Maps values (..., *points) to values on the same points.
            spectrum: (..., *modes).
            degree: The points are those of a grid on which a polynomial of this degree has no aliasing. With 1 they
                are this grid's own.

        Returns:
            The retained modes of the result.
        """
        if not isinstance(degree, Integral) or degree < 1:
            raise InputError(f"degree must be a whole number of at least 1; got {degree!r}")
        points = self if degree == 1 else self.padded_for(degree)
        values = function(points.to_physical(spectrum, repeatable=True))
        points.require_field(values)
        return transforms.to_modes(values, self.spectral_shape, repeatable=True)

    @property
    def complete(self) -> "Grid":
        """The same points, retaining every mode below Nyquist."""
        return self if self.dealias == "3/2" else Grid(self.shape, self.length)

    def resized(self, shape: Sequence[int]) -> "Grid":
        """The same box and dealiasing rule with the points `shape`."""
        return Grid(shape, self.length, self.dealias)

    def holding(self, spectrum: Tensor) -> "Grid":
        """A grid on the same box whose retained modes are those of `spectrum` (..., *modes)."""
        *two_sided, last = spectrum.shape[-self.ndim :]
        return Grid([*(size + 1 for size in two_sided), 2 * last], self.length)

    def coordinates(self) -> tuple[Tensor, ...]:
        """x, y, … in float64, each shaped to broadcast against a field."""
        points = (torch.arange(n, dtype=torch.float64) * size / n for n, size in zip(self.shape, self.length))
        return tuple(self._along(axis, values) for axis, values in zip(self.axes, points))

    def modes(self) -> tuple[Tensor, ...]:
        """The integer mode numbers of each axis in float64, shaped to broadcast against a spectrum."""
        return tuple(torch.from_numpy(numbers.copy()) for numbers in mode_numbers(self.max_modes))

    def wavenumbers(self) -> tuple[Tensor, ...]:
        """The physical wavenumbers 2π m / L, shaped like `modes`."""
        return tuple(2 * math.pi / length * m for m, length in zip(self.modes(), self.length))

    def wavenumber_squared(self) -> Tensor:
        """|k|², the symbol of −Δ."""
        return sum((k**2 for k in self.wavenumbers()), torch.zeros((), dtype=torch.float64, device="cpu"))

    def inverse_wavenumber_squared(self) -> Tensor:
        """1/|k|², and 0 for the mean: the symbol of (−Δ)⁻¹."""
        return self.wavenumber_squared().reciprocal().nan_to_num(posinf=0.0)

    def multiplicity(self) -> Tensor:
        """How many modes each stored one stands for: 2, or 1 where the last mode number is 0."""
        return 1.0 + self.modes()[-1].sign()

    def to_spectral(self, field: Tensor, repeatable: bool = False) -> Tensor:
        """The retained modes (..., *modes) of a field.

        Args:
            field: Real, (..., *shape).
            repeatable: On the CPU and without derivatives, gives the same bits for any batch and thread count.
        """
        self.require_field(field)
        return transforms.to_modes(field, self.spectral_shape, repeatable)

    def to_physical(self, spectrum: Tensor, repeatable: bool = False) -> Tensor:
        """Evaluate a spectrum on this grid, as (..., *shape).

        Args:
            spectrum: (..., *modes) of any size. Its modes at or beyond this grid's Nyquist are left out.
            repeatable: As in `to_spectral`.
        """
        return transforms.to_values(spectrum, self.shape, repeatable)

    def retain(self, spectrum: Tensor) -> Tensor:
        """Truncate or zero-pad a `spectrum` (..., *modes) of any size to this grid's retained modes."""
        return retained(spectrum, self.spectral_shape)

    def resample(self, field: Tensor) -> Tensor:
        """Spectral interpolation or truncation of a `field` (..., *points) of any resolution, to (..., *shape)."""
        shape = field.shape[-self.ndim :]
        return field if shape == self.shape else self.to_physical(Grid(shape).to_spectral(field))

    def shifted(self, field: Tensor, cells: Sequence[float]) -> Tensor:
        """Evaluate at this grid's points a field that was sampled beside them. Shifts by whole cells are exact.

        Args:
            field: (..., *shape), sampled at x_i + cells · L/n.
            cells: The offset on each axis.
        """
        whole = [round(offset) for offset in cells]
        field = field.roll(whole, self.axes) if any(whole) else field
        if np.allclose(cells, whole, rtol=0, atol=WHOLE_CELL_TOLERANCE):
            return field
        grid = self.complete
        fractions = np.subtract(whole, cells) / self.shape
        angle = sum(mode * (2 * math.pi * fraction) for mode, fraction in zip(grid.modes(), fractions.tolist()))
        spectrum = grid.to_spectral(field)
        return grid.to_physical(spectrum * torch.exp(1j * torch.as_tensor(angle, device="cpu")).to(spectrum))

    def all_modes(self, field: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        """Every mode of a real field (..., *shape), Nyquist included, with the last axis halved.

        Returns:
            The amplitudes, how many modes each stands for, and each axis's wavenumbers, all broadcastable.
        """
        self.require_field(field)
        amplitudes = torch.fft.rfftn(field, dim=self.axes, norm="forward")
        wavenumbers = []
        for axis, n, length in zip(self.axes, self.shape, self.length):
            frequencies = torch.fft.rfftfreq if axis == -1 else torch.fft.fftfreq
            wavenumbers.append(self._along(axis, frequencies(n, length / (2 * math.pi * n), dtype=torch.float64)))
        last = torch.arange(amplitudes.shape[-1], device=field.device)
        own_mirror_image = 2 * last % self.shape[-1] == 0
        return amplitudes, torch.where(own_mirror_image, 1, 2), tuple(wavenumbers)

    def power(self, field: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Split mean(field²) of a `field` (..., *shape) over `all_modes`; also return each axis's wavenumbers."""
        amplitudes, multiplicity, wavenumbers = self.all_modes(field)
        return squared_magnitude(amplitudes) * multiplicity, wavenumbers

    def mean_square(self, spectrum: Tensor, weight: Tensor | float = 1.0) -> Tensor:
        """Σ weight(k) |spectrum(k)|² as (...), which for weight 1 is mean(field²).

        Args:
            spectrum: (..., *modes).
            weight: A number, or a symbol (*modes).
        """
        power = squared_magnitude(spectrum)
        return (power * (weight * self.multiplicity()).to(power)).sum(self.axes)

    def tail(self, spectrum: Tensor, inner: Sequence[int] | None = None) -> Tensor:
        """The share (...) of a spectrum's norm in its outer modes.

        Args:
            spectrum: (..., *modes).
            inner: The highest mode of each axis that is not outer. By default the outer eighth is.
        """
        outer, total = self.tail_powers(spectrum, inner).unbind(-1)
        return (outer / total.clamp(min=torch.finfo(total.dtype).tiny)).sqrt()

    def tail_powers(self, spectrum: Tensor, inner: Sequence[int] | None = None) -> Tensor:
        """The `mean_square` of the outer modes and of all, (..., 2). The arguments are those of `tail`."""
        weights = tail_weights(self.max_modes, tuple(inner or default_inner(self.max_modes)))
        power = squared_magnitude(spectrum).flatten(-self.ndim)
        return power @ torch.from_numpy(weights).to(power.device).to(power.dtype).T

    def require_field(self, field: Tensor, name: str = "the field") -> None:
        """Raise unless `field` is a real float32 or float64 tensor that ends in this grid's shape."""
        if not isinstance(field, Tensor) or field.dtype not in (torch.float32, torch.float64):
            kind = field.dtype if isinstance(field, Tensor) else type(field).__name__
            raise InputError(f"{name} must be a float32 or float64 tensor; got {kind}")
        if field.shape[-self.ndim :] != self.shape:
            raise InputError(f"{name} has shape {tuple(field.shape)}, which must end in the grid's {self.shape}")

    def _along(self, axis: int, values: Tensor) -> Tensor:
        return values.view([-1 if other == axis else 1 for other in self.axes])


@lru_cache(16)  # a closure asks at every stage
def _padded(grid: Grid, degree: int) -> Grid:
    return Grid([smooth_size(unaliased_size(top, degree)) for top in grid.max_modes], grid.length)


def as_tensor(value: Any) -> Any:
    """A NumPy array of any byte order and strides as a tensor of its own, and anything else as it is."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind not in "biufc" or value.dtype.char in "gG":
        raise InputError(f"an array must hold float32 or float64 values; got {value.dtype}")
    if np.ma.is_masked(value):
        raise InputError("an array must not have masked values")
    return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="), order="C"))

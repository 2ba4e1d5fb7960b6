"""Sizes and sums of spectra in the order of `Grid`, which need no box."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache, reduce

import numpy as np
import torch
from torch import Tensor


def unaliased_size(top: int, degree: int) -> int:
    """The fewest points on which a product of `degree` fields, or two at least, leaves the modes to `top` exact."""
    return (max(degree, 2) + 1) * top + 1


def spectral_shape(max_modes: Sequence[int]) -> tuple[int, ...]:
    """The shape of a spectrum with these highest mode numbers."""
    return (*(2 * m + 1 for m in max_modes[:-1]), max_modes[-1] + 1)


def squared_magnitude(spectrum: Tensor) -> Tensor:
    """|z|² without the square root of `abs`, whose gradient is undefined at 0."""
    return torch.addcmul(spectrum.real.square(), spectrum.imag, spectrum.imag)


def rms(spectra: Tensor) -> Tensor:
    """For `spectra` (item, field, *modes), the root of each item's mean(field²) summed over fields: (item,)."""
    whole = torch.linalg.vector_norm(torch.view_as_real(spectra).flatten(1), dim=1)
    unpaired = torch.linalg.vector_norm(torch.view_as_real(spectra[..., 0]).flatten(1), dim=1)
    return (2 * whole.square() - unpaired.square()).sqrt()


@cache
def smooth_size(at_least: int, multiple_of: int = 2) -> int:
    """The first size from `at_least` on of the form 2^a 3^b 5^c that `multiple_of` divides."""
    size = math.ceil(at_least / multiple_of) * multiple_of
    while not _has_only_small_factors(size):
        size += multiple_of
    return size


def _has_only_small_factors(size: int) -> bool:
    for factor in (2, 3, 5):
        while size % factor == 0:
            size //= factor
    return size == 1


@cache
def mode_numbers(max_modes: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Each axis's mode numbers up to `max_modes`, shaped to broadcast against a spectrum. Do not change them."""
    *others, last = (np.r_[0.0 : top + 1, -top:0] for top in max_modes)
    return np.ix_(*others, last[: max_modes[-1] + 1])


def default_inner(max_modes: Sequence[int]) -> tuple[int, ...]:
    """The highest mode of each axis that is not in the outer eighth."""
    return tuple(7 * top // 8 for top in max_modes)


@lru_cache(16)
def tail_weights(max_modes: tuple[int, ...], inner: tuple[int, ...]) -> np.ndarray:
    """Each mode's multiplicity, flattened: first beyond `inner` only, and then for all."""
    modes = mode_numbers(max_modes)
    outer = reduce(np.logical_or, (np.abs(numbers) > top for numbers, top in zip(modes, inner)))
    multiplicity = np.where(modes[-1] > 0, 2, 1).astype(np.uint8)
    return np.stack([np.where(outer, multiplicity, 0), np.broadcast_to(multiplicity, outer.shape)]).reshape(2, -1)


def resized_axis(spectrum: Tensor, axis: int, size: int) -> Tensor:
    """Keep the modes below the Nyquist of both sizes along a two-sided axis, with zeros between."""
    old = spectrum.shape[axis]
    if old == size and size % 2:
        return spectrum
    top = (min(old, size) - 1) // 2
    positive = spectrum.narrow(axis, 0, top + 1)
    negative = spectrum.narrow(axis, old - top, top)
    if size == 2 * top + 1:
        return torch.cat([positive, negative], axis)
    gap = list(spectrum.shape)
    gap[axis] = size - 2 * top - 1
    return torch.cat([positive, spectrum.new_zeros(()).expand(gap), negative], axis)


def retained(spectrum: Tensor, modes: tuple[int, ...]) -> Tensor:
    """Truncate or zero-pad a `spectrum` of any size to (..., *modes)."""
    if spectrum.shape[-len(modes) :] == modes:
        return spectrum
    spectrum = spectrum[..., : modes[-1]]
    for axis, size in zip(range(-len(modes), -1), modes):
        spectrum = resized_axis(spectrum, axis, size)
    missing = modes[-1] - spectrum.shape[-1]
    return torch.nn.functional.pad(spectrum, (0, missing)) if missing else spectrum

"""The H⁻¹ and L² norms of a residual, from spectra."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from torch_cfd.grid import Grid
from torch_cfd.spectra import mode_numbers

NORMS = ("h-1", "l2")


def defect_norm(grid: Grid, defects: Tensor, intervals: list[float], norm: str) -> Tensor:
    """`residual_norm` from the spectra (time, field, *modes) of ω_i − Φ(ω_{i−1})."""
    squares = spectral_squares(grid, defects, norm)
    return (squares / squares.new_tensor(intervals).square()).mean().sqrt()


def spectral_squares(grid: Grid, spectra: Tensor, norm: str) -> Tensor:
    """The squared `norm` (time,) of `spectra` (time, field, *modes) on `grid`."""
    return _weighted_squares(spectra, _mode_weights(grid, norm))


def nyquist_squares(grid: Grid, frames: Tensor, norm: str) -> Tensor:
    """The squared `norm` (time,) of the Nyquist modes of `frames` (time, field, *shape), which no spectrum holds."""
    total = frames.new_zeros(len(frames))
    for axis, points in enumerate(grid.shape):
        if points % 2:
            continue
        signs = torch.from_numpy(_alternating_mean(points)).to(frames)
        if axis == grid.ndim - 1:
            plane = frames @ signs
        else:
            plane = (signs @ frames.flatten(axis + 3)).unflatten(-1, grid.shape[axis + 1 :])
        amplitudes = torch.fft.fftn(plane, dim=grid.axes[1:], norm="forward") if grid.ndim > 1 else plane + 0j
        total = total + _weighted_squares(amplitudes, _nyquist_weights(grid, axis, norm))
    return total


def _weighted_squares(spectra: Tensor, weights: np.ndarray) -> Tensor:
    """As one product of real numbers, which makes no complex temporaries."""
    numbers = torch.view_as_real(spectra).flatten(2)
    return ((numbers * numbers) @ torch.from_numpy(weights).to(numbers)).sum(1)


@lru_cache(8)
def _alternating_mean(points: int) -> np.ndarray:
    return np.resize([1 / points, -1 / points], points)


@lru_cache(8)
def _mode_weights(grid: Grid, norm: str) -> np.ndarray:
    """Of the real and the imaginary part of each stored mode, flattened."""
    return (grid.multiplicity().numpy() * _weights(grid, mode_numbers(grid.max_modes), norm)).repeat(2)


@lru_cache(8)
def _nyquist_weights(grid: Grid, axis: int, norm: str) -> np.ndarray:
    """The same for all modes at the Nyquist of one `axis`, but for those that an earlier axis has counted."""
    numbers = [np.fft.fftfreq(points, 1 / points).round() for points in grid.shape]
    numbers[axis] = np.array([grid.shape[axis] / 2])
    modes = np.ix_(*numbers)
    weights = _weights(grid, modes, norm)
    for earlier, points in zip(modes[:axis], grid.shape):
        weights = weights * (np.abs(earlier) != points / 2)
    return weights.repeat(2)


def _weights(grid: Grid, modes: tuple[np.ndarray, ...], norm: str) -> np.ndarray:
    """w(k) at the mode numbers of each axis."""
    squared = np.asarray(sum((2 * np.pi / side * numbers) ** 2 for numbers, side in zip(modes, grid.length)))
    if norm == "l2":
        return np.ones_like(squared)
    return np.divide(1, squared, out=np.zeros_like(squared), where=squared > 0)

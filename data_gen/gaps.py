"""Whole frames from a trajectory with gaps, for the tests that need a spectrum."""

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

SMOOTHNESS = 2
"""Filling minimises the norm of this power of the Laplacian. Higher powers are more exact, and converge slower."""
MOST_ITERATIONS = 500


def filled(frames: Tensor, ndim: int, smoothness: int = SMOOTHNESS) -> Tensor:
    """The smoothest periodic fields that agree with the known values.

    Args:
        frames: (..., *shape), with NaN for a gap.
        ndim: The number of space axes.
        smoothness: See `SMOOTHNESS`.
    """
    values = frames.double().numpy().copy()
    gaps = np.isnan(values)
    if not gaps.any():
        return frames
    shape = values.shape[-ndim:]
    axes = tuple(range(-ndim, 0))
    frequencies = np.ix_(*map(np.fft.fftfreq, shape[:-1]), np.fft.rfftfreq(shape[-1]))
    penalty = sum(frequency**2 for frequency in frequencies) ** (2 * smoothness)

    def gradient_at_gaps(field: np.ndarray) -> np.ndarray:
        return np.fft.irfftn(penalty * np.fft.rfftn(field, axes=axes), shape, axes)[gaps]

    def apply(missing: np.ndarray) -> np.ndarray:
        field = np.zeros_like(values)
        field[gaps] = missing
        return gradient_at_gaps(field)

    values[gaps] = 0
    operator = LinearOperator((gaps.sum(), gaps.sum()), apply, dtype=float)
    values[gaps], _ = cg(operator, -gradient_at_gaps(values), rtol=1e-10, maxiter=MOST_ITERATIONS)
    return torch.from_numpy(values)


def filling_error(frames: Tensor, ndim: int) -> float:
    """An estimate of the RMS error of `filled`: what it gets wrong when the same gaps lie elsewhere.

    Args:
        frames: (..., *shape), with NaN for a gap.
        ndim: The number of space axes.
    """
    axes = tuple(range(-ndim, 0))
    whole = filled(frames, ndim)
    moved = frames.isnan().roll([frames.shape[axis] // 3 for axis in axes], axes)
    refilled = filled(whole.masked_fill(moved, torch.nan), ndim)
    return float((refilled - whole).square().mean().sqrt())

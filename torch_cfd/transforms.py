"""Fourier transforms between values and amplitudes, by torch or, where the bits must repeat, by SciPy.

torch's CPU library picks its algorithm by the batch and the thread count, and a chaotic flow amplifies the difference.
SciPy's treats every line alike. It serves if `repeatable` is set, for a CPU tensor that carries no derivative.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_cfd.derivatives import has_tangent, records_graph, under_torch_func

POINTS_PER_THREAD = 2**16
"""Fewer would not repay starting a thread."""


def real_forward(values: Tensor, axes: Sequence[int], repeatable: bool) -> Tensor:
    """The amplitudes of real `values` along `axes`, with the last of them halved."""
    if repeatable and _is_plain(values):
        return _by_scipy("rfftn", values, axes=axes)
    return torch.fft.rfftn(values, dim=axes, norm="forward")


def inverse(amplitudes: Tensor, axis: int, repeatable: bool) -> Tensor:
    """The complex values of `amplitudes` along a two-sided `axis`."""
    if repeatable and _is_plain(amplitudes):
        return _by_scipy("ifft", amplitudes, axis=axis)
    return torch.fft.ifft(amplitudes, dim=axis, norm="forward")


def real_inverse(amplitudes: Tensor, size: int, repeatable: bool) -> Tensor:
    """The real values on `size` points of `amplitudes` along their halved last axis."""
    if repeatable and _is_plain(amplitudes):
        return _by_scipy("irfft", amplitudes, n=size)
    return torch.fft.irfft(amplitudes, size, norm="forward")


def _is_plain(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or under_torch_func() or type(tensor) is not Tensor or not tensor.is_cpu:
        return False
    return not (records_graph(tensor) or has_tangent(tensor) or torch.jit.is_tracing())


def _by_scipy(name: str, tensor: Tensor, **options: Any) -> Tensor:
    import scipy.fft  # only runs of the solver pay for loading it

    workers = min(torch.get_num_threads(), 1 + tensor.numel() // POINTS_PER_THREAD)
    transform = getattr(scipy.fft, name)
    return torch.from_numpy(transform(tensor.numpy(force=True), norm="forward", workers=workers, **options))

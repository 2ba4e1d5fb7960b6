"""Fourier transforms between values and retained amplitudes.

torch's CPU library picks its algorithm by the batch and the thread count, and a chaotic flow amplifies the difference.
So if `repeatable` is set, a CPU tensor takes a transform that treats every field alike: a compiled one for 2-D fields
of common sizes, and otherwise SciPy's, unless it carries a derivative.
"""

import importlib
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_cfd.derivatives import has_tangent, records_graph, under_torch_func
from torch_cfd.spectra import resized_axis, retained

POINTS_PER_THREAD = 2**16
"""Fewer would not repay starting a thread."""

Shape = tuple[int, ...]


def to_modes(values: Tensor, modes: Shape, repeatable: bool) -> Tensor:
    """The amplitudes (..., *modes) of real `values` (..., *points)."""
    axes = tuple(range(-len(modes), 0))
    repeatable = repeatable and _is_ordinary(values)
    compiled = _compiled(values.shape[axes[0] :], modes, values.dtype) if repeatable else None
    if compiled is not None:
        return _Linear.apply(values, compiled) if records_graph(values) else compiled(values)
    if repeatable and not records_graph(values):
        return retained(_by_scipy("rfftn", values, axes=axes), modes)
    return retained(torch.fft.rfftn(values, dim=axes, norm="forward"), modes)


def to_values(spectrum: Tensor, points: Shape, repeatable: bool) -> Tensor:
    """The real values (..., *points) of a `spectrum` (..., *modes), without its modes from their Nyquist on."""
    repeatable = repeatable and _is_ordinary(spectrum)
    is_complex = spectrum.is_complex()
    compiled = _compiled(points, spectrum.shape[-len(points) :], spectrum.dtype) if repeatable and is_complex else None
    if compiled is not None:
        return _Linear.apply(spectrum, compiled) if records_graph(spectrum) else compiled(spectrum)
    by_scipy = repeatable and not records_graph(spectrum)
    spectrum = spectrum[..., : (points[-1] + 1) // 2]
    for axis, size in zip(range(-len(points), -1), points):
        spectrum = resized_axis(spectrum, axis, size)
        if by_scipy:
            spectrum = _by_scipy("ifft", spectrum, axis=axis)
        else:
            spectrum = torch.fft.ifft(spectrum, dim=axis, norm="forward")
    if by_scipy:
        return _by_scipy("irfft", spectrum, n=points[-1])
    return torch.fft.irfft(spectrum, points[-1], norm="forward")


def is_compiled(given: Tensor, points: Shape, modes: Shape) -> bool:
    """Whether the `repeatable` transform of the `given` values or spectrum is the compiled one, and so the fastest."""
    return _is_ordinary(given) and _compiled(points, modes, given.dtype) is not None


class _Linear(torch.autograd.Function):
    """A compiled transform. Its adjoint is the opposite one, with each mode weighted by how many it stands for."""

    @staticmethod
    def forward(ctx: Any, given: Tensor, transform: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.shape = tuple(given.shape[-2:])
        return transform(given)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        if cotangent.is_complex():
            weights = _mode_weights(ctx.shape, cotangent.shape[-1], cotangent.itemsize // 2, power=-1)
            return to_values(cotangent * torch.from_numpy(weights), ctx.shape, repeatable=True), None
        weights = _mode_weights(cotangent.shape[-2:], ctx.shape[-1], cotangent.itemsize, power=1)
        return to_modes(cotangent, ctx.shape, repeatable=True) * torch.from_numpy(weights), None


@cache
def _mode_weights(points: Shape, count: int, itemsize: int, power: int) -> np.ndarray:
    """A `power` of the number of `points` times the multiplicity, for `count` modes of the last axis."""
    multiplicity = np.where(np.arange(count) > 0, 2.0, 1.0)
    return ((math.prod(points) * multiplicity) ** power).astype(f"c{2 * itemsize}")


@cache
def _compiled(points: Shape, modes: Shape, given: torch.dtype) -> Callable[[Tensor], Tensor] | None:
    """The compiled transform of tensors of the type `given`, which is the inverse if that is complex."""
    planes = importlib.import_module("torch_cfd.backends.cpu.planes")  # its package imports `Grid`
    return planes.plane_transform(tuple(points), tuple(modes), given.to_real().itemsize, given.is_complex)


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether `tensor` is an array in the CPU's memory, which nothing but a backward pass follows."""
    if torch.compiler.is_compiling() or under_torch_func() or type(tensor) is not Tensor or not tensor.is_cpu:
        return False
    return torch._C._has_storage(tensor) and not (has_tangent(tensor) or torch.jit.is_tracing())


def _by_scipy(name: str, tensor: Tensor, **options: Any) -> Tensor:
    import scipy.fft  # only runs of the solver pay for loading it

    workers = min(torch.get_num_threads(), 1 + tensor.numel() // POINTS_PER_THREAD)
    transform = getattr(scipy.fft, name)
    return torch.from_numpy(transform(tensor.numpy(force=True), norm="forward", workers=workers, **options))

"""Initial fields, in float64 on the CPU.

A random field depends on its `key` alone, such as (seed, sample index). A finer grid adds small
scales to the same large ones.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.operators import solenoidal, velocity

Key = int | Sequence[int]

SMALLEST_WAVENUMBER = 1e-9
"""Stands in for k = 0 under a logarithm, as a share of the peak's."""


def white_spectrum(grid: Grid, key: Key, fields: int = 1) -> Tensor:
    """Real Gaussian noise without a mean, with E|mode|² = 1.

    Args:
        grid: Whose modes it fills.
        key: Seeds it.
        fields: How many independent ones to draw.

    Returns:
        Spectra (field, *modes).
    """
    top = max(grid.max_modes)
    mode_numbers = np.r_[0 : top + 1, -top:0].astype(np.int32 if grid.ndim == 1 else np.int16)
    radius = np.abs(np.stack(np.meshgrid(*[mode_numbers] * grid.ndim, indexing="ij"))).max(0)
    # Numbers are dealt out shell by shell, so a larger grid only appends to the stream.
    draws = np.random.default_rng(key).standard_normal((radius.size, fields, 2)).view(complex)[..., 0]
    noise = np.empty_like(draws)
    noise[np.argsort(radius, axis=None, kind="stable")] = draws
    noise[0] = 0
    modes = torch.from_numpy(noise).T.reshape(fields, *radius.shape)
    mirrored = modes.flip(grid.axes).roll((1,) * grid.ndim, grid.axes).conj()
    return grid.retain((modes + mirrored)[..., : top + 1] / 2)


def gaussian_random_field(grid: Grid, key: Key, alpha: float = 2.5, tau: float = 7.0) -> Tensor:
    """The field (*grid.shape) of Li et al.'s FNO data, with covariance ∝ (−Δ + τ²)^−α in units of the box's side.

    Args:
        grid: The box.
        key: Seeds it.
        alpha: α, the smoothness.
        tau: τ, the inverse of the correlation length.
    """
    squared = grid.wavenumber_squared() * grid.length[0] ** 2
    amplitude = math.sqrt(2) * tau ** (alpha - grid.ndim / 2) * (squared + tau**2) ** (-alpha / 2)
    return grid.to_physical(amplitude * white_spectrum(grid, key)[0])


def mcwilliams(grid: Grid, key: Key, peak: float = 4.0, speed: float = math.sqrt(0.5)) -> Tensor:
    """A 2-D vorticity (nx, ny) with |ψ̂| ∝ 1 / (|k| (1 + (|k|/peak)⁴)).

    Args:
        grid: The box.
        key: Seeds it.
        peak: The wavenumber at which the spectrum bends.
        speed: The RMS speed that it is scaled to.
    """
    magnitude = grid.wavenumber_squared().sqrt()
    vorticity = grid.to_physical(magnitude / (1 + (magnitude / peak) ** 4) * white_spectrum(grid, key)[0])
    return vorticity * speed / velocity(grid, vorticity).square().sum(0).mean().sqrt()


def log_normal(grid: Grid, key: Key, peak: float = 4.0, speed: float = 7.0, fields: int | None = None) -> Tensor:
    """Fields (field, *grid.shape) with a log-normal shell spectrum.

    Args:
        grid: The box.
        key: Seeds them.
        peak: The wavenumber at which the spectrum peaks.
        speed: The top speed that they are scaled to.
        fields: How many to draw. Without it they are a velocity, divergence-free in 2-D and 3-D.
    """
    magnitude = grid.wavenumber_squared().sqrt().clamp(min=SMALLEST_WAVENUMBER * peak)
    amplitude = torch.exp(-(torch.log(magnitude / peak) ** 2)) * magnitude ** ((1 - grid.ndim) / 2)
    spectrum = amplitude * white_spectrum(grid, key, fields or grid.ndim)
    field = grid.to_physical(solenoidal(grid, spectrum) if fields is None and grid.ndim > 1 else spectrum)
    return field * speed / field.square().sum(0).max().sqrt()


def taylor_green(grid: Grid, wavenumber: int = 1) -> Tensor:
    """The velocity (axis, *grid.shape) = (sin κx cos κy, −cos κx sin κy), times cos κz in 3-D.

    Args:
        grid: A box of two or three dimensions.
        wavenumber: κ, the number of periods across it.
    """
    if grid.ndim < 2 or wavenumber > min(grid.max_modes):
        raise InputError(f"a Taylor–Green vortex with κ = {wavenumber} does not fit the grid {grid.shape}")
    phases = [2 * math.pi * wavenumber * points / length for points, length in zip(grid.coordinates(), grid.length)]
    x, y = phases[:2]
    u = x.sin() * y.cos()
    v = -x.cos() * y.sin() * grid.length[1] / grid.length[0]
    if grid.ndim == 2:
        return torch.stack([u, v])
    height = phases[2].cos()
    return torch.stack([u * height, v * height, torch.zeros(grid.shape, dtype=u.dtype)])

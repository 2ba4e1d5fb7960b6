"""Initial fields, in float64 on the CPU.

A random field depends on its `key` alone, such as (seed, sample index). A finer grid adds small
scales to the same large ones.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_cfd.devices import on_host
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid, squared_magnitude
from torch_cfd.operators import solenoidal, velocity
from torch_cfd.shells import EDGE_ROUND_OFF, Shells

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


@on_host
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


@on_host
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


@on_host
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


@on_host
def power_law(
    grid: Grid,
    key: Key,
    slope: float = -5 / 3,
    lowest: float = 0.0,
    highest: float = math.inf,
    rms: float = 1.0,
    fields: int | None = None,
) -> Tensor:
    """Random fields (field, *grid.shape) whose shell spectrum is exactly ∝ k^slope in a band, and zero outside it.

    Args:
        grid: The box.
        key: Seeds them.
        slope: The exponent.
        lowest: The band's lowest wavenumber. It never holds the mean.
        highest: Its highest. It ends with the last shell that the grid holds whole.
        rms: The root of their mean square, summed over the fields.
        fields: How many to draw. Without it they are a velocity, divergence-free in 2-D and 3-D.
    """
    noise = white_spectrum(grid, key, fields or grid.ndim)
    if fields is None and grid.ndim > 1:
        noise = solenoidal(grid, noise)
    shells = Shells.uniform(grid.wavenumber_squared().sqrt(), width=2 * math.pi / max(grid.length))
    wavenumbers = shells.centres
    top = min(highest, *grid.max_wavenumbers)
    is_inside = (wavenumbers >= lowest * (1 - EDGE_ROUND_OFF)) & (wavenumbers <= top * (1 + EDGE_ROUND_OFF))
    is_inside[0] = False
    if not (is_inside.any() and math.isfinite(slope)):
        raise InputError(f"a power law needs a finite slope and a shell from {lowest:g} to {top:g}; got k^{slope}")
    shares = torch.where(is_inside, slope * wavenumbers.log(), -math.inf).softmax(0)  # no slope overflows this
    drawn = shells.sum((squared_magnitude(noise) * grid.multiplicity()).sum(0))
    gains = torch.where(is_inside, shares / drawn, 0.0).sqrt()
    return grid.to_physical(rms * shells.spread(torch.nn.functional.pad(gains, (1, 1))) * noise)


@on_host
def bumps(grid: Grid, key: Key, count: int, width: float) -> Tensor:
    """Smooth, periodic bumps of height 1 at random places, one in each of the fields (count, *grid.shape).

    Args:
        grid: The box.
        key: Seeds their places.
        count: How many.
        width: Near its centre each is a Gaussian with this standard deviation.
    """
    centres = torch.from_numpy(np.random.default_rng(key).random((grid.ndim, count, *[1] * grid.ndim)))
    distance_squared = torch.zeros((count, *grid.shape), dtype=torch.float64)
    for points, length, centre in zip(grid.coordinates(), grid.length, centres):
        chord = length / math.pi * torch.sin(math.pi * (points / length - centre))
        distance_squared += chord**2
    return torch.exp(-distance_squared / (2 * width**2))


@on_host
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

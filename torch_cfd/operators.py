"""Differential operators. Vectors are (..., axis, *grid.shape), or (..., axis, *modes) as spectra."""

import torch
from torch import Tensor

from torch_cfd.devices import symbol_like
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid

BOX_VARIANCE = 1 / 12
"""That of a box filter of width 1."""


def velocity(grid: Grid, vorticity: Tensor) -> Tensor:
    """The velocity of a 2-D vorticity, without a mean.

    Args:
        grid: The box.
        vorticity: (..., nx, ny).

    Returns:
        (..., 2, nx, ny).
    """
    grid = grid.complete
    spectrum = grid.to_spectral(vorticity).unsqueeze(-3)
    return grid.to_physical(symbol_like(velocity_symbols, grid, spectrum) * spectrum)


def vorticity(grid: Grid, velocity: Tensor) -> Tensor:
    """The curl of a velocity.

    Args:
        grid: The box.
        velocity: (..., axis, *grid.shape).

    Returns:
        (..., nx, ny) in 2-D, and (..., 3, nx, ny, nz) in 3-D.
    """
    grid = grid.complete
    return grid.to_physical(curl_spectrum(grid, vector_spectrum(grid, velocity)))


def gradient(grid: Grid, velocity: Tensor, scale: float = 0.0) -> Tensor:
    """∂uᵢ/∂xⱼ.

    Args:
        grid: The box.
        velocity: (..., axis, *grid.shape).
        scale: First applies the Gaussian filter exp(−|k|² scale²/24), which has the variance of a box of this width.

    Returns:
        (..., *grid.shape, i, j).
    """
    grid = grid.complete
    modes = vector_spectrum(grid, velocity).unsqueeze(-grid.ndim - 1)
    smoothing = torch.exp(-grid.wavenumber_squared() * scale**2 * BOX_VARIANCE / 2)
    derivatives = grid.to_physical((1j * wavevector(grid) * smoothing).to(modes) * modes)
    return derivatives.movedim((-grid.ndim - 2, -grid.ndim - 1), (-2, -1))


def pressure(grid: Grid, velocity: Tensor) -> Tensor:
    """The kinematic pressure without a mean, −Δp = ∂i∂j(uᵢuⱼ), of a flow with no compressive force.

    Args:
        grid: The box.
        velocity: (..., axis, *grid.shape).

    Returns:
        (..., *grid.shape).
    """
    grid = grid.complete
    components = grid.padded.to_physical(vector_spectrum(grid, velocity)).unbind(-grid.ndim - 1)
    k = grid.wavenumbers()
    inverse = grid.inverse_wavenumber_squared()
    terms = (
        (-k[i] * k[j] * inverse).to(u) * grid.retain(grid.padded.to_spectral(u * v))
        for i, u in enumerate(components)
        for j, v in enumerate(components)
    )
    return grid.to_physical(sum(terms, next(terms)))


def vector_spectrum(grid: Grid, vector: Tensor, name: str = "the velocity", repeatable: bool = False) -> Tensor:
    """`grid.to_spectral` of a `vector` (..., axis, *grid.shape), which is called `name` if its shape is wrong."""
    grid.require_field(vector, name)
    if vector.shape[-grid.ndim - 1 :] != (grid.ndim, *grid.shape):
        raise InputError(f"{name} has shape {tuple(vector.shape)}, which must end in {(grid.ndim, *grid.shape)}")
    return grid.to_spectral(vector, repeatable)


def wavevector(grid: Grid) -> Tensor:
    """The wavenumbers of `grid` as one array (axis, *modes)."""
    return torch.stack(torch.broadcast_tensors(*grid.wavenumbers()))


def velocity_symbols(grid: Grid) -> Tensor:
    """What multiplies a vorticity on a 2-D `grid` to give (u, v) = (∂y ψ, −∂x ψ), as (2, *modes)."""
    kx, ky = grid.wavenumbers()
    inverse = grid.inverse_wavenumber_squared()
    return 1j * torch.stack([ky * inverse, -kx * inverse])


def curl_spectrum(grid: Grid, vector: Tensor) -> Tensor:
    """The curl of a spectrum `vector`: ∂x v − ∂y u as (..., *modes) on a 2-D `grid`, and a vector on a 3-D one."""
    if grid.ndim == 2:
        ddx, ddy = ((1j * k).to(vector) for k in grid.wavenumbers())
        return ddx * vector[..., 1, :, :] - ddy * vector[..., 0, :, :]
    return torch.linalg.cross((1j * wavevector(grid)).to(vector).expand_as(vector), vector, dim=-4)


def solenoidal(grid: Grid, vector: Tensor) -> Tensor:
    """The Helmholtz projection I − kkᵀ/|k|² of a spectrum `vector` on `grid`. It keeps the mean."""
    direction = symbol_like(_directions, grid, vector.real)
    return vector - direction * (direction * vector).sum(-grid.ndim - 1, keepdim=True)


def _directions(grid: Grid) -> Tensor:
    return wavevector(grid) * grid.inverse_wavenumber_squared().sqrt()

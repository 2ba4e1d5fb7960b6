"""Differential operators. Vectors are (..., axis, *space), or (..., axis, *modes) as spectra."""

import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.grid import Grid


def velocity(grid: Grid, vorticity: Tensor) -> Tensor:
    """The velocity (..., 2, nx, ny), without a mean, of a 2-D vorticity (..., nx, ny)."""
    spectrum = grid.complete.to_spectral(vorticity).unsqueeze(-3)
    return grid.to_physical(velocity_symbols(grid.complete).to(spectrum) * spectrum)


def vorticity(grid: Grid, velocity: Tensor) -> Tensor:
    """The curl of a velocity: (..., nx, ny) in 2-D and (..., 3, nx, ny, nz) in 3-D."""
    grid = grid.complete
    return grid.to_physical(curl_spectrum(grid, vector_spectrum(grid, velocity)))


def gradient(grid: Grid, velocity: Tensor, scale: float = 0.0) -> Tensor:
    """∂uᵢ/∂xⱼ as (..., *space, i, j), after a Gaussian filter of width `scale`.

    The filter is exp(−|k|² scale²/24), which has the variance of a box of that width.
    """
    grid = grid.complete
    modes = vector_spectrum(grid, velocity).unsqueeze(-grid.ndim - 1)
    derivative = 1j * wavevector(grid) * torch.exp(-grid.wavenumber_squared() * scale**2 / 24)
    return grid.to_physical(derivative.to(modes) * modes).movedim((-grid.ndim - 2, -grid.ndim - 1), (-2, -1))


def pressure(grid: Grid, velocity: Tensor) -> Tensor:
    """The kinematic pressure without a mean, −Δp = ∂i∂j(uᵢuⱼ), of a flow with no compressive force."""
    grid = grid.complete
    components = grid.padded.to_physical(vector_spectrum(grid, velocity)).unbind(-grid.ndim - 1)
    k, inverse = grid.wavenumbers(), grid.inverse_wavenumber_squared()
    terms = (
        (-k[i] * k[j] * inverse).to(u) * grid.retain(grid.padded.to_spectral(u * v))
        for i, u in enumerate(components)
        for j, v in enumerate(components)
    )
    return grid.to_physical(sum(terms, next(terms)))


def vector_spectrum(grid: Grid, vector: Tensor, name: str = "the velocity") -> Tensor:
    grid.require_field(vector, name)
    if vector.shape[-grid.ndim - 1 :] != (grid.ndim, *grid.shape):
        raise InputError(f"{name} has shape {tuple(vector.shape)}, which must end in {(grid.ndim, *grid.shape)}")
    return grid.to_spectral(vector)


def wavevector(grid: Grid) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*grid.wavenumbers()))


def velocity_symbols(grid: Grid) -> Tensor:
    """What multiplies a 2-D vorticity to give (u, v) = (∂y ψ, −∂x ψ)."""
    (kx, ky), inverse = grid.wavenumbers(), grid.inverse_wavenumber_squared()
    return 1j * torch.stack([ky * inverse, -kx * inverse])


def curl_spectrum(grid: Grid, vector: Tensor) -> Tensor:
    """∂x v − ∂y u in two dimensions, and the vector ∇ × u in three."""
    if grid.ndim == 2:
        ddx, ddy = ((1j * k).to(vector) for k in grid.wavenumbers())
        return ddx * vector[..., 1, :, :] - ddy * vector[..., 0, :, :]
    return torch.linalg.cross((1j * wavevector(grid)).to(vector).expand_as(vector), vector, dim=-4)


def solenoidal(grid: Grid, vector: Tensor) -> Tensor:
    """The Helmholtz projection I − kkᵀ/|k|², which keeps the mean."""
    direction = (wavevector(grid) * grid.inverse_wavenumber_squared().sqrt()).to(vector.real)
    return vector - direction * (direction * vector).sum(-grid.ndim - 1, keepdim=True)

"""Incompressible flow, in vorticity form (2-D) and velocity form (2-D and 3-D), with passive scalars."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_cfd.equations.base import Equation, Parameter, require_dimensions
from torch_cfd.equations.quadratic import QuadraticTerm, Symbols
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import ForcingLike
from torch_cfd.grid import Grid
from torch_cfd.operators import curl_spectrum, solenoidal, velocity_symbols


@dataclass(eq=False)
class Incompressible(Equation):
    """What both forms share.

    Args:
        hyperviscosity: Adds −hyperviscosity · (−Δ)^hyperviscosity_order to the flow's equation.
        beta: In 2-D, adds βv to the left side of the vorticity equation.
        mean_flow: A uniform velocity that carries the flow and the scalars along.
        diffusivities: One κ per passive scalar, ∂t θ + u·∇θ = κ Δθ + f. The scalars follow the
            flow's fields on the field axis.
    """

    grid: Grid
    viscosity: Parameter
    drag: Parameter = 0.0
    forcing: ForcingLike = None
    _: KW_ONLY
    hyperviscosity: Parameter = 0.0
    hyperviscosity_order: int = 2
    beta: Parameter = 0.0
    mean_flow: Sequence[Parameter] = ()
    diffusivities: Sequence[Parameter] = ()

    def __post_init__(self) -> None:
        self._build()
        self.linear()  # refuses bad parameters at once

    @abstractmethod
    def _build(self) -> None:
        """Set the advection term."""

    def linear(self) -> Tensor:
        grid, squared = self.grid, self.grid.wavenumber_squared()
        flow = -self.coefficient(self.viscosity, "viscosity") * squared - self.coefficient(self.drag, "drag")
        if _is_set(self.hyperviscosity):
            flow = flow - self.coefficient(self.hyperviscosity, "hyperviscosity") * squared**self.hyperviscosity_order
        if _is_set(self.beta):
            require_dimensions(grid, "the β term", 2)
            rossby = 1j * grid.wavenumbers()[0] * grid.inverse_wavenumber_squared()
            flow = flow + self.coefficient(self.beta, "beta", signed=True) * rossby
        scalars = [-self.coefficient(value, "a diffusivity") * squared for value in self.diffusivities]
        if scalars:
            flow = torch.cat(torch.broadcast_tensors(*[flow] * self.flow_fields, *scalars), -grid.ndim - 1)
        if len(self.mean_flow) not in (0, grid.ndim):
            raise InputError(f"mean_flow needs {grid.ndim} components; got {len(self.mean_flow)}")
        for speed, k in zip(self.mean_flow, grid.wavenumbers()):
            flow = flow - 1j * self.coefficient(speed, "mean_flow", signed=True) * k
        return flow

    def _set_advection(self, velocity: list[Symbols], stresses: Callable[..., list[Any]], flow: list[Symbols]) -> None:
        """Join the flow's own term, whose factors are the velocity, and each scalar's −∇·(uθ)."""
        ndim, first_flux = self.grid.ndim, len(stresses(*[0.0] * self.grid.ndim))
        scalars = range(len(self.diffusivities))
        divergences: list[Symbols] = [
            {first_flux + ndim * s + axis: -1j * k for axis, k in enumerate(self.grid.wavenumbers())} for s in scalars
        ]
        self.quadratic = QuadraticTerm.of(
            self.grid,
            factors=velocity + [{len(flow) + s: 1} for s in scalars],
            products=lambda *q: stresses(*q[:ndim]) + [u * scalar for scalar in q[ndim:] for u in q[:ndim]],
            tendencies=flow + divergences,
        )

    @property
    def flow_fields(self) -> int:
        return self.fields - len(self.diffusivities)


class NavierStokes2D(Incompressible):
    """∂t ω + u·∇ω = ν Δω − drag·ω + f, with −Δψ = ω and (u, v) = (∂y ψ, −∂x ψ).

    Arrays hold ω as (..., nx, ny), or (ω, θ₁, …) as (..., field, nx, ny) where there are scalars.
    """

    def _build(self) -> None:
        require_dimensions(self.grid, "NavierStokes2D", 2)
        kx, ky = self.grid.wavenumbers()
        self._velocity = velocity_symbols(self.grid)
        # Basdevant's form needs two products: u·∇ω = ∂x∂y (v² − u²) + (∂x² − ∂y²)(uv).
        self._set_advection(
            velocity=[{0: symbol} for symbol in self._velocity],
            stresses=lambda u, v: [v * v - u * u, u * v],
            flow=[{0: kx * ky, 1: kx**2 - ky**2}],
        )

    def advecting_velocity(self, state: Tensor) -> Tensor:
        return self._velocity.to(state) * state[..., :1, :, :]

    def source_of_force(self, force: Tensor) -> Tensor:
        return curl_spectrum(self.grid, force).unsqueeze(-3)


class NavierStokesVelocity(Incompressible):
    """∂t u + u·∇u + ∇p = ν Δu − drag·u + f, with ∇·u = 0, in two or three dimensions.

    Arrays hold the components and then any scalars as (..., field, *grid.shape). Initial fields and
    sources are projected onto divergence-free ones.
    """

    def _build(self) -> None:
        require_dimensions(self.grid, "NavierStokesVelocity", 2, 3)
        k, inverse, axes = self.grid.wavenumbers(), self.grid.inverse_wavenumber_squared(), range(self.grid.ndim)
        # The pressure absorbs any multiple of the identity, which saves the last diagonal stress.
        pairs = list(itertools.combinations_with_replacement(axes, 2))[:-1]

        def projected_divergence(i: int, a: int, b: int) -> Tensor:
            symbol = (i == a) * k[b] + (i == b) * k[a] - 2 * k[i] * k[a] * k[b] * inverse
            return -1j * (symbol / 2 if a == b else symbol)

        self._set_advection(
            velocity=[{i: 1} for i in axes],
            stresses=lambda *u: [u[a] * u[b] - (a == b) * u[-1] * u[-1] for a, b in pairs],
            flow=[{p: projected_divergence(i, a, b) for p, (a, b) in enumerate(pairs)} for i in axes],
        )

    def constrained(self, state: Tensor) -> Tensor:
        axis = -self.grid.ndim - 1
        velocity, scalars = state.tensor_split([self.grid.ndim], axis)
        return torch.cat([solenoidal(self.grid, velocity), scalars], axis)


class NavierStokes3D(NavierStokesVelocity):
    """`NavierStokesVelocity` in three dimensions: arrays are (..., 3 + scalars, nx, ny, nz)."""

    def _build(self) -> None:
        require_dimensions(self.grid, "NavierStokes3D", 3)
        super()._build()


def _is_set(parameter: Parameter) -> bool:
    return isinstance(parameter, Tensor) or bool(np.any(parameter))

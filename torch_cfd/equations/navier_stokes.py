"""Incompressible flow, in vorticity form (2-D) and velocity form (2-D and 3-D), with passive scalars."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_cfd.closures.closed import Closed
from torch_cfd.devices import symbol_like
from torch_cfd.equations.base import Parameter
from torch_cfd.equations.symmetries import Symmetry
from torch_cfd.equations.terms import PolynomialTerm, Symbols
from torch_cfd.equations.variables import Quantity, Variable
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import ForcingLike
from torch_cfd.grid import Grid
from torch_cfd.operators import solenoidal, velocity_symbols
from torch_cfd.parameters import is_set


@dataclass(eq=False)
class Incompressible(Closed):
    """What both forms share.

    Args:
        grid: The box and its resolution.
        viscosity: ν.
        drag: The rate of linear damping of the flow.
        forcing: f.
        hyperviscosity: Adds −hyperviscosity · (−Δ)^hyperviscosity_order to the flow's equation.
        hyperviscosity_order: That power.
        beta: In 2-D, adds βv to the left side of the vorticity equation.
        mean_flow: A uniform velocity that carries the flow and the scalars along.
        diffusivities: One κ per passive scalar, ∂t θ + u·∇θ = κ Δθ + f. The scalars follow the
            flow's fields on the field axis.
        closure: A model from `torch_cfd.closures`, a module or function of the fields, or a list of these.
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
    closure: Any = None

    parameter_axes: ClassVar[Mapping[str, int]] = {"mean_flow": 1, "diffusivities": 1}

    def __post_init__(self) -> None:
        self.linear()  # refuses bad parameters at once
        self.require_fitting_closure()

    @property
    def unknowns(self) -> tuple[Variable, ...]:
        count = len(self.diffusivities)
        if not count:
            return (self._flow_variable,)
        return (self._flow_variable, Variable("scalars", components=count, passive=True))

    def linear(self) -> Tensor:
        grid = self.grid
        squared = grid.wavenumber_squared()
        symbol = -self.coefficient(self.viscosity, "viscosity") * squared - self.coefficient(self.drag, "drag")
        if is_set(self.hyperviscosity):
            hyperviscosity = self.coefficient(self.hyperviscosity, "hyperviscosity")
            symbol = symbol - hyperviscosity * squared**self.hyperviscosity_order
        if is_set(self.beta):
            if grid.ndim != 2:
                raise InputError(f"the β term needs a grid of 2 dimensions; got {grid.shape}")
            rossby = 1j * grid.wavenumbers()[0] * grid.inverse_wavenumber_squared()
            symbol = symbol + self.coefficient(self.beta, "beta", signed=True) * rossby
        scalars = [-self.coefficient(value, "a diffusivity") * squared for value in self.diffusivities]
        if scalars:
            symbol = torch.cat(torch.broadcast_tensors(*[symbol] * self.flow_fields, *scalars), -grid.ndim - 1)
        if len(self.mean_flow) not in (0, grid.ndim):
            raise InputError(f"mean_flow needs {grid.ndim} components; got {len(self.mean_flow)}")
        for axis, speed in enumerate(self.mean_flow):
            symbol = symbol - 1j * self.coefficient(speed, "mean_flow", signed=True) * grid.wavenumbers()[axis]
        return symbol

    def quantities(self) -> dict[str, Quantity]:
        conserved = ("energy", "enstrophy") if self.grid.ndim == 2 else ("energy",)
        return {name: replace(value, conserved=name in conserved) for name, value in super().quantities().items()}

    def symmetries(self) -> list[Symmetry]:
        """Every mirror and exchange of axes along which neither the mean flow nor a Rossby wave runs."""
        directed = {axis for axis, speed in enumerate(self.mean_flow) if is_set(speed)}
        if is_set(self.beta):
            directed.add(0)
        free = [axis for axis in range(self.grid.ndim) if axis not in directed]
        return [*map(self.mirror, free), *itertools.starmap(self.swap, itertools.combinations(free, 2))]

    @property
    def _flow_variable(self) -> Variable:
        raise NotImplementedError

    def _term_inputs(self) -> Any:
        """Advection depends on no parameter, so one term serves every run of an optimisation."""
        own_term = self.quadratic is None and type(self).polynomial.__module__ == __name__
        return len(self.diffusivities) if own_term else super()._term_inputs()

    def _advection(
        self, velocity: list[Symbols], stresses: Callable[..., list[Any]], tendencies: list[Symbols]
    ) -> PolynomialTerm:
        """Join the flow's own term, whose factors are the velocity, and each scalar's −∇·(uθ)."""
        ndim = self.grid.ndim
        flow_fields = len(tendencies)
        first_flux = len(stresses(*[0.0] * ndim))
        scalars = range(len(self.diffusivities))
        divergences: list[Symbols] = [
            {first_flux + ndim * scalar + axis: -1j * k for axis, k in enumerate(self.grid.wavenumbers())}
            for scalar in scalars
        ]

        def products(*factors: Any) -> list[Any]:
            components = factors[:ndim]
            return stresses(*components) + [u * scalar for scalar in factors[ndim:] for u in components]

        factors = velocity + [{flow_fields + scalar: 1} for scalar in scalars]
        return PolynomialTerm.of(self.grid, factors, products, tendencies + divergences, alike=[range(flow_fields)])


class NavierStokes2D(Incompressible):
    """∂t ω + u·∇ω = ν Δω − drag·ω + f, with −Δψ = ω and (u, v) = (∂y ψ, −∂x ψ).

    Arrays hold ω as (..., nx, ny), or (ω, θ₁, …) as (..., field, nx, ny) where there are scalars.
    The arguments are those of `Incompressible`.
    """

    dimensions = (2,)
    _flow_variable = Variable("vorticity", "vorticity")

    def polynomial(self) -> PolynomialTerm:
        kx, ky = self.grid.wavenumbers()
        # Basdevant's form needs two products: u·∇ω = ∂x∂y (v² − u²) + (∂x² − ∂y²)(uv).
        return self._advection(
            velocity=[{0: symbol} for symbol in self._velocity_symbols],
            stresses=lambda u, v: [v * v - u * u, u * v],
            tendencies=[{0: kx * ky, 1: kx**2 - ky**2}],
        )

    def advecting_velocity(self, state: Tensor) -> Tensor:
        symbols = symbol_like(velocity_symbols, self.grid, state) if state.is_cuda else self._velocity_symbols.to(state)
        return symbols * state[..., :1, :, :]

    @cached_property
    def _velocity_symbols(self) -> Tensor:
        return velocity_symbols(self.grid)


class NavierStokesVelocity(Incompressible):
    """∂t u + u·∇u + ∇p = ν Δu − drag·u + f, with ∇·u = 0, in two or three dimensions.

    Arrays hold the components and then any scalars as (..., field, *grid.shape). Initial fields and
    sources are projected onto divergence-free ones. The arguments are those of `Incompressible`.
    """

    dimensions: ClassVar[tuple[int, ...]] = (2, 3)

    @property
    def _flow_variable(self) -> Variable:
        return Variable("velocity", "velocity", self.grid.ndim)

    def polynomial(self) -> PolynomialTerm:
        k = self.grid.wavenumbers()
        inverse = self.grid.inverse_wavenumber_squared()
        axes = range(self.grid.ndim)
        # The pressure absorbs any multiple of the identity, which saves the last diagonal stress.
        pairs = list(itertools.combinations_with_replacement(axes, 2))[:-1]

        def stresses(*u: Any) -> list[Any]:
            return [u[a] * u[a] - u[-1] * u[-1] if a == b else u[a] * u[b] for a, b in pairs]

        def projected_divergence(i: int, a: int, b: int) -> Tensor:
            """What the stresses (a, b) and (b, a) add to ∂t uᵢ."""
            divergence = (k[b] if i == a else 0) + (k[a] if i == b else 0)
            symbol = divergence - 2 * k[i] * k[a] * k[b] * inverse
            return -1j * (symbol / 2 if a == b else symbol)

        return self._advection(
            velocity=[{i: 1} for i in axes],
            stresses=stresses,
            tendencies=[{index: projected_divergence(i, *pair) for index, pair in enumerate(pairs)} for i in axes],
        )

    def constrained(self, state: Tensor) -> Tensor:
        axis = -self.grid.ndim - 1
        velocity, scalars = state.tensor_split([self.grid.ndim], axis)
        return torch.cat([solenoidal(self.grid, velocity), scalars], axis)


class NavierStokes3D(NavierStokesVelocity):
    """`NavierStokesVelocity` in three dimensions: arrays are (..., 3 + scalars, nx, ny, nz)."""

    dimensions = (3,)

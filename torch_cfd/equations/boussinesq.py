"""Flow with buoyancy, about a uniform stratification. The last axis points upward."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from torch_cfd import initial
from torch_cfd.equations.base import Parameter
from torch_cfd.equations.diffusive import Diffusive, with_diagonal
from torch_cfd.equations.linear import Coupled
from torch_cfd.equations.navier_stokes import NavierStokes2D, NavierStokes3D
from torch_cfd.equations.symmetries import Symmetry
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.equations.variables import Quantity, Variable, Weights
from torch_cfd.forcings.base import ForcingLike
from torch_cfd.grid import Grid
from torch_cfd.operators import solenoidal, wavevector
from torch_cfd.parameters import is_set

BUBBLES = 3
"""Of each sign, in `initial_bubbles`: enough to meet each other, and few enough to start apart."""


@dataclass(eq=False)
class Boussinesq(Diffusive):
    """What two and three dimensions share. Pressure balances the mean buoyancy, which thus moves nothing.

    Args:
        grid: The box and its resolution.
        viscosity: ν.
        diffusivity: κ.
        stratification: N², the upward gradient of the background's buoyancy. A negative one drives convection.
        forcing: f.
        drag: The rate of linear damping of the flow.
    """

    grid: Grid
    viscosity: Parameter
    diffusivity: Parameter
    stratification: Parameter = 0.0
    forcing: ForcingLike = None
    _: KW_ONLY
    drag: Parameter = 0.0

    def dissipative_part(self) -> list[Tensor]:
        friction = self._diffusion(self.viscosity, "viscosity") - self.coefficient(self.drag, "drag")
        return [friction] * self._buoyancy_index + [self._diffusion(self.diffusivity, "diffusivity")]

    def quantities(self) -> dict[str, Quantity]:
        """The energy is the kinetic one plus mean(b²)/2N². Without stratification it is the kinetic one alone."""
        of_the_flow = super().quantities()
        kinetic: Callable[[Tensor], Weights] = of_the_flow["energy"].weights  # type: ignore[assignment]
        buoyancy = self._buoyancy_index
        stratification = self._stratification
        is_stratified = stratification != 0
        potential = torch.where(is_stratified, stratification, torch.inf).reciprocal()

        def total(squared: Tensor) -> Weights:
            return {**kinetic(squared), buoyancy: potential}

        return {
            "energy": Quantity(total, conserved=bool(is_stratified.all())),
            "kinetic_energy": of_the_flow["energy"],
            "buoyancy_variance": Quantity(lambda squared: {buoyancy: 1.0}, conserved=not is_stratified.any()),
            "enstrophy": of_the_flow["enstrophy"],
        }

    def initial_bubbles(self, key: initial.Key, wavenumber: float, amplitude: float) -> Tensor:
        """Light and heavy bubbles at random places in a fluid at rest, as (field, *grid.shape).

        Args:
            key: Seeds their places.
            wavenumber: The inverse of their width.
            amplitude: Their peak buoyancy.
        """
        light, heavy = initial.bumps(self.grid, key, 2 * BUBBLES, 1 / wavenumber).chunk(2)
        fields = torch.zeros(self.field_shape, dtype=torch.float64)
        fields[self._buoyancy_index] = amplitude * (light - heavy).sum(0)
        return fields

    @property
    def _buoyancy_index(self) -> int:
        return self.fields - 1

    @property
    def _stratification(self) -> Tensor:
        return self.coefficient(self.stratification, "stratification", signed=True)


class Boussinesq2D(Boussinesq):
    """Dω = ∂x b + νΔω − drag·ω + f and Db = −N² v + κΔb, with D = ∂t + u·∇ and y upward.

    Arrays hold (ω, b) as (..., 2, nx, ny). The arguments are those of `Boussinesq` and `Diffusive`.
    """

    dimensions = (2,)
    unknowns = (Variable("vorticity", "vorticity"), Variable("buoyancy"))

    def linear(self) -> Coupled:
        ddx = 1j * self.grid.wavenumbers()[0]
        upward_velocity = -ddx * self.grid.inverse_wavenumber_squared()
        return with_diagonal([[0.0, ddx], [-self._stratification * upward_velocity, 0.0]], self.dissipative_part())

    def polynomial(self) -> PolynomialTerm:
        return NavierStokes2D(self.grid, 0.0, diffusivities=[0.0]).polynomial()

    def symmetries(self) -> list[Symmetry]:
        return [self.mirror(0), self.mirror(1, odd=["buoyancy"])]


@dataclass(eq=False)
class Boussinesq3D(Boussinesq):
    """Du + f₀ ẑ × u + ∇p = b ẑ + νΔu − drag·u + f and Db = −N² w + κΔb, with ∇·u = 0 and z upward.

    Arrays hold (u, v, w, b) as (..., 4, nx, ny, nz). The other arguments are those of `Boussinesq` and `Diffusive`.

    Args:
        coriolis: f₀, which is twice the rate of rotation about z.
    """

    _: KW_ONLY
    coriolis: Parameter = 0.0

    dimensions = (3,)
    unknowns = (Variable("velocity", "velocity", 3), Variable("buoyancy"))

    def linear(self) -> Coupled:
        coriolis = self.coefficient(self.coriolis, "coriolis", signed=True)
        inverse = self.grid.inverse_wavenumber_squared()
        k = wavevector(self.grid)
        identity = torch.eye(3, dtype=k.dtype).view(3, 3, 1, 1, 1)
        along_x, along_y, along_z = identity - k[:, None] * k * inverse  # the unit vectors, less their gradient part
        lift = torch.where(inverse > 0, along_z, 0.0)
        rows = []
        for i in range(3):
            turning = [coriolis * (along_x[i] * along_y[j] - along_y[i] * along_x[j]) for j in range(3)]
            rows.append([*turning, lift[i]])
        buoyancy_row: list[Tensor | float] = [-self._stratification * component for component in lift]
        return with_diagonal([*rows, [*buoyancy_row, 0.0]], self.dissipative_part())

    def polynomial(self) -> PolynomialTerm:
        return NavierStokes3D(self.grid, 0.0, diffusivities=[0.0]).polynomial()

    def constrained(self, state: Tensor) -> Tensor:
        velocity = solenoidal(self.grid, self.part(state, "velocity"))
        return torch.cat([velocity, self.part(state, "buoyancy")], -4)

    def symmetries(self) -> list[Symmetry]:
        upside_down = self.mirror(2, odd=["buoyancy"])
        if not is_set(self.coriolis):
            return [upside_down, self.mirror(0), self.swap(0, 1)]
        quarter_turn = self.mirror(0).after(self.swap(0, 1))
        return [upside_down, quarter_turn]

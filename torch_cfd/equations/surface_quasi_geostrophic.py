"""Buoyancy on the surface of a deep, rotating fluid with uniform potential vorticity."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from torch_cfd.equations.base import Parameter
from torch_cfd.equations.diffusive import Diffusive
from torch_cfd.equations.symmetries import Symmetry
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.equations.variables import Quantity, Variable
from torch_cfd.forcings.base import ForcingLike
from torch_cfd.grid import Grid
from torch_cfd.operators import curl_spectrum


@dataclass(eq=False)
class SurfaceQuasiGeostrophic(Diffusive):
    """∂t b + u·∇b = νΔb − drag·b + f, with φ̂ = b̂/|k| and (u, v) = (−∂y φ, ∂x φ).

    Arrays hold b as (..., nx, ny). The other keywords are those of `Diffusive`.

    Args:
        grid: The box and its resolution.
        viscosity: ν.
        forcing: f. A body force becomes the source that accelerates u as much.
        drag: The rate of linear damping.
    """

    grid: Grid
    viscosity: Parameter
    forcing: ForcingLike = None
    _: KW_ONLY
    drag: Parameter = 0.0

    dimensions = (2,)
    unknowns = (Variable("buoyancy", "pseudoscalar"),)  # a mirror must reverse the eddies that b makes

    def linear(self) -> Tensor:
        return self._diffusion(self.viscosity, "viscosity") - self.coefficient(self.drag, "drag")

    def polynomial(self) -> PolynomialTerm:
        kx, ky = self.grid.wavenumbers()
        to_u, to_v = self._velocity_symbols()
        return PolynomialTerm.of(
            self.grid,
            factors=[{0: to_u}, {0: to_v}, {0: 1}],
            products=lambda u, v, b: [u * b, v * b],
            tendencies=[{0: -1j * kx, 1: -1j * ky}],
        )

    def advecting_velocity(self, state: Tensor) -> Tensor:
        return self._velocity_symbols().to(state) * state

    def source_of_force(self, force: Tensor) -> Tensor:
        return -(self._inversion().to(force) * curl_spectrum(self.grid, force)).unsqueeze(-3)

    def quantities(self) -> dict[str, Quantity]:
        """mean |u|²/2 on the surface, and the Hamiltonian mean(φb)/2, which is the energy of the fluid below."""
        return {
            "energy": Quantity(lambda squared: {0: squared.sign()}, conserved=True),
            "hamiltonian": Quantity(lambda squared: {0: squared.rsqrt()}, conserved=True),
            "enstrophy": Quantity(lambda squared: {0: squared}),
        }

    def symmetries(self) -> list[Symmetry]:
        return [self.mirror(0), self.swap(0, 1)]

    def _inversion(self) -> Tensor:
        """What turns b into φ."""
        return self.grid.inverse_wavenumber_squared().sqrt()

    def _velocity_symbols(self) -> Tensor:
        kx, ky = self.grid.wavenumbers()
        inversion = self._inversion()
        return 1j * torch.stack([-ky * inversion, kx * inversion])

"""An incompressible, electrically conducting fluid in two dimensions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from torch_cfd.equations.base import Parameter
from torch_cfd.equations.diffusive import Diffusive, with_diagonal
from torch_cfd.equations.linear import Linear
from torch_cfd.equations.symmetries import Symmetry
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.equations.variables import Quantity, Variable
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import ForcingLike
from torch_cfd.grid import Grid
from torch_cfd.initial import Key
from torch_cfd.operators import velocity_symbols, vorticity
from torch_cfd.parameters import is_set

VORTICITY = 0
CURRENT = 1


@dataclass(eq=False)
class Magnetohydrodynamics2D(Diffusive):
    """Dω = B·∇j + νΔω − drag·ω + f and DA = ηΔA, with D = ∂t + u·∇, −ΔA = j and B = (∂y A, −∂x A).

    Arrays hold (ω, j) as (..., 2, nx, ny). B is in units of velocity, and `cfd.velocity(grid, j)` gives it. The other
    keywords are those of `Diffusive`.

    Args:
        grid: The box and its resolution.
        viscosity: ν.
        resistivity: η.
        forcing: f.
        mean_field: A uniform field that adds to B, along which Alfvén waves run.
        drag: The rate of linear damping of the flow.
    """

    grid: Grid
    viscosity: Parameter
    resistivity: Parameter
    forcing: ForcingLike = None
    _: KW_ONLY
    mean_field: Sequence[Parameter] = (0.0, 0.0)
    drag: Parameter = 0.0

    dimensions = (2,)
    unknowns = (Variable("vorticity", "vorticity"), Variable("current", "pseudoscalar"))
    parameter_axes: ClassVar[Mapping[str, int]] = {"mean_field": 1}

    def dissipative_part(self) -> list[Tensor]:
        friction = self._diffusion(self.viscosity, "viscosity") - self.coefficient(self.drag, "drag")
        return [friction, self._diffusion(self.resistivity, "resistivity")]

    def linear(self) -> Linear:
        field_x, field_y = self.each_coefficient(self.mean_field, "mean_field", 2, signed=True)
        if not any(map(is_set, self.mean_field)):
            return self.dissipative_part()
        kx, ky = self.grid.wavenumbers()
        along_field = 1j * (field_x * kx + field_y * ky)
        return with_diagonal([[0.0, along_field], [along_field, 0.0]], self.dissipative_part())

    def polynomial(self) -> PolynomialTerm:
        kx, ky = self.grid.wavenumbers()
        symbols = velocity_symbols(self.grid)
        # Basdevant's form serves the Reynolds and the Maxwell stress at once. The last product is ∂t A.
        return PolynomialTerm.of(
            self.grid,
            factors=[{field: symbol} for field in (VORTICITY, CURRENT) for symbol in symbols],
            products=lambda u, v, bx, by: [v * v - u * u - by * by + bx * bx, u * v - bx * by, u * by - v * bx],
            tendencies=[{0: kx * ky, 1: kx**2 - ky**2}, {2: self.grid.wavenumber_squared()}],
        )

    def advecting_velocity(self, state: Tensor) -> Tensor:
        """u, and then Elsässer's u + B and u − B, at which Alfvén waves run."""
        velocity, field = (velocity_symbols(self.grid).to(state) * state.unsqueeze(-3)).unbind(-4)
        return torch.cat([velocity, velocity + field, velocity - field], -3)

    def quantities(self) -> dict[str, Quantity]:
        """None of them counts the mean field."""
        has_mean_field = any(map(is_set, self.mean_field))
        return {
            "energy": Quantity(lambda squared: {VORTICITY: 1 / squared, CURRENT: 1 / squared}, conserved=True),
            "kinetic_energy": Quantity(lambda squared: {VORTICITY: 1 / squared}),
            "magnetic_energy": Quantity(lambda squared: {CURRENT: 1 / squared}),
            "cross_helicity": Quantity(lambda squared: {(VORTICITY, CURRENT): 2 / squared}, conserved=True),
            "potential_variance": Quantity(lambda squared: {CURRENT: squared**-2}, conserved=not has_mean_field),
            "enstrophy": Quantity(lambda squared: {VORTICITY: 1.0}),
        }

    def symmetries(self) -> list[Symmetry]:
        """B and −B act alike, so a map may keep the mean field or reverse it."""
        reversing_x = self.mirror(0, odd=["current"])
        has_x, has_y = map(is_set, self.mean_field)
        if has_x and has_y:
            return [reversing_x.after(self.mirror(1))]
        if has_x:
            return [reversing_x, self.mirror(1)]
        if has_y:
            return [self.mirror(0), self.mirror(1, odd=["current"])]
        return [self.mirror(0), reversing_x, self.swap(0, 1)]

    def initial_orszag_tang(self, key: Key, wavenumber: float, amplitude: float) -> Tensor:
        """The vortex u = (−sin y, sin x) with B = (−sin(y + a), sin(2x + b)), as (2, nx, ny).

        Args:
            key: Seeds a and b. A key of zeros makes both 0, which is Orszag and Tang's own vortex.
            wavenumber: The number of periods of u across the box.
            amplitude: Multiplies u and B.
        """
        grid = self.grid
        if not float(wavenumber).is_integer() or 2 * wavenumber > min(grid.max_modes):
            raise InputError(f"an Orszag–Tang vortex with {wavenumber:g} periods does not fit the grid {grid.shape}")
        a, b = np.random.default_rng(key).uniform(0, 2 * math.pi, 2) if np.any(key) else (0.0, 0.0)
        phases = [2 * math.pi * wavenumber * points / side for points, side in zip(grid.coordinates(), grid.length)]
        x, y = torch.broadcast_tensors(*phases)
        velocity = torch.stack([-y.sin(), x.sin()])
        field = torch.stack([-(y + a).sin(), (2 * x + b).sin()])
        return amplitude * vorticity(grid, torch.stack([velocity, field]))

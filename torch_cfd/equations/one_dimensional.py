"""Model equations in one dimension. Arrays hold u as (..., nx)."""

from dataclasses import dataclass

from torch import Tensor

from torch_cfd.equations.base import Equation, Parameter, require_dimensions
from torch_cfd.equations.quadratic import QuadraticTerm
from torch_cfd.forcings.base import ForcingLike
from torch_cfd.grid import Grid


@dataclass(eq=False)
class Burgers(Equation):
    """∂t u + u ∂x u = ν ∂x² u − drag·u + f."""

    grid: Grid
    viscosity: Parameter
    drag: Parameter = 0.0
    forcing: ForcingLike = None

    def __post_init__(self) -> None:
        require_dimensions(self.grid, type(self).__name__, 1)
        (k,) = self.grid.wavenumbers()
        self.quadratic = QuadraticTerm.of(self.grid, [{0: 1}], lambda u: [u * u], [{0: -0.5j * k}])
        self.linear()  # refuses bad parameters at once

    def linear(self) -> Tensor:
        viscosity, drag = self.coefficient(self.viscosity, "viscosity"), self.coefficient(self.drag, "drag")
        return -viscosity * self.grid.wavenumber_squared() - drag


@dataclass(eq=False)
class KuramotoSivashinsky(Burgers):
    """∂t u + u ∂x u = −∂x² u − ν ∂x⁴ u − drag·u + f, with ν = 1 in the usual scaling."""

    viscosity: Parameter = 1.0

    def linear(self) -> Tensor:
        viscosity, drag = self.coefficient(self.viscosity, "viscosity"), self.coefficient(self.drag, "drag")
        squared = self.grid.wavenumber_squared()
        return squared - viscosity * squared**2 - drag

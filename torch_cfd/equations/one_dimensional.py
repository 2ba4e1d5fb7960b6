"""Model equations in one dimension. Arrays hold u as (..., nx)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from torch_cfd.closures.closed import Closed
from torch_cfd.equations.base import Parameter
from torch_cfd.equations.symmetries import Symmetry
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.equations.variables import Variable
from torch_cfd.forcings.base import ForcingLike
from torch_cfd.grid import Grid


@dataclass(eq=False)
class Burgers(Closed):
    """∂t u + u ∂x u = ν ∂x² u − drag·u + f.

    Args:
        grid: One axis.
        viscosity: ν.
        drag: The rate of linear damping.
        forcing: f.
        closure: A model from `torch_cfd.closures`, a module or function of the fields, or a list of these.
    """

    grid: Grid
    viscosity: Parameter
    drag: Parameter = 0.0
    forcing: ForcingLike = None
    _: KW_ONLY
    closure: Any = None

    dimensions = (1,)
    unknowns = (Variable("u", "velocity"),)

    def __post_init__(self) -> None:
        self.linear()  # refuses bad parameters at once
        self.require_fitting_closure()

    def linear(self) -> Tensor:
        viscosity = self.coefficient(self.viscosity, "viscosity")
        return -viscosity * self.grid.wavenumber_squared() - self.coefficient(self.drag, "drag")

    def polynomial(self) -> PolynomialTerm:
        (k,) = self.grid.wavenumbers()
        return PolynomialTerm.of(self.grid, [{0: 1}], lambda u: [u * u], [{0: -0.5j * k}])

    def symmetries(self) -> list[Symmetry]:
        return [self.mirror(0)]


@dataclass(eq=False)
class KuramotoSivashinsky(Burgers):
    """∂t u + u ∂x u = −∂x² u − ν ∂x⁴ u − drag·u + f.

    Args:
        grid: One axis.
        viscosity: ν, which is 1 in the usual scaling.
        drag: The rate of linear damping.
        forcing: f.
        closure: A model from `torch_cfd.closures`, a module or function of the fields, or a list of these.
    """

    viscosity: Parameter = 1.0

    def linear(self) -> Tensor:
        viscosity = self.coefficient(self.viscosity, "viscosity")
        squared = self.grid.wavenumber_squared()
        return squared - viscosity * squared**2 - self.coefficient(self.drag, "drag")

"""Long waves whose steepening is balanced by dispersion."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from torch_cfd.closures.closed import Closed
from torch_cfd.equations.base import Parameter
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.equations.variables import Quantity, Variable
from torch_cfd.forcings.base import ForcingLike
from torch_cfd.grid import Grid


@dataclass(eq=False)
class KortewegDeVries(Closed):
    """∂t u + a u ∂x u + δ ∂x³ u = ν ∂x² u + f. Arrays hold u as (..., nx).

    Args:
        grid: One axis.
        dispersion: δ.
        viscosity: ν.
        forcing: f.
        advection: a, which is 6 in the textbooks' scaling.
        closure: A model from `torch_cfd.closures`, a module or function of the fields, or a list of these.
    """

    grid: Grid
    dispersion: Parameter = 1.0
    viscosity: Parameter = 0.0
    forcing: ForcingLike = None
    _: KW_ONLY
    advection: Parameter = 1.0
    closure: Any = None

    dimensions = (1,)
    unknowns = (Variable("u", "velocity"),)

    def __post_init__(self) -> None:
        self.linear()  # these refuse bad parameters at once
        self._advection()
        self.require_fitting_closure()

    def linear(self) -> Tensor:
        (k,) = self.grid.wavenumbers()
        return 1j * self._dispersion() * k**3 - self.coefficient(self.viscosity, "viscosity") * k**2

    def polynomial(self) -> PolynomialTerm:
        (k,) = self.grid.wavenumbers()
        return PolynomialTerm.of(self.grid, [{0: 1}], lambda u: [u * u], [{0: -0.5j * self._advection() * k}])

    def advecting_velocity(self, state: Tensor) -> Tensor | None:
        """a u. It is None where samples differ in a."""
        advection = self._advection()
        return advection.reshape(()).to(state) * state if advection.numel() == 1 else None

    def quantities(self) -> dict[str, Quantity]:
        """The first three invariants: the means of u, of u²/2 and of δ (∂x u)²/2 − a u³/6."""
        return {
            "mass": Quantity(function=lambda u: u.mean(-1), conserved=True),
            "energy": Quantity(lambda squared: {0: 1.0}, conserved=True),
            "hamiltonian": Quantity(function=self._hamiltonian, conserved=True),
        }

    def _hamiltonian(self, u: Tensor) -> Tensor:
        grid = self.grid.complete
        (k,) = grid.wavenumbers()
        spectrum = grid.to_spectral(u).unsqueeze(-2)
        values = grid.padded.to_physical(spectrum)  # the mean of a cube is exact on these points
        slope = grid.padded.to_physical((1j * k).to(spectrum) * spectrum)
        density = self._dispersion().to(u) * slope**2 / 2 - self._advection().to(u) * values**3 / 6
        return density.mean((-2, -1))

    def _dispersion(self) -> Tensor:
        return self.coefficient(self.dispersion, "dispersion", signed=True)

    def _advection(self) -> Tensor:
        return self.coefficient(self.advection, "advection", signed=True)

"""Eddy viscosities that grow with a gradient of the flow: Smagorinsky's and Leith's."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from torch import Tensor

from torch_cfd.closures.base import KernelClosure
from torch_cfd.closures.filters import cell_sizes, require_width
from torch_cfd.closures.momentum import Momentum, stress_components
from torch_cfd.equations.base import Equation
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.operators import velocity_symbols
from torch_cfd.parameters import Parameter


@dataclass(frozen=True, eq=False)
class EddyViscosity(KernelClosure):
    """ν = (coefficient · Δ)^power |g| for some gradients g of the flow, whose subgrid fluxes are then −ν g.

    Args:
        coefficient: A number, or a tensor that may require gradients and hold one value per sample.
        width: Δ in cells. A cell's size is the geometric mean of its sides.
        prandtl: Scalars get the diffusivity ν / prandtl.
    """

    coefficient: Parameter
    _: KW_ONLY
    width: float = 1.0
    prandtl: float = 1.0

    power: ClassVar[int]
    dimensions: ClassVar[tuple[int, ...]]

    @staticmethod
    def gradients(momentum: Momentum) -> Tensor:
        """What turns the fields of the flow `momentum` into g, (component, field, *modes)."""
        raise NotImplementedError

    @staticmethod
    def divergence(momentum: Momentum) -> Tensor:
        """What each component of ν g adds to the fields of the flow `momentum`, (component, field, *modes)."""
        raise NotImplementedError

    @staticmethod
    def fluxes(velocity: Sequence[Tensor], vorticity: Tensor | None) -> list[Tensor]:
        """The components of the advective flux that matches g, from the `velocity`'s and a 2-D flow's `vorticity`."""
        raise NotImplementedError

    def length(self, grid: Grid) -> float:
        """Δ on `grid`."""
        return self.width * math.prod(cell_sizes(grid)) ** (1 / grid.ndim)

    def require_fit(self, equation: Equation) -> None:
        Momentum.of(equation, self)
        if equation.grid.ndim not in self.dimensions:
            raise InputError(f"{type(self).__name__} is a model of 2-D flow; got the grid {equation.grid.shape}")
        require_width(self.width)
        if not 0 < self.prandtl < math.inf:
            raise InputError(f"prandtl must be a positive number; got {self.prandtl}")
        equation.coefficient(self.coefficient, "the closure's coefficient")

    def polynomial(self, equation: Equation) -> PolynomialTerm:
        self.require_fit(equation)
        momentum = Momentum.of(equation, self)
        mixing_length = equation.coefficient(self.coefficient, "the closure's coefficient") * self.length(equation.grid)
        # The coefficient is shared out among the symbols, so that one compiled kernel serves all its values.
        scale = mixing_length ** (self.power / 2)
        gradients = [momentum.row(symbols, scale) for symbols in self.gradients(momentum)]
        of_scalars = [{index: scale / self.prandtl * d} for index in momentum.scalars for d in momentum.derivatives()]

        def each(*factors: Any) -> list[Any]:
            return list(factors)

        tendencies = momentum.tendencies(self.divergence(momentum), equation.fields)
        magnitude = range(len(gradients))
        return PolynomialTerm.of(equation.grid, gradients + of_scalars, each, tendencies, [momentum.fields], magnitude)


@dataclass(frozen=True, eq=False)
class Smagorinsky(EddyViscosity):
    """The force ∇·(2νS), with the strain S, ν = (coefficient · Δ)² |S| and |S|² = 2 S : S.

    It serves both forms of the equations, in 2-D and 3-D. The arguments are those of `EddyViscosity`.
    """

    coefficient: Parameter = 0.17
    power = 2
    dimensions = (2, 3)

    @staticmethod
    def gradients(momentum: Momentum) -> Tensor:
        return momentum.strain()

    @staticmethod
    def divergence(momentum: Momentum) -> Tensor:
        return momentum.stress_divergence()

    @staticmethod
    def fluxes(velocity: Sequence[Tensor], vorticity: Tensor | None) -> list[Tensor]:
        return stress_components(velocity)


@dataclass(frozen=True, eq=False)
class Leith(EddyViscosity):
    """The vorticity source ∇·(ν∇ω), with ν = (coefficient · Δ)³ |∇ω|.

    It serves both forms of the equations in 2-D. The arguments are those of `EddyViscosity`.
    """

    coefficient: Parameter = 0.23
    power = 3
    dimensions = (2,)

    @staticmethod
    def gradients(momentum: Momentum) -> Tensor:
        return momentum.derivatives()[:, None] * momentum.vorticity()

    @staticmethod
    def divergence(momentum: Momentum) -> Tensor:
        source = momentum.derivatives()[:, None]
        return source if momentum.is_vorticity else source * velocity_symbols(momentum.grid)

    @staticmethod
    def fluxes(velocity: Sequence[Tensor], vorticity: Tensor | None) -> list[Tensor]:
        assert vorticity is not None
        return [component * vorticity for component in velocity]

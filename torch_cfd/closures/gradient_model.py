"""The first term of the subgrid stress's expansion in the filter's width."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch_cfd.closures.base import KernelClosure
from torch_cfd.closures.filters import cell_sizes, require_width
from torch_cfd.closures.momentum import Momentum, stress_components
from torch_cfd.equations.base import Equation
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.operators import BOX_VARIANCE
from torch_cfd.parameters import Parameter


@dataclass(frozen=True, eq=False)
class GradientModel(KernelClosure):
    """The stress τᵢⱼ = coefficient · Σₖ Δₖ²/12 ∂ₖuᵢ ∂ₖuⱼ, and likewise each scalar's flux, in 2-D and 3-D.

    It is the subgrid term of a Gaussian or box filter up to O(Δ⁴). In 2-D it removes no energy, so long runs need a
    damping beside it, as in `closure=[GradientModel(), Leith(0.1)]`.

    Args:
        coefficient: A number, or a tensor that may require gradients and hold one value per sample.
        width: The filter's Δ in cells.
    """

    coefficient: Parameter = 1.0
    _: KW_ONLY
    width: float = 1.0

    def require_fit(self, equation: Equation) -> None:
        Momentum.of(equation, self)
        require_width(self.width)
        equation.coefficient(self.coefficient, "the closure's coefficient", signed=True)

    def polynomial(self, equation: Equation) -> PolynomialTerm:
        self.require_fit(equation)
        momentum = Momentum.of(equation, self)
        ndim = equation.grid.ndim
        per_axis = ndim + len(momentum.scalars)
        factors = []
        for derivative, cell in zip(momentum.derivatives(), cell_sizes(equation.grid)):
            scaled = derivative * self.width * cell * math.sqrt(BOX_VARIANCE)
            factors += [momentum.row(scaled * component) for component in momentum.velocity()]
            factors += [{index: scaled} for index in momentum.scalars]

        def along_one_axis(*gradients: Any) -> list[Any]:
            velocity = gradients[:ndim]
            return stress_components(velocity) + [u * scalar for scalar in gradients[ndim:] for u in velocity]

        def products(*gradients: Any) -> list[Any]:
            shares = [along_one_axis(*gradients[axis * per_axis : (axis + 1) * per_axis]) for axis in range(ndim)]
            return [sum(terms) for terms in zip(*shares)]

        coefficient = equation.coefficient(self.coefficient, "the closure's coefficient", signed=True)
        rows = momentum.tendencies(momentum.stress_divergence(), equation.fields)
        tendencies = [{index: -coefficient * symbol for index, symbol in row.items() if symbol.any()} for row in rows]
        return PolynomialTerm.of(equation.grid, factors, products, tendencies, [momentum.fields])

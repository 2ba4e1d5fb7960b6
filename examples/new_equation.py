"""Add an equation: Korteweg–de Vries, ∂t u + 6u ∂x u + ∂x³ u = 0."""

from dataclasses import dataclass

import torch

import torch_cfd as cfd


@dataclass(eq=False)
class KortewegDeVries(cfd.Equation):
    grid: cfd.Grid

    dimensions = (1,)
    unknowns = (cfd.Variable("u"),)

    def polynomial(self) -> cfd.PolynomialTerm:
        (k,) = self.grid.wavenumbers()
        return cfd.PolynomialTerm.of(
            self.grid,
            factors=[{0: 1}],  # one factor: field 0 itself
            products=lambda u: [u * u],
            tendencies=[{0: -3j * k}],  # ∂t u gains −3 ∂x of product 0
        )

    def linear(self) -> torch.Tensor:
        return 1j * self.grid.wavenumbers()[0] ** 3

    def advecting_velocity(self, state: torch.Tensor) -> torch.Tensor:
        return 6 * state

    def quantities(self) -> dict[str, cfd.Quantity]:
        return {"energy": cfd.Quantity(weights=lambda squared: {0: 1.0}, conserved=True)}


grid = cfd.Grid((256,), length=50.0)
(x,) = grid.coordinates()


def soliton(centre: float) -> torch.Tensor:
    return 0.5 / torch.cosh((x - centre) / 2) ** 2


(arrived,) = cfd.solve(KortewegDeVries(grid), soliton(23), [4.0])
miss = cfd.diagnostics.relative_error(arrived, soliton(27), dims=1).item()
print(f"a soliton of speed 1 arrives with an error of {miss:.1e}")

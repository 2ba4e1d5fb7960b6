"""Add an equation: Korteweg–de Vries, ∂t u + 6u ∂x u + ∂x³ u = 0."""

from dataclasses import dataclass

import torch

import torch_cfd as cfd


@dataclass(eq=False)
class KortewegDeVries(cfd.Equation):
    grid: cfd.Grid

    def __post_init__(self) -> None:
        (k,) = self.grid.wavenumbers()
        self.quadratic = cfd.QuadraticTerm.of(
            self.grid,
            factors=[{0: 1}],  # one factor: field 0 itself
            products=lambda u: [u * u],
            tendencies=[{0: -3j * k}],  # ∂t u gains −3 ∂x of product 0
        )

    def linear(self) -> torch.Tensor:
        return 1j * self.grid.wavenumbers()[0] ** 3

    def advecting_velocity(self, state: torch.Tensor) -> torch.Tensor:
        return 6 * state


grid = cfd.Grid((256,), length=50.0)
(x,) = grid.coordinates()
start, end = (0.5 / torch.cosh((x - centre) / 2) ** 2 for centre in (23, 27))
miss = cfd.diagnostics.relative_error(cfd.solve(KortewegDeVries(grid), start, [4.0])[0], end, dims=1).item()
print(f"a soliton of speed 1 arrives with an error of {miss:.1e}")

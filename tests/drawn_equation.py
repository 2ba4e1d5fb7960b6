"""An equation of any structure, for tests that compare the solver's paths."""

from dataclasses import dataclass

import torch

import torch_cfd as cfd


@dataclass(eq=False)
class Drawn(cfd.Equation):
    """`rate` enters L and, as `place` says, a symbol or a coefficient of N too."""

    grid: cfd.Grid
    count: int
    coupled: bool
    waves: bool
    monomials: list
    place: str
    rate: torch.Tensor
    forcing: object = None

    @property
    def unknowns(self):
        return [cfd.Variable(f"u{index}") for index in range(self.count)]

    def linear(self):
        rate = self.coefficient(self.rate, "rate")
        drift = 1j * self.grid.wavenumbers()[-1] if self.waves else 1.0
        fields = range(self.count)
        own = [rate * (drift - (1 + i) * self.grid.wavenumber_squared()) for i in fields]
        if not self.coupled:
            return own
        return cfd.Coupled([[own[i] if i == j else (i - 2 * j) * rate * drift for j in fields] for i in fields])

    def polynomial(self):
        rate = self.coefficient(self.rate, "rate")
        derivative = 0.3j * self.grid.wavenumbers()[0]
        fields = range(self.count)
        symbol = derivative * rate if self.place == "symbol" else derivative
        factors = [{i: 1} for i in fields] + [dict.fromkeys(fields, symbol + 0.5)]

        def products(*values):
            result = []
            for monomial in self.monomials:
                product = rate if self.place == "coefficient" else -0.7
                for index in monomial:
                    product = product * values[index % len(values)]
                result.append(product)
            return result

        tendencies = [{p: derivative if (p + i) % 2 else 0.5 for p in range(len(self.monomials))} for i in fields]
        return cfd.PolynomialTerm.of(self.grid, factors, products, tendencies, alike=[fields])

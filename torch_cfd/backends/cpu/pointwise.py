"""Kernel code for the products at a point. Two real factors a and b travel as a + ib, and so do two products."""

import operator
from functools import reduce

from torch_cfd.backends.cpu.fft import Pointwise
from torch_cfd.backends.cpu.simd import Complex, Function, Value
from torch_cfd.backends.pairs import pairings
from torch_cfd.equations.wiring import Monomial, Wiring


def multiplier(code: Function, wiring: Wiring) -> Pointwise:
    """What writes into `code` the step from the paired factors of `wiring` to its paired products."""
    factor_pairs, product_pairs = pairings(wiring)

    def multiply(values: list[Complex]) -> list[Complex]:
        factors: dict[int, Value] = {}
        for pair, value in zip(factor_pairs, values):
            factors.update(zip(pair, (value.re, value.im)))
        parts = [[_product(code, wiring, index, factors) for index in pair] for pair in product_pairs]
        return [Complex(part[0], part[1] if len(part) == 2 else code.constant(0.0)) for part in parts]

    return multiply


def _product(code: Function, wiring: Wiring, product: int, factors: dict[int, Value]) -> Value:
    """One product from the factors' values at a point."""

    def value(monomial: Monomial) -> Value:
        values = [factors[index] for index in monomial.factors]
        if monomial.power:  # LLVM keeps one copy of a root or a quotient that is written several times
            norm = code.norm([factors[index] for index in monomial.magnitude])
            values = [norm if monomial.power > 0 else code.constant(1.0) / norm] * abs(monomial.power) + values
        if not values:
            return code.constant(monomial.coefficient)
        first, *others = values
        return reduce(operator.mul, others, first * monomial.coefficient)

    terms = [value(monomial) for monomial in sorted(wiring.monomials) if monomial.product == product]
    return reduce(operator.add, terms) if terms else code.constant(0.0)

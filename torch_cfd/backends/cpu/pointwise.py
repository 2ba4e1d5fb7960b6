"""Kernel code for the products at a point. Two real factors a and b travel as a + ib, and so do two products."""

import operator
from collections.abc import Hashable, Sequence
from functools import reduce

from torch_cfd.backends.cpu.fft import Pointwise
from torch_cfd.backends.cpu.simd import Complex, Function, Value
from torch_cfd.equations.wiring import Monomial, Wiring, size_classes

Pair = tuple[int, ...]
"""The one or two factors, or products, that share a complex line."""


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


def pairings(wiring: Wiring) -> tuple[list[Pair], list[Pair]]:
    """The factors and the products of `wiring` that share a complex line.

    Partners leak rounding errors into each other, so they must be alike in size: factors of one kind, and products
    of the same kinds of factors with similar coefficients.
    """
    descriptions = []
    for product in range(wiring.products):
        monomials = [monomial for monomial in wiring.monomials if monomial.product == product]
        origin = {tuple(sorted(wiring.factor_kinds[index] for index in monomial.factors)) for monomial in monomials}
        descriptions.append((origin, max((abs(monomial.coefficient) for monomial in monomials), default=0.0)))
    return _paired(wiring.factor_kinds), _paired(size_classes(descriptions))


def _paired(kinds: Sequence[Hashable]) -> list[Pair]:
    pairs = []
    for wanted in dict.fromkeys(kinds):
        alike = [index for index, kind in enumerate(kinds) if kind == wanted]
        pairs += [tuple(alike[start : start + 2]) for start in range(0, len(alike), 2)]
    return pairs

"""Two real fields a and b share one complex transform as a + ib. This decides which."""

from collections.abc import Hashable, Sequence

from torch_cfd.equations.wiring import Wiring, size_classes

Pair = tuple[int, ...]
"""The one or two factors, or products, that share a complex line."""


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

"""A polynomial term's structure as plain data, from which its derivatives and its compiled kernel follow."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Link(NamedTuple):
    """target += unit × symbols[symbol] × source, mode by mode. The unit is 1, −1, i or −i."""

    target: int
    source: int
    unit: complex
    symbol: int


class Monomial(NamedTuple):
    """product += coefficient × the listed factors, point by point. A factor repeats for a power."""

    product: int
    coefficient: float
    factors: tuple[int, ...]


@dataclass(frozen=True)
class Wiring:
    """Fields → factors → products → tendencies.

    Attributes:
        fields: The number of fields. Sources of `gather` past it belong to a base state.
        gather: From the fields to the factors.
        monomials: From the factors to the products.
        scatter: From the products to the fields' tendencies.
        factor_kinds: A label for each factor. Factors with one label are alike in size.
        cotangent_kinds: The same for the products' cotangents, which are factors of the adjoint.
    """

    fields: int
    gather: tuple[Link, ...]
    monomials: tuple[Monomial, ...]
    scatter: tuple[Link, ...]
    factor_kinds: tuple[int, ...]
    cotangent_kinds: tuple[int, ...]

    @property
    def factors(self) -> int:
        """The number of factors."""
        return len(self.factor_kinds)

    @property
    def products(self) -> int:
        """The number of products."""
        return len(self.cotangent_kinds)

    @cached_property
    def degree(self) -> int:
        """The highest number of factors in a monomial."""
        return max((len(monomial.factors) for monomial in self.monomials), default=0)

    @cached_property
    def tangent(self) -> "Wiring":
        """(u, δ) ↦ (N(u), N′(u) δ), on twice the fields."""
        derivatives = [
            Monomial(monomial.product + self.products, monomial.coefficient, (*kept, varied + self.factors))
            for monomial, kept, varied in self._product_rule()
        ]
        return Wiring(
            fields=2 * self.fields,
            gather=self.gather + _shifted(self.gather, self.factors, self.fields),
            monomials=self.monomials + _merged(derivatives),
            scatter=self.scatter + _shifted(self.scatter, self.fields, self.products),
            factor_kinds=_joined_kinds(self.factor_kinds, self.factor_kinds),
            cotangent_kinds=_joined_kinds(self.cotangent_kinds, self.cotangent_kinds),
        )

    @cached_property
    def adjoint(self) -> "Wiring":
        """g ↦ N′(u)ᵀ g in the L² inner product, with u as the base state."""
        derivatives = [
            Monomial(varied, monomial.coefficient, (*kept, monomial.product + self.factors))
            for monomial, kept, varied in self._product_rule()
        ]
        from_base = _shifted(self.gather, 0, self.fields)
        from_cotangent = _shifted(_transposed(self.scatter), self.factors, 0)
        return Wiring(
            fields=self.fields,
            gather=from_base + from_cotangent,
            monomials=_merged(derivatives),
            scatter=_transposed(self.gather),
            factor_kinds=_joined_kinds(self.factor_kinds, self.cotangent_kinds),
            cotangent_kinds=self.factor_kinds,
        )

    def _product_rule(self) -> Iterator[tuple[Monomial, tuple[int, ...], int]]:
        """Each monomial once for each of its factors: the factors that are kept, and the one that is varied."""
        for monomial in self.monomials:
            for place, varied in enumerate(monomial.factors):
                yield monomial, monomial.factors[:place] + monomial.factors[place + 1 :], varied


SIZE_RATIO = 16
"""Values count as alike in size up to this ratio, which costs the smaller at most four bits beside the larger."""


def size_classes(items: Iterable[tuple[object, float]]) -> tuple[int, ...]:
    """A label for each (origin, size), shared by those of one origin whose sizes are within `SIZE_RATIO`."""
    firsts: list[tuple[object, float]] = []
    labels: list[int] = []
    for origin, size in items:
        firsts.append((origin, size))
        alike = (other == origin and max(size, first) <= SIZE_RATIO * min(size, first) for other, first in firsts)
        labels.append(next((label for label, found in enumerate(alike) if found), len(labels)))
    return tuple(labels)


def _joined_kinds(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    return first + tuple(label + len(first) for label in second)


def _merged(monomials: Iterable[Monomial]) -> tuple[Monomial, ...]:
    totals: dict[tuple[int, tuple[int, ...]], float] = defaultdict(float)
    for monomial in monomials:
        totals[monomial.product, monomial.factors] += monomial.coefficient
    return tuple(Monomial(product, total, factors) for (product, factors), total in totals.items() if total)


def _shifted(links: Iterable[Link], targets: int, sources: int) -> tuple[Link, ...]:
    return tuple(link._replace(target=link.target + targets, source=link.source + sources) for link in links)


def _transposed(links: Iterable[Link]) -> tuple[Link, ...]:
    return tuple(Link(link.source, link.target, link.unit.conjugate(), link.symbol) for link in links)

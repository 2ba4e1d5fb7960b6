"""A polynomial term's structure as plain data, from which its derivatives and its compiled kernel follow."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple


class Link(NamedTuple):
    """target += unit × symbols[symbol] × source, mode by mode. The unit is 1, −1, i or −i."""

    target: int
    source: int
    unit: complex
    symbol: int


@dataclass(frozen=True, order=True)
class Monomial:
    """product += coefficient × the listed factors, point by point. A factor repeats for a power.

    An eddy viscosity also multiplies by a `power` of the `magnitude`, the Euclidean norm of some factors. The
    derivative of such a term is a sum of such terms.
    """

    product: int
    coefficient: float
    factors: tuple[int, ...]
    magnitude: tuple[int, ...] = ()
    power: int = 0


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
        """The highest degree of a monomial, in which a magnitude counts as a factor."""
        return max((len(monomial.factors) + monomial.power for monomial in self.monomials), default=0)

    @cached_property
    def has_magnitudes(self) -> bool:
        """Whether any monomial is multiplied by a magnitude, and so is no polynomial."""
        return any(monomial.power for monomial in self.monomials)

    def joined(self, other: "Wiring", symbols: int) -> "Wiring":
        """The sum with the term `other`, whose symbols follow this many `symbols` of this one."""

        def relinked(links: Iterable[Link]) -> list[Link]:
            return [link._replace(symbol=link.symbol + symbols) for link in links]

        def moved(indices: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(index + self.factors for index in indices)

        monomials = tuple(
            replace(
                old, product=old.product + self.products, factors=moved(old.factors), magnitude=moved(old.magnitude)
            )
            for old in other.monomials
        )
        return Wiring(
            fields=self.fields,
            gather=self.gather + _shifted(relinked(other.gather), self.factors, 0),
            monomials=self.monomials + monomials,
            scatter=self.scatter + _shifted(relinked(other.scatter), 0, self.products),
            factor_kinds=_joined_kinds(self.factor_kinds, other.factor_kinds),
            cotangent_kinds=_joined_kinds(self.cotangent_kinds, other.cotangent_kinds),
        )

    @cached_property
    def tangent(self) -> "Wiring":
        """(u, δ) ↦ (N(u), N′(u) δ), on twice the fields."""
        derivatives = [
            replace(partial, product=partial.product + self.products, factors=(*partial.factors, varied + self.factors))
            for partial, varied in self._product_rule()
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
            replace(partial, product=varied, factors=(*partial.factors, partial.product + self.factors))
            for partial, varied in self._product_rule()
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

    def _product_rule(self) -> Iterator[tuple[Monomial, int]]:
        """The terms of each monomial's partial derivatives, each with the factor that is varied."""
        for monomial in self.monomials:
            for place, varied in enumerate(monomial.factors):
                yield replace(monomial, factors=monomial.factors[:place] + monomial.factors[place + 1 :]), varied
            lowered = replace(monomial, coefficient=monomial.coefficient * monomial.power, power=monomial.power - 2)
            for varied in monomial.magnitude:
                yield replace(lowered, factors=(*monomial.factors, varied)), varied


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
    totals: dict[Monomial, float] = defaultdict(float)
    for monomial in monomials:
        totals[replace(monomial, coefficient=1.0)] += monomial.coefficient
    return tuple(replace(monomial, coefficient=total) for monomial, total in totals.items() if total)


def _shifted(links: Iterable[Link], targets: int, sources: int) -> tuple[Link, ...]:
    return tuple(link._replace(target=link.target + targets, source=link.source + sources) for link in links)


def _transposed(links: Iterable[Link]) -> tuple[Link, ...]:
    return tuple(Link(link.source, link.target, link.unit.conjugate(), link.symbol) for link in links)

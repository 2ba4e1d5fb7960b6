"""A term's wiring and a stepper's table as the nested tuples that `kernels` are compiled for."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch_cfd.backends.pairs import Pair, pairings
from torch_cfd.equations.wiring import Link, Wiring
from torch_cfd.stepping.tableau import ONE, Pattern, Row, summands


class PlannedLink(NamedTuple):
    """A `Link`, with its unit as a sign and whether it is imaginary."""

    source: int
    symbol: int
    sign: int
    is_imaginary: bool


class PlannedMonomial(NamedTuple):
    """A `Monomial`, whose coefficient is a place in an array, so that another value needs no other kernel."""

    coefficient: int
    factors: tuple[int, ...]
    magnitude: tuple[int, ...]
    power: int


class TermPlan(NamedTuple):
    """A `Wiring` whose factors and products are numbered by their places in pairs. A missing partner is empty.

    Attributes:
        fields: Their number.
        gather: For each pair of factors, the links into each of the two.
        monomials: For each pair of products, the monomials of each of the two.
        scatter: For each field, the links into its tendency.
        tiny: The floor under a squared magnitude.
    """

    fields: int
    gather: tuple[tuple[tuple[PlannedLink, ...], ...], ...]
    monomials: tuple[tuple[tuple[PlannedMonomial, ...], ...], ...]
    scatter: tuple[tuple[PlannedLink, ...], ...]
    tiny: float


class Summand(NamedTuple):
    """One `entry` of a `weight`, or `ONE`, times one `field` of a `column`."""

    weight: int
    entry: int
    column: int
    field: int


class RowPlan(NamedTuple):
    """A row of a stepper's table.

    Attributes:
        column: Its last, which is also its own number.
        summands: Those of each field.
        is_complex: Whether the weights are.
    """

    column: int
    summands: tuple[tuple[Summand, ...], ...]
    is_complex: bool


def term_plan(wiring: Wiring, tiny: float) -> TermPlan:
    """The plan of a `wiring`, in a precision whose smallest normal number is `tiny`."""
    factor_pairs, product_pairs = pairings(wiring)
    factor_places = _places(factor_pairs)
    product_places = _places(product_pairs)

    def placed(factors: Iterable[int]) -> tuple[int, ...]:
        return tuple(factor_places[factor] for factor in factors)

    def monomials_of(product: int | None) -> tuple[PlannedMonomial, ...]:
        return tuple(
            PlannedMonomial(index, placed(monomial.factors), placed(monomial.magnitude), monomial.power)
            for index, monomial in enumerate(wiring.monomials)
            if monomial.product == product
        )

    scatter = [link._replace(source=product_places[link.source]) for link in wiring.scatter]
    return TermPlan(
        fields=wiring.fields,
        gather=tuple(tuple(_links_into(wiring.gather, factor) for factor in _both(pair)) for pair in factor_pairs),
        monomials=tuple(tuple(monomials_of(product) for product in _both(pair)) for pair in product_pairs),
        scatter=tuple(_links_into(scatter, field) for field in range(wiring.fields)),
        tiny=tiny,
    )


def row_plans(pattern: Pattern, fields: int, entries: int, coupled: bool, is_complex: bool) -> list[RowPlan]:
    """One for each row.

    Args:
        pattern: That of a `Tableau`.
        fields: Of the state. A tangent doubles them, and both halves then take the same weights.
        entries: Of each weight.
        coupled: Whether those are a matrix.
        is_complex: Whether the weights are.
    """
    size = math.isqrt(entries)

    def of_field(row: Row, field: int) -> Iterable[Summand]:
        for weight, column in summands(row):
            if coupled and weight != ONE:
                half, own = divmod(field, size)
                yield from (Summand(weight, own * size + other, column, half * size + other) for other in range(size))
            else:
                yield Summand(weight, field % entries, column, field)

    return [
        RowPlan(column, tuple(tuple(of_field(row, field)) for field in range(fields)), is_complex)
        for column, row in enumerate(pattern)
    ]


def _places(pairs: Sequence[Pair]) -> dict[int, int]:
    return {member: 2 * index + half for index, pair in enumerate(pairs) for half, member in enumerate(pair)}


def _both(pair: Pair) -> tuple[int | None, ...]:
    return (*pair, None)[:2]


def _links_into(links: Iterable[Link], target: int | None) -> tuple[PlannedLink, ...]:
    return tuple(
        PlannedLink(link.source, link.symbol, int(link.unit.real + link.unit.imag), bool(link.unit.imag))
        for link in links
        if link.target == target
    )

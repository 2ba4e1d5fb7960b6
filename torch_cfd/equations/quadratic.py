"""Quadratic pseudo-spectral terms, described as data so that their derivatives follow by rule."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.grid import Grid

Symbols = Mapping[int, Tensor | complex]
"""A linear combination: the Fourier symbol that multiplies each input, by the input's index."""


class Link(NamedTuple):
    """target += unit × symbols[symbol] × source, mode by mode. The unit is 1, −1, i or −i."""

    target: int
    source: int
    unit: complex
    symbol: int


class Monomial(NamedTuple):
    """product += coefficient × factor[left] × factor[right], point by point."""

    product: int
    coefficient: float
    left: int
    right: int


@dataclass(frozen=True)
class Wiring:
    """Fields → factors → products → tendencies. Sources past `fields` belong to a base state."""

    fields: int
    gather: tuple[Link, ...]
    monomials: tuple[Monomial, ...]
    scatter: tuple[Link, ...]

    @property
    def factors(self) -> int:
        return 1 + max(link.target for link in self.gather)

    @property
    def products(self) -> int:
        return 1 + max(link.source for link in self.scatter)

    @cached_property
    def tangent(self) -> "Wiring":
        """(u, δ) ↦ (N(u), N′(u) δ), on twice the fields."""
        fields, factors, products = self.fields, self.factors, self.products
        derivatives = [
            Monomial(m.product + products, m.coefficient, kept, varied + factors)
            for m in self.monomials
            for kept, varied in ((m.left, m.right), (m.right, m.left))
        ]
        return Wiring(
            2 * fields,
            self.gather + _shifted(self.gather, factors, fields),
            self.monomials + _merged(derivatives),
            self.scatter + _shifted(self.scatter, fields, products),
        )

    @cached_property
    def adjoint(self) -> "Wiring":
        """g ↦ N′(u)ᵀ g in the L² inner product, with u as the base state."""
        derivatives = [
            Monomial(varied, m.coefficient, kept, m.product + self.factors)
            for m in self.monomials
            for kept, varied in ((m.left, m.right), (m.right, m.left))
        ]
        gather = _shifted(self.gather, 0, self.fields) + _shifted(_transposed(self.scatter), self.factors, 0)
        return Wiring(self.fields, gather, _merged(derivatives), _transposed(self.gather))


@dataclass(eq=False)
class QuadraticTerm:
    """A term N(u) that applies Fourier symbols, multiplies the results in space, and applies more symbols.

    `factors[q]` maps a field's index to its symbol in factor q. `products` takes the factors and
    returns quadratic forms of them. `tendencies[f]` maps a product's index to its symbol in ∂t of
    field f. Burgers' −∂x(u²)/2 is `QuadraticTerm.of(grid, [{0: 1}], lambda u: [u * u], [{0: -0.5j * k}])`.
    """

    grid: Grid
    wiring: Wiring
    symbols: list[Tensor]
    packed: dict[torch.dtype, Tensor] = field(default_factory=dict, repr=False)  # the CPU kernel's copies

    @classmethod
    def of(
        cls,
        grid: Grid,
        factors: Sequence[Symbols],
        products: Callable[..., Sequence[Any]],
        tendencies: Sequence[Symbols],
    ) -> "QuadraticTerm":
        symbols: list[Tensor] = []
        gather, scatter = _links(factors, symbols), _links(tendencies, symbols)
        return cls(grid, Wiring(len(tendencies), gather, _monomials(products, len(factors)), scatter), symbols)

    def in_torch(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        """N as plain torch operations, for spectra (batch, field, *modes) of the type and device of `like`."""
        grid, padded, wiring = self.grid, self.grid.padded, self.wiring
        # As pairs of reals, for `torch.compile`: i·s times (a, b) is (−s, s) times (b, a).
        signs = {1: (1.0, 1.0), -1: (-1.0, -1.0), 1j: (-1.0, 1.0), -1j: (1.0, -1.0)}
        gather, scatter = (
            [
                (k, (self.symbols[k.symbol][..., None] * torch.tensor(signs[k.unit])).to(like.real), k.unit.imag != 0)
                for k in links
            ]
            for links in (wiring.gather, wiring.scatter)
        )

        def apply(links: list[tuple[Link, Tensor, bool]], spectra: Tensor, count: int) -> Tensor:
            sources = torch.view_as_real(spectra).unbind(1)
            terms = (
                (k.target, symbol * (sources[k.source].flip(-1) if swap else sources[k.source]))
                for k, symbol, swap in links
            )
            return torch.view_as_complex(_stacked_sums(terms, count).contiguous())

        def evaluate(state: Tensor) -> Tensor:
            factors = padded.to_physical(apply(gather, state, wiring.factors)).unbind(1)
            terms = ((m.product, m.coefficient * factors[m.left] * factors[m.right]) for m in wiring.monomials)
            products = grid.retain(padded.to_spectral(_stacked_sums(terms, wiring.products)))
            return apply(scatter, products, wiring.fields)

        return evaluate


def _stacked_sums(terms: Iterable[tuple[int, Tensor]], count: int) -> Tensor:
    sums: dict[int, Tensor] = {}
    for index, term in terms:
        sums[index] = sums[index] + term if index in sums else term
    return torch.stack([sums[i] if i in sums else torch.zeros_like(term) for i in range(count)], 1)


def _links(rows: Sequence[Symbols], symbols: list[Tensor]) -> tuple[Link, ...]:
    """Split each symbol into its real and imaginary part, and append those that are not zero to `symbols`."""
    links = []
    for target, row in enumerate(rows):
        for source, value in row.items():
            symbol = torch.as_tensor(value, dtype=torch.complex128)
            for unit, part in ((1, symbol.real), (1j, symbol.imag)):
                if part.any():
                    links.append(Link(target, source, unit, len(symbols)))
                    symbols.append(part.clone())
    return tuple(links)


def _monomials(products: Callable[..., Sequence[Any]], factors: int) -> tuple[Monomial, ...]:
    """Read the coefficients of quadratic forms off their values at sums of unit vectors."""

    def at(*ones: int) -> list[float]:
        return list(products(*(float(ones.count(i)) for i in range(factors))))

    monomials = []
    for left, right in itertools.combinations_with_replacement(range(factors), 2):
        for product, (both, a, b) in enumerate(zip(at(left, right), at(left), at(right))):
            if left == right and both != 4 * a:
                raise InputError("every product must be a quadratic form of the factors")
            monomials.append(Monomial(product, a if left == right else both - a - b, left, right))
    return _merged(monomials)


def _merged(monomials: Iterable[Monomial]) -> tuple[Monomial, ...]:
    totals: dict[tuple[int, int, int], float] = defaultdict(float)
    for m in monomials:
        totals[m.product, m.left, m.right] += m.coefficient
    return tuple(Monomial(product, c, left, right) for (product, left, right), c in totals.items() if c)


def _shifted(links: Iterable[Link], targets: int, sources: int) -> tuple[Link, ...]:
    return tuple(link._replace(target=link.target + targets, source=link.source + sources) for link in links)


def _transposed(links: Iterable[Link]) -> tuple[Link, ...]:
    return tuple(Link(link.source, link.target, link.unit.conjugate(), link.symbol) for link in links)

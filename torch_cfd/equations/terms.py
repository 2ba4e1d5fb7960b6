"""Polynomial pseudo-spectral terms: Fourier symbols, products in space, and more symbols."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from torch_cfd.derivatives import is_tracked
from torch_cfd.devices import on_host
from torch_cfd.equations.folding import SymbolList
from torch_cfd.equations.polynomial import Coefficients, traced
from torch_cfd.equations.wiring import Link, Monomial, Wiring, size_classes
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid, smooth_size
from torch_cfd.parameters import broadcasts_to
from torch_cfd.spectra import unaliased_size

Symbols = Mapping[int, Tensor | complex]
"""A linear combination: the Fourier symbol that multiplies each input, by the input's index."""

WIDEST_VECTOR = 8
"""The numbers in the CPU kernel's float32 vectors. It takes longer ones only where they add no points."""

_UNIT_SIGNS = {1: (1.0, 1.0), -1: (-1.0, -1.0), 1j: (-1.0, 1.0), -1j: (1.0, -1.0)}
"""A link's unit on a pair of reals, which `torch.compile` can fuse: i times (a, b) is (−1, 1) times (b, a)."""


@dataclass(eq=False)
class PolynomialTerm:
    """A term N(u) that applies Fourier symbols, multiplies the results in space, and applies more symbols.

    Products are formed on a grid that is padded for their degree, so they have no aliasing. Build one with `of`.

    Attributes:
        grid: The equation's grid.
        wiring: What is linked to what.
        symbols: The links' real symbols: (*modes) or smaller, or (*batch, 1, *modes) if they differ by sample.
        packed: The CPU kernel's copies of them, by their layout.
        padded: False leaves out the padding, for a closure that absorbs the aliases.
    """

    grid: Grid
    wiring: Wiring
    symbols: SymbolList
    packed: dict[Any, Tensor] = field(default_factory=dict, repr=False)
    padded: bool = True

    @classmethod
    @on_host
    def of(
        cls,
        grid: Grid,
        factors: Sequence[Symbols],
        products: Callable[..., Sequence[Any]],
        tendencies: Sequence[Symbols],
        alike: Sequence[Sequence[int]] = (),
        magnitude: Sequence[int] = (),
    ) -> Self:
        """Describe a term. Burgers' −∂x(u²)/2 is `of(grid, [{0: 1}], lambda u: [u * u], [{0: -0.5j * k}])`.

        Args:
            grid: The equation's grid.
            factors: For each factor, a map from a field's index to its symbol in that factor.
            products: Takes the factors and returns a list of polynomials of them. A coefficient is a number, a
                scalar tensor, or the result of `Equation.coefficient`.
            tendencies: For each field, a map from a product's index to its symbol in ∂t of that field.
            alike: Groups of fields that are alike in size, such as a velocity's components. The CPU kernel
                transforms these in pairs, which is faster but shares their rounding errors.
            magnitude: Multiplies every product by the Euclidean norm of these factors, as an eddy viscosity does.
        """
        polynomials = traced(products, len(factors))
        _require_indices(factors, len(tendencies), "field")
        _require_indices(tendencies, len(polynomials), "product")
        gathered = [_checked_symbols(grid, row) for row in factors]
        scattered = _by_source([_checked_symbols(grid, row) for row in tendencies], len(polynomials))
        live = list(_live_products(grid, polynomials, gathered, scattered))
        in_norm = [factor for factor in magnitude if gathered[factor]]
        if magnitude and not in_norm:
            return cls.zero(grid, len(tendencies))
        used = sorted({*in_norm, *(factor for polynomial, _ in live for monomial in polynomial for factor in monomial)})
        norm = tuple(map(used.index, in_norm))
        monomials = [
            Monomial(product, float(coefficient), tuple(map(used.index, monomial)), norm, 1 if norm else 0)
            for product, (polynomial, _) in enumerate(live)
            for monomial, coefficient in polynomial.items()
        ]
        inputs = [gathered[factor] for factor in used]
        outputs = [targets for _, targets in live]
        symbols = SymbolList()
        wiring = Wiring(
            fields=len(tendencies),
            gather=_links(inputs, symbols),
            monomials=tuple(monomials),
            scatter=_links(_by_source(outputs, len(tendencies)), symbols),
            factor_kinds=_kinds(inputs, alike),
            cotangent_kinds=_kinds(outputs, alike),
        )
        return cls(grid, wiring, symbols)

    @classmethod
    def zero(cls, grid: Grid, fields: int) -> Self:
        """N = 0 for this many fields."""
        return cls(grid, Wiring(fields, (), (), (), (), ()), SymbolList())

    def __add__(self, other: "PolynomialTerm") -> "PolynomialTerm":
        """The sum of two terms on the same grid and fields."""
        wiring = self.wiring.joined(other.wiring, len(self.symbols))
        return PolynomialTerm(self.grid, wiring, self.symbols + other.symbols, padded=self.padded and other.padded)

    @cached_property
    def points(self) -> tuple[int, ...]:
        """The points per axis on which the products are formed. The kernel may take more where that changes nothing."""
        tops = self.grid.max_modes
        needed = [unaliased_size(top, self.wiring.degree) if self.padded else 0 for top in tops]
        if self.padded and not self.wiring.has_magnitudes:
            return tuple(needed)
        # Aliases depend on the points, so every path takes ones that the kernel can serve in either precision.
        filled = [2 * WIDEST_VECTOR * math.ceil((top + 1) / WIDEST_VECTOR) for top in tops]
        multiple = WIDEST_VECTOR**2 if len(tops) == 1 else WIDEST_VECTOR
        return tuple(smooth_size(max(sizes), multiple) for sizes in zip(needed, filled))

    @cached_property
    def tracked(self) -> bool:
        """Whether derivatives pass through any symbol."""
        return any(map(is_tracked, self.symbols.stored))

    @cached_property
    def differs_by_sample(self) -> bool:
        """Whether any symbol has batch dimensions."""
        return any(symbol.ndim > self.grid.ndim for symbol in self.symbols.stored)

    @cached_property
    def symbol_sizes(self) -> list[float]:
        """The largest magnitude of each symbol."""
        return list(map(_size, self.symbols.stored))

    @cached_property
    def tangent(self) -> Self:
        """(u, δ) ↦ (N(u), N′(u) δ), a term on twice the fields."""
        return replace(self, wiring=self.wiring.tangent)

    @on_host
    def in_torch(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        """N as plain torch operations.

        Args:
            like: A spectrum of the type and on the device to serve.

        Returns:
            A function of spectra (..., field, *modes).
        """
        grid = self.grid
        wiring = self.wiring
        if not wiring.products:
            return torch.zeros_like
        padded = Grid([smooth_size(size) for size in self.points], grid.length)
        axis = -grid.ndim - 1
        gather = self._linear_map(wiring.gather, wiring.factors, like)
        scatter = self._linear_map(wiring.scatter, wiring.fields, like)

        magnitudes = {monomial.magnitude for monomial in wiring.monomials if monomial.power}

        def evaluate(state: Tensor) -> Tensor:
            factors = padded.to_physical(gather(state)).split(1, axis) if wiring.factors else ()
            point_shape = (*state.shape[:axis], 1, *padded.shape)
            terms = []
            norms = {indices: _norm([factors[index] for index in indices]) for indices in magnitudes}
            for monomial in wiring.monomials:
                values = [factors[index] for index in monomial.factors] or [state.real.new_ones(point_shape)]
                if monomial.power:
                    values.append(norms[monomial.magnitude] ** monomial.power)
                terms.append((monomial.product, math.prod(values[1:], start=monomial.coefficient * values[0])))
            products = _joined_sums(terms, wiring.products, axis)
            return scatter(grid.retain(padded.to_spectral(products)))

        return evaluate

    def _linear_map(self, links: Sequence[Link], targets: int, like: Tensor) -> Callable[[Tensor], Tensor]:
        signed = [self.symbols[link.symbol][..., None] * torch.tensor(_UNIT_SIGNS[link.unit]) for link in links]
        weights = [symbol.to(like.real) for symbol in signed]
        axis = -self.grid.ndim - 2

        def apply(spectra: Tensor) -> Tensor:
            sources = torch.view_as_real(spectra).split(1, axis)
            terms = []
            for link, weight in zip(links, weights):
                source = sources[link.source]
                terms.append((link.target, weight * (source.flip(-1) if link.unit.imag else source)))
            return torch.view_as_complex(_joined_sums(terms, targets, axis).contiguous())

        return apply


class QuadraticTerm(PolynomialTerm):
    """A `PolynomialTerm` of degree two at most."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.wiring.degree > 2:
            raise InputError(
                f"a QuadraticTerm's products must be quadratic, but one has degree {self.wiring.degree}; "
                "PolynomialTerm.of takes the same arguments and any degree"
            )


def _norm(components: Sequence[Tensor]) -> Tensor:
    """The Euclidean norm at each point. Its floor keeps the derivatives finite where all components vanish."""
    squares = [component.square() for component in components]
    return sum(squares[1:], squares[0]).clamp(min=torch.finfo(squares[0].dtype).tiny).sqrt()


def _joined_sums(terms: Sequence[tuple[int, Tensor]], count: int, axis: int) -> Tensor:
    """Add up the terms of each index below `count`, and join the sums along `axis`."""
    sums: dict[int, Tensor] = {}
    for index, term in terms:
        sums[index] = sums[index] + term if index in sums else term
    _, example = terms[0]
    return torch.cat([sums[index] if index in sums else torch.zeros_like(example) for index in range(count)], axis)


def _require_indices(rows: Sequence[Symbols], count: int, name: str) -> None:
    for index in (index for row in rows for index in row):
        if index not in range(count):
            raise InputError(f"the term refers to {name} {index!r}, but its {name}s number {count}, counted from 0")


def _checked_symbols(grid: Grid, row: Symbols) -> dict[int, Tensor]:
    """The symbols that are not plainly zero, in double precision."""
    symbols = {index: checked_symbol(grid, value) for index, value in row.items()}
    return {index: symbol for index, symbol in symbols.items() if _matters(symbol)}


def checked_symbol(grid: Grid, value: Tensor | complex) -> Tensor:
    """One field's symbol in double precision: (*modes) or smaller, or (*batch, 1, *modes) if it differs by sample."""
    symbol = as_double(value)
    own_shape = symbol.shape[-grid.ndim - 1 :]
    if not broadcasts_to(own_shape, (1, *grid.spectral_shape)):
        raise InputError(
            f"a symbol has shape {tuple(symbol.shape)}, which does not fit the grid's modes {grid.spectral_shape}. "
            "Build it from `grid.wavenumbers()`, and pass values that differ by sample through `coefficient`."
        )
    shared = math.prod(symbol.shape[: -grid.ndim]) == 1
    return symbol.reshape(symbol.shape[-grid.ndim :]) if shared else symbol


def as_double(value: Any) -> Tensor:
    """A number or array as a float64 or complex128 tensor on the CPU."""
    is_complex = torch.as_tensor(value).is_complex()
    return torch.as_tensor(value, dtype=torch.complex128 if is_complex else torch.float64).cpu()


def _matters(symbol: Tensor) -> bool:
    """A symbol that is zero now still has a derivative."""
    return is_tracked(symbol) or bool(symbol.any())


def _size(symbol: Tensor) -> float:
    return symbol.detach().abs().max().item()


def _by_source(rows: Sequence[dict[int, Tensor]], sources: int) -> list[dict[int, Tensor]]:
    """Transpose a sparse matrix of symbols."""
    return [{target: row[source] for target, row in enumerate(rows) if source in row} for source in range(sources)]


def _live_products(
    grid: Grid, polynomials: list[Coefficients], gathered: list[dict[int, Tensor]], scattered: list[dict[int, Tensor]]
) -> Iterable[tuple[Coefficients, dict[int, Tensor]]]:
    """The products that are not zero and reach a field, each with its symbol in each field.

    A monomial whose coefficient is a tensor becomes a product of its own, and the tensor moves into that product's
    symbols. So its gradient is kept, and its value stays out of the compiled code.
    """
    for polynomial, targets in zip(polynomials, scattered):
        numeric: Coefficients = {}
        for monomial, coefficient in polynomial.items():
            if not targets or not all(gathered[factor] for factor in monomial):
                continue
            if not isinstance(coefficient, Tensor):
                numeric[monomial] = coefficient
                continue
            if math.prod(coefficient.shape[-grid.ndim - 1 :]) > 1:
                raise InputError(
                    f"a product's coefficient has shape {tuple(coefficient.shape)}. Pass values that differ by sample "
                    "through `coefficient`, and put terms that vary in space in the equation's `nonlinear`."
                )
            scaled = _checked_symbols(grid, {target: coefficient * symbol for target, symbol in targets.items()})
            if scaled:
                yield {monomial: 1.0}, scaled
        if numeric:
            yield numeric, targets


def _links(rows: Sequence[dict[int, Tensor]], symbols: SymbolList) -> tuple[Link, ...]:
    """Split each symbol into its real and imaginary part, and put those that matter into `symbols`."""
    links = []
    for target, row in enumerate(rows):
        for source, symbol in row.items():
            parts = {1: symbol.real, 1j: symbol.imag} if symbol.is_complex() else {1: symbol}
            for unit, part in parts.items():
                if _matters(part):
                    links.append(Link(target, source, unit, symbols.place_of(part)))
    return tuple(links)


def _kinds(rows: Sequence[dict[int, Tensor]], alike: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Label combinations of fields alike if they draw on alike fields, with symbols of alike size."""
    group = {index: min(members) for members in alike for index in members}
    items = []
    for row in rows:
        origin = {group.get(index, index) for index in row}
        size = max(map(_size, row.values()))
        if not math.isfinite(size):
            raise InputError("a symbol of the term holds NaN or infinite values")
        items.append((origin, size))
    return size_classes(items)

"""Kernel code for the slab phase: the transforms along every axis but the first, and the products between them."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import NamedTuple

from torch_cfd.backends.cpu import fft
from torch_cfd.backends.cpu.layout import PLANES_AT_ONCE, Layout
from torch_cfd.backends.cpu.simd import Array, Complex, Function, Module, Value, transposed
from torch_cfd.backends.cpu.spec import KernelSpec
from torch_cfd.equations.wiring import Monomial, Wiring, size_classes

Pair = tuple[int, ...]
"""The one or two factors, or products, that share a complex line."""


class Transforms(NamedTuple):
    """Functions that transform the line at an address: from modes to points, and back."""

    inverse: Function
    forward: Function


def position(layout: Layout, axis: int, mode: Value) -> Value:
    """Where the retained mode with the index `mode` sits in a padded line along `axis`."""
    count = layout.modes[axis]
    return (mode < count // 2 + 1).choose(mode, mode + (layout.points[axis] - count))


def zero_gap(code: Function, layout: Layout, axis: int, line: Array) -> None:
    """Clear the modes of a `line` along `axis` between the highest positive and the lowest negative one."""
    first = layout.modes[axis] // 2 + 1
    for index in code.loop(first, first + layout.points[axis] - layout.modes[axis]):
        line.write(index, None)


def line_transforms(module: Module, layout: Layout, axis: int) -> Transforms:
    """Write the `Transforms` along `axis` into `module`."""
    with Function(module, f"inverse{axis}", 1) as inverse:
        fft.transform(inverse, [inverse.vectors(inverse.parameters[0])], [], layout.points[axis])
    with Function(module, f"forward{axis}", 1) as forward:
        fft.transform(forward, [], [forward.vectors(forward.parameters[0])], layout.points[axis])
    return Transforms(inverse, forward)


def product_scale(layout: Layout) -> float:
    """What turns the kernel's products into amplitudes: the transforms' 1/N, and the ½ of `_split_tiles`."""
    return 0.5 / math.prod(layout.points[-len(layout.max_modes) :])


def slab_function(module: Module, spec: KernelSpec) -> Function:
    """A function of (mixed, scratch, slab) that replaces the factors in one slab of the mixed array by the products."""
    rows = _rows_function(module, spec)
    return rows if len(spec.layout.modes) == 2 else _planes_function(module, spec, rows)


def _planes_function(module: Module, spec: KernelSpec, rows: Function) -> Function:
    """A 3-D slab: copy its planes to the scratch memory, where each is a 2-D problem, and copy the products back."""
    layout = spec.layout
    transforms = line_transforms(module, layout, 1)
    plane_size = layout.blocks * spec.channels * layout.line(1)
    with Function(module, "planes", 3) as code:
        mixed, scratch, slab = code.parameters
        first = code.vectors(mixed) + 2 * PLANES_AT_ONCE * slab
        planes = code.vectors(scratch) + spec.channels * layout.line(-1)

        def plane_lines(block: Value, channel: Value) -> list[Array]:
            offset = (block * spec.channels + channel) * layout.line(1)
            return [planes + (plane * plane_size + offset) for plane in range(PLANES_AT_ONCE)]

        def mixed_items(block: Value, channel: Value, mode: Value) -> Array:
            return first + ((mode * layout.blocks + block) * spec.channels + channel) * layout.line(0)

        for block in code.loop(0, layout.blocks):
            for channel in code.loop(0, spec.wiring.factors):
                lines = plane_lines(block, channel)
                for mode in code.loop(0, layout.modes[1]):
                    items = mixed_items(block, channel, mode)
                    for plane, line in enumerate(lines):
                        line.write(position(layout, 1, mode), items.read(plane))
                for line in lines:
                    zero_gap(code, layout, 1, line)
                    code.call(transforms.inverse, line.address())

        for index in code.loop(0, PLANES_AT_ONCE):
            for tile in code.loop(0, layout.points[1] // layout.lanes):
                code.call(rows, (planes + index * plane_size).address(), scratch, tile)

        for block in code.loop(0, layout.blocks):
            for channel in code.loop(0, spec.wiring.products):
                lines = plane_lines(block, channel)
                for line in lines:
                    code.call(transforms.forward, line.address())
                for mode in code.loop(0, layout.modes[1]):
                    items = mixed_items(block, channel, mode)
                    for plane, line in enumerate(lines):
                        items.write(plane, line.read(position(layout, 1, mode)))
    return code


def _rows_function(module: Module, spec: KernelSpec) -> Function:
    """(plane, scratch, tile): the products on one vector's width of rows along the last axis.

    Two real factors a and b travel as one complex line a + ib, and so do two products.
    """
    layout = spec.layout
    lanes = layout.lanes
    size = layout.points[-1]
    filled = layout.blocks * lanes
    factor_pairs, product_pairs = pairings(spec.wiring)
    with Function(module, "rows", 3) as code:
        plane, scratch, tile = code.parameters
        first = code.vectors(plane) + 2 * lanes * tile
        rows = [code.vectors(scratch) + index * layout.line(-1) for index in range(spec.channels)]

        def move(tile_function: Callable[..., None], pair: Pair, row: Array) -> None:
            for block in code.loop(0, layout.blocks):
                tiles = [first + (block * spec.channels + channel) * layout.line(-2) for channel in pair]
                tile_function(tiles, row + 2 * lanes * block, row + 2 * (-lanes * block + size), lanes)

        def multiply(values: list[Complex]) -> list[Complex]:
            factors: dict[int, Value] = {}
            for pair, value in zip(factor_pairs, values):
                factors.update(zip(pair, (value.re, value.im)))
            parts = [[_product(code, spec.wiring, index, factors) for index in pair] for pair in product_pairs]
            return [Complex(part[0], part[1] if len(part) == 2 else code.constant(0.0)) for part in parts]

        for pair, row in zip(factor_pairs, rows):
            move(_join_tiles, pair, row)
            row.write(0, (row.read(0) + row.read(size)) * 0.5)  # mode −0 landed in the spare item
            for index in code.loop(filled, size - filled + 1):
                row.write(index, None)
        fft.transform(code, rows[: len(factor_pairs)], rows[: len(product_pairs)], size, multiply)
        for pair, row in zip(product_pairs, rows):
            row.write(size, row.read(0))
            move(_split_tiles, pair, row)
    return code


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


def _join_tiles(tiles: list[Array], positive: Array, negative: Array, lanes: int) -> None:
    """Write the modes +k and −k of a + ib, from the modes +k of the real fields a and b."""
    for target, direction in ((positive, 1), (negative, -1)):
        for part in (0, 1):
            values = []
            for x in range(lanes):
                a, *b = (tile.read(x) if direction > 0 else tile.read(x).conjugate() for tile in tiles)
                joined = a + b[0] * 1j if b else a
                values.append(joined.im if part else joined.re)
            for k, value in enumerate(transposed(values)):
                target[2 * direction * k + part] = value


def _split_tiles(tiles: list[Array], positive: Array, negative: Array, lanes: int) -> None:
    """The inverse of `_join_tiles`, times two."""
    for is_second, tile in enumerate(tiles):
        for part in (0, 1):
            values = []
            for k in range(lanes):
                plus = positive.read(k)
                minus = negative.read(-k).conjugate()
                separated = (plus - minus) * -1j if is_second else plus + minus
                values.append(separated.im if part else separated.re)
            for x, value in enumerate(transposed(values)):
                tile[2 * x + part] = value

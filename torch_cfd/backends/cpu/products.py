"""Kernel code for the products of a quadratic term, along every axis but the first."""

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import reduce

from torch_cfd.backends.cpu import fft
from torch_cfd.backends.cpu.layout import Layout
from torch_cfd.backends.cpu.simd import Array, Complex, Function, Module, Value, transposed
from torch_cfd.equations.quadratic import Wiring

Pair = tuple[int, ...]

PLANES_AT_ONCE = 2
"""In three dimensions, neighbouring planes move together to use whole pairs of cache lines."""


def channels(wiring: Wiring) -> int:
    """Lines per column of the mixed array, which is physical along the first axis and spectral along the rest."""
    return max(wiring.factors, wiring.products)


def scratch_vectors(layout: Layout, wiring: Wiring) -> int:
    """The private memory that one thread needs."""
    planes = PLANES_AT_ONCE * layout.blocks * layout.line(1) if len(layout.modes) == 3 else 0
    return channels(wiring) * (layout.line(-1) + planes)


def slab_count(layout: Layout) -> int:
    """The number of independent slabs along the first axis."""
    return layout.points[0] // (PLANES_AT_ONCE if len(layout.modes) == 3 else layout.lanes)


def position(layout: Layout, axis: int, mode: Value) -> Value:
    """Where the retained mode at an index sits in a padded line."""
    count = layout.modes[axis]
    return (mode < count // 2 + 1).choose(mode, mode + (layout.points[axis] - count))


def zero_gap(code: Function, layout: Layout, axis: int, line: Array) -> None:
    """Clear the modes between the highest positive and the lowest negative one."""
    top = layout.modes[axis] // 2
    for index in code.loop(top + 1, top + 1 + layout.points[axis] - layout.modes[axis]):
        line.write(index, None)


def line_transforms(module: Module, layout: Layout, axis: int) -> tuple[Function, Function]:
    """The inverse and the forward transform of the line at an address."""
    with Function(module, f"inverse{axis}", 1) as inverse:
        fft.transform(inverse, [inverse.vectors(inverse.parameters[0])], [], layout.points[axis])
    with Function(module, f"forward{axis}", 1) as forward:
        fft.transform(forward, [], [forward.vectors(forward.parameters[0])], layout.points[axis])
    return inverse, forward


def slab_function(module: Module, layout: Layout, wiring: Wiring) -> Function:
    """(mixed, scratch, slab): replace the factors in one slab of the mixed array by the products."""
    rows = _rows_function(module, layout, wiring)
    if len(layout.modes) == 2:
        return rows
    inverse, forward = line_transforms(module, layout, 1)
    width, line = channels(wiring), layout.line(1)
    with Function(module, "planes", 3) as code:
        mixed, scratch, slab = code.parameters
        first = code.vectors(mixed) + 2 * PLANES_AT_ONCE * slab
        planes, plane_size = code.vectors(scratch) + width * layout.line(-1), layout.blocks * width * line

        def move_lines(count: int, inward: bool) -> None:
            for block in code.loop(0, layout.blocks):
                for channel in code.loop(0, count):
                    lines = [
                        planes + (p * plane_size + (block * width + channel) * line) for p in range(PLANES_AT_ONCE)
                    ]
                    for target in [] if inward else lines:
                        code.call(forward, target.address())
                    for mode in code.loop(0, layout.modes[1]):
                        outer = first + ((mode * layout.blocks + block) * width + channel) * layout.line(0)
                        for p, target in enumerate(lines):
                            if inward:
                                target.write(position(layout, 1, mode), outer.read(p))
                            else:
                                outer.write(p, target.read(position(layout, 1, mode)))
                    for target in lines if inward else []:
                        zero_gap(code, layout, 1, target)
                        code.call(inverse, target.address())

        move_lines(wiring.factors, inward=True)
        for plane in code.loop(0, PLANES_AT_ONCE):
            for tile in code.loop(0, layout.points[1] // layout.lanes):
                code.call(rows, (planes + plane * plane_size).address(), scratch, tile)
        move_lines(wiring.products, inward=False)
    return code


def _rows_function(module: Module, layout: Layout, wiring: Wiring) -> Function:
    """(plane, scratch, tile): the products on one vector's width of rows along the last axis.

    Two real factors a and b travel as one complex line a + ib, and so do two products.
    """
    lanes, size, line = layout.lanes, layout.points[-1], layout.line(-2)
    filled = layout.blocks * lanes
    with Function(module, "rows", 3) as code:
        plane, scratch, tile = code.parameters
        first = code.vectors(plane) + 2 * lanes * tile
        rows = [code.vectors(scratch) + index * layout.line(-1) for index in range(channels(wiring))]
        inputs, outputs = (dict(zip(pairs, rows)) for pairs in pairings(wiring))

        def move(tile_function: Callable[..., None], pair: Pair, row: Array) -> None:
            for block in code.loop(0, layout.blocks):
                tiles = [first + (block * channels(wiring) + channel) * line for channel in pair]
                tile_function(tiles, row + 2 * lanes * block, row + 2 * (-lanes * block + size), lanes)

        def multiply(values: list[Complex]) -> list[Complex]:
            factors = {q: part for pair, z in zip(inputs, values) for q, part in zip(pair, (z.re, z.im))}
            products = dict.fromkeys([*range(wiring.products), None], code.sum([]).re)
            for product, monomials in itertools.groupby(sorted(wiring.monomials), lambda m: m.product):
                products[product] = reduce(
                    operator.add, (factors[m.left] * m.coefficient * factors[m.right] for m in monomials)
                )
            return [Complex(products[pair[0]], products[pair[1] if pair[1:] else None]) for pair in outputs]

        for pair, row in inputs.items():
            move(_join_tiles, pair, row)
            row.write(0, (row.read(0) + row.read(size)) * 0.5)
            for index in code.loop(filled, size - filled + 1):
                row.write(index, None)
        fft.transform(code, list(inputs.values()), list(outputs.values()), size, multiply)
        for pair, row in outputs.items():
            row.write(size, row.read(0))
            move(_split_tiles, pair, row)
    return code


def pairings(wiring: Wiring) -> tuple[list[Pair], list[Pair]]:
    """The factors and the products that share a complex line.

    Partners leak rounding errors into each other, so they must be alike in size. Only those pair that
    come from the same mutually dependent fields: never a flow with a scalar, a tangent or a cotangent.
    """
    sources = [{k.source for k in wiring.gather if k.target == q} for q in range(wiring.factors)]
    terms = [[(m.left, m.right) for m in wiring.monomials if m.product == p] for p in range(wiring.products)]
    inputs = {field: {field} for field in range(2 * wiring.fields)}
    for _, link in itertools.product(range(wiring.fields), wiring.scatter):
        inputs[link.target].update(*(inputs[f].copy() for term in terms[link.source] for q in term for f in sources[q]))
    factors = [frozenset(frozenset(inputs[field]) for field in fields) for fields in sources]
    products = [frozenset(frozenset(factors[q] for q in term) for term in product) for product in terms]

    def paired(kinds: Sequence[Hashable]) -> list[Pair]:
        alike = ([i for i, kind in enumerate(kinds) if kind == wanted] for wanted in dict.fromkeys(kinds))
        return [tuple(group[i : i + 2]) for group in alike for i in range(0, len(group), 2)]

    return paired(factors), paired(products)


def product_scale(layout: Layout) -> float:
    """What turns the kernel's products into amplitudes: the transforms' 1/N, and the ½ of `_split_tiles`."""
    return 0.5 / math.prod(layout.points[-len(layout.max_modes) :])


def _join_tiles(tiles: list[Array], positive: Array, negative: Array, lanes: int) -> None:
    """Write the modes +k and −k of a + ib, from the modes +k of the real fields a and b."""
    for target, direction in ((positive, 1), (negative, -1)):
        for part in (0, 1):
            values = []
            for x in range(lanes):
                a, *b = (tile.read(x) if direction > 0 else tile.read(x).conjugate() for tile in tiles)
                z = a + b[0] * 1j if b else a
                values.append(z.im if part else z.re)
            for k, value in enumerate(transposed(values)):
                target[2 * direction * k + part] = value


def _split_tiles(tiles: list[Array], positive: Array, negative: Array, lanes: int) -> None:
    """The inverse of `_join_tiles`, times two."""
    for second, tile in enumerate(tiles):
        for part in (0, 1):
            values = []
            for k in range(lanes):
                plus, minus = positive.read(k), negative.read(-k).conjugate()
                z = (plus - minus) * -1j if second else plus + minus
                values.append(z.im if part else z.re)
            for x, value in enumerate(transposed(values)):
                tile[2 * x + part] = value

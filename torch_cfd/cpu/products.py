"""Kernel code for the products of a quadratic term, along every axis but the first."""

import math
import operator
from functools import reduce

from torch_cfd.cpu import fft
from torch_cfd.cpu.layout import Layout
from torch_cfd.cpu.simd import Array, Complex, Function, Index, Module, Value, transposed
from torch_cfd.quadratic import Wiring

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
        rows = [code.vectors(scratch) + pair * layout.line(-1) for pair in range((channels(wiring) + 1) // 2)]
        inputs, outputs = rows[: (wiring.factors + 1) // 2], rows[: (wiring.products + 1) // 2]

        def tiles(block: Index, pair: int, count: int) -> list[Array]:
            start = first + block * channels(wiring) * line
            return [start + channel * line for channel in range(2 * pair, min(2 * pair + 2, count))]

        for pair, row in enumerate(inputs):
            for block in code.loop(0, layout.blocks):
                _join_tiles(
                    tiles(block, pair, wiring.factors),
                    row + 2 * lanes * block,
                    row + 2 * (-lanes * block + size),
                    lanes,
                )
            row.write(0, (row.read(0) + row.read(size)) * 0.5)
            for index in code.loop(filled, size - filled + 1):
                row.write(index, None)
        fft.transform(code, inputs, outputs, size, lambda values: _multiply(values, wiring))
        for pair, row in enumerate(outputs):
            row.write(size, row.read(0))
            for block in code.loop(0, layout.blocks):
                _split_tiles(
                    tiles(block, pair, wiring.products),
                    row + 2 * lanes * block,
                    row + 2 * (-lanes * block + size),
                    lanes,
                )
    return code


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


def _multiply(pairs: list[Complex], wiring: Wiring) -> list[Complex]:
    factors = [part for pair in pairs for part in (pair.re, pair.im)]
    products = []
    for product in range(wiring.products):
        terms = [factors[m.left] * m.coefficient * factors[m.right] for m in wiring.monomials if m.product == product]
        products.append(reduce(operator.add, terms) if terms else factors[0] * 0.0)
    if len(products) % 2:
        products.append(products[-1] * 0.0)
    return [Complex(*products[i : i + 2]) for i in range(0, len(products), 2)]

"""Kernel code for the slab phase: the transforms along every axis but the first, and the products between them."""

from collections.abc import Callable
from typing import NamedTuple

from torch_cfd.backends.cpu import fft
from torch_cfd.backends.cpu.layout import PLANES_AT_ONCE, Layout
from torch_cfd.backends.cpu.lines import line_function
from torch_cfd.backends.cpu.pointwise import multiplier
from torch_cfd.backends.cpu.simd import Array, Function, Module, Value
from torch_cfd.backends.cpu.spec import KernelSpec
from torch_cfd.backends.cpu.tiles import transposed
from torch_cfd.backends.pairs import Pair, pairings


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


def slab_function(module: Module, spec: KernelSpec) -> Function:
    """A function of (mixed, scratch, slab) that replaces the factors in one slab of the mixed array by the products."""
    if spec.layout.ndim == 1:
        return line_function(module, spec)
    rows = _rows_function(module, spec)
    return rows if spec.layout.ndim == 2 else _planes_function(module, spec, rows)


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
    """(plane, scratch, tile): the products on one vector's width of rows along the last axis."""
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

        for pair, row in zip(factor_pairs, rows):
            move(_join_tiles, pair, row)
            row.write(0, (row.read(0) + row.read(size)) * 0.5)  # mode −0 landed in the spare item
            for index in code.loop(filled, size - filled + 1):
                row.write(index, None)
        fft.transform(code, rows[: len(factor_pairs)], rows[: len(product_pairs)], size, multiplier(code, spec.wiring))
        for pair, row in zip(product_pairs, rows):
            row.write(size, row.read(0))
            move(_split_tiles, pair, row)
    return code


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

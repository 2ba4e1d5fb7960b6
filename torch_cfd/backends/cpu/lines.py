"""Kernel code for the products in one dimension, where a single line must fill the vectors.

A line of M vectors holds the mode j · lanes + l in lane l of vector j. Each lane is transformed along the M vectors.
After twiddle factors, each tile is transposed and transformed across what were its lanes, which completes the
transform of the whole line: Bailey's four-step algorithm.
"""

from torch_cfd.backends.cpu import fft
from torch_cfd.backends.cpu.layout import Layout
from torch_cfd.backends.cpu.pointwise import multiplier
from torch_cfd.backends.cpu.simd import Array, Complex, Function, Module, Value
from torch_cfd.backends.cpu.spec import KernelSpec
from torch_cfd.backends.cpu.tiles import transposed_items
from torch_cfd.backends.pairs import Pair, pairings


def line_function(module: Module, spec: KernelSpec) -> Function:
    """A function of (mixed, scratch, unused) that replaces the factors in the mixed array by the products."""
    layout = spec.layout
    lanes = layout.lanes
    size = layout.points[0] // lanes
    factor_pairs, product_pairs = pairings(spec.wiring)
    with Function(module, "line", 3) as code:
        mixed, scratch, _ = code.parameters
        rows = [code.vectors(scratch) + index * layout.line(0) for index in range(spec.channels)]
        inputs = rows[: len(factor_pairs)]
        outputs = rows[: len(product_pairs)]
        twiddles = code.constants(_twiddles(size, lanes))
        multiply = multiplier(code, spec.wiring)

        def lines(pair: Pair) -> list[Array]:
            return [code.vectors(mixed) + channel * layout.line(0) for channel in pair]

        for pair, row in zip(factor_pairs, inputs):
            _join(code, layout, lines(pair), row)
            fft.transform(code, [row], [], size)
        for first in code.loop(0, size, lanes):
            turns = [twiddles.read(first + index) for index in range(lanes)]
            factors = [_to_points(row + 2 * first, turns) for row in inputs]
            by_point = [multiply(list(point)) for point in zip(*factors)]
            for row, values in zip(outputs, zip(*by_point)):
                _from_points(row + 2 * first, list(values), turns)
        for pair, row in zip(product_pairs, outputs):
            fft.transform(code, [], [row], size)
            _split(code, layout, lines(pair), row)
    return code


def _twiddles(size: int, lanes: int) -> list[float]:
    """For each of the `size` places in a line, the item that joins the two transforms."""
    table = []
    for point in fft.point_order(size):
        roots = [fft.root(point * lane, size * lanes) for lane in range(lanes)]
        table += [root.real for root in roots] + [root.imag for root in roots]
    return table


def _to_points(tile: Array, turns: list[Complex]) -> list[Complex]:
    turned = [tile.read(index) * turn for index, turn in enumerate(turns)]
    return fft.dft(transposed_items(turned), +1)


def _from_points(tile: Array, values: list[Complex], turns: list[Complex]) -> None:
    for index, (value, turn) in enumerate(zip(transposed_items(fft.dft(values, -1)), turns)):
        tile.write(index, value * turn.conjugate())


def _join(code: Function, layout: Layout, lines: list[Array], row: Array) -> None:
    """Write all modes of a + ib into `row`, from the `lines` with the modes k ≥ 0 of the real fields a and b."""
    size = layout.points[0] // layout.lanes
    without_mean = code.constants([0.0] + [1.0] * (layout.lanes - 1))[0]
    for line in lines:
        line[1] = line[1] * without_mean  # the mean of a real field has no imaginary part
        line.write(layout.blocks, None)

    def joined(a: Complex, b: Complex | None = None) -> Complex:
        return a if b is None else a + b * 1j

    def conjugates(block: Value) -> Complex:
        return joined(*(line.read(block).conjugate() for line in lines))

    for block in code.loop(0, layout.blocks):
        row.write(block, joined(*(line.read(block) for line in lines)))
        row.write(-block + (size - 1), _mirrored(conjugates(block), conjugates(block + 1), layout.lanes))
    for index in code.loop(layout.blocks, size - layout.blocks):
        row.write(index, None)


def _split(code: Function, layout: Layout, lines: list[Array], row: Array) -> None:
    """The inverse of `_join`, times two."""
    size = layout.points[0] // layout.lanes
    row.write(size, row.read(0))
    for block in code.loop(0, layout.blocks):
        plus = row.read(block)
        minus = _mirrored(row.read(-block + (size - 1)), row.read(-block + size), layout.lanes).conjugate()
        for line, value in zip(lines, (plus + minus, (plus - minus) * -1j)):
            line.write(block, value)


def _mirrored(item: Complex, following: Complex, lanes: int) -> Complex:
    """The modes in descending order, from the first of the `following` item on."""
    mask = range(lanes, 0, -1)
    return Complex(item.re.shuffle(following.re, mask), item.im.shuffle(following.im, mask))

"""Kernel code that rearranges the lanes of vectors: transposes, and items in torch's complex layout."""

from collections.abc import Sequence

from torch_cfd.backends.cpu.simd import Array, Complex, Value

SEGMENT_BYTES = 16
"""Shuffles that keep each number within its segment of a vector are the cheapest."""


def read_interleaved(numbers: Array, width: int, lanes: int) -> Complex:
    """An item from `width` complex `numbers` as torch stores them, with zeros in its other `lanes`."""
    pairs = numbers.read_numbers(2 * width)
    zeros = pairs.filled(0.0)
    re, im = (pairs.shuffle(zeros, [min(2 * lane + part, 2 * width) for lane in range(lanes)]) for part in (0, 1))
    return Complex(re, im)


def write_interleaved(numbers: Array, width: int, lanes: int, item: Complex) -> None:
    """The inverse of `read_interleaved`."""
    numbers[0] = item.re.shuffle(item.im, [lane + part for lane in range(width) for part in (0, lanes)])


def transposed_items(items: Sequence[Complex]) -> list[Complex]:
    """Transpose a square of complex `items`."""
    return list(map(Complex, transposed([item.re for item in items]), transposed([item.im for item in items])))


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors: first within their segments, which is cheap, and then the segments."""
    lanes = len(rows)
    width = SEGMENT_BYTES // rows[0].itemsize
    groups = [_transposed_within(rows[start : start + width], lanes) for start in range(0, lanes, width)]
    columns = [_transposed_segments(same_place, lanes) for same_place in zip(*groups)]
    return [columns[index % width][index // width] for index in range(lanes)]


def _transposed_within(rows: Sequence[Value], lanes: int) -> Sequence[Value]:
    """Transpose the square in each segment of `rows`, by repeated interleaving."""
    width = len(rows)
    half = width // 2
    masks = [
        [
            segment + start + i + vector
            for segment in range(0, lanes, width)
            for i in range(half)
            for vector in (0, lanes)
        ]
        for start in (0, half)
    ]
    for _ in range(width.bit_length() - 1):
        rows = [rows[i].shuffle(rows[i + half], mask) for i in range(half) for mask in masks]
    return rows


def _transposed_segments(rows: Sequence[Value], lanes: int) -> Sequence[Value]:
    """Transpose the square of whole segments in `rows`, by repeatedly parting the even from the odd ones."""
    width = lanes // len(rows)
    masks = [[lane for lane in range(2 * lanes) if lane // width % 2 == parity] for parity in (0, 1)]
    for _ in range(len(rows).bit_length() - 1):
        rows = [left.shuffle(right, mask) for mask in masks for left, right in zip(rows[::2], rows[1::2])]
    return rows

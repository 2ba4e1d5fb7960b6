"""In-place Fourier transforms of one line per vector lane.

The inverse leaves the points in digit-reversed order and the forward transform takes them in that
order. Pointwise products do not depend on the order, so nothing is ever permuted, and the product
is formed in registers between the two. A library FFT offers neither.
"""

import cmath
import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, reduce

from torch_cfd.backends.cpu.simd import Array, Complex, Function, Value

Pointwise = Callable[[list[Complex]], list[Complex]]

PASS_COSTS = {2: 0.8, 3: 0.85, 4: 0.9, 5: 1.2, 6: 1.3}
LAST_PASS_COSTS = {2: 0.75, 3: 0.75, 4: 0.75, 5: 0.9, 6: 1.0, 8: 1.05}
"""Measured time of one pass over a line, by radix. Larger ones run out of registers; the last needs no twiddles."""


@cache
def radices(size: int) -> tuple[int, ...]:
    """The cheapest passes for a line of `size` points, which has no prime factor above 5."""
    if size in LAST_PASS_COSTS:
        return (size,)
    plans = [(radix, *radices(size // radix)) for radix in PASS_COSTS if size % radix == 0]
    return min(plans, key=_cost)


def _cost(plan: tuple[int, ...]) -> float:
    """Rounded, so that plans with the same passes in another order tie."""
    *others, last = plan
    return round(sum(PASS_COSTS[radix] for radix in others) + LAST_PASS_COSTS[last], 6)


def point_order(size: int) -> list[int]:
    """The point at each place of a line of `size` points, as the inverse leaves them."""
    if size == 1:
        return [0]
    radix = radices(size)[0]
    return [first + radix * point for first in range(radix) for point in point_order(size // radix)]


def transform(
    code: Function, inputs: Sequence[Array], outputs: Sequence[Array], size: int, between: Pointwise | None = None
) -> None:
    """Write transforms without scaling. Working depth first keeps each part of a long line in the nearest cache.

    Args:
        code: The function that is being written.
        inputs: The lines to take from modes to points.
        outputs: The lines to take from points to modes.
        size: The points in a line.
        between: Maps the inputs' values at a point to the outputs'. It is needed where there are both.
    """
    radix = radices(size)[0]
    stride = size // radix
    if stride == 1:
        _innermost(inputs, outputs, radix, between)
        return
    for line in inputs:
        _pass(code, line, radix, stride, +1)
    for offset in code.loop(0, 2 * size, 2 * stride):
        transform(code, [line + offset for line in inputs], [line + offset for line in outputs], stride, between)
    for line in outputs:
        _pass(code, line, radix, stride, -1)


def _innermost(inputs: Sequence[Array], outputs: Sequence[Array], radix: int, between: Pointwise | None) -> None:
    """The inverse's last pass and the forward transform's first, with the points in registers between them."""
    lines = [dft([line.read(i) for i in range(radix)], +1) for line in inputs]
    if between:
        by_point = [between(list(point)) for point in zip(*lines)]
        lines = [list(values) for values in zip(*by_point)]
    elif outputs:
        lines = [[line.read(i) for i in range(radix)] for line in outputs]
    for line, values in zip(outputs or inputs, lines):
        for i, value in enumerate(dft(values, -1) if outputs else values):
            line.write(i, value)


def _pass(code: Function, line: Array, radix: int, stride: int, sign: int) -> None:
    """Butterflies followed by twiddle factors for the inverse (sign +1), and the reverse going forward."""
    roots = [root(j * q, radix * stride) for j in range(stride) for q in range(1, radix)]
    table = code.constants([part for turn in roots for part in (turn.real, turn.imag)])

    def twiddled(value: Complex, j: Value, q: int) -> Complex:
        index = j * (2 * radix - 2) + (2 * q - 2)
        return value * Complex(table.broadcast(index), table.broadcast(index + 1) * sign) if q else value

    for j in code.loop(0, stride):
        start = line + 2 * j
        values = [start.read(q * stride) if sign > 0 else twiddled(start.read(q * stride), j, q) for q in range(radix)]
        for q, value in enumerate(dft(values, sign)):
            start.write(q * stride, twiddled(value, j, q) if sign > 0 else value)


def dft(values: list[Complex], sign: int) -> list[Complex]:
    """Σ_j values[j] exp(sign 2πi jk/n), unrolled by Cooley–Tukey."""
    n = len(values)
    if n == 2:
        return [values[0] + values[1], values[0] - values[1]]
    if n in (3, 5):
        return _odd_dft(values, sign)
    outer = next(factor for factor in (4, 2, 3) if n % factor == 0 and factor < n)
    inner = n // outer
    parts = [dft(values[j::outer], sign) for j in range(outer)]
    sums = [dft([part[k] * root(sign * j * k, n) for j, part in enumerate(parts)], sign) for k in range(inner)]
    return [sums[k % inner][k // inner] for k in range(n)]


def _odd_dft(values: list[Complex], sign: int) -> list[Complex]:
    """`dft` of an odd length, from the even and odd parts, which halves the multiplications."""
    n = len(values)
    halves = range(1, n // 2 + 1)
    even = [values[j] + values[-j] for j in halves]
    odd = [values[j] - values[-j] for j in halves]
    result = [reduce(operator.add, even, values[0])] * n
    for k in halves:
        roots = [root(sign * j * k, n) for j in halves]
        cosines = reduce(operator.add, (value * turn.real for value, turn in zip(even, roots)), values[0])
        sines = reduce(operator.add, (value * turn.imag for value, turn in zip(odd, roots))) * 1j
        result[k] = cosines + sines
        result[-k] = cosines - sines
    return result


def root(power: int, n: int) -> complex:
    """exp(2πi · power / n)."""
    return cmath.exp(2j * math.pi * (power % n) / n)

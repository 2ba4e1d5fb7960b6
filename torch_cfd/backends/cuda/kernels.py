"""Triton kernels for all of a step but its transforms. Each thread takes one mode, or one point.

Arrays hold complex numbers as pairs of reals, and a kernel holds one as the tuple (real part, imaginary part).
The constant arguments are nested tuples from `plan`, over which the compiler unrolls every loop.
"""

# Triton compiles a subset of Python, in which a tuple grows by `+` and a constant is indexed and not iterated.
# ruff: noqa: RUF005

from typing import Any

import triton
import triton.language as tl

from torch_cfd.stepping import tableau

BLOCK = tl.constexpr(128)
"""The threads of a program."""
ONE = tl.constexpr(tableau.ONE)
SIZES = ("blocks", "modes", "points", "state_size", "weight_size", "weight_stride", "forcing_stride")
"""Arguments whose values cause no new compilation."""


def constant(plan: Any) -> Any:
    """A `plan` as a kernel's argument, with every number in it known to the compiler."""
    if not isinstance(plan, tuple):
        return tl.constexpr(plan)
    items = [constant(item) for item in plan]
    return plan._make(items) if hasattr(plan, "_make") else tuple(items)


@triton.jit(do_not_specialize=SIZES)
def multiply(
    factors: tl.tensor,
    products: tl.tensor,
    coefficients: tl.tensor,
    blocks: tl.tensor,
    points: tl.tensor,
    TERM: tl.tuple,
) -> None:
    """From the paired `factors` at each point to the paired `products`."""
    sample, point, inside = _position(blocks, points)
    values: tl.tuple = ()
    for pair in tl.static_range(len(TERM.gather)):
        values = values + _load(factors, (sample * len(TERM.gather) + pair) * points + point, inside)
    for pair in tl.static_range(len(TERM.monomials)):
        first = _polynomial(values, coefficients, TERM.monomials[pair][0], TERM.tiny)
        second = _polynomial(values, coefficients, TERM.monomials[pair][1], TERM.tiny)
        _store(products, (sample * len(TERM.monomials) + pair) * points + point, first, second, inside)


@triton.jit(do_not_specialize=SIZES)
def combine(
    given: tl.tensor,
    forcing: tl.tensor,
    weights: tl.tensor,
    columns: tl.tensor,
    result: tl.tensor,
    base: tl.tensor,
    factors: tl.tensor,
    symbols: tl.tensor,
    places: tl.tensor,
    blocks: tl.tensor,
    modes: tl.tensor,
    points: tl.tensor,
    state_size: tl.tensor,
    weight_size: tl.tensor,
    weight_stride: tl.tensor,
    forcing_stride: tl.tensor,
    TERM: tl.tuple,
    ROW: tl.tuple,
    FORCED_FIELDS: tl.constexpr,
) -> None:
    """Find the newest of the `columns` (u, N₀, N₁, …), and from them a row of the table.

    For the first row the state is `given`, and for the others the spectra of the products. The row goes to any
    `result`, and to the `factors` if a stage follows. The strides lie between samples, and are 0 for a shared array.
    """
    sample, mode, inside = _position(blocks, modes)
    if ROW.column == 0:
        sources = _read_state(given, places, sample, mode, inside, modes, TERM)
    else:
        sources = _read_products(given, places, sample, mode, inside, modes, points, TERM)
    newest: tl.tuple = ()
    for field in tl.static_range(TERM.fields):
        if ROW.column == 0:
            real, imaginary = sources[field]
        else:
            real, imaginary = _linked(sources, symbols, mode, inside, modes, TERM.scatter[field])
        if field < FORCED_FIELDS:
            source_real, source_imaginary = _load(forcing, sample * forcing_stride + field * modes + mode, inside)
            real = real + source_real
            imaginary = imaginary + source_imaginary
        newest = newest + ((real, imaginary),)

    own = sample * TERM.fields * modes + mode
    own_weight = sample * weight_stride + mode
    fields: tl.tuple = ()
    for field in tl.static_range(TERM.fields):
        row = _row(newest, columns, own, weights, own_weight, inside, modes, state_size, weight_size, ROW, field)
        fields = fields + (row,)

    for field in tl.static_range(TERM.fields):
        if result is not None:
            _store(result, own + field * modes, fields[field][0], fields[field][1], inside)
        if factors is not None:
            place = ROW.column * state_size.to(tl.int64) + own + field * modes
            _store(columns, place, newest[field][0], newest[field][1], inside)
    if factors is not None:
        _write_factors(fields, base, factors, symbols, places, sample, mode, inside, modes, points, TERM)


@triton.jit
def _row(
    newest: tl.tuple,
    columns: tl.tensor,
    own: tl.tensor,
    weights: tl.tensor,
    own_weight: tl.tensor,
    inside: tl.tensor,
    modes: tl.tensor,
    state_size: tl.tensor,
    weight_size: tl.tensor,
    ROW: tl.tuple,
    FIELD: tl.constexpr,
) -> tl.tuple:
    """One field of a row of the table. The `newest` column is not yet among the `columns`."""
    real = tl.zeros_like(newest[0][0])
    imaginary = tl.zeros_like(real)
    for index in tl.static_range(len(ROW.summands[FIELD])):
        if ROW.summands[FIELD][index].column == ROW.column:
            value = newest[ROW.summands[FIELD][index].field]
        else:
            column = ROW.summands[FIELD][index].column * state_size.to(tl.int64)
            value = _load(columns, column + own + ROW.summands[FIELD][index].field * modes, inside)
        if ROW.summands[FIELD][index].weight != ONE:
            place = ROW.summands[FIELD][index].weight * weight_size.to(tl.int64) + own_weight
            place = place + ROW.summands[FIELD][index].entry * modes
            if ROW.is_complex:
                value = _times(value, _load(weights, place, inside))
            else:
                weight = tl.load(weights + place, inside, 0)
                value = (weight * value[0], weight * value[1])
        real = real + value[0]
        imaginary = imaginary + value[1]
    return real, imaginary


@triton.jit
def _write_factors(
    fields: tl.tuple,
    base: tl.tensor,
    factors: tl.tensor,
    symbols: tl.tensor,
    places: tl.tensor,
    sample: tl.tensor,
    mode: tl.tensor,
    inside: tl.tensor,
    modes: tl.tensor,
    points: tl.tensor,
    TERM: tl.tuple,
) -> None:
    """Each pair (a, b) gives a + ib at the mode's place, and conj(a) + i conj(b) at that of the opposite mode."""
    if base is not None:
        for field in tl.static_range(TERM.fields):
            fields = fields + (_load(base, (sample * TERM.fields + field) * modes + mode, inside),)
    place = tl.load(places + mode, inside, 0)
    opposite = tl.load(places + modes + mode, inside, 0)
    stands_for_two = tl.load(places + 2 * modes + mode, inside, 0) < 0
    for pair in tl.static_range(len(TERM.gather)):
        a_real, a_imaginary = _linked(fields, symbols, mode, inside, modes, TERM.gather[pair][0])
        b_real, b_imaginary = _linked(fields, symbols, mode, inside, modes, TERM.gather[pair][1])
        line = (sample * len(TERM.gather) + pair) * points
        _store(factors, line + place, a_real - b_imaginary, a_imaginary + b_real, inside)
        _store(factors, line + opposite, a_real + b_imaginary, b_real - a_imaginary, stands_for_two)


@triton.jit
def _read_state(
    state: tl.tensor,
    places: tl.tensor,
    sample: tl.tensor,
    mode: tl.tensor,
    inside: tl.tensor,
    modes: tl.tensor,
    TERM: tl.tuple,
) -> tl.tuple:
    """The nearest spectra of real fields. Any other part would leak into a factor's partner."""
    twin = tl.load(places + 2 * modes + mode, inside, -1)
    has_twin = twin >= 0
    fields: tl.tuple = ()
    for field in tl.static_range(TERM.fields):
        line = (sample * TERM.fields + field) * modes
        real, imaginary = _load(state, line + mode, inside)
        twin_real, twin_imaginary = _load(state, line + twin, has_twin)
        real = tl.where(has_twin, (real + twin_real) * 0.5, real)
        imaginary = tl.where(has_twin, (imaginary - twin_imaginary) * 0.5, imaginary)
        fields = fields + ((real, imaginary),)
    return fields


@triton.jit
def _read_products(
    products: tl.tensor,
    places: tl.tensor,
    sample: tl.tensor,
    mode: tl.tensor,
    inside: tl.tensor,
    modes: tl.tensor,
    points: tl.tensor,
    TERM: tl.tuple,
) -> tl.tuple:
    """Twice the spectra of a and of b, from that of each a + ib."""
    place = tl.load(places + mode, inside, 0)
    opposite = tl.load(places + modes + mode, inside, 0)
    spectra: tl.tuple = ()
    for pair in tl.static_range(len(TERM.monomials)):
        line = (sample * len(TERM.monomials) + pair) * points
        real, imaginary = _load(products, line + place, inside)
        other_real, other_imaginary = _load(products, line + opposite, inside)
        first = (real + other_real, imaginary - other_imaginary)
        second = (imaginary + other_imaginary, other_real - real)
        spectra = spectra + (first, second)
    return spectra


@triton.jit
def _linked(
    sources: tl.tuple, symbols: tl.tensor, mode: tl.tensor, inside: tl.tensor, modes: tl.tensor, LINKS: tl.tuple
) -> tl.tuple:
    """The sum of unit × symbol × source over the `LINKS`."""
    real = tl.zeros_like(sources[0][0])
    imaginary = tl.zeros_like(real)
    for index in tl.static_range(len(LINKS)):
        symbol = LINKS[index].sign * tl.load(symbols + LINKS[index].symbol * modes.to(tl.int64) + mode, inside, 0)
        source = sources[LINKS[index].source]
        if LINKS[index].is_imaginary:
            source = (-source[1], source[0])
        real = real + symbol * source[0]
        imaginary = imaginary + symbol * source[1]
    return real, imaginary


@triton.jit
def _polynomial(values: tl.tuple, coefficients: tl.tensor, MONOMIALS: tl.tuple, TINY: tl.constexpr) -> tl.tensor:
    total = tl.zeros_like(values[0])
    for index in tl.static_range(len(MONOMIALS)):
        product = tl.zeros_like(total) + tl.load(coefficients + MONOMIALS[index].coefficient)
        if MONOMIALS[index].power != 0:
            norm = _norm(values, MONOMIALS[index].magnitude, TINY)
            for _ in tl.static_range(MONOMIALS[index].power):
                product = product * norm
            for _ in tl.static_range(-MONOMIALS[index].power):
                product = product / norm
        for place in tl.static_range(len(MONOMIALS[index].factors)):
            product = product * values[MONOMIALS[index].factors[place]]
        total = total + product
    return total


@triton.jit
def _norm(values: tl.tuple, COMPONENTS: tl.tuple, TINY: tl.constexpr) -> tl.tensor:
    squares = tl.zeros_like(values[0])
    for index in tl.static_range(len(COMPONENTS)):
        squares = squares + values[COMPONENTS[index]] * values[COMPONENTS[index]]
    floor = tl.full(squares.shape, TINY, squares.dtype)
    return tl.sqrt(tl.where(squares < floor, floor, squares))


@triton.jit
def _position(blocks: tl.tensor, count: tl.tensor) -> tl.tuple:
    """This program's sample, its threads' items, and which of those exist. A sample has `count` items."""
    program = tl.program_id(0)
    item = (program % blocks) * BLOCK + tl.arange(0, BLOCK)
    return (program // blocks).to(tl.int64), item, item < count


@triton.jit
def _times(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    return left[0] * right[0] - left[1] * right[1], left[0] * right[1] + left[1] * right[0]


@triton.jit
def _load(array: tl.tensor, place: tl.tensor, mask: tl.tensor) -> tl.tuple:
    real, imaginary = tl.split(tl.load(array + (2 * place[:, None] + tl.arange(0, 2)[None, :]), mask[:, None], 0))
    return real, imaginary


@triton.jit
def _store(array: tl.tensor, place: tl.tensor, real: tl.tensor, imaginary: tl.tensor, mask: tl.tensor) -> None:
    tl.store(array + (2 * place[:, None] + tl.arange(0, 2)[None, :]), tl.join(real, imaginary), mask[:, None])


@triton.jit
def probe(flag: tl.tensor) -> None:
    """Set `flag`, to show that Triton can build and launch a kernel here."""
    tl.store(flag, 1)

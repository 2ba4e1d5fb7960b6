"""Kernel code for the column phase: all that acts mode by mode, and the transforms along the first axis."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cache, partial

from torch_cfd.backends.cpu import products
from torch_cfd.backends.cpu.place import Place
from torch_cfd.backends.cpu.simd import Array, Complex, Function, Module, Value
from torch_cfd.backends.cpu.spec import KernelSpec
from torch_cfd.backends.cpu.tiles import read_interleaved
from torch_cfd.equations.wiring import Link
from torch_cfd.stepping.tableau import ONE, summands


def row_function(module: Module, spec: KernelSpec, row: int, transforms: products.Transforms | None) -> Function:
    """A function of (context, column, step) for one row of the stepper's table.

    Every row but the first closes a stage: it turns the products into that stage's N. Every row but the last opens
    one: it turns its combination into factors.

    Args:
        module: Where it is written.
        spec: The kernel that it belongs to.
        row: Which row.
        transforms: Those of the first axis, or None in one dimension.
    """
    layout = spec.layout
    with Function(module, f"row{row}", 3) as code:
        context, column, step = code.parameters
        writer = _RowWriter(Place(code, spec, context), row, column, step)
        if writer.closes and transforms:
            for line in writer.product_lines:
                code.call(transforms.forward, line.address())
        for item in code.loop(0, layout.lead):
            writer.write_item(item, padded=products.position(layout, 0, item) if transforms else item)
        if writer.opens and transforms:
            for line in writer.factor_lines:
                products.zero_gap(code, layout, 0, line)
                code.call(transforms.inverse, line.address())
    return code


class _RowWriter:
    """Writes a row's work on one item. `at` is the item's index in a packed field, and `padded` that in a line."""

    def __init__(self, place: Place, row: int, column: Value, step: Value) -> None:
        spec = place.spec
        self.place = place
        self.column = column
        self.code = place.code
        self.spec = spec
        self.row = row
        self.closes = row > 0
        self.opens = row < spec.stages
        self.summands = summands(spec.pattern[row])
        lines = [place.mixed(column) + channel * spec.layout.line(0) for channel in range(spec.channels)]
        self.factor_lines = lines[: spec.wiring.factors]
        self.product_lines = lines[: spec.wiring.products]
        self.slots = [place.array("slots", step, slot) for slot in range(row + 1)]
        self.weights = {index: place.array("weights", 0, index) for index, _ in self.summands if index != ONE}
        self.symbols = self.code.vectors(place["symbols"])
        self.forcing = place.array("forcing", step, row - 1)
        self.record = place.array("record", step, row)
        self.base = place.array("base", step, row)
        self.result = place.array("slots", step + 1, 0)
        self.partner = place.array("partner", step, row - 1)
        self.sums = place.array("sums", 0, 0)
        self.recording = place["record"] > 0
        self.keeps_last_slot = place["slots_step"] > 0
        self.blend = self._blend(step * spec.stages + (row - 1)) if self.closes and spec.blend_terms else []

    def _blend(self, stage: Value) -> list[tuple[Array, Value]]:
        """The spectra that force this `stage` of the run, each with its share."""
        terms = self.spec.blend_terms
        first = self.code.integers(self.place["first_items"])[stage]
        shares = self.code.vectors(self.place["shares"])
        return [
            (self.place.array("spectra", first + term, 0), shares.broadcast(stage * terms + term))
            for term in range(terms)
        ]

    def write_item(self, item: Value, padded: Value) -> None:
        wiring = self.spec.wiring
        at = self.column * self.spec.layout.lead + item
        spectra = [line.read(padded) for line in self.product_lines] if self.closes else []
        if self.closes and self.spec.sensitive:
            self._add_sensitivities(spectra, at)
        columns_of = cache(partial(self._columns, spectra, item, at))
        state = [self._combination(columns_of, at, field) for field in range(wiring.fields)]
        if not self.opens:
            self._write_state(self.result, at, state)
            return
        with self.code.when(self.recording):
            self._write_state(self.record, at, state)
        if self.spec.has_base:
            state += [self.base.read(self._index(at, field)) for field in range(wiring.fields)]
        factors = [self._linked(wiring.gather, factor, state, at) for factor in range(wiring.factors)]
        for line, factor in zip(self.factor_lines, factors):
            line.write(padded, factor)

    def _add_sensitivities(self, spectra: list[Complex], at: Value) -> None:
        for link in self.spec.wiring.scatter:
            term = spectra[link.source] * link.unit
            partner = self.partner.read(self._index(at, link.target))
            index = self._index(at, link.symbol)
            self.sums[index] = self.sums[index] + (term.re * partner.re + term.im * partner.im)

    def _columns(self, spectra: list[Complex], item: Value, at: Value, field: int) -> list[Complex]:
        """One field's (u, N₀, N₁, …). The newest N comes from the products' `spectra`, and goes into its slot."""
        index = self._index(at, field)
        columns = [slot.read(index) for slot in self.slots[: max(self.row, 1)]]
        if not self.closes:
            return columns
        term = self._linked(self.spec.wiring.scatter, field, spectra, at) * self.spec.layout.product_scale
        if field < self.spec.forced_fields:
            term = term + self.forcing.read(index)
        lanes = self.spec.layout.lanes
        for source, share in self.blend if field < self.spec.blended_fields else []:
            # The lanes beyond a row's end read the next row, and meet weights that are zero.
            numbers = self.place.outside(source, field, self.column, item)
            term = term + read_interleaved(numbers, lanes, lanes) * share
        with nullcontext() if self.opens else self.code.when(self.keeps_last_slot):
            self.slots[self.row].write(index, term)
        return [*columns, term]

    def _combination(self, columns_of: Callable[[int], list[Complex]], at: Value, field: int) -> Complex:
        """The row's value for one field."""
        terms = []
        for weight, column in self.summands:
            if weight == ONE:
                terms.append(columns_of(field)[column])
                continue
            for entry, source in self._entries(field):
                value = columns_of(source)[column]
                array = self.weights[weight]
                index = self._index(at, entry)
                terms.append(value * (array.read(index) if self.spec.complex_weights else array[index]))
        return self.code.sum(terms)

    def _entries(self, field: int) -> list[tuple[int, int]]:
        """The entries of a weight that feed `field`, each with the field that it multiplies.

        A tangent's fields follow the state's, and use the same weights.
        """
        entries = self.spec.weight_entries
        if not self.spec.coupled:
            return [(field % entries, field)]
        size = math.isqrt(entries)
        matrix_row = field % size
        first_field = field - matrix_row
        return [(matrix_row * size + other, first_field + other) for other in range(size)]

    def _linked(self, links: Iterable[Link], target: int, sources: list[Complex], at: Value) -> Complex:
        own = [link for link in links if link.target == target]
        terms = [sources[link.source] * link.unit * self.symbols[self._index(at, link.symbol)] for link in own]
        return self.code.sum(terms)

    def _write_state(self, array: Array, at: Value, state: list[Complex]) -> None:
        for field, value in enumerate(state):
            array.write(self._index(at, field), value)

    def _index(self, at: Value, field: int) -> Value:
        return at + field * self.spec.layout.vectors

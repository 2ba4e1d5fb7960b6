"""Kernel code for a run of time steps.

A stage alternates between two phases. Column by column, it finishes the last stage's nonlinear term,
combines the stepper's row, and starts the next term. Slab by slab, it forms the products. Threads take
whole samples, or else share each phase of one sample.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext

from torch_cfd.backends.cpu import products
from torch_cfd.backends.cpu.simd import Array, Complex, Function, Index, Module, Value
from torch_cfd.backends.cpu.spec import ARGUMENTS, KernelSpec
from torch_cfd.equations.quadratic import Link
from torch_cfd.stepping.steppers import ONE, summands


class _Place:
    """A function's view of the kernel's arguments, and of the worker, sample and step that it serves."""

    def __init__(self, code: Function, spec: KernelSpec, context: Value) -> None:
        self.code, self.spec, self.context = code, spec, context
        values = code.integers(context)
        self.arguments, self.worker, self.sample, self.step = code.integers(values[0]), values[1], values[2], values[3]

    def __getitem__(self, name: str) -> Value:
        return self.arguments[ARGUMENTS.index(name)]

    def array(self, name: str, step: Index, stage: int) -> Array:
        address = self[name] + self.sample * self[f"{name}_sample"] + step * self[f"{name}_step"]
        if name == "slots":
            address += self.worker * self["slots_worker"]
        return self.code.vectors(address + stage * self[f"{name}_stage"])

    def mixed(self, column: Index) -> Array:
        layout = self.spec.layout
        size = products.channels(self.spec.wiring) * layout.line(0)
        return self.code.vectors(self["mixed"]) + (self.worker * layout.columns + column) * size

    def share(self, count: int) -> Iterator[tuple[Value, Value]]:
        """Loop over the parts that this call was given, and over each part's share of `count` items."""
        for part in self.code.loop(*self.code.parameters[:2]):
            for item in self.code.loop(part * count // self["parts"], (part + 1) * count // self["parts"]):
                yield part, item


def build(spec: KernelSpec) -> Module:
    """A module whose `main` takes the address of the `ARGUMENTS`."""
    module, layout = Module(spec.layout.itemsize), spec.layout
    transforms = products.line_transforms(module, layout, 0) if len(layout.max_modes) > 1 else None
    slab = products.slab_function(module, layout, spec.wiring)
    rows = [_row_function(module, spec, row, transforms) for row in range(spec.stages + 1)]

    def column_phase(row: int) -> Function:
        with Function(module, f"columns{row}", 3) as code:
            place = _Place(code, spec, code.parameters[2])
            following = place.step + 1
            for _, column in place.share(layout.columns):
                if row == 0:
                    _copy_column(place, column, "initial", place.sample, place.array("slots", 0, 0))
                code.call(rows[row], place.context, column, place.step)
                if row == spec.stages:
                    with code.when(following % place["every"] < 1):
                        frame = (place.sample * place["steps"] + place.step) // place["every"]
                        _copy_column(place, column, "frames", frame, place.array("slots", following, 0))
                    with code.when(following < place["steps"]):
                        code.call(rows[0], place.context, column, following)
        return code

    start, *finishes = map(column_phase, range(spec.stages + 1))
    with Function(module, "slabs", 3) as slabs:
        place = _Place(slabs, spec, slabs.parameters[2])
        for part, index in place.share(products.slab_count(layout)):
            scratch = slabs.vectors(place["scratch"]) + (place.worker + part) * products.scratch_vectors(
                layout, spec.wiring
            )
            slabs.call(slab, place.mixed(0).address(), scratch.address(), index)

    with Function(module, "workers", 3) as code:
        first, last, address = code.parameters
        argument, context = _reader(code, address), code.local_integers(4)
        context[0] = address

        def run(phase: Function) -> None:
            code.call(argument("parallel_for"), 0, argument("parts"), 1, code.address_of(phase.raw), context.address())

        for worker in code.loop(first, last):
            for sample in code.loop(argument("first_sample") + worker, argument("samples"), argument("workers")):
                context[1], context[2], context[3] = worker, sample, 0
                run(start)
                for step in code.loop(0, argument("steps")):
                    context[3] = step
                    for finish in finishes:
                        run(slabs)
                        run(finish)

    with Function(module, "main", 1) as main:
        argument = _reader(main, main.parameters[0])
        main.call(argument("parallel_for"), 0, argument("workers"), 1, main.address_of(code.raw), main.parameters[0])
    return module


def _reader(code: Function, address: Value) -> Callable[[str], Value]:
    return lambda name: code.integers(address)[ARGUMENTS.index(name)]


def _row_function(module: Module, spec: KernelSpec, row: int, transforms: tuple[Function, Function] | None) -> Function:
    """(context, column, step): the column phase around one row of the stepper's table."""
    layout, wiring, size = spec.layout, spec.wiring, spec.layout.vectors
    closes, opens = row > 0, row < spec.stages
    with Function(module, f"row{row}", 3) as code:
        context, column, step = code.parameters
        place = _Place(code, spec, context)
        lines = [place.mixed(column) + channel * layout.line(0) for channel in range(products.channels(wiring))]
        slots = [place.array("slots", step, slot) for slot in range(row + 1)]
        weights = {index: place.array("weights", 0, index) for index, _ in summands(spec.pattern[row]) if index != ONE}
        symbols, forcing = code.vectors(place["symbols"]), place.array("forcing", step, row - 1)
        record, base = place.array("record", step, row), place.array("base", step, row)
        result, recording = place.array("slots", step + 1, 0), place["record"] > 0
        keeps_last = place["slots_step"] > 0
        scale = products.product_scale(layout)

        def linked(links: Iterable[Link], target: int, sources: list[Complex], at: Value) -> list[Complex]:
            return [sources[k.source] * k.unit * symbols[at + k.symbol * size] for k in links if k.target == target]

        def weighted(value: Complex, weight: int, field: int, at: Value) -> Complex:
            if weight == ONE:
                return value
            index = at + field % spec.weight_fields * size
            return value * (weights[weight].read(index) if spec.complex_weights else weights[weight][index])

        if closes and transforms:
            for line in lines[: wiring.products]:
                code.call(transforms[1], line.address())
        for mode in code.loop(0, layout.modes[0]):
            at, padded = column * layout.modes[0] + mode, products.position(layout, 0, mode)
            spectra = [line.read(padded) for line in lines[: wiring.products]] if closes else []
            state = []
            for field in range(wiring.fields):
                index = at + field * size
                terms = [slot.read(index) for slot in slots[: max(row, 1)]]
                if closes:
                    term = code.sum(linked(wiring.scatter, field, spectra, at)) * scale
                    terms.append(term + forcing.read(index) if field < spec.forced_fields else term)
                    with nullcontext() if opens else code.when(keeps_last):
                        slots[row].write(index, terms[row])
                state.append(code.sum([weighted(terms[j], w, field, at) for w, j in summands(spec.pattern[row])]))
            if not opens:
                for field, value in enumerate(state):
                    result.write(at + field * size, value)
                continue
            with code.when(recording):
                for field, value in enumerate(state):
                    record.write(at + field * size, value)
            if spec.has_base:
                state += [base.read(at + field * size) for field in range(wiring.fields)]
            factors = [code.sum(linked(wiring.gather, factor, state, at)) for factor in range(wiring.factors)]
            for line, factor in zip(lines, factors):
                line.write(padded, factor)
        if opens and transforms:
            for line in lines[: wiring.factors]:
                products.zero_gap(code, layout, 0, line)
                code.call(transforms[0], line.address())
    return code


def _copy_column(place: _Place, column: Value, name: str, entry: Value, packed: Array) -> None:
    """Move one column from the caller's `initial`, or to its `frames`, which are in torch's complex layout."""
    code, layout, fields = place.code, place.spec.layout, place.spec.wiring.fields
    last, lanes, row_size = layout.modes[-1], layout.lanes, math.prod(layout.modes[1:])
    start = column % layout.blocks * lanes
    width = (start + lanes < last).choose(lanes, -start + last)
    outside = code.vectors(place[name]).scalars() + 2 * (column // layout.blocks * last + start)
    for field in code.loop(0, fields):
        for mode in code.loop(0, layout.modes[0]):
            row = outside + 2 * row_size * ((entry * fields + field) * layout.modes[0] + mode)
            item = packed + 2 * ((field * layout.columns + column) * layout.modes[0] + mode)
            if name == "initial":
                item.write(0, None)
            for lane in code.loop(0, width):
                inside = item.scalars() + lane
                if name == "initial":
                    inside[0], inside[lanes] = row[2 * lane], row[2 * lane + 1]
                else:
                    row.write(lane, Complex(inside[0], inside[lanes]))

"""Kernel code for a run of time steps.

A stage alternates between two phases. Column by column, it finishes the last stage's nonlinear term,
combines the stepper's row, and starts the next term. Slab by slab, it forms the products. Threads take
whole samples, or else share each phase of one sample.

Every function that torch's thread pool calls takes (first, last, address).
"""

from collections.abc import Iterator

from torch_cfd.backends.cpu import products
from torch_cfd.backends.cpu.columns import row_function
from torch_cfd.backends.cpu.place import CONTEXT, Place, argument
from torch_cfd.backends.cpu.simd import Array, Function, Module, Value
from torch_cfd.backends.cpu.spec import KernelSpec
from torch_cfd.backends.cpu.tiles import read_interleaved, write_interleaved


def build(spec: KernelSpec) -> Module:
    """The kernel for `spec`: a module whose `main` takes the address of the `ARGUMENTS`."""
    module = Module(spec.layout.itemsize, spec.layout.lanes)
    transforms = products.line_transforms(module, spec.layout, 0) if spec.layout.ndim > 1 else None
    rows = [row_function(module, spec, row, transforms) for row in range(spec.stages + 1)]
    column_phases = [_column_phase(module, spec, rows, row) for row in range(spec.stages + 1)]
    slab_phase = _slab_phase(module, spec) if spec.channels else None
    feedback = _feedback(module, spec) if spec.feedback else None
    workers = _workers(module, column_phases, slab_phase, feedback)
    with Function(module, "main", 1) as main:
        (address,) = main.parameters
        _in_parallel(main, address, "workers", workers, address)
    return module


def _in_parallel(code: Function, arguments: Value, count: str, task: Function, address: Value) -> None:
    """Have torch's threads call `task` with `address`, for as many items as the argument `count` says."""
    code.in_parallel(argument(code, arguments, "parallel_for"), argument(code, arguments, count), task, address)


def _workers(
    module: Module, column_phases: list[Function], slab_phase: Function | None, feedback: Function | None
) -> Function:
    """Each worker takes its samples through all steps, phase after phase."""
    with Function(module, "workers", 3) as code:
        first, last, arguments = code.parameters
        context = code.local_integers(len(CONTEXT))

        def announce(**values: Value | int) -> None:
            for name, value in values.items():
                context[CONTEXT.index(name)] = value

        def read(name: str) -> Value:
            return argument(code, arguments, name)

        def run(phase: Function) -> None:
            _in_parallel(code, arguments, "parts", phase, context.address())

        for worker in code.loop(first, last):
            for sample in code.loop(read("first_sample") + worker, read("samples"), read("workers")):
                announce(arguments=arguments, worker=worker, sample=sample, step=0)
                run(column_phases[0])
                for step in code.loop(0, read("steps")):
                    announce(step=step)
                    for column_phase in column_phases[1:]:
                        if feedback is not None:
                            code.call(feedback, context.address())
                        if slab_phase is not None:
                            run(slab_phase)
                        run(column_phase)
    return code


def _slab_phase(module: Module, spec: KernelSpec) -> Function:
    slab = products.slab_function(module, spec)
    with Function(module, "slabs", 3) as code:
        place = Place(code, spec, code.parameters[2])
        for part, index in place.share(spec.layout.slabs):
            code.call(slab, place.mixed(0).address(), place.scratch(part).address(), index)
    return code


def _column_phase(module: Module, spec: KernelSpec, rows: list[Function], row: int) -> Function:
    """One row of the table. The first also loads the state; the last stores a frame and opens the next step."""
    with Function(module, f"columns{row}", 3) as code:
        place = Place(code, spec, code.parameters[2])
        following = place.step + 1
        for _, column in place.share(spec.layout.columns):
            if row == 0:
                _load_initial(place, column)
            code.call(rows[row], place.context, column, place.step)
            if row == spec.stages:
                with code.when(following % place["every"] < 1):
                    _store_frame(place, column)
                with code.when(following < place["steps"]):
                    code.call(rows[0], place.context, column, following)
    return code


def _load_initial(place: Place, column: Value) -> None:
    lanes = place.spec.layout.lanes
    for outside, item, width in _items(place, column, "initial", place.sample, place.array("slots", 0, 0)):
        item.write(0, read_interleaved(outside, width, lanes))


def _store_frame(place: Place, column: Value) -> None:
    lanes = place.spec.layout.lanes
    frame = (place.sample * place["steps"] + place.step) // place["every"]
    for outside, item, width in _items(place, column, "frames", frame, place.array("slots", place.step + 1, 0)):
        write_interleaved(outside, width, lanes, item.read())


def _items(place: Place, column: Value, name: str, entry: Value, packed: Array) -> Iterator[tuple[Array, Array, int]]:
    """Loop over a column's items in a `packed` state and in state number `entry` of the caller's array `name`.

    Yields:
        The item's modes in torch's complex layout, the packed item, and how many of its lanes are in use. The loop's
        body is written twice: for the whole items, and for those at the end of a row.
    """
    code = place.code
    layout = place.spec.layout
    fields = place.spec.wiring.fields
    last = layout.blocks - 1
    for field in code.loop(0, fields):
        for index in code.loop(0, layout.lead):
            outside = place.outside(code.vectors(place[name]), entry * fields + field, column, index)
            item = packed + 2 * ((field * layout.columns + column) * layout.lead + index)
            block = index if layout.ndim == 1 else column % layout.blocks
            with code.when(block < last):
                yield outside, item, layout.lanes
            with code.when(block > last - 1):
                yield outside, item, layout.modes[-1] - last * layout.lanes


def _feedback(module: Module, spec: KernelSpec) -> Function:
    """A function of a context that sets the forcing of the amplified modes, from the stage's recorded input."""
    with Function(module, "feedback", 1) as code:
        place = Place(code, spec, code.parameters[0])
        state, forcing, steady, rate = (
            place.array(name, 0, 0).scalars() for name in ("record", "forcing", "steady", "rates")
        )
        places = code.integers(place["amplified_places"])
        weights = code.vectors(place["amplified_weights"]).scalars()
        parts = (0, spec.layout.lanes)
        total = place.scratch(0).scalars()
        total[0] = 0.0
        for mode in code.loop(0, place["amplified"]):
            re, im = (state[places[mode] + part] for part in parts)
            total[0] = total[0] + weights[mode] * (re * re + im * im)
        gain = rate[0] / (total[0] > 0).choose(total[0], total[0].filled(1.0))
        for mode in code.loop(0, place["amplified"]):
            for index in (places[mode] + part for part in parts):
                forcing[index] = steady[index] + gain * state[index]
    return code

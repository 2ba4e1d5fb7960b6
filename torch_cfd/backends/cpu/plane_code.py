"""Kernel code that takes whole 2-D fields between values and retained modes, both in torch's layout.

Columns are transformed along x as in a time step. Rows are transformed a tile at a time, as complex lines whose
imaginary parts are zero or are dropped. The digit-reversed orders are undone where rows and points are addressed.
"""

import math
from collections.abc import Iterator

from torch_cfd.backends.cpu import fft
from torch_cfd.backends.cpu.planes import ARGUMENTS, PlaneSpec
from torch_cfd.backends.cpu.simd import Array, Complex, Function, Module, Value
from torch_cfd.backends.cpu.tiles import read_interleaved, transposed, transposed_items, write_interleaved


def build(spec: PlaneSpec) -> Module:
    """The kernel for `spec`: a module whose `main` takes the address of the `ARGUMENTS`."""
    module = Module(spec.itemsize, spec.lanes)
    with Function(module, "workers", 3) as code:
        first, last, address = code.parameters
        given = _arguments(code, address)
        for worker in code.loop(first, last):
            scratch = code.vectors(given["scratch"] + worker * spec.scratch_bytes)
            for field in code.loop(worker, given["fields"], given["workers"]):
                values = code.vectors(given["values"]).scalars() + field * math.prod(spec.shape)
                modes = code.vectors(given["modes"]).scalars() + field * (2 * math.prod(spec.modes))
                writer = _Writer(code, spec, values, modes, scratch)
                if spec.inverse:
                    writer.to_values()
                else:
                    writer.to_modes()
    with Function(module, "main", 1) as main:
        (address,) = main.parameters
        given = _arguments(main, address)
        main.in_parallel(given["parallel_for"], given["workers"], code, address)
    return module


def _arguments(code: Function, address: Value) -> dict[str, Value]:
    return {name: code.integers(address)[index] for index, name in enumerate(ARGUMENTS)}


class _Writer:
    """Writes the transform of one field, whose `values` and `modes` are arrays of single numbers."""

    def __init__(self, code: Function, spec: PlaneSpec, values: Array, modes: Array, scratch: Array) -> None:
        self.code = code
        self.spec = spec
        self.values = values
        self.modes = modes
        self.row = scratch
        self.columns = scratch + spec.row_vectors
        self.lanes = range(spec.lanes)

    def to_modes(self) -> None:
        code = self.code
        spec = self.spec
        nx, ny = spec.shape
        for tile in code.loop(0, nx, spec.lanes):
            for vectors, places in self._squares(tile):
                for place, value in zip(places, transposed([vector[0] for vector in vectors])):
                    self.row.write(place, Complex(value, code.constant(0.0)))
            fft.transform(code, [], [self.row], ny)
            for block in code.loop(0, spec.blocks):
                items = transposed_items([self.row.read(block * spec.lanes + k) for k in self.lanes])
                for x, item in enumerate(items):
                    self._column(block).write(tile + x, item)
        for block in code.loop(0, spec.blocks):
            fft.transform(code, [], [self._column(block)], nx)
            for numbers, place, width in self._retained(block):
                write_interleaved(numbers, width, spec.lanes, self._column(block).read(place) * (1 / (nx * ny)))

    def to_values(self) -> None:
        code = self.code
        spec = self.spec
        nx, ny = spec.shape
        for block in code.loop(0, spec.blocks):
            column = self._column(block)
            for numbers, place, width in self._retained(block):
                column.write(place, read_interleaved(numbers, width, spec.lanes) * 2.0)  # for its mirror image too
            for index in code.loop(spec.modes[0] // 2 + 1, nx - spec.modes[0] // 2):
                column.write(index, None)
            fft.transform(code, [column], [], nx)
        for tile in code.loop(0, nx, spec.lanes):
            for block in code.loop(0, spec.blocks):
                items = transposed_items([self._column(block).read(tile + x) for x in self.lanes])
                for k, item in enumerate(items):
                    self.row.write(block * spec.lanes + k, item)
            self.row.write(0, self.row.read(0) * 0.5)  # mode 0 is its own mirror image
            for index in code.loop(spec.blocks * spec.lanes, ny):
                self.row.write(index, None)
            fft.transform(code, [self.row], [], ny)
            for vectors, places in self._squares(tile):
                for vector, value in zip(vectors, transposed([self.row.read(place).re for place in places])):
                    vector[0] = value

    def _column(self, block: Value) -> Array:
        return self.columns + block * self.spec.column_vectors

    def _squares(self, tile: Value) -> Iterator[tuple[list[Array], list[Value]]]:
        """Loop along the rows of a `tile`. Yields a vector of each row, and the places of their points in a line."""
        code = self.code
        nx, ny = self.spec.shape
        row_at = code.integer_constants(fft.point_order(nx))
        place_of = code.integer_constants(sorted(range(ny), key=fft.point_order(ny).__getitem__))
        rows = [self.values + row_at[tile + x] * ny for x in self.lanes]
        for y in code.loop(0, ny, self.spec.lanes):
            yield [code.vectors((row + y).address()) for row in rows], [place_of[y + k] for k in self.lanes]

    def _retained(self, block: Value) -> Iterator[tuple[Array, Value, int]]:
        """Loop over the items of a `block`. Yields each one's modes, its place in a line, and the lanes in use."""
        code = self.code
        spec = self.spec
        count, row_size = spec.modes
        last = spec.blocks - 1
        for mode in code.loop(0, count):
            numbers = self.modes + 2 * (mode * row_size + block * spec.lanes)
            place = (mode < count // 2 + 1).choose(mode, mode + (spec.shape[0] - count))
            with code.when(block < last):
                yield numbers, place, spec.lanes
            with code.when(block > last - 1):
                yield numbers, place, row_size - last * spec.lanes

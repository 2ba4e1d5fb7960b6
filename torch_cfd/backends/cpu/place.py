"""How a function of the kernel finds its arguments and its share of the work."""

import math
from collections.abc import Iterator

from torch_cfd.backends.cpu.simd import Array, Function, Index, Value
from torch_cfd.backends.cpu.spec import ARGUMENTS, KernelSpec

CONTEXT = ("arguments", "worker", "sample", "step")
"""The integers that a worker shares with the threads that help it. The first is the address of the `ARGUMENTS`."""


def argument(code: Function, address: Value, name: str) -> Value:
    """Write into `code` the reading of the argument `name`, from the `ARGUMENTS` at `address`."""
    return code.integers(address)[ARGUMENTS.index(name)]


class Place:
    """A function's view of the kernel's arguments, and of the worker, sample and step that it serves.

    Args:
        code: The function that is being written.
        spec: The kernel that it belongs to.
        context: The address of a `CONTEXT`.
    """

    def __init__(self, code: Function, spec: KernelSpec, context: Value) -> None:
        self.code = code
        self.spec = spec
        self.context = context
        values = code.integers(context)
        self._arguments = values[CONTEXT.index("arguments")]
        self.worker = values[CONTEXT.index("worker")]
        self.sample = values[CONTEXT.index("sample")]
        self.step = values[CONTEXT.index("step")]

    def __getitem__(self, name: str) -> Value:
        return argument(self.code, self._arguments, name)

    def array(self, name: str, step: Index, stage: int) -> Array:
        """This sample's part of the strided array `name`, at `step` and `stage`."""
        address = self[name] + self.sample * self[f"{name}_sample"] + step * self[f"{name}_step"]
        if name == "slots":
            address += self.worker * self["slots_worker"]
        return self.code.vectors(address + stage * self[f"{name}_stage"])

    def outside(self, states: Array, field: Index, column: Value, item: Value) -> Array:
        """Where an `item` of a `column` begins in `states` (field, *modes), which have torch's complex layout."""
        layout = self.spec.layout
        if layout.ndim == 1:
            within = item * layout.lanes
        else:
            row = item * math.prod(layout.modes[1:-1]) + column // layout.blocks
            within = row * layout.modes[-1] + column % layout.blocks * layout.lanes
        return states.scalars() + 2 * (within + field * math.prod(layout.modes))

    def mixed(self, column: Index) -> Array:
        """One `column` of this worker's mixed array."""
        index = self.worker * self.spec.layout.columns + column
        return self.code.vectors(self["mixed"]) + index * self.spec.mixed_column_vectors

    def scratch(self, part: Index) -> Array:
        """The private memory of the thread that takes `part`."""
        return self.code.vectors(self["scratch"]) + (self.worker + part) * self.spec.scratch_vectors

    def share(self, count: int) -> Iterator[tuple[Value, Value]]:
        """Loop over the parts that this call was given, and over each part's share of `count` items."""
        first_part, last_part, _ = self.code.parameters
        for part in self.code.loop(first_part, last_part):
            for item in self.code.loop(part * count // self["parts"], (part + 1) * count // self["parts"]):
                yield part, item

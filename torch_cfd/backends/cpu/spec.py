"""What a kernel is compiled for, and the arguments that it takes."""

from dataclasses import dataclass
from typing import Final

from torch_cfd.backends.cpu.layout import PLANES_AT_ONCE, Layout
from torch_cfd.equations.wiring import Wiring
from torch_cfd.stepping.tableau import Pattern


@dataclass(frozen=True)
class KernelSpec:
    """All that shapes a kernel's code. Its `repr`, which holds every digit, is the key of the cache.

    Attributes:
        layout: The sizes and the precision.
        wiring: The polynomial term.
        pattern: The stepper's table.
        weight_entries: The entries of each weight: 1, one for each field, or a matrix's.
        coupled: Whether they are a matrix's.
        complex_weights: Whether they have an imaginary part.
        forced_fields: How many of the first fields have a forcing.
    """

    layout: Layout
    wiring: Wiring
    pattern: Pattern
    weight_entries: int
    coupled: bool
    complex_weights: bool
    forced_fields: int

    @property
    def stages(self) -> int:
        """The evaluations of N in one step."""
        return len(self.pattern) - 1

    @property
    def has_base(self) -> bool:
        """Whether the term reads a base state, as an adjoint does."""
        return any(link.source >= self.wiring.fields for link in self.wiring.gather)

    @property
    def channels(self) -> int:
        """Lines in each column of the mixed array. They hold the factors, and then the products."""
        return max(self.wiring.factors, self.wiring.products)

    @property
    def state_vectors(self) -> int:
        """Vectors in one packed state."""
        return 2 * self.wiring.fields * self.layout.vectors

    @property
    def mixed_column_vectors(self) -> int:
        """Vectors in one column of the mixed array."""
        return self.channels * self.layout.line(0)

    @property
    def scratch_vectors(self) -> int:
        """Vectors in one thread's private memory."""
        layout = self.layout
        planes = PLANES_AT_ONCE * layout.blocks * layout.line(1) if len(layout.modes) == 3 else 0
        return self.channels * (layout.line(-1) + planes)


STRIDED_ARRAYS: Final = ("weights", "forcing", "slots", "record", "base")
"""Packed arrays, each passed with the bytes between samples, steps and stages (0 to share one copy).

`slots` holds (u, N₀, N₁, …) of a step. `record`, if not null, receives each stage's input.
`base` holds the state that an adjoint is linearised around.
"""

ARGUMENTS: Final = (
    "parallel_for",  # the address of torch's thread pool
    "workers",  # threads that take whole samples
    "parts",  # threads that share one sample
    "first_sample",
    "samples",
    "steps",
    "every",
    "initial",  # complex (sample, field, *modes)
    "frames",  # complex (sample, steps / every, field, *modes)
    "symbols",
    "mixed",  # one per worker
    "scratch",  # one per thread
    "slots_worker",
    *(array + suffix for array in STRIDED_ARRAYS for suffix in ("", "_sample", "_step", "_stage")),
)

"""What a kernel is compiled for, and the arguments that it takes."""

from dataclasses import dataclass
from typing import Final

from torch_cfd.backends.cpu.layout import Layout
from torch_cfd.equations.quadratic import Wiring
from torch_cfd.stepping.steppers import Pattern


@dataclass(frozen=True)
class KernelSpec:
    layout: Layout
    wiring: Wiring
    pattern: Pattern
    weight_fields: int
    complex_weights: bool
    forced_fields: int

    @property
    def stages(self) -> int:
        return len(self.pattern) - 1

    @property
    def state_vectors(self) -> int:
        return 2 * self.wiring.fields * self.layout.vectors

    @property
    def has_base(self) -> bool:
        return any(link.source >= self.wiring.fields for link in self.wiring.gather)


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

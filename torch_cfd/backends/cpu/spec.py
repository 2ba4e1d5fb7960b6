"""What a kernel of time steps is compiled for, and the arguments that it takes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Final

from torch_cfd.backends.cpu.layout import PLANES_AT_ONCE, Layout
from torch_cfd.equations.wiring import Wiring
from torch_cfd.stepping.tableau import Pattern

if TYPE_CHECKING:
    from torch_cfd.backends.cpu.simd import Module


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
        forced_fields: How many of the first fields have a `forcing`.
        blended_fields: How many have a blend of `spectra`.
        blend_terms: The spectra in each such blend.
        feedback: Whether some modes are amplified at a constant power.
        sensitive: Whether it sums up the gradients of the symbols that lead from the products to the fields.
    """

    layout: Layout
    wiring: Wiring
    pattern: Pattern
    weight_entries: int
    coupled: bool
    complex_weights: bool
    forced_fields: int = 0
    blended_fields: int = 0
    blend_terms: int = 0
    feedback: bool = False
    sensitive: bool = False

    def build(self) -> "Module":
        """The kernel's code."""
        from torch_cfd.backends.cpu.kernel import build  # a run from the cache need not load the code generator

        return build(self)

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
        planes = PLANES_AT_ONCE * layout.blocks * layout.line(1) if layout.ndim == 3 else 0
        return max(1, self.channels * (layout.line(-1) + planes))


STRIDED_ARRAYS: Final = (
    "weights",
    "forcing",
    "slots",
    "record",
    "base",
    "spectra",
    "steady",
    "rates",
    "partner",
    "sums",
)
"""Arrays, each passed with the bytes between samples, steps and stages (0 to share one copy).

`slots` holds (u, N₀, N₁, …) of a step. `record`, if not null, receives each stage's input. `base` holds the state
that an adjoint is linearised around. `spectra` are those of a blend, in torch's layout, with its items in place of
steps. A feedback of the power `rates` writes its sum with `steady` into `forcing`. A sensitive kernel adds to `sums`,
which is packed like the symbols, the product of each link's term with the `partner` of that stage's N.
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
    "first_items",  # of the blend, (step, stage)
    "shares",  # of the blend, (step, stage, term)
    "amplified",  # how many modes the feedback has
    "amplified_places",  # where their real parts lie in a packed state
    "amplified_weights",  # their weights in the energy
    *(array + suffix for array in STRIDED_ARRAYS for suffix in ("", "_sample", "_step", "_stage")),
)

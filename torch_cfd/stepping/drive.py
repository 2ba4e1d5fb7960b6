"""What a backend adds to the polynomial term through a block of steps."""

from dataclasses import dataclass, field

from torch import Tensor

from torch_cfd.forcings.forms import Blend, Feedback


@dataclass(eq=False)
class Drive:
    """The sum of up to three parts. Each has one row for each sample, or one that all share.

    Attributes:
        table: (row, step, stage, field, *modes), with one step and stage if it is steady.
        blend: With spectra (row, item, field, *modes), for the times (step, stage).
        feedback: With rates (row,).
        packed: The CPU kernel's copies of the table, by the lanes in a vector.
    """

    table: Tensor | None = None
    blend: Blend | None = None
    feedback: Feedback | None = None
    packed: dict[int, Tensor] = field(default_factory=dict, repr=False)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """Those through which derivatives may pass."""
        spectra = None if self.blend is None else self.blend.spectra
        return self.table, spectra, None if self.feedback is None else self.feedback.rates

    def whole_table(self) -> Tensor | None:
        """The table with the blend added to it."""
        if self.blend is None:
            return self.table
        values = self.blend.values(ndim=self.blend.spectra.ndim - 3)
        return values if self.table is None else values + self.table

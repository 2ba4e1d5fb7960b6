"""Sums over shells of wavenumbers."""

import torch
from torch import Tensor

EDGE_ROUND_OFF = 1e-9
"""A highest mode this close below an edge may be rounded onto it, and so gets a shell beyond."""


class Shells:
    """Sorts modes into the shells edges[i] ≤ |k| < edges[i + 1], and ignores the rest.

    Args:
        magnitude: Each mode's |k|, (*modes).
        edges: (shell + 1,), increasing.

    Attributes:
        centres: The middle of each shell, (shell,).
        index: Each mode's shell, flattened and counted from 1.
    """

    def __init__(self, magnitude: Tensor, edges: Tensor) -> None:
        self.centres = (edges[1:] + edges[:-1]) / 2
        self._shape = magnitude.shape
        self.index = torch.bucketize(magnitude.flatten(), edges, right=True)
        self._one_mode_each = magnitude.ndim == 1 and torch.equal(self.index, torch.arange(len(edges) + 1))

    @classmethod
    def uniform(cls, magnitude: Tensor, width: float) -> "Shells":
        """Shells centred on 0, `width`, 2·`width`, …, as far as there are modes."""
        count = int(magnitude.max() / width + 0.5 + EDGE_ROUND_OFF) + 1
        return cls(magnitude, (torch.arange(count + 1, dtype=torch.float64) - 0.5) * width)

    def sum(self, values: Tensor) -> Tensor:
        """The sum (..., shell) of `values` (..., *modes) in each shell."""
        return self.sum_with_rest(values)[..., 1:-1]

    def sum_with_rest(self, values: Tensor) -> Tensor:
        """`sum`, between the sums of the modes below the first shell and beyond the last."""
        values = values.flatten(-len(self._shape))
        if self._one_mode_each:
            return values
        totals = values.new_zeros((*values.shape[:-1], len(self.centres) + 2))
        return totals.scatter_add(-1, self.index.to(values.device).expand_as(values), values)

    def spread(self, totals: Tensor) -> Tensor:
        """The adjoint of `sum_with_rest`: each mode gets its shell's value in `totals` (..., shell + 2)."""
        if self._one_mode_each:
            return totals
        index = self.index.to(totals.device).expand(*totals.shape[:-1], -1)
        return totals.gather(-1, index).unflatten(-1, self._shape)

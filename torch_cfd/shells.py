"""Sums over shells of wavenumbers."""

import torch
from torch import Tensor


class Shells:
    """Sorts modes of the given `magnitude` into the shells edges[i] ≤ |k| < edges[i + 1], and ignores the rest.

    `index` holds each mode's shell, counted from 1.
    """

    def __init__(self, magnitude: Tensor, edges: Tensor) -> None:
        self.centres, self._dims = (edges[1:] + edges[:-1]) / 2, magnitude.ndim
        self.index = torch.bucketize(magnitude.flatten(), edges, right=True)

    @classmethod
    def uniform(cls, magnitude: Tensor, width: float) -> "Shells":
        """Shells centred on 0, `width`, 2·`width`, …, as far as there are modes."""
        count = int(magnitude.max() / width + 0.5 + 1e-9) + 1
        return cls(magnitude, (torch.arange(count + 1, dtype=torch.float64) - 0.5) * width)

    def sum(self, values: Tensor) -> Tensor:
        """(..., *modes) → (..., shell)."""
        values = values.flatten(-self._dims)
        totals = values.new_zeros((*values.shape[:-1], len(self.centres) + 2))
        return totals.scatter_add(-1, self.index.to(values.device).expand_as(values), values)[..., 1:-1]

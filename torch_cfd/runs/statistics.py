"""The numbers that sum up one frame."""

import numpy as np
import torch
from torch import Tensor

from torch_cfd import diagnostics
from torch_cfd.equations.base import Equation

ROUNDING = 16
"""A value below so many machine epsilons of the fields beside it is only their rounding error."""


def reported(flow: Equation, field: Tensor) -> dict[str, float]:
    """The quantities that `flow` declares for one frame `field`, or else the RMS of each of its fields."""
    quantities = diagnostics.report(flow, field)
    if quantities:
        return {name: value.item() for name, value in quantities.items()}
    sizes = field.reshape(flow.fields, -1).square().mean(1).sqrt()
    return {f"RMS of {name}": size for name, size in zip(flow.channel_names, sizes.tolist())}


def largest_tails(flow: Equation, spectra: Tensor) -> np.ndarray:
    """The largest `Grid.tail` of each sample, over its frames and variables. A vector counts as a whole.

    Args:
        flow: The equation.
        spectra: (sample, time, field, *modes).

    Returns:
        (sample,).
    """
    by_field = flow.grid.tail_powers(spectra).cpu().numpy()
    by_group = np.add.reduceat(by_field, [group.start for group in flow.field_groups], axis=2)
    outer = by_group[..., 0]
    total = by_group[..., 1]
    noise = (ROUNDING * torch.finfo(spectra.dtype).eps) ** 2 * total.max(2, keepdims=True)
    shares = np.divide(outer, total, out=np.zeros_like(outer), where=total > noise)
    return np.sqrt(shares.max((1, 2)))

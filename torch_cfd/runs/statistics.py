"""The numbers that sum up one frame."""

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


def largest_tails(flow: Equation, spectra: Tensor) -> Tensor:
    """The largest `Grid.tail` of each sample, over its frames and variables. A vector counts as a whole.

    Args:
        flow: The equation.
        spectra: (sample, time, field, *modes).

    Returns:
        (sample,), on the CPU.
    """
    by_field = flow.grid.tail_powers(spectra)
    outer, total = torch.stack([by_field[:, :, group].sum(2) for group in flow.field_groups], 2).unbind(-1)
    noise = (ROUNDING * torch.finfo(spectra.dtype).eps) ** 2 * total.amax(2, keepdim=True)
    return torch.where(total > noise, outer / total, 0).flatten(1).amax(1).sqrt().cpu()

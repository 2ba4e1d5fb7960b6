"""What L does by itself, for symbols (sample, entry, *modes) with the entries of a `LinearTerm`."""

import math

import torch
from torch import Tensor

from torch_cfd.stepping.exponentials import exponentials
from torch_cfd.stepping.steppers import as_symbols, as_weight


def exponential(z: Tensor, coupled: bool) -> Tensor:
    """exp(`z`), which is that of each mode's matrix if `z` is `coupled`."""
    if not coupled:
        return torch.exp(z)
    half = exponentials(as_weight(z, coupled=True)).half
    return as_symbols(half * half)


def decay_rates(linear: Tensor, coupled: bool) -> Tensor:
    """−Re L for `linear` (sample, entry, ...). If it is `coupled`, the least of its eigenvalues', as one entry."""
    linear = linear.detach()
    if not coupled:
        return -linear.real
    size = math.isqrt(linear.shape[1])
    matrices = linear.movedim(1, -1).unflatten(-1, (size, size))
    return -torch.linalg.eigvals(matrices).real.amax(-1).unsqueeze(1)

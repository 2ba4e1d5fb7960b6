"""Losses on periodic fields (batch, channel, *space)."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fno.losses.shell_power import mode_shells, shell_power
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.shells import Shells

RELATIVE_EPS = 1e-8
"""What relative losses add to a power by default, as a share of the fields' own."""


class SobolevLoss(nn.Module):
    """The batch's mean of ‖prediction − target‖ / ‖target‖, where ‖f‖² = Σ (1 + |m|²)^order |f̂(m)|².

    m is the integer mode number, and the sum also runs over the channels.
    """

    def __init__(self, order: float = 1, relative: bool = True) -> None:
        super().__init__()
        self.order, self.relative = order, relative

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        require_pair(prediction, target)
        error = self._norm(prediction - target)
        size = self._norm(target) if self.relative else torch.ones_like(error)
        return (error / torch.where(size > 0, size, 1.0)).mean()

    def _norm(self, fields: Tensor) -> Tensor:
        power, modes = Grid(fields.shape[2:]).power(fields)
        square = (
            (power.sum(1) * ((1 + torch.as_tensor(sum(m**2 for m in modes))) ** self.order).to(power)).flatten(1).sum(1)
        )
        return torch.where(square > 0, square, 1.0).sqrt() * (square > 0)  # the root has no gradient at 0


class FourierLoss(nn.Module):
    """The mean over batch and channel of Σ w(m) |ê(m)|², for the error e and w = (1 + |m|²)^order.

    With the defaults this is the mean squared error. The FFT loss drops the modes below `cutoff` times the
    highest, and the Sobolev loss has order 1. A `relative` loss divides each mode by the target's own power
    there, and is a weighted mean over the modes.
    """

    def __init__(self, order: float = 0, cutoff: float = 0.0, relative: bool = False) -> None:
        super().__init__()
        self.order, self.cutoff, self.relative = order, cutoff, relative

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        require_pair(prediction, target)
        grid = Grid(target.shape[2:])
        power, modes = grid.power(prediction - target)
        squared = torch.as_tensor(sum(m**2 for m in modes))
        weight = (1 + squared) ** self.order * (squared >= (self.cutoff * min(grid.max_modes)) ** 2 - 1e-9)
        if self.relative:
            true = grid.power(target)[0]
            total = (true + power.detach()).sum(grid.axes, keepdim=True)
            power, weight = power / (true + RELATIVE_EPS * torch.where(total > 0, total, 1.0)), weight / weight.sum()
        return (power * weight.to(power)).sum(grid.axes).mean()


class MMDLoss(nn.Module):
    """The squared maximum mean discrepancy between the two batches, with the kernel Σ_a a²/(a² + d²).

    d is the RMS difference between two fields, and the default widths a suit fields of unit size.
    """

    def __init__(self, widths: Sequence[float] = (0.2, 0.5, 0.9, 1.3)) -> None:
        super().__init__()
        self.widths = tuple(widths)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        require_pair(prediction, target)
        fields = torch.cat([prediction, target]).flatten(1).double()
        products = fields @ fields.T / fields.shape[1]
        squared = products.diagonal()[:, None] + products.diagonal() - 2 * products
        kernel = torch.stack([a**2 / (a**2 + squared) for a in self.widths]).sum(0)
        signs = fields.new_tensor([1, -1]).repeat_interleave(len(target)) / len(target)
        return (signs @ kernel @ signs).to(prediction.dtype)


class BinnedSpectralPowerLoss(nn.Module):
    """The batch's mean of (1/N) Σ_channel Σ_shell (1 − (E_prediction + ε)/(E_target + ε))², over N shells.

    E is λ times a shell's mean of ½|û|². The loss is blind to phase, so add it to one that is not.

    Args:
        eps: An absolute ε. By default it is a small share of each channel's power, which
            keeps the loss finite on empty shells and independent of the fields' units.
        shells: None for the integer mode numbers from 1 up to, but without, the shortest axis's Nyquist.
            A number gives that many shells over the same range, of which the empty ones are dropped.
        logarithmic: Space those shells evenly in log |k|.
        weights: λ as a fixed function of the shells' wavenumbers, such as `torch.square`. By default 1.
    """

    def __init__(
        self,
        eps: float | None = None,
        shells: int | None = None,
        logarithmic: bool = False,
        weights: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        if (eps is not None and not eps >= 0) or (shells is not None and shells < 1):
            raise InputError(f"eps must not be negative, and shells must be at least 1; got {eps} and {shells}")
        self.eps, self.shells, self.logarithmic, self.weights = eps, shells, logarithmic, weights

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        require_pair(prediction, target)
        dtype = torch.promote_types(prediction.dtype, torch.float32)
        layout = _shell_layout(
            target.shape[2:], self.shells, self.logarithmic, self.weights, self.eps, dtype, target.device
        )
        predicted, true = (shell_power(fields.to(dtype), layout.shells) for fields in (prediction, target))
        if self.eps is None:
            total = true.sum(-1, keepdim=True).maximum(1e-4 * predicted.detach().sum(-1, keepdim=True))
            denominator = torch.addcmul(true, torch.where(total > 0, total, 1.0), layout.floor)
        else:
            denominator = true + layout.floor
        mismatch = ((predicted - true) / denominator.index_fill_(-1, layout.unused, math.inf)).flatten()
        return mismatch.dot(mismatch) / (len(target) * layout.filled)


class _ShellLayout(NamedTuple):
    shells: Shells
    filled: int
    floor: Tensor  # ε as it adds to each shell's sum; for the default ε, per unit of total power
    unused: Tensor


@lru_cache(16)
@torch.inference_mode(False)
def _shell_layout(
    shape: tuple[int, ...],
    count: int | None,
    logarithmic: bool,
    weighting: Callable[[Tensor], Tensor] | None,
    eps: float | None,
    dtype: torch.dtype,
    device: torch.device,
) -> _ShellLayout:
    """λ and the number of modes cancel in the ratio of two shell means, except through ε."""
    shells, sizes = mode_shells(Grid(shape), count, logarithmic)
    weights = torch.ones_like(sizes) if weighting is None else weighting(shells.centres).detach()
    used = (sizes > 0) & (weights != 0)
    if not (used.any() and (weights >= 0).all()):
        raise InputError("the shells' weights must not be negative, or all zero")
    floor = torch.where(used, sizes / weights, 0.0) * (2 * RELATIVE_EPS * weights[used].min() if eps is None else eps)
    unused = (~pad(used, (1, 1))).nonzero()[:, 0]
    return _ShellLayout(shells, int((sizes > 0).sum()), pad(floor, (1, 1)).to(device, dtype), unused.to(device))


def require_pair(prediction: Tensor, target: Tensor) -> None:
    if prediction.shape != target.shape or not 3 <= target.ndim <= 5:
        raise InputError(
            f"a loss takes two equal shapes (batch, channel, *space); got {tuple(prediction.shape)} and "
            f"{tuple(target.shape)}"
        )

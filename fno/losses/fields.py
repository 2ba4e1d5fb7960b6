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
ON_THE_CUTOFF = 1e-9
"""Keeps a mode that lies on the FFT loss's cutoff but for round-off."""
EMPTY_TARGET_SHARE = 1e-4
"""BSP takes a target's power to be at least this share of the prediction's, so that an empty one gives a finite ε."""


class SobolevLoss(nn.Module):
    """The batch's mean of ‖prediction − target‖ / ‖target‖, where ‖f‖² = Σ (1 + |m|²)^order |f̂(m)|².

    m is the integer mode number, and the sum also runs over the channels.

    Args:
        order: 0 for L², 1 for H¹, −1 for H⁻¹, and so on.
        relative: False leaves out the division.
    """

    def __init__(self, order: float = 1, relative: bool = True) -> None:
        super().__init__()
        self.order = order
        self.relative = relative

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The loss of `prediction` against `target`, both (batch, channel, *space)."""
        _require_pair(prediction, target)
        error = self._norm(prediction - target)
        size = self._norm(target) if self.relative else torch.ones_like(error)
        return (error / torch.where(size > 0, size, 1.0)).mean()

    def _norm(self, fields: Tensor) -> Tensor:
        power, modes = Grid(fields.shape[2:]).power(fields)
        weight = (1 + torch.as_tensor(sum(m**2 for m in modes))) ** self.order
        return safe_root((power.sum(1) * weight.to(power)).flatten(1).sum(1))


class FourierLoss(nn.Module):
    """The mean over batch and channel of Σ w(m) |ê(m)|², for the error e and w = (1 + |m|²)^order.

    With the defaults this is the mean squared error.

    Args:
        order: 1 gives the Sobolev loss.
        cutoff: Drop the modes below this share of the highest, as the FFT loss does.
        relative: Divide each mode by the target's own power there, and take a weighted mean over the modes.
    """

    def __init__(self, order: float = 0, cutoff: float = 0.0, relative: bool = False) -> None:
        super().__init__()
        self.order = order
        self.cutoff = cutoff
        self.relative = relative

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The loss of `prediction` against `target`, both (batch, channel, *space)."""
        _require_pair(prediction, target)
        grid = Grid(target.shape[2:])
        power, modes = grid.power(prediction - target)
        squared = torch.as_tensor(sum(m**2 for m in modes))
        kept = squared >= (self.cutoff * min(grid.max_modes)) ** 2 - ON_THE_CUTOFF
        weight = torch.where(kept, (1 + squared) ** self.order, 0.0)
        if self.relative:
            true = grid.power(target)[0]
            total = (true + power.detach()).sum(grid.axes, keepdim=True)
            power = power / (true + RELATIVE_EPS * torch.where(total > 0, total, 1.0))
            weight = weight / weight.sum()
        return (power * weight.to(power)).sum(grid.axes).mean()


class MMDLoss(nn.Module):
    """The squared maximum mean discrepancy between the two batches, with the kernel Σ_a a²/(a² + d²).

    d is the RMS difference between two fields.

    Args:
        widths: The values of a. The defaults suit fields of unit size.
    """

    def __init__(self, widths: Sequence[float] = (0.2, 0.5, 0.9, 1.3)) -> None:
        super().__init__()
        self.widths = tuple(widths)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The loss of `prediction` against `target`, both (batch, channel, *space)."""
        _require_pair(prediction, target)
        fields = torch.cat([prediction, target]).flatten(1).double()
        products = fields @ fields.T / fields.shape[1]
        squared = products.diagonal()[:, None] + products.diagonal() - 2 * products
        kernel = torch.stack([a**2 / (a**2 + squared) for a in self.widths]).sum(0)
        signs = torch.tensor([1, -1]).to(fields).repeat_interleave(len(target)) / len(target)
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
        self.eps = eps
        self.shells = shells
        self.logarithmic = logarithmic
        self.weights = weights

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The loss of `prediction` against `target`, both (batch, channel, *space)."""
        _require_pair(prediction, target)
        dtype = torch.promote_types(prediction.dtype, torch.float32)
        layout = _shell_layout(
            target.shape[2:], self.shells, self.logarithmic, self.weights, self.eps, dtype, target.device
        )
        predicted = shell_power(prediction.to(dtype), layout.shells)
        true = shell_power(target.to(dtype), layout.shells)
        if self.eps is None:
            total = true.sum(-1, keepdim=True).maximum(EMPTY_TARGET_SHARE * predicted.detach().sum(-1, keepdim=True))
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
    epsilon = 2 * RELATIVE_EPS * weights[used].min() if eps is None else eps
    floor = epsilon * torch.where(used, sizes / weights, 0.0)
    unused = (~pad(used, (1, 1))).nonzero()[:, 0]
    return _ShellLayout(shells, int((sizes > 0).sum()), pad(floor, (1, 1)).to(device, dtype), unused.to(device))


def safe_root(square: Tensor) -> Tensor:
    """The square root of `square`, of any shape, with the gradient 0 and not infinity at 0. NaN stays NaN."""
    is_zero = square == 0
    return torch.where(is_zero, 0.0, torch.where(is_zero, 1.0, square).sqrt())


def _require_pair(prediction: Tensor, target: Tensor) -> None:
    if prediction.shape != target.shape or not 3 <= target.ndim <= 5:
        raise InputError(
            f"a loss takes two equal shapes (batch, channel, *space); got {tuple(prediction.shape)} and "
            f"{tuple(target.shape)}"
        )

"""Losses on periodic fields (batch, channel, *space)."""

import torch
from torch import Tensor, nn

from torch_cfd.errors import InputError
from torch_cfd.grid import Grid

SOBOLEV_ORDERS = {"h-1": -1, "l2": 0, "h1": 1, "h2": 2}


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


def require_pair(prediction: Tensor, target: Tensor) -> None:
    if prediction.shape != target.shape or not 3 <= target.ndim <= 5:
        raise InputError(
            f"a loss takes two equal shapes (batch, channel, *space); got {tuple(prediction.shape)} and {tuple(target.shape)}"
        )

"""Each channel's mean and size, so that nothing depends on the units in which a field was saved."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fno.settings import ModelConfig

CALIBRATION_BATCHES = 32
"""Enough for means and sizes to a few per cent."""
LIKE_SIZES = 4
"""Channels whose deviations are within this factor weigh about alike in a loss."""
ORDINARY_SIZES = (1e-3, 1e3)

Pairs = Iterable[tuple[Tensor, Tensor]]
"""Batches (history, future), each (batch, time, channel, *space)."""


def channel_moments(batches: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance (channel,) in float64, with no cancellation under a large mean.

    Args:
        batches: Frames (batch, time, channel, *space). Each batch has equal weight.
    """
    moments = [torch.var_mean(frames.double().movedim(2, 0).flatten(1), 1, correction=0) for frames in batches]
    variances = torch.stack([variance for variance, _ in moments])
    means = torch.stack([mean for _, mean in moments])
    return means.mean(0), variances.mean(0) + means.var(0, correction=0)


def root_or_one(square: Tensor) -> Tensor:
    """The square root as a unit to divide by: 1 where the square is 0.

    Args:
        square: Mean squares of any shape.
    """
    return torch.where(square > 0, square, 1.0).sqrt()


def is_well_scaled(frames: Tensor) -> bool:
    """Whether all channels vary by more than their means, and by like amounts of ordinary size.

    Args:
        frames: (batch, time, channel, *space).
    """
    mean, variance = channel_moments([frames])
    deviation = variance.sqrt()
    smallest, largest = ORDINARY_SIZES
    is_alike = deviation.max() <= LIKE_SIZES * deviation.min()
    return bool(is_alike and (mean.abs() <= deviation).all() and smallest <= deviation.max() <= largest)


class ChannelScale(nn.Module):
    """Subtracts each channel's mean and divides by its deviation, or does nothing unless `config.standardised`.

    Args:
        config: The model's. The components of a divergence-free velocity share one deviation, and so stay free.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.active = config.standardised
        self.components = config.ndim if config.divergence_free else 1
        shape = (config.channels, *[1] * config.ndim)
        self.register_buffer("mean", torch.zeros(shape), persistent=self.active)
        self.register_buffer("deviation", torch.ones(shape), persistent=self.active)

    def fit(self, windows: Pairs) -> None:
        """Take the means and deviations from the training data.

        Args:
            windows: Its batches, of which the first few are read.
        """
        if not self.active:
            return
        batches = itertools.islice(windows, CALIBRATION_BATCHES)
        mean, variance = channel_moments(torch.cat(pair, 1) for pair in batches)
        variance[: self.components] = variance[: self.components].mean()
        self.mean.copy_(mean.view_as(self.mean))
        self.deviation.copy_(root_or_one(variance).view_as(self.deviation))

    def forward(self, frames: Tensor) -> Tensor:
        """From the data's units to standard ones.

        Args:
            frames: (..., channel, *space).
        """
        return (frames - self.mean.to(frames)) / self.deviation.to(frames) if self.active else frames

    def restore(self, frames: Tensor) -> Tensor:
        """From standard units to the data's.

        Args:
            frames: (..., channel, *space).
        """
        return frames * self.deviation.to(frames) + self.mean.to(frames) if self.active else frames

"""Compact forms of a forcing, in which a backend can apply it through many steps without calling Python."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Blend(NamedTuple):
    """A forcing at many times, each a weighted sum of consecutive spectra.

    Attributes:
        spectra: (..., item, field, *modes), with batch dimensions only if they differ by sample.
        first: The first item of each time, (*times).
        shares: The weights of that item and of those that follow it, (*times, term).
    """

    spectra: Tensor
    first: np.ndarray
    shares: np.ndarray

    @classmethod
    def of_each(cls, spectra: Tensor, ndim: int) -> "Blend":
        """The blend that takes each item of `spectra`, on a grid of `ndim` axes, at one time."""
        count = spectra.shape[-ndim - 2]
        return cls(spectra, np.arange(count), np.ones((count, 1)))

    def values(self, ndim: int) -> Tensor:
        """The forcing (..., *times, field, *modes), on a grid of `ndim` axes."""
        axis = -ndim - 2
        terms = self.shares.shape[-1]
        items = torch.from_numpy(self.first.reshape(-1, 1) + np.arange(terms)).to(self.spectra.device)
        shares = torch.from_numpy(self.shares).to(self.spectra.real).view(-1, terms, *[1] * (ndim + 1))
        parts = [self.spectra.index_select(axis, items[:, term]) * shares[:, term] for term in range(terms)]
        return sum(parts[1:], parts[0]).unflatten(axis, self.first.shape)

    def only_value(self, ndim: int) -> Tensor:
        """`values` (..., field, *modes) of a blend for a single time."""
        return self.values(ndim).squeeze(-ndim - 2)


class Feedback(NamedTuple):
    """The source rate · u / Σ weight |u|² on a few modes, which feeds that sum at a constant power.

    Attributes:
        modes: Their places in a flattened state (field, *modes), as (mode,).
        weights: (mode,).
        rates: A single number, or one for each sample.
    """

    modes: Tensor
    weights: Tensor
    rates: Tensor

    def source(self, state: Tensor) -> Tensor:
        """The source for `state` (..., field × modes), which is flattened and on the same device."""
        amplified = state.index_select(-1, self.modes)
        total = (torch.view_as_real(amplified).square().sum(-1) * self.weights).sum(-1)
        gain = self.rates / torch.where(total > 0, total, torch.ones_like(total))
        return torch.zeros_like(state).index_copy(-1, self.modes, amplified * gain[..., None])

    def like(self, state: Tensor) -> "Feedback":
        """The same in the precision and on the device of `state`."""
        return Feedback(self.modes.to(state.device), self.weights.to(state.real), self.rates.to(state.real))

"""The known frames of one trajectory, and how far a simulation is from them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from finetune.history.gaps import filled
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid

RECENT_FRAMES = 3
"""A method is judged by its misfit at this many of the last frames, when the start is most forgotten."""
FEWEST_TESTS = 5
"""Fewer tested frames cannot tell hidden scales or parameters that are right from those that merely fit."""
FAINTEST_VARIABLE = 1e-12
"""A variable below this share of the largest one counts as absent, and not as a flow in small units."""


@dataclass(frozen=True, eq=False)
class Observations:
    """Known frames, from the first that holds a value.

    Args:
        grid: The frames' grid, with every mode below Nyquist.
        times: (time,).
        frames: (time, field, *shape), with a smooth guess in the gaps.
        present: 1 where `frames` is known and 0 in the gaps, or None if there are none.
        sizes: (field, 1, ...): the RMS of the variable that each field belongs to. Misfits are relative to it.
    """

    grid: Grid
    times: np.ndarray
    frames: Tensor
    present: Tensor | None
    sizes: Tensor

    @classmethod
    def of(cls, flow: Equation, frames: Tensor, times: np.ndarray) -> "Observations":
        """Take `frames` (time, *flow.field_shape), with NaN in the gaps, at `times` (time,)."""
        frames = frames.reshape(len(frames), -1, *flow.grid.shape)
        if frames.isinf().any():
            raise InputError("the known frames hold infinite values")
        known = ~frames.isnan()
        if not known.any():
            raise InputError("the known frames hold nothing but NaN")
        first = int(known.flatten(1).any(1).nonzero()[0])
        guessed = filled(frames[first:])
        present = None if known[first:].all() else known[first:].to(frames.dtype)
        return cls(flow.grid.complete, times[first:], guessed, present, _variable_sizes(flow, guessed))

    def to(self, dtype: torch.dtype) -> "Observations":
        """The same in another precision."""
        present = None if self.present is None else self.present.to(dtype)
        return Observations(self.grid, self.times, self.frames.to(dtype), present, self.sizes.to(dtype))

    @cached_property
    def spectra(self) -> Tensor:
        """(time, field, *modes) of `frames`."""
        return self.grid.to_spectral(self.frames)

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of known values in each frame."""
        if self.present is None:
            return np.full(len(self.frames), self.frames[0].numel())
        return self.present.flatten(1).sum(1).cpu().numpy()

    @property
    def missing(self) -> float:
        """The share of values that are gaps."""
        return 1 - float(self.counts.sum()) / self.frames.numel()

    @property
    def tests(self) -> list[int]:
        """The frames that can test a forecast: all but the first, unless they are empty."""
        return [index for index in range(1, len(self.frames)) if self.counts[index]]

    def innovation(self, index: int, simulated: Tensor) -> Tensor:
        """Frame `index` minus `simulated` (..., field, *shape), and 0 in the gaps."""
        difference = self.frames[index] - simulated
        return difference if self.present is None else difference * self.present[index]

    def comparable(self, innovations: Tensor) -> Tensor:
        """Innovations (..., field, *shape) relative to `sizes`, without the Nyquist modes, which truncation loses."""
        if self.present is None:
            innovations = self.grid.to_physical(self.grid.to_spectral(innovations))
        return innovations / self.sizes

    def misfits(self, innovations: Tensor) -> np.ndarray:
        """The relative RMS (time,) of innovations (time, field, *shape). It is infinite after a blow-up."""
        squares = self.comparable(innovations).double().square().flatten(1).sum(1)
        totals = squares.nan_to_num(math.inf, math.inf).cpu().numpy()
        return np.sqrt(totals / self.counts[: len(totals)].clip(min=1))

    def recent_misfit(self, innovations: Tensor) -> float:
        """The RMS of the last `misfits`, and 0 if no frame can test anything."""
        recent = [index for index in self.tests if index < len(innovations)][-RECENT_FRAMES:]
        if not recent:
            return 0.0
        return math.sqrt(np.average(self.misfits(innovations)[recent] ** 2, weights=self.counts[recent]))


def _variable_sizes(flow: Equation, frames: Tensor) -> Tensor:
    sizes = frames.new_empty(frames.shape[1])
    for channels in flow.channels.values():
        sizes[channels] = frames[:, channels].square().mean().sqrt()
    largest = sizes.max().item() or 1.0
    return torch.where(sizes > FAINTEST_VARIABLE * largest, sizes, largest).view(-1, *[1] * flow.grid.ndim)

"""Keep the patterns that a `RandomRing` drew last, since chosen steps pass over each stretch of time several times."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torch_cfd.forcings.forms import Blend
from torch_cfd.forcings.stirring import RandomRing
from torch_cfd.parameters import Samples

AHEAD_MODES = 2**15
"""Later patterns are drawn too, up to this size, since one call costs as much as several small patterns."""


class _Drawn(NamedTuple):
    samples: Samples
    slots: np.ndarray
    spectra: Tensor


class Patterns:
    """The blends of one `ring`, whose parameters must not change.

    Args:
        ring: The forcing.
        draw: From slots (slot,) and samples to the patterns (row or 1, slot, field, *modes).
        size: The modes in one pattern of the whole batch.
    """

    def __init__(self, ring: RandomRing, draw: Callable[[np.ndarray, Samples], Tensor], size: int) -> None:
        self._ring = ring
        self._draw = draw
        self._ahead = np.arange(1, AHEAD_MODES // size + 1)
        self._last: _Drawn | None = None  # replaced whole, as threads may share it

    def blend(self, times: np.ndarray, samples: Samples) -> Blend:
        """The ring's blend at `times` (...) for `samples`."""
        samples = None if samples is None or len(self._ring.streams) == 1 else tuple(samples)
        slots, shares = self._ring.fading(times)
        needed = np.union1d(slots, slots + 1)
        drawn = self._last
        if drawn is None or drawn.samples != samples or not set(needed.tolist()) <= set(drawn.slots.tolist()):
            chosen = np.union1d(needed, needed[-1] + self._ahead)
            drawn = self._last = _Drawn(samples, chosen, self._draw(chosen, samples))
        first = np.searchsorted(drawn.slots, slots)
        start = int(first.min())
        return Blend(drawn.spectra[:, start : int(first.max()) + 2], first - start, shares)

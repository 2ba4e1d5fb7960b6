"""Find where a forcing switches or pulses, so that no chosen step passes over it unseen."""

import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from torch_cfd.parameters import rows
from torch_cfd.stepping.sources import Sources
from torch_cfd.stepping.stability import to_numpy

PROBES = 1024
"""Intervals between the times at which the forcing is read. Any pulse of a thousandth of the run holds one."""
FEWEST_STEPS = 64
"""In a run. They sample all that is too smooth to stand out between the probes."""
ORDER = 6
"""Of the differences that measure roughness. A forcing that `FEWEST_STEPS` resolve leaves them negligible."""
PIECE_MODES = 2**17
"""The probes are read in pieces of this size, which bounds their memory."""
STEPS_NEAR_A_JUMP = 8
"""Segments that close in on a jump are often rejected, so they are kept short."""


class Pulses:
    """The limits that a forcing's shape in time sets on segments of steps.

    Where it is rough, steps are as short as the probes' spacing. Where it is abrupt, whole segments are, so that the
    errors of switching on and off cannot cancel in one estimate.

    Args:
        sources: The forcing.
        start: The first time of the run.
        end: The last.
        tolerance: Roughness below this share of the forcing's size is ignored.
    """

    def __init__(self, sources: Sources, start: float, end: float, tolerance: float) -> None:
        self._times = np.linspace(start, end, PROBES + 1)
        self._spacing = (end - start) / PROBES
        signal = _probed(sources, self._times)
        eps = max(torch.finfo(sources.example.dtype).eps, sources.coarsest_eps)
        negligible = max(tolerance, 4 * 2**ORDER * eps) * np.abs(signal).max(-1, keepdims=True)
        high = _nearby_difference(signal, ORDER)
        rough = high > negligible
        # Differences shrink with their order only where the probes resolve the signal.
        abrupt = rough & (high > _nearby_difference(signal, ORDER - 2))
        self._rough = rough.any(1)
        self._abrupt = abrupt.any(1)

    def limits(self, sample: int, time: float, dt: float) -> tuple[float, float]:
        """The longest step and the longest segment that `sample` may take from `time`, if it wants steps of `dt`."""
        to_rough = self._distance(rows(self._rough, [sample])[0], time)
        if to_rough > self._spacing:
            return self._spacing * PROBES / FEWEST_STEPS, to_rough
        to_abrupt = self._distance(rows(self._abrupt, [sample])[0], time)
        closing_in = dt < self._spacing / FEWEST_STEPS
        return self._spacing, max(to_abrupt, STEPS_NEAR_A_JUMP * dt if closing_in else self._spacing)

    def _distance(self, marks: np.ndarray, time: float) -> float:
        ahead = self._times[marks & (self._times > time - self._spacing)]
        return float(ahead[0] - time) if ahead.size else math.inf


@torch.no_grad()
def _probed(sources: Sources, times: np.ndarray) -> np.ndarray:
    """Each field's source as one complex number at each time, by a fixed random projection: (sample, field, time)."""
    unknown = [part for part in sources.timed if not part.smooth]
    phases = np.random.default_rng(0).random(sources.equation.grid.spectral_shape)
    weights = torch.from_numpy(np.exp(2j * math.pi * phases)).flatten().to(sources.example)
    pieces = np.array_split(times, min(len(times), math.ceil(len(times) * sources.example.numel() / PIECE_MODES)))
    values = [(sources.at(piece, unknown).flatten(3) @ weights).mT for piece in pieces]
    samples = max(map(len, values))
    return to_numpy(torch.cat([piece.expand(samples, -1, -1) for piece in values], -1))


def _nearby_difference(signal: np.ndarray, order: int) -> np.ndarray:
    """At each probe, the largest difference of this order that involves it."""
    sizes = np.pad(np.abs(np.diff(signal, order)), [(0, 0), (0, 0), (order, order)])
    return sliding_window_view(sizes, order + 1, axis=-1).max(-1)

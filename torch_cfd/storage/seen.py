"""Remember which trajectories a model has seen, and recognise them in any other file.

Trajectory numbers travel with our own files. Frames that went through another program have lost theirs, and may have
been rounded, scaled, or turned from vorticity into velocity. So a model also keeps *sketches*: a few projections of two
successive frames onto smooth patterns, scaled to length 1. None of those changes moves a sketch.
"""

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torch_cfd.errors import InputError
from torch_cfd.storage.earlier import earlier_numbers
from torch_cfd.storage.reader import Dataset

PATTERNS = 4
"""Projections of each frame. With twice as many numbers in a sketch, two unrelated ones are never close."""
HIGHEST_MODE = 5
"""The patterns hold only large scales, so that a trajectory has the same sketches on any grid of 12 points or more."""
SAME_SKETCH = 2e-5
"""Single precision moves a sketch by about 1e-6."""
MOST_SKETCHES = 8192
"""They take 350 kB in a model's file. Above it they are thinned, but each trajectory keeps its first."""


def record_seen(data: Dataset, samples: Sequence[int]) -> dict[str, Any]:
    """The entries of a model's provenance that `was_seen` needs. They are JSON.

    Args:
        data: The dataset that it was trained on.
        samples: The rows that played a part.
    """
    sketcher = _Sketcher(data)
    stride = max(1, math.ceil(len(samples) * len(data.times) / MOST_SKETCHES))
    openings = []
    later = []
    for sample in samples:
        sketches = sketcher.of(sample, stride)
        openings.append(sketches[:1])
        later.append(sketches[1:])
    return {
        "seen": sorted(set(data.trajectories[list(samples)].tolist())),
        "sketches": {"openings": _as_text(openings), "later": _as_text(later), "stride": stride},
    }


def was_seen(data: Dataset, provenance: Mapping[str, Any]) -> np.ndarray:
    """Whether each sample is a trajectory that a model has seen, or overlaps one, (sample,).

    Args:
        data: Any dataset.
        provenance: The model's, with the entries of `record_seen`. Models of release 0.1 have only `seen`.
    """
    numbers = set(provenance.get("seen", ()))
    seen = np.array([number in numbers for number in data.trajectories.tolist()])
    if numbers and "trajectory" in data.file:  # the model's own copy of these frames may have had no numbers
        for sample in np.flatnonzero(~seen).tolist():
            seen[sample] = data.content.number(sample) in numbers
    if "sketches" in provenance:
        rest = np.flatnonzero(~seen).tolist()
        seen[rest] = _overlap_sketches(data, rest, provenance["sketches"])
    else:
        for spelt_otherwise in earlier_numbers(data):
            seen |= [number in numbers for number in spelt_otherwise]
    return seen


def _overlap_sketches(data: Dataset, samples: list[int], record: Mapping[str, Any]) -> list[bool]:
    """Two windows of a run overlap just if one opens within the other. Runs that merely end alike do not."""
    from scipy.spatial import KDTree  # slow to load, and only this needs it

    try:
        openings = KDTree(_from_text(record["openings"]))
        later = KDTree(_from_text(record["later"]))
        stride = int(record["stride"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"the model's record of its training data is damaged ({error})") from None

    def holds_any(tree: KDTree, sketches: np.ndarray) -> bool:
        distances, _ = tree.query(sketches, distance_upper_bound=SAME_SKETCH)
        return bool(np.isfinite(distances).any())

    sketcher = _Sketcher(data)
    every_sample = (sketcher.of(sample) for sample in samples)
    return [holds_any(openings, sketches) or holds_any(later, sketches[:stride]) for sketches in every_sample]


class _Sketcher:
    """Sketches the first variable of a dataset. A 2-D velocity is sketched by its vorticity."""

    def __init__(self, data: Dataset) -> None:
        self.data = data
        ndim = len(data.shape)
        modes = np.arange(-HIGHEST_MODE, HIGHEST_MODE + 1)
        # RandomState's stream is frozen for good, unlike a Generator's.
        real, imaginary = np.random.RandomState(0).standard_normal((2, PATTERNS, *[len(modes)] * ndim))
        weights = real + 1j * imaginary
        weights[(slice(None), *[HIGHEST_MODE] * ndim)] = 0  # a change of form may lose the mean
        if ndim == 2 and next(iter(data.fields.items())) == ("velocity", 2):
            # By parts, the mean of p (∂x v − ∂y u) is that of u ∂y p − v ∂x p.
            along_x = 2j * np.pi * modes[:, None] / data.length[0]
            along_y = 2j * np.pi * modes[None, :] / data.length[1]
            weights = np.stack([along_y * weights, -along_x * weights], axis=1)
        else:
            weights = weights[:, None]
        self.channels = weights.shape[1]
        for points in data.shape:
            waves = np.exp(2j * np.pi * np.outer(modes, np.arange(points)) / points)
            waves[2 * np.abs(modes) >= points] = 0
            weights = np.tensordot(weights, waves, axes=(2, 0))
        self.patterns = np.ascontiguousarray(weights.real.reshape(PATTERNS, -1).T)

    def of(self, sample: int, stride: int = 1) -> np.ndarray:
        """Every `stride`-th sketch from a sample's opening frame on, (sketch, 2 * PATTERNS). Gaps give none."""
        data = self.data
        opening = data.content.opening(sample)
        if stride == 1:
            projections = np.concatenate([self._projected(block) for block in data.blocks(sample)])[opening:]
            pairs = np.concatenate([projections[:-1], projections[1:]], axis=1)
        else:
            starts = range(opening, len(data.times) - 1, stride)
            pairs = np.array([self._projected(data.values(sample, start, start + 2)) for start in starts])
        pairs = pairs.reshape(-1, 2 * PATTERNS)
        sizes = np.linalg.norm(pairs, axis=1)
        usable = np.isfinite(sizes) & (sizes > 0)
        return pairs[usable] / sizes[usable, None]

    def _projected(self, frames: np.ndarray) -> np.ndarray:
        points = frames[:, : self.channels].reshape(len(frames), self.channels, -1).astype(float)
        points -= points[..., :1]  # so that a uniform field gives exactly 0, and not the same rounding error every time
        return points.reshape(len(frames), -1) @ self.patterns


def _as_text(sketches: list[np.ndarray]) -> str:
    return base64.b64encode(b"".join(part.astype("<f4").tobytes() for part in sketches)).decode()


def _from_text(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(-1, 2 * PATTERNS)

"""What a dataset's bits say of it: whether it has changed, and which of its samples are pieces of one run."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xxhash

from torch_cfd._support.fingerprints import Fingerprint
from torch_cfd.storage.blueprint import digest
from torch_cfd.storage.earlier import earlier_fingerprint

if TYPE_CHECKING:
    from torch_cfd.storage.reader import Dataset


class Placement(NamedTuple):
    """Where each sample lies in the run that it was cut from. Samples of different runs share no stretch of frames.

    Args:
        run: The lowest row of the sample's run, (sample,). A sample that overlaps no other is its own run.
        start: The index in that run of the sample's first frame, (sample,). Identical samples have the same.
    """

    run: np.ndarray
    start: np.ndarray


class Content:
    """Hashes of a dataset's frames. Each sample is read once, and only when it is asked for.

    Args:
        data: The dataset.
    """

    def __init__(self, data: "Dataset") -> None:
        self.data = data
        self._keys: dict[int, np.ndarray] = {}
        self._openings: dict[int, int] = {}

    def keys(self, sample: int) -> np.ndarray:
        """A hash of each frame of one `sample`, (time,)."""
        if sample not in self._keys:
            frames = (frame for block in self.data.blocks(sample) for frame in block)
            self._keys[sample] = np.array([xxhash.xxh3_64_intdigest(frame.data) for frame in frames], np.uint64)
        return self._keys[sample]

    def opening(self, sample: int) -> int:
        """The first frame that tells this `sample` from others: not one at rest or blank, as many runs start."""
        if sample not in self._openings:
            frames = range(len(self.data.times))
            telling = (frame for frame in frames if _varies(self.data.values(sample, frame, frame + 1)[0]))
            self._openings[sample] = next(telling, 0)
        return self._openings[sample]

    def number(self, sample: int) -> int:
        """The trajectory number of a `sample` for which the file stores none: a hash of its opening frame."""
        frame = self.opening(sample)
        return digest(self.data.values(sample, frame, frame + 1).astype(np.float32))

    def fingerprint(self, samples: Sequence[int]) -> Fingerprint:
        """A hash of the description, and of every value of these `samples`."""
        data = self.data
        rows = list(samples)
        description = {
            "physics": data.physics.identity() if data.physics else None,
            "layout": [data.fields, data.shape, data.length],
            "consecutive": int(data.attributes.get("consecutive", 0)),
        }
        total = xxhash.xxh3_64(json.dumps(description, sort_keys=True).encode())
        for array in (data.times, data.indices[rows], *self._stored("source", "viscosity")):
            total.update(array.tobytes())
        for numbers in self._stored("trajectory"):
            total.update(numbers[rows].tobytes())
        for row in rows:
            total.update(self.keys(row).tobytes())
        return Fingerprint(total.hexdigest(), cache(lambda: earlier_fingerprint(data)))

    @cached_property
    def placement(self) -> Placement:
        """Which samples are identical, or overlapping windows of one run. It reads the whole file."""
        neighbours = self._overlaps()
        run = np.full(self.data.samples, -1)
        start = np.zeros(self.data.samples, int)
        for root in range(self.data.samples):
            if run[root] >= 0:
                continue
            run[root] = root
            members = [root]
            for member in members:  # the list grows as the search goes on
                for other, shift in neighbours[member]:
                    if run[other] < 0:
                        run[other] = root
                        start[other] = start[member] + shift
                        members.append(other)
            start[members] -= start[members].min()
        return Placement(run, start)

    def _overlaps(self) -> dict[int, list[tuple[int, int]]]:
        """For each row, other rows that overlap it, and how many frames later they start.

        Two windows of a run overlap just if one's opening frame lies in the other. Looking for no other frames keeps
        apart distinct runs that end in the same steady state.
        """
        rows = range(self.data.samples)
        owners = {int(self.keys(row)[self.opening(row)]): row for row in reversed(rows)}
        neighbours = defaultdict(list)
        for row in rows:
            for frame, key in enumerate(self.keys(row).tolist()):
                owner = owners.get(key, row)
                if owner != row and frame >= self.opening(row):
                    shift = frame - self.opening(owner)
                    neighbours[row].append((owner, shift))
                    neighbours[owner].append((row, -shift))
        return neighbours

    def _stored(self, *names: str) -> list[np.ndarray]:
        return [self.data.file[name][:] for name in names if name in self.data.file]


def _varies(frame: np.ndarray) -> bool:
    """Whether any channel of a frame, (channel, *shape), takes two values. Gaps do not count."""
    points = frame.reshape(len(frame), -1)
    return bool((np.fmax.reduce(points, axis=1) > np.fmin.reduce(points, axis=1)).any())

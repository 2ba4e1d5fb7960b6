"""Read windows of a dataset: a history, and the future that follows it."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fno.data.seen import unseen
from fno.data.splits import Samples, Span, split
from fno.data.symmetries import Symmetries, knows_equation
from fno.settings import Training
from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset

__all__ = ["TrainingWindows", "Window", "Windows", "batch_size", "first_windows", "split", "unseen"]

BATCH_POINTS = 2**15
LARGEST_BATCH = 8
SCAN_POINTS = 2**22
CACHE_BYTES = 2**27
"""A dataset up to this size stays in memory. Any other is read a window at a time."""
MARGIN_DIVISOR = 5
"""Frames near a trajectory's ends lie in few windows, so its first and last window also stand for the fifth of a
window's length that lies beyond them.
"""
PARTS = ("training", "validation", "held_out")


def batch_size(data: Dataset) -> int:
    """Trajectories per call of a model in inference.

    Args:
        data: The dataset.
    """
    return max(1, min(LARGEST_BATCH, BATCH_POINTS // math.prod(data.shape)))


def read_whole(data: Dataset, row: int, start: int, stop: int) -> Tensor:
    """`Dataset.read`, with the reason why a network cannot take a gap.

    Args:
        data: The dataset.
        row: Its sample.
        start: The first frame.
        stop: The frame after the last.
    """
    frames = data.read(row, start, stop, gaps=True)
    if frames.sum().isnan() and frames.isnan().any():  # the sum is the quicker test
        frame = start + int(frames.isnan().flatten(1).any(1).nonzero()[0])
        raise InputError(
            f"{data.path} has gaps (NaN), as in frame {frame} of sample {row}. A network needs whole frames: fill "
            "the gaps, or import only samples and frames that have none."
        )
    return frames


def require_no_gaps(data: Dataset, spans: Sequence[Span]) -> None:
    """Refuse a gap now, and not when a random window first meets it.

    Args:
        data: The dataset.
        spans: The frames that will be read.
    """
    if "spectral_tail" in data.file:  # our solver wrote it, and leaves none
        return
    block = max(1, SCAN_POINTS // (data.channels * math.prod(data.shape)))
    for row, start, stop in spans:
        for first in range(start, stop, block):
            read_whole(data, row, first, min(first + block, stop))


def first_windows(
    data: Dataset, rows: Sequence[int], in_steps: int, out_steps: int = 0, start: int = 0
) -> tuple[Tensor, Tensor]:
    """One window of each of some samples: (history, future), each (row, time, [channel,] *space).

    Args:
        data: The dataset.
        rows: Its samples.
        in_steps: Frames of the history.
        out_steps: Frames of the future, as far as the file has them.
        start: The first frame: for the rows that `unseen` gave, their `start`.
    """
    frames = torch.stack([read_whole(data, row, start, start + in_steps + out_steps) for row in rows])
    return frames[:, :in_steps], frames[:, in_steps:]


class Windows(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """Every window of one part of a dataset, as pairs (history, future), each (time, [channel,] *space).

    The parts are those of `fno.train`. It works in a `DataLoader` with any number of workers, which give equal items.

    Args:
        path: The dataset.
        in_steps: Frames of a history.
        out_steps: Frames of a future. 0 gives histories with no labels.
        split: "training", "validation" or "held_out".
        augment: Show each window under a random symmetry of its equation, drawn anew by `set_epoch`.
            By default only those for training.
        validation: Trajectories for validation, as in `fno.train`.
        held_out: Trajectories that are held out, as in `fno.train`.
        seed: For the symmetries.
        dtype: Of the items.
    """

    def __init__(
        self,
        path: Path | str,
        in_steps: int = 10,
        out_steps: int = 10,
        split: str = "training",
        *,
        augment: bool | None = None,
        validation: int | None = None,
        held_out: int | None = None,
        seed: int = 0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        part = split.replace("-", "_")
        if part not in PARTS:
            raise InputError(f"split must be one of {', '.join(PARTS)}; got {split!r}")
        if out_steps < 0:
            raise InputError(f"out_steps must not be negative; got {out_steps}")
        settings = Training(in_steps=in_steps, validation=validation, held_out=held_out, seed=seed)
        self.path = Path(path).absolute()
        self.in_steps = in_steps
        self.out_steps = out_steps
        self.seed = seed
        self.dtype = dtype
        self._epoch = torch.zeros((), dtype=torch.long).share_memory_()  # so that persistent workers see it change
        self._opened: tuple[int, Dataset] | None = None
        with Dataset(path) as data:
            require_room(data, in_steps, out_steps)
            parts = Samples(data).split(settings.validation, settings.held_out, in_steps + out_steps)
            self.spans: list[Span] = getattr(parts, part)
            require_no_gaps(data, self.spans)
            wanted = part == "training" if augment is None else augment
            self._symmetries = Symmetries(data) if wanted and knows_equation(data, required=bool(augment)) else None
        counts = [span.stop - span.start - in_steps - out_steps + 1 for span in self.spans]
        self._firsts = np.cumsum([0, *counts])

    def set_epoch(self, epoch: int) -> None:
        """Draw other symmetries, as `DistributedSampler.set_epoch` draws another order.

        Args:
            epoch: The number of the epoch that is about to start.
        """
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        index = range(len(self))[index]
        number = int(np.searchsorted(self._firsts, index, side="right")) - 1
        span = self.spans[number]
        start = span.start + index - int(self._firsts[number])
        frames = _read(self._data(), span.row, start, start + self.in_steps + self.out_steps, self.dtype)
        if self._symmetries is not None:
            pick = np.random.default_rng([self.seed, int(self._epoch), index]).random()
            frames = self._symmetries.apply(frames, pick)
        frames = frames.squeeze(1)
        return frames[: self.in_steps], frames[self.in_steps :]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": None}

    def _data(self) -> Dataset:
        """Each process opens the file itself, since an HDF5 handle survives neither a fork nor pickling."""
        if self._opened is None or self._opened[0] != os.getpid():
            self._opened = (os.getpid(), Dataset(self.path))
        return self._opened[1]


class Window(NamedTuple):
    """The sample `row` from the frame `start` on, under the `symmetry` that a number in [0, 1) selects.

    It has `length` frames.
    """

    row: int
    start: int
    symmetry: float
    length: int


class TrainingWindows:
    """The batches of `fno.train`. Each follows from the seed and its step alone, so training can resume anywhere, on
    any number of processes.

    Args:
        data: The dataset.
        spans: Its frames for training.
        settings: The numbers of frames and windows, the batch size, the seed and whether to augment.
        dtype: Of the batches.
    """

    def __init__(
        self, data: Dataset, spans: Sequence[Span], settings: Training, dtype: torch.dtype = torch.float32
    ) -> None:
        self.data = data
        self.spans = spans
        self.settings = settings
        self.dtype = dtype
        self.length = settings.frames_read(len(data.times))
        self.symmetries = Symmetries(data) if settings.augment and data.physics else None
        self._shown = 1 if settings.unroll else settings.in_steps  # a carrying model reads only the last frame
        self._draws = np.repeat(np.arange(len(spans)), settings.windows or 1)
        self.per_epoch = len(self._draws)
        self.steps_per_epoch = math.ceil(self.per_epoch / settings.batch_size)
        self._epoch = -1
        self._order = self._draws
        points = data.samples * len(data.times) * data.channels * math.prod(data.shape)
        self._cache: dict[int, Tensor] | None = {} if points * dtype.itemsize <= CACHE_BYTES else None

    def batch(self, step: int) -> list[Window]:
        """The windows of one update.

        Args:
            step: Its number, counted over all epochs.
        """
        seed = self.settings.seed
        size = self.settings.batch_size
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([seed, epoch]).permutation(self._draws)
        numbers = self._order[position * size : (position + 1) * size]
        spans = [self.spans[number] for number in numbers.tolist()]
        places, symmetries = np.random.default_rng([seed, step, 1]).random((2, len(spans))).tolist()
        unrolled = self.settings.unrolled((step + 0.5) / (self.steps_per_epoch * self.settings.epochs))
        length = self.length if unrolled is None else self.settings.in_steps + unrolled
        return [
            Window(span.row, _start(span, length, place), symmetry, length)
            for span, place, symmetry in zip(spans, places, symmetries)
        ]

    def read(self, windows: Sequence[Window]) -> tuple[Tensor, Tensor]:
        """(history, future), each (batch, time, channel, *space). The future has only the frames with labels.

        Args:
            windows: Some of a `batch`.
        """
        frames = torch.stack([self._frames(window) for window in windows])
        history = frames[:, : self._shown]
        if self.settings.noise:
            history = history + torch.stack([self._noise(*pair) for pair in zip(history, windows)])
        return history, frames[:, self._shown :]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The first epoch's batches."""
        return (self.read(self.batch(step)) for step in range(self.steps_per_epoch))

    def _frames(self, window: Window) -> Tensor:
        row = window.row
        start = window.start + self.settings.in_steps - self._shown
        stop = window.start + window.length
        if self._cache is None:
            frames = _read(self.data, row, start, stop, self.dtype)
        else:
            if row not in self._cache:
                self._cache[row] = _read(self.data, row, 0, len(self.data.times), self.dtype)
            frames = self._cache[row][start:stop]
        return frames if self.symmetries is None else self.symmetries.apply(frames, window.symmetry)

    def _noise(self, history: Tensor, window: Window) -> Tensor:
        """White noise for a history, in proportion to each frame's and channel's deviation in space."""
        random = np.random.default_rng([self.settings.seed, window.row, window.start, hash(window.symmetry)])
        white = torch.from_numpy(random.standard_normal(history.shape, np.float32)).to(history)
        sizes = history.std(tuple(range(2, history.ndim)), keepdim=True)
        return self.settings.noise * random.random() * sizes * white


def _start(span: Span, length: int, place: float) -> int:
    """The first frame of the window that `place`, in [0, 1), selects."""
    last = span.stop - span.start - length
    margin = length // MARGIN_DIVISOR
    start = int(place * (last + 1 + 2 * margin)) - margin
    return span.start + min(max(start, 0), last)


def require_room(data: Dataset, in_steps: int, out_steps: int) -> None:
    """Refuse a window that is longer than the trajectories.

    Args:
        data: The dataset.
        in_steps: Frames of the history.
        out_steps: Frames of the future.
    """
    frames = len(data.times)
    if in_steps + out_steps > frames:
        raise InputError(f"{in_steps} frames in and {out_steps} out do not fit the {frames} of {data.path}")


def _read(data: Dataset, row: int, start: int, stop: int, dtype: torch.dtype) -> Tensor:
    return read_whole(data, row, start, stop).to(dtype).reshape(stop - start, -1, *data.shape)

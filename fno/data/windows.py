"""Split a dataset by trajectory, and read windows of it one batch at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fno.data.symmetries import Symmetries
from fno.models import Forecaster
from fno.settings import FOURIER_MODELS, Training
from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset

BATCH_POINTS = 2**15
CACHE_BYTES = 2**27
"""A dataset up to this size stays in memory. Any other is read a window at a time."""


class Split(NamedTuple):
    training: list[int]
    validation: list[int]
    held_out: list[int]


def split(data: Dataset, validation: int | None = None, held_out: int | None = None) -> Split:
    """The file's distinct trajectories in order. Consecutive pieces of one run get a gap between the parts."""
    rows = np.sort(np.unique(data.trajectories, return_index=True)[1]).tolist()
    total, gap = len(rows), int(data.attributes.get("consecutive", 0))
    held_out = min(16, max(1, total // 10)) if held_out is None else held_out
    validation = (total - held_out) // 10 if validation is None else validation
    end = total - held_out - gap * bool(held_out)
    training = end - validation - gap * bool(validation)
    if training < 1:
        raise InputError(
            f"{data.path} has {total} distinct trajectories, too few to train on after {validation} for "
            f"validation and {held_out} held out"
        )
    return Split(rows[:training], rows[end - validation : end], rows[total - held_out :])


class Unseen(list[int]):
    """Rows of a dataset, which are new to a model from the frame `start` on."""

    start = 0


def unseen(model: Forecaster, data: Dataset, most: int | None = None) -> Unseen:
    """The samples that played no part in the model's training, after checking that it fits the data."""
    config = model.config
    if len(data.shape) != config.ndim or data.channels != config.channels:
        raise InputError(
            f"the model takes {config.channels} field(s) in {config.ndim}-D, and {data.path} has {data.channels} in "
            f"{len(data.shape)}-D"
        )
    if config.model not in FOURIER_MODELS and data.shape != config.shape:
        raise InputError(f"this {config.model} runs on the grid {config.shape}, and {data.path} has {data.shape}")
    if len(data.times) < config.in_steps:
        raise InputError(f"the model takes {config.in_steps} frames, and {data.path} has {len(data.times)}")
    if len(data.times) > 1 and abs(data.spacing / config.spacing - 1) > 1e-4:
        raise InputError(
            f"the model was trained on a frame spacing of {config.spacing:g}, and {data.path} declares {data.spacing:g}"
        )
    if config.divergence_free and not np.isclose(data.length[0] / data.length[1], config.length[0] / config.length[1]):
        raise InputError(f"the model was trained on a box of {config.length}, and {data.path} has {data.length}")
    if most is not None and most < 1:
        raise InputError(f"samples must be at least 1; got {most}")
    rows = np.flatnonzero(~np.isin(data.trajectories, model.provenance.get("seen", []))).tolist()
    if not rows:
        raise InputError(
            f"the model was trained on every trajectory of {data.path}. Generate others with another --seed."
        )
    return Unseen(rows[:most])


def batch_size(data: Dataset) -> int:
    """Trajectories per call of a model in inference."""
    return max(1, min(8, BATCH_POINTS // math.prod(data.shape)))


def first_windows(
    data: Dataset, rows: Sequence[int], in_steps: int, out_steps: int = 0, start: int = 0
) -> tuple[Tensor, Tensor]:
    """(history, future) from the start of each trajectory."""
    frames = torch.stack([data.read(row, start, start + in_steps + out_steps) for row in rows])
    return frames[:, :in_steps], frames[:, in_steps:]


class Window(NamedTuple):
    """A trajectory, and two numbers in [0, 1) that select a piece of it and a symmetry."""

    row: int
    start: float
    symmetry: float


class TrainingWindows:
    """The batch of any step follows from the seed alone, so training can resume anywhere, on any number of
    processes.
    """

    def __init__(self, data: Dataset, rows: Sequence[int], settings: Training) -> None:
        self.data, self.rows, self.settings = data, np.repeat(rows, settings.windows or 1), settings
        self.symmetries = Symmetries(data) if settings.augment and len(data.shape) == 2 else None
        self.steps_per_epoch = -(-len(self.rows) // settings.batch_size)
        self._order = (-1, np.empty(0))
        self._cache: dict[int, Tensor] = {}

    def batch(self, step: int) -> list[Window]:
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._order[0] != epoch:
            self._order = (epoch, np.random.default_rng([self.settings.seed, epoch]).permutation(self.rows))
        size = self.settings.batch_size
        rows = self._order[1][position * size : (position + 1) * size].tolist()
        picks = np.random.default_rng([self.settings.seed, step, 1]).random((2, len(rows))).tolist()
        return list(map(Window, rows, *picks))

    def read(self, windows: Sequence[Window]) -> tuple[Tensor, Tensor]:
        """(history, future), each (batch, time, channel, *space)."""
        frames = torch.stack([self._frames(window) for window in windows])
        return frames[:, : self.settings.in_steps], frames[:, self.settings.in_steps :]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The first epoch's batches."""
        return (self.read(self.batch(step)) for step in range(self.steps_per_epoch))

    def _frames(self, window: Window) -> Tensor:
        data, length = self.data, self.settings.window_frames
        # Frames near a trajectory's ends lie in few windows, so the first and the last window count more often.
        last, margin = len(data.times) - length, length // 5
        start = min(max(int(window.start * (last + 1 + 2 * margin)) - margin, 0), last)
        trajectory_bytes = 4 * len(data.times) * data.channels * math.prod(data.shape)
        if window.row not in self._cache and data.samples * trajectory_bytes <= CACHE_BYTES:
            self._cache[window.row] = self._read(window.row, 0, len(data.times))
        whole = self._cache.get(window.row)
        frames = self._read(window.row, start, start + length) if whole is None else whole[start : start + length]
        return self.symmetries.apply(frames, window.symmetry) if self.symmetries else frames

    def _read(self, row: int, start: int, stop: int) -> Tensor:
        return self.data.read(row, start, stop).float().reshape(stop - start, -1, *self.data.shape)

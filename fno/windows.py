"""Split a dataset by trajectory, and read windows of it one batch at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fno.models import Forecaster
from fno.settings import Training
from fno.symmetries import Symmetries
from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset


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


def unseen(model: Forecaster, data: Dataset, most: int | None = None) -> list[int]:
    """The samples that played no part in the model's training, after checking that it fits the data."""
    config = model.config
    if len(data.shape) != 2 or data.channels != config.channels:
        raise InputError(
            f"the model takes {config.channels} field(s) in 2-D, and {data.path} has {data.channels} in "
            f"{len(data.shape)}-D"
        )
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
    return rows[:most]


def first_windows(data: Dataset, rows: Sequence[int], in_steps: int, out_steps: int = 0) -> tuple[Tensor, Tensor]:
    """(history, future) from the start of each trajectory."""
    frames = torch.stack([data.read(row, 0, in_steps + out_steps) for row in rows])
    return frames[:, :in_steps], frames[:, in_steps:]


class TrainingWindows:
    """The batch of any step follows from the seed alone, so training can resume anywhere, on any number of
    processes.
    """

    def __init__(self, data: Dataset, rows: Sequence[int], settings: Training) -> None:
        self.data, self.rows, self.settings = data, rows, settings
        self.symmetries = Symmetries(data) if settings.augment else None
        self.steps_per_epoch = -(-len(rows) // settings.batch_size)
        self._order = (-1, np.empty(0))

    def batch_rows(self, step: int) -> list[int]:
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._order[0] != epoch:
            self._order = (epoch, np.random.default_rng([self.settings.seed, epoch]).permutation(self.rows))
        size = self.settings.batch_size
        return list(self._order[1][position * size : (position + 1) * size].tolist())

    def read(self, step: int, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        """(history, future), each (batch, time, channel, nx, ny)."""
        length, windows = self.settings.in_steps + self.settings.out_steps, []
        for row in rows:
            random = np.random.default_rng([self.settings.seed, step, row, 1])
            start = int(random.integers(len(self.data.times) - length + 1))
            window = self.data.read(row, start, start + length).float().reshape(length, -1, *self.data.shape)
            windows.append(self.symmetries.apply(window, random) if self.symmetries else window)
        frames = torch.stack(windows)
        return frames[:, : self.settings.in_steps], frames[:, self.settings.in_steps :]

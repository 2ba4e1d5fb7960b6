"""Roll a model out, and measure its frames beside the true ones as they come."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fno.data.windows import batch_size, first_windows, read_whole
from fno.evaluation.rollouts import require_frames, rollout_blocks
from fno.evaluation.statistics import Observer, Tally
from fno.models import Forecaster
from torch_cfd._support.memory import require_memory
from torch_cfd._support.progress import progress
from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset

Curves = dict[str, np.ndarray]
"""Series are (trajectory, frame, …), and NaN where a rollout has blown up or the file has no more truth."""

BLOW_UP = 10
"""A rollout has blown up once a channel is this many times its largest value in the true frames."""
EXAMPLE_ROWS = 2
EXAMPLE_FRAMES = 8
"""Of each of those rows. They set the ranges of the histograms."""
MEASURED_TOGETHER = 2**17
"""Values of a trajectory that are collected before they are measured, since small frames cost more in overhead."""
BYTES_PER_ENTRY = 32
"""Of a series: float64, for both the model and the truth, and a copy of each."""
PLAIN_SERIES = 5


def rollout_curves(model: Forecaster, data: Dataset, rows: Sequence[int], frames: int, start: int = 0) -> Curves:
    """Roll out each trajectory, and measure it beside the frames that follow in the file.

    Args:
        model: The model.
        data: The dataset.
        rows: Its samples.
        frames: The length of each rollout.
        start: The first frame of each history.
    """
    require_frames(frames)
    if len(data.times) <= start + model.config.in_steps:
        raise InputError(f"{data.path} has no frames after the model's {model.config.in_steps} of input")
    entries = len(rows) * frames * (PLAIN_SERIES + min(data.shape))
    require_memory(BYTES_PER_ENTRY * entries, f"the statistics of {frames} frames")
    measurement = _Measurement(model, data, rows, frames, start)
    size = batch_size(data)
    with model.inference(), progress("roll out", len(rows) * frames) as bar:
        for first in range(0, len(rows), size):
            for count in measurement.run(range(first, min(first + size, len(rows)))):
                bar.update(count)
    return measurement.curves()


class _Measurement:
    def __init__(self, model: Forecaster, data: Dataset, rows: Sequence[int], frames: int, start: int) -> None:
        self.model = model
        self.data = data
        self.rows = rows
        self.frames = frames
        self.start = start
        self.first_output = start + model.config.in_steps

        last = min(self.first_output + frames, len(data.times)) - 1
        indices = np.unique(np.linspace(start, last, EXAMPLE_FRAMES).astype(int))
        example = torch.cat([self._read(row, index, index + 1) for row in rows[:EXAMPLE_ROWS] for index in indices])
        self.observer = Observer(data, example)
        self.largest = example.abs().movedim(1, 0).flatten(1).amax(1)
        self.predicted = Tally(self.observer)
        self.true = Tally(self.observer)

        self.bounded = np.full(len(rows), frames)
        self.series: dict[str, Tensor] = defaultdict(lambda: torch.full((len(rows), frames), math.nan).double())
        for name in ("spectrum", "true_spectrum"):
            self.series[name] = torch.full((len(rows), frames, len(self.observer.shell_sizes)), math.nan).double()

    def run(self, members: range) -> Iterator[int]:
        """Roll out some of the trajectories together. Yields the number of frames just measured."""
        rows = [self.rows[member] for member in members]
        history, _ = first_windows(self.data, rows, self.model.config.in_steps, 0, self.start)
        history = self.model.with_channels(history)
        largest = history.abs().transpose(1, 2).flatten(2).amax(2).maximum(self.largest)
        limits = torch.where(largest > 0, BLOW_UP * largest, math.inf)
        done = 0
        count = 0
        pending = []
        model = self.model.given(self.data.viscosities(rows))
        for block in rollout_blocks(model, history.to(self.model.device), self.frames):
            pending.append(block.cpu())
            count += block.shape[1]
            if done + count == self.frames or count * block[0, 0].numel() >= MEASURED_TOGETHER:
                for member, initial, frames, limit in zip(members, history[:, -1:], torch.cat(pending, 1), limits):
                    self._measure(member, done, initial, frames, limit)
                yield count * len(members)
                done += count
                count = 0
                pending = []

    def curves(self) -> Curves:
        tensors = {**self.series, "total_variation": self.predicted.total_variation(self.true)}
        tensors |= self.predicted.densities()
        tensors |= {f"true_{name}": density for name, density in self.true.densities().items()}
        tensors |= {f"points/{name}": points for name, points in self.observer.points.items()}
        times = self.data.spacing * np.arange(1, self.frames + 1)
        return {name: values.numpy() for name, values in tensors.items()} | {"bounded": self.bounded, "time": times}

    def _measure(self, member: int, done: int, initial: Tensor, frames: Tensor, limit: Tensor) -> None:
        is_bounded = (frames.abs().flatten(2).amax(2) <= limit).all(1)
        good = int(is_bounded.cumprod(0).sum())
        if good < len(frames):
            self.bounded[member] = min(self.bounded[member], done + good)
        first = self.first_output + done
        truth = self._read(self.rows[member], first, first + len(frames))
        frames = frames[: max(0, self.bounded[member] - done)]
        ours = frames[: len(truth)]
        theirs = truth[: len(frames)]
        values = {
            "autocorrelation": _correlation(frames, initial),
            "true_autocorrelation": _correlation(truth, initial),
            "correlation": _correlation(ours, theirs),
            "rmse": _rms(ours - theirs),
            "error": _rms(ours - theirs) / _rms(theirs),
            "true_change": _rms(truth - initial) / _rms(truth),
        }
        if len(frames):
            values["spectrum"] = self.predicted.add(frames)
        if len(truth):
            values["true_spectrum"] = self.true.add(truth)
        for name, value in values.items():
            self.series[name][member, done : done + len(value)] = value

    def _read(self, row: int, start: int, stop: int) -> Tensor:
        shape = (self.data.channels, *self.data.shape)
        if start >= len(self.data.times):
            return torch.empty(0, *shape)
        return read_whole(self.data, row, start, stop).view(-1, *shape)


def _rms(frames: Tensor) -> Tensor:
    return frames.double().flatten(1).square().mean(1).sqrt()


def _correlation(first: Tensor, second: Tensor) -> Tensor:
    """Pearson's, for each frame, about each channel's own mean."""
    first = _centred(first)
    second = _centred(second)
    return (first * second).mean((1, 2)) / (_rms(first) * _rms(second))


def _centred(frames: Tensor) -> Tensor:
    points = frames.double().flatten(2)
    return points - points.mean(2, keepdim=True)

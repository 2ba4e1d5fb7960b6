"""Where the `finetune` command gets its predictions: from a model, or from a file."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.layer import frozen
from finetune.refinement import refine, refine_frames
from finetune.results import Refinement
from finetune.settings import Tuning
from fno.evaluation.subject import subject_of
from torch_cfd._support.fingerprints import file_fingerprint
from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset
from torch_cfd.storage.arrays import open_arrays

MOST_KNOWN_FRAMES = 10
"""A stored prediction is given up to this many of the frames before it, unless more are asked for."""


class Forecasts(ABC):
    """Predictions that continue some samples of a dataset. A member is a position in `rows`.

    Attributes:
        data: The dataset.
        rows: Its samples.
        known: The positions of the known frames.
        offsets: The times of the predicted frames, counted from the last known one.
        identity: Entries for a job that change when the predictions do.
        files: The files that they come from.
    """

    data: Dataset
    rows: list[int]
    known: range
    offsets: np.ndarray
    identity: dict[str, Any]
    files: tuple[Path, ...]

    @property
    def start_time(self) -> float:
        """The time of the last known frame."""
        return float(self.data.times[self.known[-1]])

    def history(self, member: int, device: torch.device) -> Tensor:
        """The known frames (time, [field,] *shape) in float64, with NaN in any gaps."""
        return self.data.read(self.rows[member], self.known.start, self.known.stop, gaps=True).to(device, torch.float64)

    @abstractmethod
    def refine(self, member: int, options: Tuning, device: torch.device) -> Refinement:
        """Refine one prediction."""


class ModelForecasts(Forecasts):
    """A stored model's forecasts of the trajectories that it has not seen.

    Args:
        folder: The model.
        data: The dataset.
        samples: At most this many trajectories.
        out_steps: Frames over the model's horizon.
        device: Where it runs.
        in_steps: The known frames, if they are to be more than the model takes.
        factory: "package.module:factory", for a user's own network.
    """

    def __init__(
        self,
        folder: Path,
        data: Dataset,
        samples: int | None,
        out_steps: int | None,
        device: torch.device,
        in_steps: int | None = None,
        factory: str | None = None,
    ) -> None:
        subject = subject_of(folder, data, samples, device, factory=factory)
        start = subject.rows.start
        fewest = subject.model.config.in_steps
        most = len(data.times) - start
        if in_steps is not None and not fewest <= in_steps <= most:
            raise InputError(f"--in-steps must be from the model's {fewest} to the data's {most}; got {in_steps}")
        self.data = data
        self.rows = list(subject.rows)
        self.known = range(start, start + (in_steps or fewest))
        self.identity = subject.identity() | {"in_steps": in_steps}
        self.identity["prediction"] = self.identity.pop("model")
        self.files = subject.files
        self.model = frozen(subject.model)
        self.offsets = self.model.offsets(out_steps)

    def refine(self, member: int, options: Tuning, device: torch.device) -> Refinement:
        """Tune the model's last layer for one trajectory."""
        history = self.history(member, device)[None]
        flow = self.data.equation(self.rows[member])
        return refine(self.model, history, flow, len(self.offsets), t0=self.start_time, **dict(options))[0]


class FileForecasts(Forecasts):
    """Either what `fno predict` writes, or one array (sample, time, x, y) that continues each sample of the dataset.

    Args:
        path: The file.
        data: The dataset.
        samples: At most this many trajectories.
        in_steps: The dataset's frames that come before an array, or that are used before a stored prediction.
        stack: Closes the file.
    """

    def __init__(self, path: Path, data: Dataset, samples: int | None, in_steps: int | None, stack: ExitStack) -> None:
        self.data = data
        self.files = (path,)
        self._file = stack.enter_context(open_arrays(path))
        self._stored: Dataset | None = None
        frame_shape = tuple(data.read(0, 0, 1, gaps=True).shape[1:])
        if self._file.attribute("", "initial_time") is None:
            self._open_array(path, frame_shape, in_steps)
        else:
            self._open_stored(stack.enter_context(Dataset(path)), in_steps)
        if self._prediction(0).shape[1:] != frame_shape:
            raise InputError(f"{path} and {data.path} are on different grids")
        self.rows = self.rows[:samples]
        self.identity = {"prediction": file_fingerprint(path), "in_steps": in_steps}

    def refine(self, member: int, options: Tuning, device: torch.device) -> Refinement:
        """Refine one of the file's predictions."""
        history = self.history(member, device)
        frames = torch.cat([history, self._prediction(member).to(history)])
        times = np.concatenate([self.data.times[self.known], self.start_time + self.offsets])
        return refine_frames(self.data.equation(self.rows[member]), frames, times, len(history), **dict(options))[0]

    def _open_stored(self, stored: Dataset, in_steps: int | None) -> None:
        data = self.data
        start = stored.attributes["initial_time"]
        last = int(np.abs(data.times - start).argmin())
        rows = {trajectory: row for row, trajectory in enumerate(data.trajectories.tolist())}
        if not rows.keys() >= set(stored.trajectories.tolist()) or not np.isclose(data.times[last], start):
            raise InputError(f"{stored.path} does not continue the trajectories of {data.path}")
        if in_steps is not None and not 1 <= in_steps <= last + 1:
            raise InputError(f"--in-steps must be from 1 to the {last + 1} frames before {stored.path}")
        self._stored = stored
        self.rows = [rows[trajectory] for trajectory in stored.trajectories.tolist()]
        self.known = range(max(0, last + 1 - (in_steps or MOST_KNOWN_FRAMES)), last + 1)
        self.offsets = stored.times - start

    def _open_array(self, path: Path, frame_shape: tuple[int, ...], in_steps: int | None) -> None:
        data = self.data
        self._name = self._file.only(None, range(len(frame_shape), len(frame_shape) + 3))
        shape = self._file.shape(self._name)
        if shape[2:] != frame_shape or shape[0] != data.samples:
            raise InputError(
                f"{self._name} in {path} has shape {shape}; for {data.path} it must be ({data.samples}, time, "
                f"{', '.join(map(str, frame_shape))})"
            )
        if in_steps is None or not 1 <= in_steps <= len(data.times):
            raise InputError(
                f"say with --in-steps, from 1 to {len(data.times)}, how many frames of {data.path} come "
                "before the prediction"
            )
        self.rows = list(range(shape[0]))
        self.known = range(in_steps)
        self.offsets = data.spacing * np.arange(1, shape[1] + 1)

    def _prediction(self, member: int) -> Tensor:
        if self._stored is not None:
            return self._stored.read(member)
        return torch.from_numpy(self._file.read(self._name, slice(member, member + 1))[0])

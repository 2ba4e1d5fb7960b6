"""Where the `finetune` command gets its predictions: from a model, or from a file."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from finetune.refinement import Refinement, refine, refine_frames
from finetune.settings import Tuning
from fno.data.windows import unseen
from fno.io import model_files
from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset
from torch_cfd.storage.arrays import open_arrays
from torch_cfd.storage.blueprint import digest


class Forecasts:
    """Predictions for the samples `rows` of a dataset, at `offsets` after its first `in_steps` frames."""

    data: Dataset
    rows: list[int]
    in_steps: int
    offsets: np.ndarray
    fingerprint: str

    def refine(self, member: int, options: Tuning, device: torch.device) -> Refinement:
        raise NotImplementedError


class ModelForecasts(Forecasts):
    def __init__(
        self, folder: Path, data: Dataset, samples: int | None, out_steps: int | None, device: torch.device
    ) -> None:
        self.model = model_files.load(folder, device).double().requires_grad_(False)
        self.data, self.rows, self.fingerprint = (
            data,
            unseen(self.model, data, samples),
            model_files.fingerprint(folder),
        )
        self.in_steps, self.offsets = self.model.config.in_steps, self.model.offsets(out_steps)

    def refine(self, member: int, options: Tuning, device: torch.device) -> Refinement:
        row, t0 = self.rows[member], float(self.data.times[self.in_steps - 1])
        history = self.data.read(row, 0, self.in_steps).to(device)
        return refine(self.model, history[None], self.data.equation(row), len(self.offsets), t0=t0, **dict(options))[0]


class FileForecasts(Forecasts):
    """Either what `fno predict` writes, or one array (sample, time, x, y) that continues each sample of the dataset."""

    def __init__(self, path: Path, data: Dataset, samples: int | None, in_steps: int | None, stack: ExitStack) -> None:
        self.data, file = data, stack.enter_context(open_arrays(path))
        frame_shape = tuple(data.read(0, 0, 1).shape[1:])
        if "initial_time" in file.attributes.get("", {}):
            stored = stack.enter_context(Dataset(path))
            start = stored.attributes["initial_time"]
            self.in_steps, self.offsets = int(np.abs(data.times - start).argmin()) + 1, stored.times - start
            positions = {trajectory: row for row, trajectory in enumerate(data.trajectories.tolist())}
            if not positions.keys() >= set(stored.trajectories.tolist()) or not np.isclose(
                data.times[self.in_steps - 1], start
            ):
                raise InputError(f"{path} does not continue the trajectories of {data.path}")
            self.rows, self._read = [positions[trajectory] for trajectory in stored.trajectories.tolist()], stored.read
        else:
            name = file.only(None, range(len(frame_shape), len(frame_shape) + 3))
            shape = file.shape(name)
            if shape[2:] != frame_shape or shape[0] != data.samples:
                raise InputError(
                    f"{name} in {path} has shape {shape}; for {data.path} it must be ({data.samples}, time, "
                    f"{', '.join(map(str, frame_shape))})"
                )
            if in_steps is None or not 1 <= in_steps <= len(data.times):
                raise InputError(
                    f"say with --in-steps, from 1 to {len(data.times)}, how many frames of {data.path} come "
                    "before the prediction"
                )
            self.rows, self.in_steps, self.offsets = (
                list(range(shape[0])),
                in_steps,
                data.spacing * np.arange(1, shape[1] + 1),
            )
            self._read = lambda member: torch.from_numpy(file.read(name, slice(member, member + 1))[0])  # type: ignore[assignment, misc]
        if self._read(0).shape[1:] != frame_shape:
            raise InputError(f"{path} and {data.path} are on different grids")
        self.rows = self.rows[:samples]
        self.fingerprint = (
            f"{digest(self.in_steps, *(digest(self._read(member).numpy()) for member in range(len(self.rows)))):016x}"
        )

    def refine(self, member: int, options: Tuning, device: torch.device) -> Refinement:
        row, past = self.rows[member], self.data.times[: self.in_steps]
        frames = torch.cat([self.data.read(row, 0, self.in_steps).double(), self._read(member).double()]).to(device)
        times = np.concatenate([past, past[-1] + self.offsets])
        return refine_frames(self.data.equation(row), frames, times, self.in_steps, **dict(options))[0]

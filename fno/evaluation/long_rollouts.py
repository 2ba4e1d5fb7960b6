"""Judge a long rollout: how long it lasts, how long it is right, and whether it keeps the flow's statistics."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fno.data.windows import batch_size, first_windows, unseen
from fno.evaluation.figures import FIGURES, draw_rollouts
from fno.evaluation.rollouts import require_frames, rollout_blocks
from fno.evaluation.statistics import Observer, Tally
from fno.io import model_files
from fno.models import Forecaster
from torch_cfd._support.files import changed_settings, exclusive, replacing, require_writable
from torch_cfd._support.memory import require_memory
from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset
from torch_cfd.storage.writer import progress

Curves = dict[str, np.ndarray]
"""Series are (trajectory, frame, …), and NaN where a rollout has blown up or the file has no more truth."""

BLOW_UP = 10
"""A rollout has blown up once a channel is this many times its largest value in the true frames."""
LABELS = {
    "bounded_frames": "frames before the first blow-up",
    "one_step_error": "first frame's relative error",
    "persistence_error": "the same, of repeating the input",
    "rmse": "RMSE",
    "correlated_frames": "frames with a correlation above 0.8",
    "late_autocorrelation": "correlation with the start, second half",
    "true_late_autocorrelation": "the same, of the truth",
    "log_spectrum_error": "log-spectrum error",
    "relative_spectrum_error": "relative spectrum error",
    "total_variation": "total-variation distance",
}


def evaluate_rollout(
    model_folder: Path,
    data_path: Path,
    out: Path,
    frames: int,
    samples: int | None = None,
    device: torch.device | str = "cpu",
    overwrite: bool = False,
) -> Curves:
    """Write summary.json, curves.npz and the figures into the folder `out`, unless they are there already."""
    model, report, arrays = model_files.load(model_folder, device), out / "summary.json", out / "curves.npz"
    with Dataset(data_path) as data, exclusive(report):
        rows = unseen(model, data, samples)
        job = {"model": model_files.fingerprint(model_folder), "data": data.fingerprint}
        job |= {"rollout": frames, "samples": len(rows)}  # type: ignore[dict-item]
        stored = _stored_job(report)
        if stored != job and report.exists() and not overwrite:
            raise changed_settings(report, stored, job)
        for path in [] if stored else [arrays, *(out / name for name in FIGURES)]:
            require_writable(path, overwrite)
        if stored == job and all(path.exists() for path in (arrays, out / FIGURES[0])):
            with np.load(arrays) as file:
                return dict(file)
        curves = rollout_curves(model, data, rows, frames)
        arrays.unlink(missing_ok=True)  # written last, it marks the folder as finished
        numbers = {name: value if math.isfinite(value) else None for name, value in summary(curves).items()}
        with replacing(report) as temporary:
            temporary.write_text(json.dumps({"job": job, **numbers}, indent=1) + "\n")
        draw_rollouts({model.config.model: curves}, out)
        with replacing(arrays) as temporary:
            np.savez(temporary, allow_pickle=False, **curves)
    return curves


def rollout_curves(model: Forecaster, data: Dataset, rows: Sequence[int], frames: int) -> Curves:
    """Roll out from the first frames of each trajectory, and measure it beside the frames that follow in the file."""
    require_frames(frames)
    if len(data.times) <= model.config.in_steps:
        raise InputError(f"{data.path} has no frames after the model's {model.config.in_steps} of input")
    require_memory(32 * len(rows) * frames * (5 + min(data.shape)), f"the statistics of {frames} frames")
    measurement, size = _Measurement(model, data, rows, frames), batch_size(data)
    with torch.no_grad(), progress("roll out", len(rows) * frames) as bar:
        for first in range(0, len(rows), size):
            for count in measurement.run(range(first, min(first + size, len(rows)))):
                bar.update(count)
    return measurement.curves()


def summary(curves: Curves) -> dict[str, float]:
    """The numbers that `LABELS` names. All but the first cover the frames before each rollout's blow-up."""
    predicted, true = mean_spectra(curves, curves["bounded"])
    correlation, late = curves["correlation"], np.s_[:, curves["correlation"].shape[1] // 2 :]
    return {
        "bounded_frames": float(curves["bounded"].min()),
        "one_step_error": _mean(curves["error"][:, 0]),
        "persistence_error": _mean(curves["true_change"][:, 0]),
        "rmse": _mean(curves["rmse"]),
        "correlated_frames": float((correlation > 0.8).cumprod(1).sum(1).mean()),
        "late_autocorrelation": _mean(curves["autocorrelation"][late]),
        "true_late_autocorrelation": _mean(curves["true_autocorrelation"][late]),
        "log_spectrum_error": log_spectrum_error(curves, curves["bounded"]),
        "relative_spectrum_error": math.sqrt(_mean((predicted / true - 1) ** 2)),
        "total_variation": _mean(curves["total_variation"]),
    }


def log_spectrum_error(curves: Curves, frames: np.ndarray) -> float:
    """The mean over shells of |log₁₀(predicted / true)|, for the mean spectra of each trajectory's first `frames`."""
    predicted, true = mean_spectra(curves, frames)
    return _mean(np.abs(np.log10(predicted.clip(min=1e-300) / true)))


def mean_spectra(curves: Curves, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Predicted and true, on the shells where the truth has any energy."""
    chosen = np.arange(curves["spectrum"].shape[1]) < frames[:, None]
    predicted, true = (
        torch.from_numpy(curves[name][chosen]).nanmean(0).numpy() for name in ("spectrum", "true_spectrum")
    )
    return predicted[true > 0], true[true > 0]


class _Measurement:
    def __init__(self, model: Forecaster, data: Dataset, rows: Sequence[int], frames: int) -> None:
        self.model, self.data, self.rows, self.frames = model, data, rows, frames
        self.start = model.config.in_steps
        indices = np.unique(np.linspace(0, min(self.start + frames, len(data.times)) - 1, 8).astype(int))
        example = torch.cat([self._read(row, index, index + 1) for row in rows[:2] for index in indices])
        self.observer, self.size = Observer(data, example), example.abs().movedim(1, 0).flatten(1).amax(1)
        self.predicted, self.true = Tally(self.observer), Tally(self.observer)
        self.bounded = np.full(len(rows), frames)
        self.series: dict[str, Tensor] = defaultdict(lambda: torch.full((len(rows), frames), math.nan).double())
        for name in ("spectrum", "true_spectrum"):
            self.series[name] = torch.full((len(rows), frames, len(self.observer.shell_sizes)), math.nan).double()

    def run(self, members: range) -> Iterator[int]:
        """Roll out some of the trajectories together. Yields the number of frames just measured."""
        history = self.model.with_channels(first_windows(self.data, [self.rows[m] for m in members], self.start)[0])
        limits = BLOW_UP * history.abs().transpose(1, 2).flatten(2).amax(2).maximum(self.size)
        limits, done, pending = torch.where(limits > 0, limits, math.inf), 0, []
        for block in rollout_blocks(self.model, history.to(next(self.model.parameters()).device), self.frames):
            pending.append(block.cpu())
            count = sum(part.shape[1] for part in pending)
            if done + count == self.frames or count * block[0, 0].numel() >= 2**17:
                for member, initial, frames, limit in zip(members, history[:, -1:], torch.cat(pending, 1), limits):
                    self._measure(member, done, initial, frames, limit)
                done, pending = done + count, []
                yield count * len(members)

    def curves(self) -> Curves:
        arrays = {**self.series, "total_variation": self.predicted.total_variation(self.true)}
        arrays |= self.predicted.densities() | {f"true_{name}": v for name, v in self.true.densities().items()}
        arrays |= {f"points/{name}": points for name, points in self.observer.points.items()}
        times = self.data.spacing * np.arange(1, self.frames + 1)
        return {name: values.numpy() for name, values in arrays.items()} | {"bounded": self.bounded, "time": times}

    def _measure(self, member: int, done: int, initial: Tensor, frames: Tensor, limit: Tensor) -> None:
        good = int((frames.abs().flatten(2).amax(2) <= limit).all(1).cumprod(0).sum())
        if good < len(frames):
            self.bounded[member] = min(self.bounded[member], done + good)
        truth = self._read(self.rows[member], self.start + done, self.start + done + len(frames))
        frames = frames[: max(0, self.bounded[member] - done)]
        ours, theirs = frames[: len(truth)], truth[: len(frames)]
        values = {
            "autocorrelation": _correlation(frames, initial),
            "true_autocorrelation": _correlation(truth, initial),
            "correlation": _correlation(ours, theirs),
            "rmse": _rms(ours - theirs),
            "error": _rms(ours - theirs) / _rms(theirs),
            "true_change": _rms(truth - initial) / _rms(truth),
        }
        for name, tally, part in (("spectrum", self.predicted, frames), ("true_spectrum", self.true, truth)):
            values |= {name: tally.add(part)} if len(part) else {}
        for name, value in values.items():
            self.series[name][member, done : done + len(value)] = value

    def _read(self, row: int, start: int, stop: int) -> Tensor:
        shape = (self.data.channels, *self.data.shape)
        return (
            self.data.read(row, start, stop).view(-1, *shape)
            if start < len(self.data.times)
            else torch.empty(0, *shape)
        )


def _rms(frames: Tensor) -> Tensor:
    return frames.double().flatten(1).square().mean(1).sqrt()


def _correlation(first: Tensor, second: Tensor) -> Tensor:
    """Pearson's, for each frame, about each channel's own mean."""
    first, second = (frames.double().flatten(2) for frames in (first, second))
    first, second = (frames - frames.mean(2, keepdim=True) for frames in (first, second))
    return (first * second).mean((1, 2)) / (_rms(first) * _rms(second))


def _mean(values: np.ndarray) -> float:
    return torch.from_numpy(values).nanmean().item()


def _stored_job(report: Path) -> dict[str, object]:
    try:
        return dict(json.loads(report.read_bytes())["job"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}

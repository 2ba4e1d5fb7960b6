"""Judge a long rollout: how long it lasts, how long it is right, and whether it keeps the flow's statistics."""

import json
import math
from pathlib import Path

import numpy as np
import torch

from fno.evaluation.figures import FIGURES, draw_rollouts
from fno.evaluation.measurement import Curves, rollout_curves
from fno.evaluation.scores import warn_of
from fno.evaluation.subject import ModelLike, subject_of
from torch_cfd._support.files import exclusive, replacing, require_writable
from torch_cfd._support.jobs import Job, Stored
from torch_cfd.storage import Dataset

CORRELATED = 0.8
SMALLEST_POWER = 1e-300
"""Stands for none, under a logarithm."""
LABELS = {
    "bounded_frames": "frames before the first blow-up",
    "one_step_error": "first frame's relative error",
    "persistence_error": "the same, of repeating the input",
    "rmse": "RMSE",
    "correlated_frames": f"frames with a correlation above {CORRELATED}",
    "late_autocorrelation": "correlation with the start, second half",
    "true_late_autocorrelation": "the same, of the truth",
    "log_spectrum_error": "log-spectrum error",
    "relative_spectrum_error": "relative spectrum error",
    "total_variation": "total-variation distance",
}


def evaluate_rollout(
    model: ModelLike,
    data: Path | str,
    out: Path | str,
    frames: int,
    samples: int | None = None,
    device: torch.device | str | None = None,
    overwrite: bool = False,
    *,
    in_steps: int | None = None,
    factory: str | None = None,
) -> Curves:
    """Measure a model's rollouts from the trajectories that it has not seen, or read the result if that is done.

    Args:
        model: Any module from history to future, or a model folder.
        data: The dataset.
        out: The folder for summary.json, curves.npz and the figures.
        frames: The length of each rollout.
        samples: At most this many trajectories.
        device: Where to move the model. By default a module stays where it is.
        overwrite: Do the work again, and replace those files.
        in_steps: The frames that a module takes, if `train`, `load` or `wrap` has not described it.
        factory: "package.module:factory", if the folder holds a user's own network.
    """
    out = Path(out)
    report = out / "summary.json"
    arrays = out / "curves.npz"
    figures = [out / name for name in FIGURES]
    with Dataset(data) as dataset, exclusive(report):
        subject = subject_of(model, dataset, samples, device, in_steps, factory)
        warn_of(subject.differences, dataset)
        rows = subject.rows
        job = Job.of(
            data=dataset.fingerprint_of(rows),
            rollout=frames,
            samples=len(rows),
            start=rows.start or None,
            **subject.identity(),
        )
        stored = _stored_job(report)
        if job.is_done(report, stored, overwrite) and arrays.exists() and figures[0].exists():
            with np.load(arrays) as file:
                return dict(file)
        for path in (report, arrays, *figures):
            require_writable(path, overwrite or bool(stored), dataset.path, *subject.files)

        curves = rollout_curves(subject.model, dataset, rows, frames, rows.start)
        arrays.unlink(missing_ok=True)  # written last, it marks the folder as finished
        numbers = {name: value if math.isfinite(value) else None for name, value in summary(curves).items()}
        with replacing(report) as temporary:
            temporary.write_text(json.dumps({"job": job.settings, **numbers}, indent=1) + "\n")
        draw_rollouts({subject.model.config.model: curves}, out)
        with replacing(arrays) as temporary:
            np.savez(temporary, allow_pickle=False, **curves)
    return curves


def summary(curves: Curves) -> dict[str, float]:
    """The numbers that `LABELS` names. All but the first cover the frames before each rollout's blow-up.

    Args:
        curves: What `evaluate_rollout` gave.
    """
    predicted, true = _mean_spectra(curves, curves["bounded"])
    correlation = curves["correlation"]
    second_half = np.s_[:, correlation.shape[1] // 2 :]
    return {
        "bounded_frames": float(curves["bounded"].min()),
        "one_step_error": _mean(curves["error"][:, 0]),
        "persistence_error": _mean(curves["true_change"][:, 0]),
        "rmse": _mean(curves["rmse"]),
        "correlated_frames": float((correlation > CORRELATED).cumprod(1).sum(1).mean()),
        "late_autocorrelation": _mean(curves["autocorrelation"][second_half]),
        "true_late_autocorrelation": _mean(curves["true_autocorrelation"][second_half]),
        "log_spectrum_error": log_spectrum_error(curves, curves["bounded"]),
        "relative_spectrum_error": math.sqrt(_mean((predicted / true - 1) ** 2)),
        "total_variation": _mean(curves["total_variation"]),
    }


def log_spectrum_error(curves: Curves, frames: np.ndarray) -> float:
    """The mean over shells of |log₁₀(predicted / true)|, for the mean spectra.

    Args:
        curves: What `evaluate_rollout` gave.
        frames: How many of each trajectory's first frames count, (trajectory,).
    """
    predicted, true = _mean_spectra(curves, frames)
    return _mean(np.abs(np.log10(predicted.clip(min=SMALLEST_POWER) / true)))


def _mean_spectra(curves: Curves, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Predicted and true, on the shells where the truth has any energy."""
    chosen = np.arange(curves["spectrum"].shape[1]) < frames[:, None]
    predicted = torch.from_numpy(curves["spectrum"][chosen]).nanmean(0).numpy()
    true = torch.from_numpy(curves["true_spectrum"][chosen]).nanmean(0).numpy()
    return predicted[true > 0], true[true > 0]


def _mean(values: np.ndarray) -> float:
    return torch.from_numpy(values).nanmean().item()


def _stored_job(report: Path) -> Stored:
    if not report.exists():
        return None
    try:
        return dict(json.loads(report.read_bytes())["job"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}

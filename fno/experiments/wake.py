"""The airfoil experiment's own parts: a non-periodic window of the wake, and a probe in it."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from scipy.stats import gaussian_kde, wasserstein_distance

from fno.data.seen import unseen
from fno.data.windows import first_windows
from fno.evaluation.measurement import Curves
from fno.evaluation.rollouts import roll_out
from fno.evaluation.statistics import PDF_POINTS
from fno.experiments.studies import Crop
from fno.models import Forecaster
from torch_cfd import operators
from torch_cfd._support.jobs import Job
from torch_cfd.grid import Grid
from torch_cfd.storage import Blueprint, Dataset, Piece, fill

PDF_DEVIATIONS = 4
"""The probe's PDF spans this many on each side of the true mean."""


def cropped(run: Path, out: Path, crop: Crop, stream: tuple[float, ...], overwrite: bool) -> Path:
    """Write the velocity in a window of one long run, cut into trajectories, with no equation.

    Args:
        run: A dataset with one trajectory of a vorticity.
        out: The dataset to write.
        crop: The window and the cuts.
        stream: The mean velocity, which a vorticity lacks.
        overwrite: Replace another job's file.
    """
    with Dataset(run) as data:
        grid = Grid(data.shape, data.length)
        frames = len(data.times) // crop.pieces
        window = [slice(first, first + points) for first, points in zip(crop.corner, crop.shape)]
        length = [side * points / whole for side, points, whole in zip(grid.length, crop.shape, grid.shape)]
        job = Job.of(command="crop", data=data.fingerprint, crop=json.dumps(crop))
        times = data.spacing * np.arange(frames)
        blueprint = Blueprint(job, {"velocity": 2}, range(crop.pieces), times.tolist(), crop.shape, length, data.dtype)

        def pieces(rows: list[int]) -> Iterator[Piece]:
            for row in rows:
                velocity = operators.velocity(grid, data.read(0, row * frames, (row + 1) * frames))[:, :, *window]
                velocity = velocity + velocity.new_tensor(stream)[:, None, None]
                yield Piece([row], 0, {"velocity": velocity[None].numpy()})

        fill(out, blueprint, pieces, 1, "crop", overwrite)
    return out


def probed(model: Forecaster, path: Path, probe: tuple[int, int], frames: int) -> Curves:
    """The velocity at one point, in a model's rollouts from its unseen trajectories and in the truth.

    Args:
        model: A trained one.
        path: The dataset.
        probe: The point's indices.
        frames: The length of each rollout.

    Returns:
        The PDF of each component, as `draw_rollouts` takes it, and "probe_distance": Wasserstein's distance between
        the two distributions in true standard deviations, averaged over the components.
    """
    forecasts = []
    truths = []
    with Dataset(path) as data, model.inference():
        for row in unseen(model, data):
            history, future = first_windows(data, [row], model.config.in_steps, frames)
            forecasts.append(roll_out(model, history.to(model.device), frames)[0, :, :, *probe].cpu())
            truths.append(future[0, :, :, *probe])
    curves = {}
    distances = []
    for name, ours, true in zip("uv", torch.cat(forecasts).T.numpy(), torch.cat(truths).T.numpy()):
        label = f"{name} at the probe"
        points = true.mean() + PDF_DEVIATIONS * true.std() * np.linspace(-1, 1, PDF_POINTS)
        is_usable = np.isfinite(ours).all() and np.ptp(ours) > 0
        curves[f"points/{label}"] = points
        curves[f"true_pdf/{label}"] = gaussian_kde(true)(points)
        curves[f"pdf/{label}"] = gaussian_kde(ours.astype(float))(points) if is_usable else np.full_like(points, np.nan)
        distances.append(wasserstein_distance(ours, true) / true.std())
    return curves | {"probe_distance": np.mean(distances, keepdims=True)}

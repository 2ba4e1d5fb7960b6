"""Pictures of one or more models' long rollouts, beside the truth."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from fno.evaluation.statistics import QR_BINS, QR_RANGE
from torch_cfd.plots import new_figure, save

FIGURES = ("rollout.png", "pdfs.png", "qr.png")
TRUTH: dict[str, Any] = {"color": "0.7", "linewidth": 3.5, "label": "truth"}
SMALLEST_ENERGY = 1e-35
"""Stands for none, on a logarithmic axis."""
MOST_PDFS = 12
QR_LEVELS = (1e-3, 1e-2, 1e-1)

Models = Mapping[str, Mapping[str, np.ndarray]]


def draw_rollouts(models: Models, folder: Path) -> None:
    """Save the `FIGURES`. Only 3-D flows have the Q–R figure.

    Args:
        models: The curves of each model, by its label.
        folder: Where to save them.
    """
    for name, figure in zip(FIGURES, (_series(models), _pdfs(models), _qr(models))):
        if figure:
            save(figure, folder / name)


def _series(models: Models) -> Figure:
    figure, ((truth, start), (spectrum, distance)) = new_figure(2, 2, width=4.3, height=3.0)
    first = next(iter(models.values()))
    times = first["time"]
    shells = np.arange(1, len(first["total_variation"]) + 1)
    start.semilogx(times, _mean(first["true_autocorrelation"], 0), **TRUTH)
    spectrum.loglog(shells, _mean(first["true_spectrum"], (0, 1)).clip(min=SMALLEST_ENERGY), **TRUTH)
    for number, (label, curves) in enumerate(models.items()):
        lasted = int(curves["bounded"].min())
        style = {"color": f"C{number}", "label": f"{label} (blows up after {lasted})" if lasted < len(times) else label}
        truth.semilogx(times, _mean(curves["correlation"], 0), **style)
        start.semilogx(times, _mean(curves["autocorrelation"], 0), **style)
        spectrum.loglog(shells, _mean(curves["spectrum"], (0, 1)), **style)
        distance.plot(shells, curves["total_variation"], **style)
    truth.set(xlabel="$t$", ylabel="correlation with the truth")
    start.set(xlabel="$t$", ylabel="correlation with the start")
    spectrum.set(xlabel="shell", ylabel="mean energy")
    distance.set(xlabel="shell", ylabel="total-variation distance", ylim=(0, 1.02))
    spectrum.legend(frameon=False, fontsize="small")
    return figure


def _pdfs(models: Models) -> Figure:
    first = next(iter(models.values()))
    names = [key.removeprefix("pdf/") for key in first if key.startswith("pdf/")][:MOST_PDFS]
    columns = 2 if len(names) == 4 else min(len(names), 3)
    figure, axes = new_figure(math.ceil(len(names) / columns), columns, width=3.6)
    for panel, name in zip(axes.flat, names):
        points = first[f"points/{name}"]
        true = first[f"true_pdf/{name}"]
        panel.plot(points, true, **TRUTH)
        for number, (label, curves) in enumerate(models.items()):
            panel.plot(points, curves[f"pdf/{name}"], color=f"C{number}", label=label)
        panel.set(xlabel=name, ylabel="density", yscale="log", ylim=(1e-5 * true.max(), 4 * true.max()))
    for panel in axes.flat[len(names) :]:
        panel.set_axis_off()
    axes[0, 0].legend(frameon=False, fontsize="x-small")
    return figure


def _qr(models: Models) -> Figure | None:
    first = next(iter(models.values()))
    keys = [key for key in first if key.startswith("qr/")]
    if not keys:
        return None
    figure, (axes,) = new_figure(1, len(keys), width=3.5, height=3.4)
    centres = QR_RANGE * ((2 * np.arange(QR_BINS) + 1) / QR_BINS - 1)
    for panel, key in zip(axes, keys):
        panel.contour(centres, centres, first[f"true_{key}"].T, QR_LEVELS, colors="0.7", linewidths=3)
        panel.plot([], **TRUTH)
        for number, (label, curves) in enumerate(models.items()):
            panel.contour(centres, centres, np.nan_to_num(curves[key]).T, QR_LEVELS, colors=f"C{number}", linewidths=1)
            panel.plot([], color=f"C{number}", label=label)
        r = np.linspace(-3, 3, 201)
        panel.plot(r, -np.cbrt(27 / 4 * r**2), "k:", linewidth=0.8)  # where the discriminant vanishes
        panel.set(xlabel="$R$", ylabel="$Q$", xlim=(-3, 3), ylim=(-4, 6), title=f"filter width {key[3:]} L")
    axes[0].legend(frameon=False, fontsize="small")
    return figure


def _mean(values: np.ndarray, axes: int | tuple[int, ...]) -> np.ndarray:
    return torch.from_numpy(values).nanmean(axes).numpy()

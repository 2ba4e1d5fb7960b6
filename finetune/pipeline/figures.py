"""The pipeline's pictures. All but the convergence show the first test trajectory."""

import json
from pathlib import Path

import numpy as np
import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from finetune.forecasts import ModelForecasts
from finetune.residuals import residual
from fno import load
from torch_cfd.diagnostics import relative_error
from torch_cfd.equations.base import Equation
from torch_cfd.plots import draw_field, draw_spectrum, new_figure, picture, save
from torch_cfd.storage import Dataset

NAMES = ("fields.png", "spectra.png", "convergence.png", "residual.png")


@torch.no_grad()
def draw_all(folder: Path, forecasts: ModelForecasts, refined: Dataset, epochs: int) -> None:
    """Write the pictures `NAMES`.

    Args:
        folder: The experiment's.
        forecasts: The network's.
        refined: Their refinement, with a solved truth.
        epochs: How long the network was trained.
    """
    flow = refined.equation(0)
    truth, prediction = (torch.from_numpy(refined.file[name][0, -2:]) for name in ("truth", "prediction"))
    tuned = refined.read(0, -2)
    models = {}
    if epochs > 1 and (folder / "model-epoch-1").exists():
        history = forecasts.history(0, torch.device("cpu"))[None].float()
        models["1 epoch"] = load(folder / "model-epoch-1")(history)[0, -1].double()
    models |= {f"{epochs} epochs": prediction[-1], "refined": tuned[-1]}
    stepper = json.loads(refined.attributes["settings"])["stepper"]
    dt = float(refined.file["dt"][0])
    before, after = (residual(flow, frames, refined.times[-2:], dt, stepper)[0] for frames in (prediction, tuned))
    drawn = (
        _fields(flow, truth[-1], prediction[-1], tuned[-1]),
        _spectra(flow, truth[-1], models),
        _convergence(refined),
        _residuals(flow, before, after),
    )
    for name, figure in zip(NAMES, drawn):
        save(figure, folder / name)


def _vorticity(flow: Equation, field: Tensor) -> np.ndarray:
    return next(iter(picture(flow, field).values()))


def _fields(flow: Equation, truth: Tensor, prediction: Tensor, refined: Tensor) -> Figure:
    figure, (axes,) = new_figure(1, 5, width=2.75, height=2.5)
    limit = float(np.abs(_vorticity(flow, truth)).max())
    for panel, title, field in zip(axes, ("truth", "prediction", "refined"), (truth, prediction, refined)):
        image = draw_field(panel, _vorticity(flow, field), flow.grid.length, title, limit)
    figure.colorbar(image, ax=axes[:3], label=r"$\omega$ at the final frame", shrink=0.85, pad=0.02)
    for panel, title, field in zip(axes[3:], ("before", "after"), (prediction, refined)):
        title = f"error {title}: {relative_error(field, truth, truth.ndim):.1e}"
        figure.colorbar(draw_field(panel, _vorticity(flow, field - truth), flow.grid.length, title), shrink=0.85)
    for panel in axes:
        panel.label_outer()
    return figure


def _spectra(flow: Equation, truth: Tensor, models: dict[str, Tensor]) -> Figure:
    figure, ((fields, errors),) = new_figure(1, 2, width=4.2, height=3.3)
    draw_spectrum(fields, flow, truth, "enstrophy", label="truth", color="0.75", linewidth=4)
    for number, (label, field) in enumerate(models.items()):
        draw_spectrum(fields, flow, field, "enstrophy", label=label, color=f"C{number}")
        draw_spectrum(errors, flow, field - truth, "enstrophy", color=f"C{number}")
    fields.set_title("final frame")
    errors.set_title("its error")
    fields.legend(frameon=False)
    return figure


def _convergence(refined: Dataset) -> Figure:
    figure, ((residuals, errors),) = new_figure(1, 2, width=4.2, height=3.3)
    norms = refined.file["residuals"][:]
    norms = np.maximum(norms, np.finfo(float).eps * norms[:, :1])  # a window of one frame leaves exactly 0
    residuals.semilogy(norms.T, marker="o", markersize=3, linewidth=1)
    residuals.set(xlabel="update", ylabel=f"{refined.attributes['norm']} residual", title="each test trajectory")
    residuals.xaxis.set_major_locator(MaxNLocator(integer=True))
    for stage in ("before", "after"):
        errors.loglog(
            refined.file[f"error_{stage}"][:], refined.file[f"estimate_{stage}"][:], "o", label=f"{stage} tuning"
        )
    span = np.array(errors.get_xlim())
    errors.fill_between(span, span / 2, 2 * span, color="0.85", label="within a factor of 2")
    errors.set(xlabel="true error", ylabel="estimated error", title="the estimate")
    errors.legend(frameon=False)
    return figure


def _residuals(flow: Equation, before: Tensor, after: Tensor) -> Figure:
    figure, axes = new_figure(2, 2, width=3.9, height=3.1)
    fields = [_vorticity(flow, field) for field in (before, after)]
    spectra = [np.abs(np.fft.fftshift(np.fft.fft2(field, norm="forward"))) + 1e-30 for field in fields]
    scale = LogNorm(1e-4 * spectra[1].max(), max(spectrum.max() for spectrum in spectra), clip=True)
    half = [n // 2 for n in flow.grid.shape]
    for (space, frequency), stage, field, spectrum in zip(axes.T, ("before", "after"), fields, spectra):
        figure.colorbar(draw_field(space, field, flow.grid.length, f"last residual, {stage} tuning"))
        image = frequency.imshow(
            spectrum.T, origin="lower", norm=scale, cmap="magma", extent=(-half[0], half[0], -half[1], half[1])
        )
        frequency.set(xlabel="mode along $x$", ylabel="mode along $y$")
        figure.colorbar(image, label=r"$|\hat R|$")
    return figure

"""Figures of a trajectory."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation, PillowWriter
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from torch import Tensor

from torch_cfd import diagnostics, operators
from torch_cfd._support.files import replacing, require_writable
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset

MOST_ANIMATED_FRAMES, MOST_SERIES_FRAMES = 120, 1000


def new_figure(rows: int, columns: int, width: float = 3.2, height: float = 2.7) -> tuple[Figure, Any]:
    """A figure that needs no display, and its axes as a 2-D array."""
    figure = Figure((width * columns, height * rows), dpi=150, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def save(figure: Figure, path: Path) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, bbox_inches="tight")


def draw_field(
    axes: Axes, values: np.ndarray, length: Sequence[float], title: str, limit: float | None = None
) -> AxesImage:
    """A 2-D field (x, y), on a colour scale that is symmetric about zero."""
    limit = limit or float(np.abs(values).max()) or 1.0
    image = axes.imshow(
        values.T, origin="lower", extent=(0, length[0], 0, length[1]), cmap="RdBu_r", vmin=-limit, vmax=limit
    )
    axes.set(title=title, xlabel="$x$", ylabel="$y$")
    return image


def draw_spectrum(axes: Axes, equation: Equation, field: Tensor, quantity: str, **style: Any) -> None:
    """A shell spectrum, averaged over any leading dimensions, up to the last whole shell."""
    wavenumbers, values = diagnostics.spectrum(equation, field.double(), quantity)
    shown = (wavenumbers > 0) & (wavenumbers <= min(equation.grid.max_wavenumbers))
    axes.loglog(wavenumbers[shown], values.reshape(-1, len(wavenumbers)).mean(0)[shown].clamp(min=1e-35), **style)
    axes.set(xlabel="$|k|$", ylabel=f"{quantity} per shell")


def picture(equation: Equation, field: Tensor) -> dict[str, np.ndarray]:
    """What to show of one frame, by label: the vorticity and any scalars, on the plane z = Lz/8 in 3-D."""
    grid = equation.grid
    flow, scalars = field.reshape(-1, *grid.shape).tensor_split([equation.flow_fields])
    curl = flow if equation.flow_fields == 1 else operators.vorticity(grid, flow).reshape(-1, *grid.shape)
    shown = {("$u$", r"$\omega$", r"$\omega_z$")[grid.ndim - 1]: curl[-1]} | {
        rf"$\theta_{i + 1}$": s for i, s in enumerate(scalars)
    }
    return {
        label: (values[..., grid.shape[-1] // 8] if grid.ndim == 3 else values).numpy()
        for label, values in shown.items()
    }


def plot_dataset(
    path: Path, folder: Path, kinds: Sequence[str], sample: int = 0, suffix: str = "png", overwrite: bool = False
) -> Iterator[Path]:
    """Draw each kind of figure into `folder`, and yield its path."""
    targets = {kind: folder / f"{kind}.{'gif' if kind == 'animation' else suffix}" for kind in kinds}
    for target in targets.values():
        require_writable(target, overwrite)
    with Dataset(path, allow_unfinished=True) as data:
        if not 0 <= sample < data.samples or not data.frames_written[sample]:
            raise InputError(f"{path} has no frames of sample {sample}")
        trajectory = _Trajectory(data, sample)
        for kind, target in targets.items():
            if kind == "animation":
                trajectory.animate(target)
            else:
                save(getattr(trajectory, kind)(), target)
            yield target


class _Trajectory:
    def __init__(self, data: Dataset, sample: int) -> None:
        self.data, self.sample, self.equation = data, sample, data.equation(sample)

    def frames(self, most: int) -> Iterator[tuple[float, Tensor]]:
        """Up to `most` frames, evenly spread, with their times."""
        count = int(self.data.frames_written[self.sample])
        for index in np.linspace(0, count - 1, min(most, count)).round().astype(int):
            yield float(self.data.times[index]), self.data.read(self.sample, index, index + 1)[0]

    def fields(self) -> Figure:
        if self.equation.grid.ndim == 1:
            figure, axes = new_figure(1, 1, width=7)
            times, frames = zip(*self.frames(MOST_SERIES_FRAMES))
            image = draw_field(axes[0, 0], np.stack(frames), (1, self.data.length[0]), "")
            image.set_extent((times[0], max(times[-1], times[0] + 1e-9), 0, self.data.length[0]))
            axes[0, 0].set(xlabel="$t$", ylabel="$x$", aspect="auto")
            figure.colorbar(image, label="$u$")
            return figure
        pictures = {time: picture(self.equation, frame) for time, frame in self.frames(4)}
        labels = list(next(iter(pictures.values())))
        figure, axes = new_figure(len(labels), len(pictures), width=2.8)
        for row, label in zip(axes, labels):
            limit = max(float(np.abs(shown[label]).max()) for shown in pictures.values())
            for panel, (time, shown) in zip(row, pictures.items()):
                image = draw_field(panel, shown[label], self.data.length, f"$t = {time:.4g}$", limit)
                panel.label_outer()
            figure.colorbar(image, ax=row, label=label, shrink=0.85)
        return figure

    def spectra(self) -> Figure:
        figure, axes = new_figure(1, 2, width=3.6)
        for time, frame in self.frames(4):
            for panel, quantity in zip(axes[0], diagnostics.QUANTITIES):
                draw_spectrum(panel, self.equation, frame, quantity, label=f"$t = {time:.4g}$")
        axes[0, 0].legend(frameon=False)
        return figure

    def series(self) -> Figure:
        measures = (diagnostics.energy, diagnostics.enstrophy, diagnostics.dissipation)
        table = np.array(
            [
                [time, *(measure(self.equation, frame).item() for measure in measures)]
                for time, frame in self.frames(MOST_SERIES_FRAMES)
            ]
        )
        figure, axes = new_figure(1, len(measures))
        for panel, measure, values in zip(axes[0], measures, table.T[1:]):
            panel.plot(table[:, 0], values)
            panel.set(xlabel="$t$", ylabel=measure.__name__)
        return figure

    def animate(self, path: Path) -> None:
        pictures = [
            (time, *next(iter(picture(self.equation, frame).items())))
            for time, frame in self.frames(MOST_ANIMATED_FRAMES)
        ]
        _, label, first = pictures[0]
        limit = max(float(np.abs(values).max()) for *_, values in pictures) or 1.0
        figure, ((axes,),) = new_figure(1, 1, width=4.4, height=3.6)
        if first.ndim == 1:
            (line,) = axes.plot(self.equation.grid.coordinates()[0], first)
            axes.set(xlabel="$x$", ylabel=label, ylim=(-limit, limit), title="$t$")
        else:
            figure.colorbar(image := draw_field(axes, first, self.data.length, "$t$", limit), label=label)
        figure.draw_without_rendering()
        figure.set_layout_engine("none")

        def show(index: int) -> list[Any]:
            time, _, values = pictures[index]
            line.set_ydata(values) if first.ndim == 1 else image.set_data(values.T)
            return [axes.set_title(f"t = {time:.4g}")]

        with replacing(path) as temporary:
            FuncAnimation(figure, show, len(pictures)).save(temporary, PillowWriter(fps=15), dpi=100)

"""Figures of a trajectory of any equation."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from torch_cfd import diagnostics
from torch_cfd._support.files import replacing, require_writable
from torch_cfd.equations.base import Equation
from torch_cfd.plots.drawing import (
    draw_frame,
    draw_shells,
    draw_spectrum,
    fit_colours,
    new_figure,
    new_panels,
    picture,
    readable,
    save,
    value_range,
)
from torch_cfd.plots.frames import Frames, NoWholeFrame, Subject, Times, Values, opened, stored
from torch_cfd.runs.statistics import reported
from torch_cfd.storage import Dataset

logger = logging.getLogger(__name__)

OF_WHOLE_FRAMES = ("spectra", "series")
STILL_FRAMES = 4
MOST_ANIMATED_FRAMES = 120
MOST_SERIES_FRAMES = 1000
MOST_PANELS = 12
"""Of fields or quantities in one figure. More could not be read."""
FRAMES_PER_SECOND = 15
ANIMATION_DOTS_PER_INCH = 100


def fields(subject: Subject, frames: Values = None, times: Times = None, *, sample: int = 0) -> Figure:
    """Each field at four times, or in 1-D over space and time.

    Args:
        subject: An equation, or a dataset or its path.
        frames: With an equation, what `solve` returned: ([...,] [time,] *field_shape), as a tensor or an array.
        times: Their times, (time,). By default the frames are numbered.
        sample: Which trajectory of a dataset, or of the flattened batch.
    """
    with opened(subject, frames, times, sample) as trajectory:
        return _fields(trajectory)


def spectra(subject: Subject, frames: Values = None, times: Times = None, *, sample: int = 0) -> Figure:
    """The shell spectra of the equation's quantities, or else of its fields, at four times. See `fields`."""
    with opened(subject, frames, times, sample) as trajectory:
        return _spectra(trajectory)


def series(subject: Subject, frames: Values = None, times: Times = None, *, sample: int = 0) -> Figure:
    """The equation's quantities over time, and the dissipation of its energy. The arguments are those of `fields`."""
    with opened(subject, frames, times, sample) as trajectory:
        return _series(trajectory)


def animation(
    subject: Subject,
    frames: Values = None,
    times: Times = None,
    *,
    path: Path | str,
    sample: int = 0,
    overwrite: bool = False,
) -> Path:
    """Write a GIF of the first field to `path`, which must be new unless told to `overwrite`. See `fields`."""
    require_writable(Path(path), overwrite)
    with opened(subject, frames, times, sample) as trajectory:
        _animate(trajectory, Path(path))
    return Path(path)


def plot_dataset(
    path: Path, folder: Path, kinds: Sequence[str], sample: int = 0, suffix: str = "png", overwrite: bool = False
) -> Iterator[Path]:
    """Draw figures of a dataset into files, and yield the path of each once it is written.

    Args:
        path: The dataset.
        folder: Where the files go.
        kinds: Any of fields, spectra, series and animation.
        sample: Which trajectory.
        suffix: The format of the still figures.
        overwrite: Replace figures that exist.
    """
    stills = {"fields": _fields, "spectra": _spectra, "series": _series}
    targets = {kind: folder / f"{kind}.{suffix if kind in stills else 'gif'}" for kind in kinds}
    for target in targets.values():
        require_writable(target, overwrite, path)
    with Dataset(path, allow_unfinished=True) as data:
        trajectory = stored(data, sample)
        for kind, target in targets.items():
            if kind == "animation":
                _animate(trajectory, target)
                yield target
                continue
            try:
                figure = stills[kind](trajectory)
            except NoWholeFrame as error:
                if set(kinds) <= set(OF_WHOLE_FRAMES):
                    raise
                logger.warning("leaving out the %s, since %s", kind, error)
                continue
            save(figure, target)
            yield target


def _pictures(trajectory: Frames, most: int, panels: int = MOST_PANELS) -> tuple[list[float], dict[str, list[Any]]]:
    """Some times, and under each label the pictures at those times."""
    times = []
    pictures: dict[str, list[Any]] = {}
    for time, frame in trajectory.spread(most):
        times.append(time)
        for label, values in list(picture(trajectory.flow, frame).items())[:panels]:
            pictures.setdefault(label, []).append(values.copy())  # a view would keep a whole 3-D frame alive
    return times, pictures


def _fields(trajectory: Frames) -> Figure:
    grid = trajectory.flow.grid
    if grid.ndim == 1:
        return _space_and_time(trajectory)
    times, pictures = _pictures(trajectory, STILL_FRAMES)
    figure, axes = new_figure(len(pictures), len(times), width=2.8)
    for row, (label, frames) in zip(axes, pictures.items()):
        for panel, time, values in zip(row, times, frames):
            image = draw_frame(panel, trajectory.flow, values, frames, trajectory.title(time))
            panel.label_outer()
        figure.colorbar(image, ax=row, label=label, shrink=0.85)
    return figure


def _space_and_time(trajectory: Frames) -> Figure:
    (points,) = trajectory.flow.grid.coordinates()
    times, pictures = _pictures(trajectory, MOST_SERIES_FRAMES)
    figure, axes = new_figure(len(pictures), 1, width=7)
    for (panel,), (label, frames) in zip(axes, pictures.items()):
        if len(times) == 1:
            panel.plot(points, frames[0])
            panel.set(xlabel="$x$", ylabel=label)
            continue
        mesh = panel.pcolormesh(times, points, np.stack(frames).T, cmap="RdBu_r", rasterized=True)
        fit_colours(mesh, frames)
        panel.set(xlabel=trajectory.time_label, ylabel="$x$")
        figure.colorbar(mesh, label=label)
    return figure


def _spectra(trajectory: Frames) -> Figure:
    flow = trajectory.flow
    names = (flow.spectral_quantities or flow.channel_names)[:MOST_PANELS]
    figure, panels = new_panels(len(names), width=3.6)
    for time, frame in trajectory.spread_whole(STILL_FRAMES):
        label = trajectory.title(time)
        if flow.spectral_quantities:
            for panel, name in zip(panels, names):
                draw_spectrum(panel, flow, frame, name, label=label)
        else:
            wavenumbers, powers = diagnostics.field_spectra(flow, frame.double())
            for panel, name, power in zip(panels, names, powers):
                draw_shells(panel, flow.grid, wavenumbers, power, f"power of {name}", label=label)
    panels[0].legend(frameon=False)
    return figure


def _series(trajectory: Frames) -> Figure:
    times = []
    rows = []
    for time, frame in trajectory.spread_whole(MOST_SERIES_FRAMES):
        times.append(time)
        rows.append(_measures(trajectory.flow, frame))
    names = list(rows[0])[:MOST_PANELS]
    figure, panels = new_panels(len(names))
    for panel, name in zip(panels, names):
        panel.plot(times, [row[name] for row in rows], marker="o" if len(times) == 1 else "")
        panel.set(xlabel=trajectory.time_label, ylabel=readable(name))
    return figure


def _measures(flow: Equation, frame: Tensor) -> dict[str, float]:
    measures = reported(flow, frame)
    if "energy" in flow.spectral_quantities:
        measures["dissipation"] = diagnostics.dissipation(flow, frame).item()
    return measures


def _animate(trajectory: Frames, path: Path) -> None:
    grid = trajectory.flow.grid
    times, pictures = _pictures(trajectory, MOST_ANIMATED_FRAMES, panels=1)
    ((label, frames),) = pictures.items()
    figure, ((panel,),) = new_figure(1, 1, width=4.4, height=3.6)
    if grid.ndim == 1:
        (line,) = panel.plot(grid.coordinates()[0], frames[0])
        panel.update_datalim([(0, end) for end in value_range(frames)])
        panel.autoscale_view()
        panel.set(xlabel="$x$", ylabel=label, title="$t$")
        redraw = line.set_ydata
    else:
        image = draw_frame(panel, trajectory.flow, frames[0], frames, "$t$")
        figure.colorbar(image, label=label)
        redraw = image.set_data
    # The axes and the colour bar are drawn once, and each frame only draws over them.
    figure.set_dpi(ANIMATION_DOTS_PER_INCH)
    canvas = FigureCanvasAgg(figure)
    changing = [*panel.images, *panel.lines, *panel.collections, *panel.spines.values(), panel.title]
    canvas.draw()
    figure.set_layout_engine("none")
    for artist in changing:
        artist.set_animated(True)
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)

    def shown(index: int) -> Image.Image:
        canvas.restore_region(background)
        redraw(frames[index].T)
        panel.title.set_text(trajectory.title(times[index]).replace("$", ""))  # plain text draws faster
        for artist in changing:
            panel.draw_artist(artist)
        return (
            Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE)
        )

    first, *others = map(shown, range(len(times)))
    with replacing(path) as temporary:
        first.save(temporary, "GIF", save_all=True, append_images=others, duration=1000 // FRAMES_PER_SECOND, loop=0)

"""The pieces that every figure is made of."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from torch import Tensor

from torch_cfd import diagnostics, operators
from torch_cfd._support.files import replacing
from torch_cfd.equations.base import Equation
from torch_cfd.forcings.obstacles.penalties import Obstacle
from torch_cfd.grid import Grid

DOTS_PER_INCH = 150
SMALLEST_SHOWN = 1e-35
"""An empty shell is drawn at this height, since a logarithmic axis has no 0."""
OVERSHOOT = 0.02
"""A field such as a concentration may ripple past zero by this share of its size, and still count as one-sided."""
BOUNDARY_LAYER_SHARE = 0.005
"""Of the points, at each end of the colour scale. An obstacle's boundary layers would otherwise wash out its wake."""
MOST_COLUMNS = 4
GAP_COLOUR = "black"
"""White would read as zero."""
PLANE_HEIGHT = 1 / 8
"""Of the box, for the plane that shows a 3-D field. Symmetric flows vanish on the planes at 0, 1/4 and 1/2."""


def new_figure(rows: int, columns: int, width: float = 3.2, height: float = 2.7) -> tuple[Figure, Any]:
    """A figure, and its axes as an array (`rows`, `columns`). Each panel is `width` by `height` inches."""
    figure = Figure((width * columns, height * rows), dpi=DOTS_PER_INCH, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def new_panels(count: int, width: float = 3.2) -> tuple[Figure, list[Axes]]:
    """A figure with `count` panels of `width` inches, in rows that fit a page."""
    rows = math.ceil(count / MOST_COLUMNS)
    figure, axes = new_figure(rows, math.ceil(count / rows), width)
    for spare in axes.flat[count:]:
        spare.remove()
    return figure, list(axes.flat[:count])


def save(figure: Figure, path: Path | str) -> None:
    """Write `figure` to `path`, in the format of its suffix. The file appears only once it is whole."""
    with replacing(Path(path)) as temporary:
        figure.savefig(temporary, bbox_inches="tight")


def draw_field(
    axes: Axes, values: np.ndarray, length: Sequence[float], title: str, limit: float | None = None
) -> AxesImage:
    """Draw a 2-D field on a colour scale that is symmetric about zero.

    Args:
        axes: The panel.
        values: The field, (x, y).
        length: The box's two sides.
        title: The panel's.
        limit: The top of the scale. By default it is the largest magnitude.
    """
    limit = limit or max(map(abs, value_range([values]))) or 1.0
    extent = (0, length[0], 0, length[1])
    image = axes.imshow(values.T, origin="lower", extent=extent, cmap="RdBu_r", vmin=-limit, vmax=limit)
    axes.set(facecolor=GAP_COLOUR, title=title, xlabel="$x$", ylabel="$y$")
    return image


def draw_spectrum(axes: Axes, equation: Equation, field: Tensor, quantity: str, **style: Any) -> None:
    """Draw a shell spectrum, averaged over any leading dimensions.

    Args:
        axes: The panel.
        equation: It defines the quantity.
        field: (..., *equation.field_shape).
        quantity: One of the equation's `spectral_quantities`.
        **style: For matplotlib's `loglog`.
    """
    wavenumbers, values = diagnostics.spectrum(equation, field.detach().cpu().double(), quantity)
    draw_shells(axes, equation.grid, wavenumbers, values.reshape(-1, len(wavenumbers)).mean(0), quantity, **style)


def draw_shells(axes: Axes, grid: Grid, wavenumbers: Tensor, values: Tensor, name: str, **style: Any) -> None:
    """Draw the magnitude of a spectrum up to the last whole shell.

    Args:
        axes: The panel.
        grid: The spectrum's.
        wavenumbers: (shell,).
        values: (shell,).
        name: What the shells hold.
        **style: For matplotlib's `loglog`.
    """
    shown = (wavenumbers > 0) & (wavenumbers <= min(grid.max_wavenumbers))
    axes.loglog(wavenumbers[shown], values[shown].abs().clamp(min=SMALLEST_SHOWN), **style)
    axes.set(xlabel="$|k|$", ylabel=f"{readable(name)} per shell")


def picture(equation: Equation, field: Tensor) -> dict[str, np.ndarray]:
    """What to show of one frame, by label: a velocity by its vorticity, and every other field as it is.

    Args:
        equation: It names the fields.
        field: Shaped as `equation.field_shape`.

    Returns:
        Arrays (x,) or (x, y). A 3-D field is cut at z = Lz/8.
    """
    grid = equation.grid
    channels = field.detach().cpu().reshape(-1, *grid.shape)
    shown: dict[str, Tensor] = {}
    for variable in equation.unknowns:
        part = equation.channels[variable.name]
        is_the_flow = variable == equation.momentum
        if variable.kind == "velocity" and grid.ndim > 1:
            symbol = r"$\omega$" if grid.ndim == 2 else r"$\omega_z$"
            shown[symbol if is_the_flow else f"curl of {variable.name}"] = _spin(grid, channels[part])
        elif variable.name == "vorticity" and not variable.components:
            shown[r"$\omega$"] = channels[part.start]
        else:
            shown.update(zip(equation.channel_names[part], channels[part]))
    return {readable(label): _in_plane(grid, values).numpy() for label, values in shown.items()}


def readable(name: str) -> str:
    """The `name` of a variable or a quantity as words. A formula stays as it is."""
    return name if name.startswith("$") else name.replace("_", " ")


def draw_frame(
    axes: Axes, equation: Equation, values: np.ndarray, frames: Sequence[np.ndarray], title: str
) -> AxesImage:
    """Draw one of a field's 2-D frames, on a colour scale that suits them all, with any obstacles in grey.

    Args:
        axes: The panel.
        equation: Whose field it is.
        values: The frame, (x, y).
        frames: All that share the scale.
        title: The panel's.
    """
    grid = equation.grid
    image = draw_field(axes, values, grid.length, title)
    masks = [part.mask(grid).detach() for part in equation.forcings if isinstance(part, Obstacle)]
    fit_colours(image, frames, BOUNDARY_LAYER_SHARE if masks else 0.0)
    for mask in masks:
        solid = np.ma.masked_less(_in_plane(grid, mask).numpy(), 0.5)
        axes.imshow(solid.T, origin="lower", extent=image.get_extent(), cmap=ListedColormap(["grey"]))
    return image


def fit_colours(image: Any, frames: Sequence[np.ndarray], clipped: float = 0.0) -> None:
    """Give an image one colour scale for several frames. It is symmetric about zero, unless they stay on one side.

    Args:
        image: What was drawn.
        frames: All that share the scale.
        clipped: The share of a frame's values that may lie beyond each end.
    """
    lowest, highest = value_range(frames, clipped)
    limit = max(-lowest, highest)
    is_one_sided = min(-lowest, highest) < OVERSHOOT * limit and lowest < highest
    if is_one_sided:
        image.set(cmap="viridis", clim=(lowest, highest))
    elif limit:
        image.set(clim=(-limit, limit))


def value_range(frames: Sequence[np.ndarray], clipped: float = 0.0) -> tuple[float, float]:
    """The lowest and the highest value in `frames` outside their gaps, with `clipped` as in `fit_colours`."""
    known = (frame[~np.isnan(frame)] for frame in frames)
    ends = [np.quantile(values, [clipped, 1 - clipped]) for values in known if values.size]
    return (float(np.min(ends)), float(np.max(ends))) if ends else (0.0, 0.0)


def _spin(grid: Grid, velocity: Tensor) -> Tensor:
    """∂x v − ∂y u. A transform would spread a gap everywhere, so a velocity with gaps gets central differences."""
    if not velocity.isnan().any():
        return operators.vorticity(grid, velocity).reshape(-1, *grid.shape)[-1]

    def slope(values: Tensor, axis: int) -> Tensor:
        return (values.roll(-1, axis) - values.roll(1, axis)) * grid.shape[axis] / (2 * grid.length[axis])

    return slope(velocity[1], 0) - slope(velocity[0], 1)


def _in_plane(grid: Grid, values: Tensor) -> Tensor:
    return values[..., int(PLANE_HEIGHT * grid.shape[2])] if grid.ndim == 3 else values

"""Find the trajectories in a file of no particular layout, from its names, coordinates and attributes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torch_cfd.errors import InputError
from torch_cfd.storage.arrays import names
from torch_cfd.storage.arrays.axes import AxisNamer, Coordinate, coordinates_along, loose_coordinates
from torch_cfd.storage.arrays.file import ArrayFile
from torch_cfd.storage.arrays.geometry import Side, is_even, side_of, simplicity
from torch_cfd.storage.arrays.selection import Selection, component_order, select
from torch_cfd.storage.arrays.trajectories import Trajectories, View

PARAMETERS = {"viscosity": ("viscosity", "nu", "visc"), "drag": ("drag",)}
"""The settings that a file may state, each with the names that it goes by."""
BOX_NAMES = ("length", "l", "domain_size", "domain_extent", "box_size")


@dataclass(frozen=True)
class Request:
    """What the user has said of a file.

    Args:
        variable: The array to take, or several with commas between.
        axes: A letter of "ntcxyz" for each of its axes.
        ndim: The number of space axes of the stated equation.
        fields: The stated equation's variables, each with its number of components, or 0 for no such axis.
        plain: Whether the arrays are to be kept as they are.
        length_given: Whether a flag gives the box.
        one_frame: Whether a single frame is expected.
    """

    variable: str | None = None
    axes: str | None = None
    ndim: int | None = None
    fields: Mapping[str, int] = field(default_factory=dict)
    plain: bool = False
    length_given: bool = False
    one_frame: bool = False


def find_trajectories(file: ArrayFile, request: Request) -> Trajectories:
    """Read a file by what it states.

    Args:
        file: An open file.
        request: What the user has said of it.

    Raises:
        InputError: The file is ambiguous. The message names the flag that settles it.
    """
    selection = select(file, request.variable, request.fields, request.ndim, request.plain)
    views, by_place = _views(file, selection, request)
    coordinates = [coordinates_along(file, view.name, view.axes) for view in views]
    times = coordinates[0].get("t")
    found = Trajectories(views, times=None if times is None else times.values, kind=selection.kind, by_place=by_place)
    found.notes += [f"{view.name} {file.shape(view.name)} is read with the axes {view.axes}" for view in views]
    _read_parameters(found)
    _read_source(found)
    _note_what_is_left(found, coordinates)
    sides = measure(found, coordinates, request.plain)
    if not request.plain:
        _read_box(found, sides, request.length_given)
        _read_staggering(found)
        found.movable = True
    return found


def measure(found: Trajectories, coordinates: Sequence[Mapping[str, Coordinate]], plain: bool = False) -> list[Side]:
    """Turn falling axes round, drop repeated end points, and set the offsets.

    Args:
        found: Trajectories, which are changed in place.
        coordinates: For each of their views, the coordinates of its axes under their letters.
        plain: Keep every point, and accept uneven ones.

    Returns:
        Each side of the box.
    """
    points = [_rising_points(found, view, along) for view, along in zip(found.views, coordinates)]
    if found.source is not None:
        found.source.flipped = found.views[0].flipped
    if plain:
        return []
    frames = np.concatenate([found.frame(0, 0), found.frame(0, found.frames // 2), found.frame(-1, -1)])
    along_axes = [np.moveaxis(frames, axis + 1, 0) for axis in range(len(found.shape))]
    sides = [[side_of(*pair) for pair in zip(view_points, along_axes)] for view_points in points]
    found.offsets = [
        [side.offset for side in view_sides]
        for view, view_sides in zip(found.views, sides)
        for _ in range(view.components)
    ]
    found.shape = tuple(size - 1 if side.repeats else size for size, side in zip(found.shape, sides[0]))
    for letter, side in zip(found.views[0].space, sides[0]):
        if side.repeats:
            found.notes.append(f"the last point along {letter} repeats the first, and is dropped")
    return sides[0]


def stated_numbers(file: ArrayFile, aliases: Sequence[str]) -> np.ndarray | None:
    """The first attribute or vector that has one of these names, as (n,).

    Args:
        file: An open file.
        aliases: Names in lower case.
    """
    for owner, attributes in file.attributes.items():
        for name in attributes:
            value = np.ravel(file.attribute(owner, name)) if name.lower() in aliases else np.empty(0)
            if value.size and value.dtype.kind in "fiu":
                return as_written(np.ravel(attributes[name]))
    for name in file.arrays:
        if names.key(name) in aliases and file.rank(name) <= 1:
            return as_written(file.read(name).ravel())
    return None


def as_written(values: np.ndarray) -> np.ndarray:
    """Numbers (n,) in float64. A single-precision 0.1 becomes 0.1, and not 0.10000000149."""
    return values.astype(str).astype(float) if values.dtype.itemsize < 8 else values.astype(float)


def _views(file: ArrayFile, selection: Selection, request: Request) -> tuple[list[View], str]:
    views = []
    by_place = ""
    for name, components in selection.arrays.items():
        axes = request.axes
        if axes is None:
            namer = AxisNamer(file, name, selection.ndim, components, request.one_frame)
            axes = namer.letters()
            by_place += namer.by_place
        views.append(View(file, name, axes, component_order=component_order(file, name, axes)))
    return views, by_place


def _rising_points(found: Trajectories, view: View, along: Mapping[str, Coordinate]) -> list[np.ndarray | None]:
    result: list[np.ndarray | None] = []
    for letter in view.space:
        if letter not in along:
            result.append(None)
            continue
        name, points, _ = along[letter]
        if points[-1] < points[0]:
            view.flipped += letter
            points = points[::-1]
        if not is_even(points):
            found.not_periodic = f"the points of {name} are not evenly spaced"
        counts_points = found.file.arrays[name].stored.dtype.kind in "iu" and points[-1] - points[0] == len(points) - 1
        result.append(None if counts_points or not is_even(points) else points)
    return result


def _read_parameters(found: Trajectories) -> None:
    for setting, aliases in PARAMETERS.items():
        values = stated_numbers(found.file, aliases)
        if values is None:
            continue
        if np.ptp(values) == 0:
            found.stated[setting] = float(values[0])
        elif setting == "viscosity" and len(values) == found.samples:
            found.per_sample[setting] = values
    time = stated_numbers(found.file, ("t", "time")) if found.frames == 1 else None
    if found.times is None and time is not None and len(time) == 1:
        found.times = time


def _read_source(found: Trajectories) -> None:
    """An array `source` that is shaped like one frame is the steady forcing, as in this project's datasets."""
    (view, *others), file = found.views, found.file
    sizes = {letter: size for letter, size in zip(view.axes, file.shape(view.name)) if letter not in "nt"}
    if others or view.name == "source" or "source" not in file.arrays or file.shape("source") != (*sizes.values(),):
        return
    is_named = any(file.arrays["source"].dims)
    found.source = View(file, "source", AxisNamer(file, "source").letters() if is_named else "".join(sizes))


def _note_what_is_left(found: Trajectories, coordinates: Sequence[Mapping[str, Coordinate]]) -> None:
    file = found.file
    used = {view.name for view in (*found.views, found.source) if view is not None}
    used |= {coordinate.name for along in coordinates for coordinate in along.values()}
    for letter, (coordinate, *_) in loose_coordinates(file).items():
        if letter not in coordinates[0] and len(coordinate.values) > 1:
            found.notes.append(f"{coordinate.name} has {len(coordinate.values)} values, which fit no axis")
    if left := [name for name in file.arrays if name not in used and file.rank(name) > 1]:
        found.notes.append(f"{', '.join(left)} {'is' if len(left) == 1 else 'are'} left out")


def _read_box(found: Trajectories, sides: Sequence[Side], length_given: bool) -> None:
    """The coordinates give the box. A stated length serves where they are missing or can be read in two ways."""
    stated = _stated_box(found)
    if all(side.length and not side.labelled_length for side in sides):
        found.stated["length"] = [side.length for side in sides]
    elif stated is not None:
        found.stated["length"] = stated
    elif any(side.labelled_length for side in sides) and not length_given and not found.not_periodic:
        labelled = " ".join(f"{side.labelled_length or side.length or 1:.9g}" for side in sides)
        literal = " ".join(f"{side.length or 1:.9g}" for side in sides)
        raise InputError(
            f"the coordinates of {found.file.path} seem to include the end of the box, but its last point does not "
            f"repeat the first. Pass --length {labelled} if they are only labels, or --length {literal} if they "
            "are the points."
        )


def _stated_box(found: Trajectories) -> list[float] | None:
    sides: list[Any] = [stated_numbers(found.file, (f"l{letter}",)) for letter in found.views[0].space]
    box = stated_numbers(found.file, BOX_NAMES) if any(side is None for side in sides) else np.concatenate(sides)
    if box is None or len(box) not in (1, len(sides)) or not (box > 0).all():
        return None
    return [simplicity(side)[1] for side in box.tolist()]


def _read_staggering(found: Trajectories) -> None:
    """The attribute `offset` places each component within its cell, as jax-cfd writes it."""
    offsets = [found.file.attribute(view.name, "offset") for view in found.views]
    if all(isinstance(offset, list) and len(offset) == len(found.shape) for offset in offsets):
        found.offsets = offsets

"""Another program's arrays, seen as trajectories in this project's order."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.storage.arrays.axes import UNUSED
from torch_cfd.storage.arrays.file import ArrayFile
from torch_cfd.storage.arrays.names import ORDER, SPACE

WHOLE_CELL = 1e-4
"""An offset this close to a whole number of cells needs no interpolation."""


@dataclass
class View:
    """One array, read as (sample, time, component, *shape).

    Args:
        file: An open file.
        name: The array.
        axes: A letter of "ntcxyz" for each of its axes, or "_" for one of length 1. A tensor has "c" twice.
        flipped: The letters of the space axes whose coordinates fall.
        component_order: Where each component lies along its axis, if they are not in order.
    """

    file: ArrayFile
    name: str
    axes: str
    flipped: str = ""
    component_order: Sequence[int] = ()

    def __post_init__(self) -> None:
        shape = self.file.shape(self.name)
        self.space = [letter for letter in SPACE if letter in self.axes]
        repeated = any(self.axes.count(letter) > 1 for letter in "nt" + SPACE)
        if repeated or not self.space or not set(self.axes) <= set(ORDER + UNUSED):
            raise InputError(f"axes must be distinct letters of {ORDER!r} that include x; got {self.axes!r}")
        if len(shape) != len(self.axes) or self._size(UNUSED) > 1:
            raise InputError(
                f"{self.name} in {self.file.path} has shape {shape}, which does not fit the axes {self.axes!r}"
            )
        self.samples = self._size("n")
        self.frames = self._size("t")
        self.components = self._size("c")
        self.shape = tuple(self._size(letter) for letter in self.space)

    def read(self, samples: slice, frames: slice) -> np.ndarray:
        """Some frames of some samples, as (sample, time, component, *shape)."""
        chosen = {"n": samples, "t": frames}
        values = self.file.read(self.name, *(chosen.get(letter, slice(None)) for letter in self.axes))
        sizes = dict(zip(self.axes, values.shape))
        values = np.flip(values, tuple(self.axes.index(letter) for letter in self.flipped))
        order = np.argsort([(ORDER + UNUSED).index(letter) for letter in self.axes], kind="stable")
        values = values.transpose(order.tolist())
        values = values.reshape(sizes.get("n", 1), sizes.get("t", 1), self.components, *self.shape)
        return values[:, :, list(self.component_order)] if self.component_order else values

    def _size(self, wanted: str) -> int:
        shape = self.file.shape(self.name)
        return int(np.prod([size for letter, size in zip(self.axes, shape) if letter == wanted]))


@dataclass
class Trajectories:
    """Frames in a file, with all that the file says of them.

    Args:
        views: The arrays which, side by side, are the components of a frame.
        first_frame: The array of first frames, where the file keeps them apart.
        times: (frames,), if the file has them.
        kind: "vorticity" or "velocity", if the file's names say so.
        stated: The settings that the file gives, under the names of their flags.
        customary: Those that the program which writes this layout uses.
        per_sample: Values (samples,) such as each sample's viscosity, under their names in a dataset.
        source: The steady forcing, if the file holds it.
        offsets: Where the first point lies, in cells from the origin: (1 or components, 1 or ndim).
        movable: Whether a box that starts far from the origin may keep its points, with its corner as the origin.
        by_place: The letters of the axes that nothing but their place supports.
        not_periodic: Why the flow is not periodic, if it is not.
        notes: What the user should know of the reading.
    """

    views: Sequence[View]
    first_frame: View | None = None
    times: np.ndarray | None = None
    kind: str | None = None
    stated: dict[str, Any] = field(default_factory=dict)
    customary: dict[str, Any] = field(default_factory=dict)
    per_sample: dict[str, np.ndarray] = field(default_factory=dict)
    source: View | None = None
    offsets: Sequence[Sequence[float]] = ((0.0,),)
    movable: bool = False
    by_place: str = ""
    not_periodic: str = ""
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        first = self.views[0]
        self.file = first.file
        sizes = {(view.samples, view.frames, view.shape) for view in self.views}
        if self.first_frame is not None:
            sizes.add((self.first_frame.samples, first.frames, self.first_frame.shape))
        if len(sizes) > 1:
            raise InputError(f"the arrays of {self.file.path} differ in shape: {self.file.contents}")
        self.samples = first.samples
        self.frames = first.frames if self.first_frame is None else first.frames + 1
        self.components = sum(view.components for view in self.views)
        self.shape = first.shape
        if self.times is not None and len(self.times) != self.frames:
            raise InputError(f"{self.file.path} has {len(self.times)} times for {self.frames} frames")

    def read(self, samples: slice, frames: slice) -> np.ndarray:
        """Frames as (sample, time, component, *shape), without any repeated end points.

        Args:
            samples: The samples to read.
            frames: A slice with a start and a stop.
        """
        parts = []
        if self.first_frame is not None:
            if frames.start == 0:
                parts.append(self.first_frame.read(samples, frames))
            frames = slice(max(frames.start - 1, 0), frames.stop - 1)
        if frames.stop > frames.start:
            parts.append(_joined([view.read(samples, frames) for view in self.views], axis=2))
        return self.cropped(_joined(parts, axis=1))

    def frame(self, sample: int, frame: int) -> np.ndarray:
        """One frame (component, *shape). Negative numbers count from the end."""
        sample %= self.samples
        frame %= self.frames
        return self.read(slice(sample, sample + 1), slice(frame, frame + 1))[0, 0]

    def cropped(self, values: np.ndarray) -> np.ndarray:
        """Values (..., *the file's shape) without their repeated end points."""
        index: tuple[Any, ...] = (..., *map(slice, self.shape))
        return values[index]

    def shifts(self, anchored: bool) -> np.ndarray:
        """How far each component's points must move to reach x_i = iL/n, in cells: (components, ndim).

        Args:
            anchored: Whether a forcing ties the flow to the file's coordinates.
        """
        if any(len(offset) not in (1, len(self.shape)) for offset in self.offsets):
            raise InputError(f"an offset needs one number, or one for each of the {len(self.shape)} axes")
        cells = np.broadcast_to(np.array(self.offsets, float), (self.components, len(self.shape)))
        if self.movable and not anchored:
            is_far = np.abs(cells[0]) > 1 + WHOLE_CELL
            return cells - np.where(is_far, cells[0], 0.0)
        return cells


def shifted(frames: Tensor, cells: np.ndarray) -> Tensor:
    """Evaluate frames on the points x_i = iL/n.

    Args:
        frames: (sample, time, component, *shape).
        cells: Where each component's first point lies, in cells: (component, ndim).
    """
    if not cells.any():
        return frames
    if not np.allclose(cells, cells.round(), rtol=0, atol=WHOLE_CELL) and has_holes(frames):
        raise InputError(
            "the frames have gaps, so they cannot be interpolated onto the points that start at the origin. "
            "Pass --offset 0 to keep their own points."
        )
    grid = Grid(frames.shape[3:])
    return torch.stack([grid.shifted(part, shift.tolist()) for part, shift in zip(frames.unbind(2), cells)], 2)


def has_holes(frames: Tensor) -> bool:
    """Whether any of the frames (sample, time, ...) is partly missing. A transform would spread such a gap."""
    gaps = frames.isnan().flatten(2)
    return bool((gaps.any(2) & ~gaps.all(2)).any())


def _joined(parts: list[np.ndarray], axis: int) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)

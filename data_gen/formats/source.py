"""Another program's file, seen as trajectories."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torch_cfd.errors import InputError
from torch_cfd.storage.arrays import ArrayFile

ORDER = "ntcxyz"


@dataclass
class View:
    """An array whose `axes` are letters of `ORDER`, read as (sample, time, component, *shape)."""

    file: ArrayFile
    name: str
    axes: str

    def __post_init__(self) -> None:
        shape = self.file.shape(self.name)
        space = "".join(sorted(set(self.axes) & set("xyz")))
        if len(set(self.axes) & set(ORDER)) != len(self.axes) or space not in ("x", "xy", "xyz"):
            raise InputError(f"axes must be distinct letters of {ORDER!r} that include x; got {self.axes!r}")
        if len(shape) != len(self.axes):
            raise InputError(
                f"{self.name} in {self.file.path} has shape {shape}, which does not fit the axes {self.axes!r}"
            )
        sizes = dict(zip(self.axes, shape))
        self.samples, self.frames, self.components = (sizes.get(letter, 1) for letter in "ntc")
        self.shape = tuple(sizes[letter] for letter in space)

    def read(self, samples: slice, frames: slice) -> np.ndarray:
        values = self.file.read(
            self.name, *({"n": samples, "t": frames}.get(letter, slice(None)) for letter in self.axes)
        )
        present = [self.axes.index(letter) for letter in ORDER if letter in self.axes]
        return np.expand_dims(
            values.transpose(present), [i for i, letter in enumerate("ntc") if letter not in self.axes]
        )


@dataclass
class Source:
    """The `views` side by side are the components of a frame: one is a vorticity, and several a velocity."""

    layout: str
    views: Sequence[View]
    first_frame: View | None = None  # where the layout keeps it apart
    times: np.ndarray | None = None
    stated: dict[str, Any] = field(default_factory=dict)  # by the file
    customary: dict[str, Any] = field(default_factory=dict)  # by the program that writes this layout
    offsets: Sequence[Sequence[float]] = ((0.0,),)  # in cells, for each component or for all
    repeats_edge: Sequence[bool] = ()  # for each axis, whether the last point is the first again
    not_periodic: str = ""  # why, if it is not
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        first = self.views[0]
        if any(
            (view.samples, view.frames, view.shape) != (first.samples, first.frames, first.shape) for view in self.views
        ):
            raise InputError(f"the arrays of {first.file.path} differ in shape: {first.file.contents}")
        self.samples, self.frames = first.samples, first.frames + (self.first_frame is not None)
        self.components = sum(view.components for view in self.views)
        self.shape = tuple(n - repeated for n, repeated in zip(first.shape, self.repeats_edge or [False] * 3))
        if self.times is not None and len(self.times) != self.frames:
            raise InputError(f"{first.file.path} has {len(self.times)} times for {self.frames} frames")

    def read(self, samples: slice, frames: slice) -> np.ndarray:
        """(sample, time, component, *shape) for slices with a start and a stop."""
        ahead = self.first_frame is not None
        parts = [self.first_frame.read(samples, frames)] if self.first_frame and frames.start == 0 else []
        if frames.stop > ahead:
            later = slice(max(frames.start - ahead, 0), frames.stop - ahead)
            parts.append(np.concatenate([view.read(samples, later) for view in self.views], 2))
        values = parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
        return values[tuple(map(slice, (*values.shape[:3], *self.shape)))]


def simplicity(length: float) -> tuple[int, float]:
    """The fewest digits, up to 3, that give a box's side as a multiple of π or 1, with that side. Else (4, length)."""
    for digits in (1, 2, 3):
        for unit in (math.pi, 1.0):
            if math.isclose(length, (simple := float(f"{length / unit:.{digits}g}") * unit), rel_tol=1e-6):
                return digits, simple
    return 4, length


def tidy_length(length: float) -> float:
    """Undo the rounding of single-precision coordinates."""
    return simplicity(length)[1]

"""The layout of a dataset file."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from torch import Tensor

from torch_cfd.runs.settings import Physics

FORMAT_VERSION = 1
AXES = ("x", "y", "z")
COMPONENT_AXES = {"velocity": "component", "scalars": "scalar", "field": "channel"}


class Piece(NamedTuple):
    """Part of a dataset. Each array leads with the samples, and then with frames from `first_frame` if it has any."""

    samples: Sequence[int]
    first_frame: int
    arrays: dict[str, np.ndarray]


@dataclass
class Blueprint:
    """Everything in a file but the samples' values.

    `settings` identify the job: a run continues a file only if they are equal. `fields` names the
    variables that hold the trajectories, each with its number of components, or 0 for no such axis.
    """

    settings: dict[str, Any]
    fields: dict[str, int]
    samples: Sequence[int]
    times: Sequence[float]
    shape: Sequence[int]
    length: Sequence[float]
    dtype: str
    extensible: str = ""  # the setting that may grow
    attributes: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, tuple[tuple[str, ...], str]] = field(default_factory=dict)
    constants: dict[str, tuple[tuple[str, ...], np.ndarray]] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.settings = json.loads(json.dumps(self.settings))
        self.sizes |= {"sample": len(self.samples), "time": len(self.times), **dict(zip(AXES, self.shape))}
        for name, components in self.fields.items():
            self.add(name, ("sample", "time", *self._field_dims(COMPONENT_AXES.get(name, ""), components)))

    @property
    def stacked_dims(self) -> tuple[str, ...]:
        """The dimensions of one frame of all fields together, as the equations and models take it."""
        (first, components), *others = self.fields.items()
        if not others:
            return self._field_dims(COMPONENT_AXES.get(first, ""), components)
        return self._field_dims("stacked", sum(max(count, 1) for count in self.fields.values()))

    def add(self, name: str, dims: tuple[str, ...], dtype: str | None = None, **sizes: int) -> None:
        """Add a variable that the writer fills. Its first dimension is the sample."""
        self.variables[name] = (dims, dtype or self.dtype)
        self.sizes |= sizes

    def describe(self, physics: Physics, source: Tensor | None = None, viscosity: Tensor | None = None) -> None:
        """Record the equation, with its steady source on this grid and any per-sample viscosity."""
        self.attributes |= {name: value for name, value in physics if value is not None and value != ()}
        if source is not None:
            self.constants["source"] = (self.stacked_dims, source.numpy())
        if viscosity is not None:
            self.constants["viscosity"] = (("sample",), viscosity.numpy())

    def split(self, frames: Tensor) -> dict[str, np.ndarray]:
        """Stacked frames (sample, time, ...) as the file's variables."""
        values = frames.detach().cpu().numpy().reshape(*frames.shape[:2], -1, *self.shape)
        edges = np.cumsum([max(count, 1) for count in self.fields.values()])
        return dict(zip(self.fields, np.split(values, edges[:-1], 2)))

    @property
    def nbytes(self) -> int:
        return sum(
            math.prod(self.sizes[d] for d in dims) * np.dtype(dtype).itemsize for dims, dtype in self.variables.values()
        )

    def create(self, path: Path) -> None:
        """Write all of the file's structure. Variables are contiguous and in place, so filling them changes none of
        it.
        """
        lengths = np.broadcast_to(self.length, len(self.shape))
        coordinates = {"sample": np.asarray(self.samples, np.int64), "time": np.asarray(self.times, float)}
        coordinates |= {axis: np.arange(n) * size / n for axis, n, size in zip(AXES, self.shape, lengths)}
        constants = {"frames_written": (("sample",), np.zeros(len(self.samples), np.int32)), **self.constants}
        with h5py.File(path, "w") as file:
            file.attrs.update(self.attributes)
            file.attrs.update(
                format_version=FORMAT_VERSION, created_by=f"spectral-refiner {version('spectral-refiner')}"
            )
            file.attrs.update(length=lengths[0] if len(set(lengths)) == 1 else lengths)
            file.attrs.update(fields=" ".join(self.fields), settings=json.dumps(self.settings))
            for name, size in self.sizes.items():
                file.create_dataset(name, data=coordinates.get(name, np.arange(size))).make_scale(name)
            for name, (_, values) in constants.items():
                file.create_dataset(name, data=values)
            for name, (dims, dtype) in self.variables.items():
                properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
                properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
                file.create_dataset(name, [self.sizes[d] for d in dims], dtype, dcpl=properties, fill_time="never")
            for name, (dims, _) in (*constants.items(), *self.variables.items()):
                for axis, dim in zip(file[name].dims, dims):
                    axis.attach_scale(file[dim])

    def _field_dims(self, component_axis: str, components: int) -> tuple[str, ...]:
        if components:
            self.sizes[component_axis] = components
        return (component_axis,) * bool(components) + AXES[: len(self.shape)]


def digest(*parts: Mapping[str, Any] | np.ndarray | int | str) -> int:
    """A 63-bit hash of settings and arrays."""
    total = hashlib.sha256()
    for part in parts:
        total.update(part.tobytes() if isinstance(part, np.ndarray) else json.dumps(part, sort_keys=True).encode())
    return int.from_bytes(total.digest()[:8]) >> 1

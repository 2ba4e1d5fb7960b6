"""The layout of a dataset file."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from torch import Tensor

from torch_cfd._support.jobs import Job
from torch_cfd.errors import InputError
from torch_cfd.runs.settings import Physics

FORMAT_VERSION = 2
"""The highest that this release reads. A file states the lowest that can describe it."""
AXES = ("x", "y", "z")
COMPONENT_AXES = {"velocity": "component", "scalars": "scalar", "field": "channel"}
"""In version 1 these variables, and no others, have a component axis. The values are that axis's name."""
RESERVED_NAMES = ("frames_written", "restart", "source", "trajectory", "viscosity")
"""Readers give these variables a meaning wherever they find them, so no field can have such a name."""


class Piece(NamedTuple):
    """Part of a dataset.

    Args:
        samples: Rows of the file.
        first_frame: The index of the first frame here.
        arrays: The values of some variables, each (sample, ...) or (sample, time, ...).
    """

    samples: Sequence[int]
    first_frame: int
    arrays: dict[str, np.ndarray]


class Blueprint:
    """Everything in a file but the samples' values.

    Args:
        settings: The job, or its plain settings. A run continues a file only if it records the same job.
        fields: The variables that hold the trajectories, in channel order, each with its number of components, or
            0 for no such axis. It is an equation's `variables`.
        samples: Each sample's index in its ensemble.
        times: The frames' times, evenly spaced or not.
        shape: The grid's.
        length: The box's side: one number, or one for each axis.
        dtype: float32 or float64.

    Attributes:
        extensible: The setting that `--extend` lets grow.
        attributes: The file's attributes.
        constants: The dimensions and values of each variable that is known at the start.
        variables: The dimensions and type of each variable that the writer fills.
        sizes: Each dimension's.
    """

    def __init__(
        self,
        settings: Job | Mapping[str, Any],
        fields: Mapping[str, int],
        samples: Sequence[int],
        times: Sequence[float],
        shape: Sequence[int],
        length: Sequence[float],
        dtype: str,
    ) -> None:
        self.job = settings if isinstance(settings, Job) else Job(dict(settings))
        self.fields = dict(fields)
        self.samples = samples
        self.times = times
        self.shape = shape
        self.length = length
        self.dtype = dtype
        self.extensible = ""
        self.attributes: dict[str, Any] = {}
        self.constants: dict[str, tuple[tuple[str, ...], np.ndarray]] = {}
        self.variables: dict[str, tuple[tuple[str, ...], str]] = {}
        self.sizes = {"sample": len(samples), "time": len(times), **dict(zip(AXES, shape))}
        for name, components in self.fields.items():
            if not name.isidentifier() or name in RESERVED_NAMES:
                raise _unusable_name(name)
            self.add(name, ("sample", "time", *self._frame_dims(_component_axis(name), components)))

    @property
    def stacked_dims(self) -> tuple[str, ...]:
        """The dimensions of one frame of all fields together, as the equations and models take it."""
        if len(self.fields) > 1:
            return self._frame_dims("stacked", sum(channel_counts(self.fields)))
        ((name, components),) = self.fields.items()
        return self._frame_dims(_component_axis(name), components)

    @property
    def nbytes(self) -> int:
        """The size of all that the writer fills."""
        return sum(
            math.prod(self.shape_of(name)) * np.dtype(dtype).itemsize for name, (_, dtype) in self.variables.items()
        )

    def shape_of(self, name: str) -> tuple[int, ...]:
        """The shape of the variable `name`."""
        dims, _ = self.variables[name]
        return tuple(self.sizes[dim] for dim in dims)

    def add(self, name: str, dims: tuple[str, ...], dtype: str | None = None, **sizes: int) -> None:
        """Add a variable that the writer fills.

        Args:
            name: The variable's.
            dims: Its dimensions, of which the first is the sample.
            dtype: Its type, if not the fields'.
            **sizes: Those of its dimensions that are new.
        """
        if name in self.fields and name in self.variables:
            raise _unusable_name(name)
        self.variables[name] = (dims, dtype or self.dtype)
        self.sizes |= sizes

    def describe(self, physics: Physics, source: Tensor | None = None, viscosity: Tensor | None = None) -> None:
        """Record the equation.

        Args:
            physics: Its name and parameters.
            source: Its steady forcing on this grid, ([field,] *shape).
            viscosity: Each sample's own, (sample,).
        """
        self.attributes |= physics.attributes()
        if source is not None:
            dims = self.stacked_dims
            self.constants["source"] = (dims, source.numpy().reshape([self.sizes[dim] for dim in dims]))
        if viscosity is not None:
            self.constants["viscosity"] = (("sample",), viscosity.numpy())

    def split(self, frames: Tensor) -> dict[str, np.ndarray]:
        """The `frames`, (sample, time, [field,] *shape), as the file's variables."""
        values = frames.detach().cpu().numpy().reshape(*frames.shape[:2], -1, *self.shape)
        edges = np.cumsum(channel_counts(self.fields))
        return dict(zip(self.fields, np.split(values, edges[:-1], axis=2)))

    def create(self, path: Path) -> None:
        """Write all of the structure to `path`. Variables get their place now, so filling them changes none of it."""
        constants = {"frames_written": (("sample",), np.zeros(len(self.samples), np.int32)), **self.constants}
        for name in self.fields:
            if name in self.sizes or name in constants:
                raise _unusable_name(name)
        coordinates = self._coordinates()
        with h5py.File(path, "w") as file:
            file.attrs.update(self.attributes | self._own_attributes())
            for name, size in self.sizes.items():
                file.create_dataset(name, data=coordinates.get(name, np.arange(size))).make_scale(name)
            for name, (_, values) in constants.items():
                file.create_dataset(name, data=values)
            for name, (_, dtype) in self.variables.items():
                properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
                properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
                file.create_dataset(name, self.shape_of(name), dtype, dcpl=properties, fill_time="never")
            for name, (dims, _) in (*constants.items(), *self.variables.items()):
                for axis, dim in zip(file[name].dims, dims):
                    axis.attach_scale(file[dim])

    def _coordinates(self) -> dict[str, np.ndarray]:
        coordinates = {"sample": np.asarray(self.samples, np.int64), "time": np.asarray(self.times, float)}
        for axis, points, side in zip(AXES, self.shape, np.broadcast_to(self.length, len(self.shape))):
            coordinates[axis] = np.arange(points) * side / points
        return coordinates

    def _own_attributes(self) -> dict[str, Any]:
        sides = np.broadcast_to(self.length, len(self.shape))
        attributes = {
            "format_version": 1,
            "created_by": f"spectral-refiner {version('spectral-refiner')}",
            "length": sides[0] if len(set(sides)) == 1 else sides,
            "fields": " ".join(self.fields),
            "settings": json.dumps(self.job.settings),
        }
        if any(bool(components) != (name in COMPONENT_AXES) for name, components in self.fields.items()):
            attributes |= {"format_version": 2, "components": list(self.fields.values())}
        return attributes

    def _frame_dims(self, component_axis: str, components: int) -> tuple[str, ...]:
        space = AXES[: len(self.shape)]
        if not components:
            return space
        self.sizes[component_axis] = components
        return (component_axis, *space)


def channel_counts(fields: Mapping[str, int]) -> list[int]:
    """How many channels of a stacked frame each of the `fields` takes."""
    return [max(components, 1) for components in fields.values()]


def recorded_settings(file: h5py.File) -> dict[str, Any]:
    """The settings of the job that made `file`, or none if another program did."""
    with suppress(KeyError, ValueError, TypeError):
        return dict(json.loads(file.attrs["settings"]))
    return {}


def digest(*parts: Mapping[str, Any] | np.ndarray | int | str) -> int:
    """A 63-bit hash of the `parts`. Stored trajectory numbers come from it, so it must never change."""
    total = hashlib.sha256()
    for part in parts:
        total.update(part.tobytes() if isinstance(part, np.ndarray) else json.dumps(part, sort_keys=True).encode())
    return int.from_bytes(total.digest()[:8]) >> 1


def _component_axis(name: str) -> str:
    return COMPONENT_AXES.get(name, f"{name}_component")


def _unusable_name(name: str) -> InputError:
    return InputError(f"a dataset cannot hold a field named {name!r}: it needs an identifier with no other use there")

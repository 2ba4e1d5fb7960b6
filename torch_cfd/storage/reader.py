"""Read a dataset file, checking what it claims."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from torch_cfd._support.files import partial_path
from torch_cfd._support.fingerprints import Fingerprint
from torch_cfd._support.jobs import Job
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError, explained
from torch_cfd.runs.flows import build_equation
from torch_cfd.runs.settings import Physics
from torch_cfd.stepping.schedule import checked_times
from torch_cfd.storage.blueprint import AXES, COMPONENT_AXES, FORMAT_VERSION, Blueprint, channel_counts
from torch_cfd.storage.content import Content

EVEN_SPACING = 1e-3
"""Steps that differ by less than this share are even: it covers times that were stored in single precision."""
BLOCK_POINTS = 2**20
IMPORT_HINT = "`data-gen import` converts other layouts."


class Dataset:
    """An open dataset, to use in a `with` block.

    Args:
        path: The file.
        allow_unfinished: Open a file with unfinished samples. `read` still refuses the frames that are missing.

    Attributes:
        samples: The number of trajectories.
        indices: Each one's index in its ensemble, (sample,).
        times: The frames' times, (time,).
        shape: The grid's.
        length: The box's side along each axis.
        fields: Each variable's number of components, or 0 for no such axis, in channel order.
        dtype: float32 or float64.
        attributes: The file's.
    """

    def __init__(self, path: Path | str, allow_unfinished: bool = False) -> None:
        self.path = Path(path)
        if not self.path.exists() and partial_path(self.path).exists():
            self.path = partial_path(self.path)
        if not self.path.is_file():
            raise InputError(f"there is no file {path}")
        try:
            self.file = h5py.File(self.path, "r")
        except OSError as error:
            raise InputError(f"{path} is not a whole HDF5 file ({error}). {IMPORT_HINT}") from None
        try:
            self._read_attributes()
            self._read_layout()
            if not allow_unfinished:
                self._require_finished()
        except InputError:
            self.file.close()
            raise
        except (KeyError, ValueError, TypeError, AttributeError, IndexError, OSError) as error:
            self.file.close()
            raise InputError(f"{path} is not a valid dataset ({error}). {IMPORT_HINT}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    @property
    def channels(self) -> int:
        """The number of fields in a frame, counting each component."""
        return sum(channel_counts(self.fields))

    @property
    def evenly_spaced(self) -> bool:
        """Whether there are two or more frames, the same time apart."""
        steps = np.diff(self.times)
        return bool(steps.size and np.ptp(steps) <= EVEN_SPACING * steps.mean())

    @cached_property
    def spacing(self) -> float:
        """The time between frames. Whatever asks for it needs even frames, so uneven ones are refused."""
        steps = np.diff(self.times)
        if not self.evenly_spaced:
            found = f"its frames are {steps.min():g} to {steps.max():g} apart" if steps.size else "it has one frame"
            raise InputError(f"{self.path} needs two or more evenly spaced frames for this, and {found}")
        return float(steps.mean())

    @cached_property
    def physics(self) -> Physics | None:
        """The stated equation, or None for plain arrays."""
        if "viscosity" not in self.attributes:
            return None
        try:
            physics = Physics.part_of(self.attributes)
        except ValidationError as error:
            raise InputError(f"the attributes of {self.path} are not valid: {explained(error)}") from None
        if physics.is_classic:  # any other may need a class that this program lacks, so `equation` checks those
            self._require_fit(physics.equation, physics.fields, physics.ndim)
        return physics

    @property
    def source(self) -> Tensor | None:
        """The stored steady forcing, ([field,] *shape)."""
        return torch.from_numpy(self.file["source"][:].astype(float)) if "source" in self.file else None

    def viscosities(self, samples: Sequence[int]) -> Tensor | None:
        """The viscosity of each of these `samples`, or None if the file has one for all."""
        return torch.from_numpy(self.file["viscosity"][:][list(samples)]) if "viscosity" in self.file else None

    def equation(self, sample: int = 0, shape: Sequence[int] | None = None, **changes: Any) -> Equation:
        """The equation of one sample. A user's class must have been imported: a file never imports code.

        Args:
            sample: Its row.
            shape: A grid other than the stored one.
            **changes: Other values for fields of its `Physics`.
        """
        if self.physics is None:
            raise InputError(
                f"{self.path} states no equation. Import it with a --preset, or with flags for its physics."
            )
        own = None if "viscosity" in changes else self.viscosities([sample])
        viscosity = None if own is None else own[0]
        index = int(self.indices[sample])
        flow = build_equation(self.physics.but(**changes), shape or self.shape, [index], viscosity, self.source)
        if not self.physics.is_classic:
            self._require_fit(self.physics.equation, flow.variables, flow.grid.ndim)
        return flow

    def read(self, sample: int, start: int = 0, stop: int | None = None, gaps: bool = False) -> Tensor:
        """Frames as the equations and models take them, (time, [field,] *shape).

        Args:
            sample: The trajectory's row.
            start: The first frame, as in a slice.
            stop: The frame after the last, as in a slice.
            gaps: Let NaN, which marks a missing value, through. Infinite values are always refused.
        """
        frames = self.values(sample, start, stop)
        if not np.isfinite(frames).all() and (not gaps or np.isinf(frames).any()):
            raise InputError(f"sample {sample} of {self.path} holds NaN or infinite values")
        return torch.from_numpy(frames).squeeze(1)

    def values(self, sample: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """What `read` gives for these arguments, but unchecked, and always (time, channel, *shape)."""
        start, stop, _ = slice(start, stop).indices(len(self.times))
        if stop > self.frames_written[sample]:
            raise InputError(f"sample {sample} of {self.path} is unfinished")
        parts = [
            variable[sample, start:stop].astype(self.dtype, copy=False).reshape(-1, channels, *self.shape)
            for variable, channels in zip(self._variables, channel_counts(self.fields))
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def blocks(self, sample: int) -> Iterator[np.ndarray]:
        """All `values` of one `sample`, a few frames at a time."""
        step = max(1, BLOCK_POINTS // (self.channels * math.prod(self.shape)))
        for first in range(0, len(self.times), step):
            yield self.values(sample, first, first + step)

    @cached_property
    def content(self) -> Content:
        """Hashes of the frames, and the overlaps between samples that they reveal."""
        return Content(self)

    @cached_property
    def trajectories(self) -> np.ndarray:
        """A number for each sample that is the same in every file that holds this trajectory, (sample,)."""
        if "trajectory" in self.file:
            return self._per_sample("trajectory", self.indices)
        return np.array([self.content.number(sample) for sample in range(self.samples)])

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """A hash of the description and of every value. It reads the whole file."""
        return self.content.fingerprint(range(self.samples))

    def fingerprint_of(self, samples: Sequence[int]) -> Fingerprint:
        """The quicker `fingerprint` for a job that reads only these `samples`."""
        return self.content.fingerprint(samples)

    def blueprint(
        self, settings: Job | Mapping[str, Any], samples: Sequence[int], times: Sequence[float], dtype: str
    ) -> Blueprint:
        """The layout of a file that holds other frames of some of these trajectories.

        Args:
            settings: The job that writes it.
            samples: Their rows here.
            times: The new frames' times.
            dtype: float32 or float64.
        """
        rows = list(samples)
        blueprint = Blueprint(settings, self.fields, self.indices[rows].tolist(), times, self.shape, self.length, dtype)
        blueprint.constants["trajectory"] = (("sample",), self.trajectories[rows])
        if self.physics:
            blueprint.describe(self.physics, self.source, self.viscosities(rows))
        return blueprint

    def _read_attributes(self) -> None:
        self.attributes = {name: _plain(value) for name, value in self.file.attrs.items()}
        if "format_version" not in self.attributes:
            raise ValueError("it has no format_version")
        if float(self.attributes["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {self.attributes['format_version']}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade spectral-refiner."
            )

    def _read_layout(self) -> None:
        self.times = checked_times(self.file["time"][:])
        self.fields = self._stated_fields()
        self._variables = [self.file[name] for name in self.fields]
        first = self._variables[0]
        space_starts = 3 if next(iter(self.fields.values())) else 2
        self.samples = len(first)
        self.dtype = "float64" if first.dtype.itemsize == 8 else "float32"
        self.shape: tuple[int, ...] = first.shape[space_starts:]
        for (name, components), variable in zip(self.fields.items(), self._variables):
            frame = (components, *self.shape) if components else self.shape
            fits = variable.shape == (self.samples, len(self.times), *frame)
            if not (fits and variable.size and 1 <= len(self.shape) <= len(AXES)):
                raise ValueError(f"{name} has shape {variable.shape} for {len(self.times)} times")
        self.length = tuple(np.broadcast_to(self.attributes["length"], len(self.shape)).astype(float).tolist())
        self.frames_written = self._per_sample("frames_written", np.full(self.samples, len(self.times)))
        self.indices = self._per_sample("sample", np.arange(self.samples))

    def _stated_fields(self) -> dict[str, int]:
        names = self.attributes.get("fields", "vorticity").split()
        if "components" in self.attributes:
            return dict(zip(names, map(int, np.atleast_1d(self.attributes["components"])), strict=True))
        return {name: self.file[name].shape[2] if name in COMPONENT_AXES else 0 for name in names}  # version 1

    def _require_fit(self, equation: str, variables: Mapping[str, int], ndim: int) -> None:
        if list(variables.items()) != list(self.fields.items()) or ndim != len(self.shape):
            raise InputError(
                f"{self.path} holds {', '.join(self.fields)} in {len(self.shape)}-D, which does not fit {equation}"
            )

    def _require_finished(self) -> None:
        finished = (self.frames_written == len(self.times)).sum()
        if finished < self.samples:
            raise InputError(
                f"{self.path} is unfinished: {finished} of {self.samples} samples are whole. Run the command "
                "that wrote it again."
            )

    def _per_sample(self, name: str, default: np.ndarray) -> np.ndarray:
        values: np.ndarray = self.file[name][:] if name in self.file else default
        if values.shape != (self.samples,):
            raise InputError(f"{name} in {self.path} has shape {values.shape} for {self.samples} samples")
        return values


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list) and len(value) == 1:  # netCDF stores a scalar as an array
        value = value[0]
    return value.decode() if isinstance(value, bytes) else value

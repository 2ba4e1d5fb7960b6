"""Read a dataset file, checking what it claims."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError, explained
from torch_cfd.runs.flows import build_equation
from torch_cfd.runs.settings import Physics
from torch_cfd.stepping.schedule import checked_times
from torch_cfd.storage.blueprint import AXES, COMPONENT_AXES, FORMAT_VERSION, Blueprint, digest


def partial_path(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


class Dataset:
    """An open dataset. Frames come as the equations and models take them: (time, [field,] *shape).

    A file with unfinished samples is refused unless `allow_unfinished`; even then `read` refuses
    the frames that are missing.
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
            raise InputError(
                f"{path} is not a whole HDF5 file ({error}). `data-gen import` converts other layouts."
            ) from None
        try:
            self._inspect(allow_unfinished)
        except InputError:
            self.file.close()
            raise
        except (KeyError, ValueError, TypeError, AttributeError, OSError) as error:
            self.file.close()
            raise InputError(
                f"{path} is not a valid dataset ({error}). `data-gen import` converts other layouts."
            ) from None

    def _inspect(self, allow_unfinished: bool) -> None:
        self.attributes = {name: _plain(value) for name, value in self.file.attrs.items()}
        if "format_version" not in self.attributes:
            raise ValueError("it has no format_version")
        if float(self.attributes["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {self.attributes['format_version']}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade spectral-refiner."
            )
        self.times = checked_times(self.file["time"][:])
        self._variables = {name: self.file[name] for name in self.attributes.get("fields", "vorticity").split()}
        self.fields = {name: v.shape[2] if name in COMPONENT_AXES else 0 for name, v in self._variables.items()}
        name, first = next(iter(self._variables.items()))
        self.samples, self.dtype = len(first), "float64" if first.dtype.itemsize == 8 else "float32"
        self.shape: tuple[int, ...] = first.shape[2 + bool(self.fields[name]) :]
        if not self.samples or first.shape[1] != len(self.times) or not 1 <= len(self.shape) <= len(AXES):
            raise ValueError(f"{name} has shape {first.shape} for {len(self.times)} times")
        self.length = tuple(np.broadcast_to(self.attributes["length"], len(self.shape)).astype(float).tolist())
        self.frames_written = self._per_sample("frames_written", np.full(self.samples, len(self.times)))
        self.indices = self._per_sample("sample", np.arange(self.samples))
        if (finished := (self.frames_written == len(self.times)).sum()) < self.samples and not allow_unfinished:
            raise InputError(
                f"{self.path} is unfinished: {finished} of {self.samples} samples are whole. Run the command "
                "that wrote it again."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    @property
    def channels(self) -> int:
        return sum(max(count, 1) for count in self.fields.values())

    @cached_property
    def spacing(self) -> float:
        """The time between frames, which must be even."""
        steps = np.diff(self.times)
        if not steps.size or np.ptp(steps) > 1e-3 * steps.mean():
            raise InputError(f"{self.path} needs two or more evenly spaced frames")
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
        if physics.fields != self.fields or physics.ndim != len(self.shape):
            raise InputError(
                f"{self.path} holds {', '.join(self.fields)} in {len(self.shape)}-D, which does not fit "
                f"{physics.equation}"
            )
        return physics

    @property
    def source(self) -> Tensor | None:
        return torch.from_numpy(self.file["source"][:].astype(float)) if "source" in self.file else None

    def viscosities(self, samples: Sequence[int]) -> Tensor | None:
        return torch.from_numpy(self.file["viscosity"][:][list(samples)]) if "viscosity" in self.file else None

    def equation(self, sample: int = 0, shape: Sequence[int] | None = None, **changes: Any) -> Equation:
        """The equation of one sample, on the stored grid or on `shape`, with any `changes` to its `Physics`."""
        if self.physics is None:
            raise InputError(
                f"{self.path} states no equation. Import it with a --preset, or with flags for its physics."
            )
        viscosity = None if "viscosity" in changes else self.viscosities([sample])
        arguments = (
            shape or self.shape,
            [int(self.indices[sample])],
            None if viscosity is None else viscosity[0],
            self.source,
        )
        return build_equation(self.physics.but(**changes), *arguments)

    def read(self, sample: int, start: int = 0, stop: int | None = None, gaps: bool = False) -> Tensor:
        start, stop, _ = slice(start, stop).indices(len(self.times))
        if stop > self.frames_written[sample]:
            raise InputError(f"sample {sample} of {self.path} is unfinished")
        parts = [
            v[sample, start:stop].astype(self.dtype, copy=False).reshape(stop - start, -1, *self.shape)
            for v in self._variables.values()
        ]
        frames = parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
        if np.isinf(frames).any() if gaps else not np.isfinite(frames).all():
            raise InputError(f"sample {sample} of {self.path} holds NaN or infinite values")
        return torch.from_numpy(frames).squeeze(1)

    @cached_property
    def trajectories(self) -> np.ndarray:
        """A number for each sample that is the same in every file that holds this trajectory."""
        if "trajectory" in self.file:
            return self.file["trajectory"][:]
        return np.array([digest(self.read(sample, 0, 1, gaps=True).float().numpy()) for sample in range(self.samples)])

    @cached_property
    def fingerprint(self) -> str:
        """Tells datasets apart, wherever they lie, by their description and each sample's last frame."""
        last_frames = (digest(self.read(sample, -1, gaps=True).numpy()) for sample in range(self.samples))
        arrays = [self.file[name][:] for name in ("source", "viscosity") if name in self.file]
        return f"{digest(self.physics.model_dump() if self.physics else {}, self.times, *arrays, *last_frames):016x}"

    def blueprint(
        self, settings: dict[str, Any], samples: Sequence[int], times: Sequence[float], dtype: str
    ) -> Blueprint:
        """The layout of a file that holds other frames of some of these samples."""
        blueprint = Blueprint(
            settings, self.fields, self.indices[list(samples)].tolist(), times, self.shape, self.length, dtype
        )
        blueprint.constants["trajectory"] = (("sample",), self.trajectories[list(samples)])
        if self.physics:
            blueprint.describe(self.physics, self.source, self.viscosities(samples))
        return blueprint

    def _per_sample(self, name: str, default: np.ndarray) -> np.ndarray:
        values: np.ndarray = self.file[name][:] if name in self.file else default
        if values.shape != (self.samples,):
            raise ValueError(f"{name} has shape {values.shape} for {self.samples} samples")
        return values


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    value = value[0] if isinstance(value, list) and len(value) == 1 else value  # netCDF stores scalars as arrays
    return value.decode() if isinstance(value, bytes) else value

"""Write a dataset in The Well's layout."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from data_gen.formats.well.reading import FIELD_GROUPS, OWN_GROUP
from torch_cfd import operators
from torch_cfd._support.files import exclusive, replacing, require_writable
from torch_cfd._support.progress import progress
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.storage import Dataset

logger = logging.getLogger(__name__)


def export_well(path: Path | str, out: Path | str, overwrite: bool = False) -> None:
    """Write a dataset as one float32 file that `the_well.data.WellDataset(path=out's folder)` loads.

    A 2-D vorticity is written together with its velocity. `import_file` restores the dataset and its equation.

    Args:
        path: A dataset.
        out: The file to write, ending in .hdf5 or .h5.
        overwrite: Replace `out` if it exists.
    """
    path = Path(path)
    out = Path(out)
    if out.suffix not in (".hdf5", ".h5"):
        raise InputError(f"The Well's loader only finds files that end in .hdf5 or .h5; got {out}")
    require_writable(out, overwrite, path)
    with (
        Dataset(path) as data,
        exclusive(out),
        replacing(out, locked=True) as temporary,
        h5py.File(temporary, "w") as file,
    ):
        groups = [file.create_group(name) for name in ("scalars", *FIELD_GROUPS)]
        _write_box(file, data)
        _write_parameters(file, data)
        _write_own_description(file, data)
        _write_frames(file, data)
        for group in groups:
            group.attrs["field_names"] = _texts(list(group))
    logger.info("Wrote %s.", out)


def _field_names(data: Dataset) -> Iterator[tuple[str, int]]:
    """Each of the layout's fields with its number of channels, in the dataset's order."""
    for name, components in data.fields.items():
        if name == "velocity":
            yield "t1_fields/velocity", components
        elif components:
            yield from ((f"t0_fields/{name.removesuffix('s')}_{i + 1}", 1) for i in range(components))
        else:
            yield f"t0_fields/{name}", 1


def _fields(data: Dataset, frames: Tensor) -> dict[str, Tensor]:
    """Frames (time, channel, *shape) as the layout's fields, each (time, *shape[, component])."""
    channels = dict(_field_names(data))
    fields = {}
    for name, part in zip(channels, frames.split(list(channels.values()), 1)):
        fields[name] = part.movedim(1, -1) if name.startswith("t1") else part[:, 0]
    if "t0_fields/vorticity" in fields and "t1_fields/velocity" not in fields and len(data.shape) == 2:
        velocity = operators.velocity(Grid(data.shape, data.length), fields["t0_fields/vorticity"])
        fields["t1_fields/velocity"] = velocity.movedim(1, -1)
    if data.physics and data.physics.mean_flow:
        fields["t1_fields/velocity"] = fields["t1_fields/velocity"] + torch.tensor(data.physics.mean_flow)
    return fields


def _write_frames(file: h5py.File, data: Dataset) -> None:
    with progress("export", data.samples * len(data.times)) as bar:
        for sample in range(data.samples):
            first = 0
            for frames in data.blocks(sample):
                for name, values in _fields(data, torch.from_numpy(frames)).items():
                    if name not in file:
                        shape = (data.samples, len(data.times), *values.shape[1:])
                        array = _add(file, name, sample_varying=True, time_varying=True, shape=shape)
                        array.attrs["dim_varying"] = [True] * len(data.shape)
                    file[name][sample, first : first + len(frames)] = values.numpy()
                first += len(frames)
                bar.update(len(frames))


def _write_box(file: h5py.File, data: Dataset) -> None:
    axes = list("xyz"[: len(data.shape)])
    boundary_type = "open" if data.physics is None else "periodic"
    file.attrs["dataset_name"] = data.attributes.get("preset") or data.path.stem
    file.attrs.update(grid_type="cartesian", n_spatial_dims=len(axes), n_trajectories=data.samples)
    file.create_group("dimensions").attrs["spatial_dims"] = axes
    _add(file, "dimensions/time", time_varying=True, data=data.times)
    for axis, size, length in zip(axes, data.shape, data.length):
        _add(file, f"dimensions/{axis}", data=np.arange(size) * length / size)
        boundary = file.create_group(f"boundary_conditions/{axis}_{boundary_type}")
        boundary.attrs.update(associated_dims=[axis], associated_fields=_texts([]), bc_type=boundary_type.upper())
        boundary.attrs.update(sample_varying=False, time_varying=False)
        boundary["mask"] = np.isin(np.arange(size), (0, size - 1))
        boundary["values"] = np.zeros(2, np.float32)


def _write_parameters(file: h5py.File, data: Dataset) -> None:
    """Each parameter is both a scalar and an attribute of the file."""
    parameters: dict[str, Any] = {}
    if data.physics is not None:
        viscosities = data.viscosities(range(data.samples))
        numbers = {name: value for name, value in data.physics.arguments.items() if isinstance(value, int | float)}
        parameters = {name: value for name, value in numbers.items() if name in ("viscosity", "drag") or value}
        if not data.physics.hyperviscosity and data.physics.is_classic:
            parameters.pop("hyperviscosity_order", None)
        if viscosities is not None:
            parameters["viscosity"] = viscosities.numpy()
    for name, value in parameters.items():
        _add(file, f"scalars/{name}", sample_varying=np.ndim(value) > 0, data=value)
    shared = {name: value for name, value in parameters.items() if np.ndim(value) == 0}
    file.attrs.update(shared)
    file.attrs["simulation_parameters"] = _texts(list(shared))


def _write_own_description(file: h5py.File, data: Dataset) -> None:
    group = file.create_group(OWN_GROUP)
    group.attrs.update(data.file.attrs)
    group.attrs["exported_fields"] = _texts([name for name, _ in _field_names(data)])
    if "velocity" in data.fields and "mean_flow" in group.attrs:
        del group.attrs["mean_flow"]  # the exported velocity includes it
    group["time"] = data.times
    group["sample"] = data.indices
    group["trajectory"] = data.trajectories
    for name in ("source", "viscosity"):
        if name in data.file:
            group[name] = data.file[name][:]


def _add(
    file: h5py.File, name: str, sample_varying: bool = False, time_varying: bool = False, **content: Any
) -> h5py.Dataset:
    array = file.create_dataset(name, dtype="float32", **content)
    array.attrs.update(sample_varying=sample_varying, time_varying=time_varying)
    return array


def _texts(names: list[str]) -> np.ndarray:
    return np.array(names, dtype=h5py.string_dtype())

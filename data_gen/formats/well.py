"""The Well's HDF5 layout, in and out."""

import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from data_gen.formats.source import Source, View, simplicity, tidy_length
from torch_cfd import operators
from torch_cfd._support.files import exclusive, replacing, require_writable
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.storage import Dataset
from torch_cfd.storage.arrays import ArrayFile
from torch_cfd.storage.blueprint import AXES
from torch_cfd.storage.writer import progress

PHYSICS = "spectral_refiner_physics"
"""The attribute in which an export keeps its whole equation."""
BLOCK_POINTS = 2**22


def read_well(file: ArrayFile, plain: bool) -> Source:
    space = [_text(name) for name in file.attributes["dimensions"]["spatial_dims"]]
    stated: dict[str, Any] = json.loads(file.attributes[""].get(PHYSICS, "{}"))
    changing = [
        name
        for name in file.arrays
        if name.startswith(("t0_", "t1_")) and file.attributes[name].get("time_varying", True)
    ]
    flow = "t0_fields/u" if "t0_fields/u" in changing else "t1_fields/velocity"
    names = (
        changing
        if plain
        else [flow, *(f"t0_fields/scalar_{i + 1}" for i in range(len(stated.get("diffusivities", ()))))]
    )
    views = [
        View(
            file,
            name,
            "n" * bool(file.attributes[name].get("sample_varying", True))
            + "t"
            + "xyz"[: len(space)]
            + "c" * name.startswith("t1"),
        )
        for name in names
    ]
    times = file.read("dimensions/time").astype(float).reshape(-1, views[0].frames)[0]
    kinds = {
        _text(attributes.get("bc_type", "periodic")).lower()
        for name, attributes in file.attributes.items()
        if name.startswith("boundary_conditions/")
    }
    notes = [f"{name} is left out" for name in changing if name not in names and name != "t0_fields/vorticity"]
    if plain or kinds - {"periodic"}:
        return Source(
            "well",
            views,
            times=times,
            not_periodic="" if plain else f"its boundaries include {', '.join(sorted(kinds - {'periodic'}))}",
        )

    frame, lengths, offsets, repeats = (
        views[0].read(slice(0, 1), slice(views[0].frames - 1, views[0].frames))[0, 0],
        [],
        [],
        [],
    )
    for axis, name in enumerate(space, 1):
        points = file.read(f"dimensions/{name}").astype(float).ravel()
        first, second, last = (frame.take(index, axis) for index in (0, 1, -1))
        repeats.append(bool(not stated and np.abs(last - first).max() < 1e-4 * np.abs(second - first).max()))
        lengths.append(tidy_length(points[-1] - points[0]) if repeats[-1] else _side(points))
        offsets.append(
            points[0] / (lengths[-1] or np.ptp(points) * len(points) / (len(points) - 1)) * (len(points) - repeats[-1])
        )
        notes += [f"the last point along {name} repeats the first, and is dropped"] * repeats[-1]
    if all(lengths):
        stated.setdefault("length", lengths)
    for name in ("viscosity", "drag"):
        if f"scalars/{name}" in file.arrays and np.ptp(values := file.read(f"scalars/{name}")) == 0:
            stated.setdefault(name, float(f"{values.ravel()[0]:.7g}"))
    return Source("well", views, times=times, stated=stated, offsets=[offsets], repeats_edge=repeats, notes=notes)


def _side(points: np.ndarray) -> float | None:
    """Some files label n periodic points from 0 to L inclusive. The rounder reading wins; None if neither is."""
    with_end, without_end = (
        simplicity((points[-1] - points[0]) * factor) for factor in (1, len(points) / (len(points) - 1))
    )
    return None if with_end[0] == without_end[0] else min(with_end, without_end)[1]


def export_well(path: Path | str, out: Path | str, overwrite: bool = False) -> None:
    """Write a dataset as one float32 file that `the_well.data.WellDataset(path=out's folder)` loads."""
    path, out = Path(path), Path(out)
    if out.suffix not in (".hdf5", ".h5"):
        raise InputError(f"The Well's loader only finds files that end in .hdf5 or .h5; got {out}")
    require_writable(out, overwrite, path)
    with (
        Dataset(path) as data,
        exclusive(out),
        replacing(out, locked=True) as temporary,
        h5py.File(temporary, "w") as file,
    ):
        _write_description(file, data)
        step = max(1, BLOCK_POINTS // (data.channels * int(np.prod(data.shape))))
        with progress("export", data.samples * len(data.times)) as bar:
            for sample in range(data.samples):
                for first in range(0, len(data.times), step):
                    frames = data.read(sample, first, first + step)
                    for name, values in _fields(data, frames.reshape(len(frames), -1, *data.shape)).items():
                        if name not in file:
                            _add(
                                file,
                                name,
                                True,
                                True,
                                shape=(data.samples, len(data.times), *values.shape[1:]),
                                dtype="float32",
                            ).attrs["dim_varying"] = [True] * len(data.shape)
                        file[name][sample, first : first + step] = values.numpy()
                    bar.update(len(frames))
        for group in (file[name] for name in ("scalars", "t0_fields", "t1_fields", "t2_fields")):
            group.attrs["field_names"] = np.array(list(group), dtype=h5py.string_dtype())


def _fields(data: Dataset, frames: Tensor) -> dict[str, Tensor]:
    fields = {}
    for name, part in zip(data.fields, frames.split([max(count, 1) for count in data.fields.values()], 1)):
        if name == "vorticity":
            fields["t1_fields/velocity"] = operators.velocity(Grid(data.shape, data.length), part[:, 0]).movedim(1, -1)
        if name == "velocity":
            fields["t1_fields/velocity"] = part.movedim(1, -1)
        elif data.fields[name]:
            fields |= {f"t0_fields/{name.removesuffix('s')}_{i + 1}": values for i, values in enumerate(part.unbind(1))}
        else:
            fields[f"t0_fields/{name}"] = part[:, 0]
    if data.physics and data.physics.mean_flow:
        fields["t1_fields/velocity"] = fields["t1_fields/velocity"] + torch.tensor(data.physics.mean_flow)
    return fields


def _write_description(file: h5py.File, data: Dataset) -> None:
    axes, periodic = list(AXES[: len(data.shape)]), data.physics is not None
    for name in ("dimensions", "boundary_conditions", "scalars", "t0_fields", "t1_fields", "t2_fields"):
        file.create_group(name)
    if data.physics is not None:
        viscosities = data.viscosities(range(data.samples))
        _add(
            file,
            "scalars/viscosity",
            viscosities is not None,
            False,
            data=np.float32(data.physics.viscosity if viscosities is None else viscosities),
        )
        _add(file, "scalars/drag", False, False, data=np.float32(data.physics.drag))
        file.attrs[PHYSICS] = data.physics.model_dump_json(
            exclude={"mean_flow", *["viscosity"] * (viscosities is not None)}
        )
    file.attrs.update(
        dataset_name=data.attributes.get("preset") or data.path.stem,
        grid_type="cartesian",
        n_spatial_dims=len(axes),
        n_trajectories=data.samples,
    )
    file.attrs["simulation_parameters"] = np.array(list(file["scalars"]), dtype=h5py.string_dtype())
    file["dimensions"].attrs["spatial_dims"] = axes
    _add(file, "dimensions/time", False, True, data=data.times.astype("float32"))
    for axis, n, length in zip(axes, data.shape, data.length):
        _add(file, f"dimensions/{axis}", False, False, data=(np.arange(n) * length / n).astype("float32"))
        boundary = file.create_group(f"boundary_conditions/{axis}_{'periodic' if periodic else 'open'}")
        boundary.attrs.update(
            associated_dims=[axis], bc_type="PERIODIC" if periodic else "OPEN", sample_varying=False, time_varying=False
        )
        boundary.attrs["associated_fields"] = np.array([], dtype=h5py.string_dtype())
        boundary["mask"] = np.isin(np.arange(n), (0, n - 1))


def _add(file: h5py.File, name: str, sample_varying: bool, time_varying: bool, **content: Any) -> h5py.Dataset:
    array = file.create_dataset(name, **content)
    array.attrs.update(sample_varying=sample_varying, time_varying=time_varying)
    return array


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value

"""The Well's HDF5 files: fields (B, T, x, y[, component]) in groups by tensor order."""

import json
import math
from collections.abc import Sequence

import numpy as np

from data_gen.formats import dataset
from torch_cfd.errors import InputError
from torch_cfd.storage.arrays import ArrayFile, Request, Trajectories, View
from torch_cfd.storage.arrays.axes import Coordinate
from torch_cfd.storage.arrays.discovery import as_written, measure
from torch_cfd.storage.arrays.geometry import MOST_DIGITS, Side, simplicity

FIELD_GROUPS = ("t0_fields", "t1_fields", "t2_fields")
OWN_GROUP = "spectral_refiner"
"""Where an export keeps what the layout has no place for, such as its equation and its exact times."""
OLD_PHYSICS = "spectral_refiner_physics"
"""The attribute in which release 0.1 exported the equation."""


def recognises(file: ArrayFile) -> bool:
    """Whether `file` has the layout's groups."""
    return {"dimensions", "boundary_conditions"} <= file.attributes.keys()


def read(file: ArrayFile, request: Request) -> Trajectories:
    """The velocity in `file`, or with `request.plain` every field that changes in time."""
    space = _listed(file.attribute("dimensions", "spatial_dims", []))
    if OWN_GROUP in file.attributes:
        return _read_export(file, len(space))
    stated = json.loads(file.attribute("", OLD_PHYSICS, "{}"))
    fields = [name for name in file.arrays if name.startswith(FIELD_GROUPS)]
    chosen = _changing(file, fields, len(space)) if request.plain else _flow(fields, stated)
    found = Trajectories([_view(file, name, len(space)) for name in chosen], times=_times(file))
    found.notes += [f"{name} is left out" for name in fields if name not in chosen]
    if request.plain:
        return found
    found.kind = "velocity" if chosen[0].endswith("velocity") else None
    if walls := _boundary_types(file) - {"periodic"}:
        found.not_periodic = f"its boundaries include {', '.join(sorted(walls))}"
        return found
    _read_box(found, space)
    _read_scalars(found)
    found.stated |= stated
    return found


def _read_export(file: ArrayFile, ndim: int) -> Trajectories:
    attributes = {name: file.attribute(OWN_GROUP, name) for name in file.attributes[OWN_GROUP]}
    views = [_view(file, name, ndim) for name in _listed(attributes["exported_fields"])]
    found = Trajectories(views, times=file.read(f"{OWN_GROUP}/time"))
    dataset.restore(found, attributes, group=f"{OWN_GROUP}/")
    return found


def _listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


def _view(file: ArrayFile, name: str, ndim: int) -> View:
    samples = "n" if file.attribute(name, "sample_varying", True) else ""
    order = FIELD_GROUPS.index(name.partition("/")[0])
    components = len(file.shape(name)) - len(samples) - 1 - ndim  # a tensor has one axis of D² or two of D
    return View(file, name, f"{samples}t{'xyz'[:ndim]}" + "c" * min(order, components))


def _changing(file: ArrayFile, fields: Sequence[str], ndim: int) -> list[str]:
    """The fields that vary in time, along every axis, and from one sample to the next."""
    whole = [
        name
        for name in fields
        if file.attribute(name, "time_varying", True) and np.all(file.attribute(name, "dim_varying", True))
    ]
    if not whole:
        raise InputError(f"no field of {file.path} changes in time; it has {file.contents}")
    samples = {name: _view(file, name, ndim).samples for name in whole}
    return [name for name in whole if samples[name] == max(samples.values())]


def _flow(fields: Sequence[str], stated: dict) -> list[str]:
    names = ("t1_fields/velocity", "t0_fields/vorticity", "t0_fields/u")
    flow = next((name for name in names if name in fields), names[0])
    return [flow, *(f"t0_fields/scalar_{i + 1}" for i in range(len(stated.get("diffusivities", ()))))]


def _times(file: ArrayFile) -> np.ndarray:
    times = np.atleast_2d(file.read("dimensions/time"))
    if not np.allclose(np.diff(times), np.diff(times[0]), rtol=1e-3):
        raise InputError(f"the samples of {file.path} differ in the time between frames, which a dataset shares")
    return times[0]


def _boundary_types(file: ArrayFile) -> set[str]:
    boundaries = [name for name in file.attributes if name.startswith("boundary_conditions/")]
    return {file.attribute(name, "bc_type", "periodic").lower() for name in boundaries}


def _read_box(found: Trajectories, space: Sequence[str]) -> None:
    names = [f"dimensions/{name}" for name in space]
    coordinates = {letter: Coordinate(name, found.file.read(name).ravel()) for letter, name in zip("xyz", names)}
    sides = measure(found, [coordinates] * len(found.views))
    lengths = [_length(side) for side in sides]
    if not all(lengths):
        return
    found.stated["length"] = lengths
    offsets = [_offset(side, size) for side, size in zip(sides, found.shape)]
    found.offsets = [offsets]


def _length(side: Side) -> float | None:
    """Some files label n periodic points from 0 to L inclusive. The rounder reading wins; None if neither is."""
    if side.labelled_length or side.length is None:
        return side.labelled_length
    return side.length if side.repeats or simplicity(side.length)[0] <= MOST_DIGITS else None


def _offset(side: Side, size: int) -> float:
    """Inclusive labels are further apart than the points, so the first lies more cells from the origin."""
    return side.offset * size / (size - 1) if side.labelled_length else side.offset


def _read_scalars(found: Trajectories) -> None:
    for name in ("viscosity", "drag"):
        if f"scalars/{name}" not in found.file.arrays:
            continue
        values = as_written(found.file.read(f"scalars/{name}").ravel())
        if math.isclose(values.min(), values.max()):
            found.stated[name] = float(values[0])
        elif name == "viscosity" and not found.file.attribute(f"scalars/{name}", "time_varying", False):
            found.per_sample[name] = values

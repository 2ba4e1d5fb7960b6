"""The layouts that `data-gen import` knows. docs/importing.md lists what each states."""

import math
import re
from collections.abc import Callable

import numpy as np

from data_gen.formats.source import Source, View, tidy_length
from data_gen.formats.well import read_well
from data_gen.settings import Import
from torch_cfd.errors import InputError
from torch_cfd.runs.presets import PRESETS
from torch_cfd.storage.arrays import ArrayFile


def open_source(file: ArrayFile, options: Import) -> Source:
    names = file.arrays.keys()
    if "format_version" in file.attributes.get("", {}) and not options.variable:
        raise InputError(
            f"{file.path} is already a dataset. To state other physics for it, pass --variable and those flags."
        )
    if options.layout != "auto":
        layout: str = options.layout
    elif options.variable or options.axes:
        layout = "array"
    elif names == {"x", "y"}:
        raise InputError(
            f"{file.path} holds pairs x and y, as neuraloperator's nsforcing does: a forcing and one late "
            "field. They are not trajectories."
        )
    else:
        layout = next((name for name, matches in _SIGNS.items() if matches(file)), "array")
    try:
        return _READERS[layout](file, options)
    except KeyError as error:
        raise InputError(
            f"{file.path} lacks {error}, which the {layout} layout needs; it has {file.contents}"
        ) from None


def _fno(file: ArrayFile, options: Import) -> Source:
    times, initial = file.read("t").ravel().astype(float), View(file, "a", "nxy") if "a" in file.arrays else None
    initial = initial if times[0] > 0 else None
    customary = PRESETS["forced-turbulence"].flow.model_dump(
        include={"length", "drag", "forcing", "forcing_wavenumber", "forcing_amplitude"}
    )
    named = re.search(r"(?<![a-z])v_?(\d+(?:\.\d+)?e-\d+)", file.path.name, re.IGNORECASE)
    stated = {"viscosity": float(named[1])} if named else {}
    notes = [f"the file's name gives the viscosity as {named[1]}"] if named else []
    return Source(
        "fno", [View(file, "u", "nxyt")], initial, np.r_[0, times] if initial else times, stated, customary, notes=notes
    )


def _torch_cfd(file: ArrayFile, options: Import) -> Source:
    return Source(
        "torch-cfd",
        [View(file, "vorticity", "ntxy")],
        offsets=[[0.375]],
        notes=["the offset of 0.375 cells is that of fourfold bilinear coarsening; r-fold gives (r - 1)/2r"],
    )


def _pino(file: ArrayFile, options: Import) -> Source:
    view = View(file, file.only(options.variable, range(3, 5)), "ntxy")
    customary = {
        "length": 2 * math.pi,
        "viscosity": 1 / 500,
        "drag": 0,
        "forcing": "kolmogorov",
        "forcing_wavenumber": 4,
        "forcing_amplitude": 1,
    }
    named = re.search(r"Re_?(\d+)", file.path.name)
    stated = {"viscosity": 1 / int(named[1])} if named and int(named[1]) else {}
    return Source(
        "pino",
        [view],
        stated=stated,
        customary=customary | {"spacing": 1 / max(view.frames - 1, 1), "consecutive": True},
    )


def _jax_cfd(file: ArrayFile, options: Import) -> Source:
    space = "".join(axis for axis in "xyz" if axis in file.arrays)
    names = list("uvw"[: len(space)])
    views = [View(file, name, ("nt" + space)[-len(file.shape(name)) :]) for name in names]
    offsets = [np.ravel(file.attributes[name]["offset"]).tolist() for name in names]
    points = [file.read(axis).astype(float) for axis in space]
    stated = {"length": [tidy_length((x[-1] - x[0]) * len(x) / (len(x) - 1)) for x in points]}
    stated |= {
        name: np.ravel(value)[0].item() for name, value in file.attributes[""].items() if name in ("viscosity", "drag")
    }
    return Source("jax-cfd", views, times=file.read("time").astype(float), stated=stated, offsets=offsets)


def _pdebench(file: ArrayFile, options: Import) -> Source:
    return Source(
        "PDEBench", [View(file, "velocity", "ntxyc")], not_periodic="PDEBench's ns_incom_inhom flows have walls"
    )


def _array(file: ArrayFile, options: Import) -> Source:
    name = file.only(options.variable, range(1 if options.axes else 2, 7))
    axes = options.axes or {2: "xy", 3: "txy", 4: "ntxy", 5: "ntcxy"}.get(len(file.shape(name)), "")
    if not axes:
        raise InputError(f"{name} in {file.path} has shape {file.shape(name)}; name its axes with --axes")
    return Source("array", [View(file, name, axes)], notes=[f"{name} {file.shape(name)} is read with the axes {axes}"])


_SIGNS: dict[str, Callable[[ArrayFile], bool]] = {
    "well": lambda file: "dimensions" in file.attributes and "boundary_conditions" in file.attributes,
    "jax-cfd": lambda file: "offset" in file.attributes.get("u", {}),
    "fno": lambda file: {"u", "t"} <= file.arrays.keys() and file.path.suffix.lower() == ".mat",
    "torch-cfd": lambda file: "vorticity" in file.arrays and file.path.suffix.lower() in (".pt", ".pth"),
    "pdebench": lambda file: {"velocity", "particles"} <= file.arrays.keys(),
}
_READERS: dict[str, Callable[[ArrayFile, Import], Source]] = {
    "well": lambda file, options: read_well(file, options.plain),
    "jax-cfd": _jax_cfd,
    "fno": _fno,
    "torch-cfd": _torch_cfd,
    "pino": _pino,
    "pdebench": _pdebench,
    "array": _array,
}

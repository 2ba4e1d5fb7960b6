"""PDEBench's HDF5 files: `tensor` (n, t, x) beside `x-coordinate` and `t-coordinate`, and its flows with walls."""

import dataclasses
import math
import re

from torch_cfd.storage.arrays import ArrayFile, Request, Trajectories, View, find_trajectories

NU_IN_NAME = re.compile(r"Nu(\d+(?:\.\d+)?(?:e-?\d+)?)")
OTHER_EQUATIONS = {"beta": "advection", "rho": "reaction-diffusion", "Rho": "reaction-diffusion"}
"""Parameters, in the file's attributes or name, which show that a `tensor` does not follow Burgers' equation."""


def recognises(file: ArrayFile) -> bool:
    """Whether `file` has either set of arrays."""
    return _has_walls(file) or {"tensor", "x-coordinate"} <= file.arrays.keys()


def read(file: ArrayFile, request: Request) -> Trajectories:
    """The trajectories in `file`, on their own points: they are cell averages, often of shocks."""
    if _has_walls(file):
        view = View(file, file.only(request.variable or "velocity", range(0)), request.axes or "ntxyc")
        return Trajectories([view], not_periodic="PDEBench's ns_incom_inhom flows have walls")
    if request.variable is None and request.axes is None:
        space = "".join(letter for letter in "xyz" if f"{letter}-coordinate" in file.arrays)
        axes = f"nt{space}c"[: len(file.shape("tensor"))]
        request = dataclasses.replace(request, variable="tensor", axes=axes)

    found = find_trajectories(_without_spare_time(file), request)
    found.offsets = [[0.0]]
    found.stated.pop("viscosity", None)
    _read_equation(found)
    return found


def _has_walls(file: ArrayFile) -> bool:
    return {"velocity", "particles"} <= file.arrays.keys()


def _without_spare_time(file: ArrayFile) -> ArrayFile:
    """The published files list one time more than they have frames."""
    frames = file.shape("tensor")[1]
    if "t-coordinate" not in file.arrays or file.shape("t-coordinate") != (frames + 1,):
        return file
    times = file.arrays["t-coordinate"]
    shortened = dataclasses.replace(times, stored=times.stored[:frames])
    return dataclasses.replace(file, arrays=file.arrays | {"t-coordinate": shortened})


def _read_equation(found: Trajectories) -> None:
    file = found.file
    for parameter, equation in OTHER_EQUATIONS.items():
        if file.attribute("", parameter) is not None or parameter in file.path.name:
            found.notes.append(f"this is PDEBench's {equation} equation, so it needs --plain or its own --equation")
            return
    named = NU_IN_NAME.search(file.path.name)
    nu = file.attribute("", "Nu", named[1] if named else None)
    if nu is not None:
        found.stated["viscosity"] = float(nu) / math.pi
        found.notes.append(f"PDEBench's Burgers equation has the viscosity Nu/π, and Nu is {float(nu):g}")

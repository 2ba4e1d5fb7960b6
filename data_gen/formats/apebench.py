"""exponax's and APEBench's arrays: ([sample,] time, channel, *space), whose vorticity has the opposite sign."""

import dataclasses

from torch_cfd.errors import InputError
from torch_cfd.storage.arrays import ArrayFile, Request, Trajectories, find_trajectories


def recognises(file: ArrayFile) -> bool:
    """Never: `file` would be a bare array."""
    return False


def read(file: ArrayFile, request: Request) -> Trajectories:
    """The trajectories in `file`. One channel in two dimensions is a vorticity, whose sign is changed."""
    if request.axes is None:
        name = file.only(request.variable, range(1, 7))
        request = dataclasses.replace(request, variable=name, axes=_axes(file, name, request.ndim))
    found = find_trajectories(file, request)
    if len(found.shape) == 2 and found.components == 1 and not request.plain:
        found.customary["flip_sign"] = True
        found.notes.append("the vorticity changes sign, and so does its source: Kolmogorov's has the amplitude -1")
    return found


def _axes(file: ArrayFile, name: str, ndim: int | None) -> str:
    """The space axes are the last ones, and all as long as each other."""
    shape = file.shape(name)
    space = "xyz"[: ndim or shape[-3:].count(shape[-1])]
    leading = shape[: -len(space)]
    has_channels = bool(leading) and leading[-1] <= len(space)
    axes = ("ntc" if has_channels else "nt") + space
    if len(shape) > len(axes):
        raise InputError(f"{name} in {file.path} has shape {shape}; name its axes with --axes")
    return axes[-len(shape) :]

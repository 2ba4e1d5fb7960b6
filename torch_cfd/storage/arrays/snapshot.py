"""One initial field from a user's file, read by the rules of the import."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.storage.arrays.containers import open_arrays
from torch_cfd.storage.arrays.discovery import Request, find_trajectories
from torch_cfd.storage.arrays.trajectories import shifted


class Snapshot(NamedTuple):
    """A field and what its file says of it.

    Attributes:
        field: (component, *shape), with x before y, on the points x_i = iL/n.
        kind: "vorticity" or "velocity", if the file's names say so.
        stated: Any of the settings length, viscosity and drag that the file gives.
        time: The field's time, if the file gives it.
    """

    field: Tensor
    kind: str | None
    stated: dict[str, Any]
    time: float | None


def read_snapshot(path: Path, ndim: int, variable: str | None = None, forced: bool = True, **request: Any) -> Snapshot:
    """Read the only field of a file, or the last frame of its only trajectory.

    Args:
        path: A file that `open_arrays` takes.
        ndim: The equation's number of space axes.
        variable: The array to take, or several with commas between.
        forced: Whether a forcing ties the flow to the file's coordinates. If not, a box such as [−π, π) keeps
            its points.
        **request: Further fields of `Request`, such as `axes`, `fields` and `length_given`.

    Raises:
        InputError: The file is ambiguous, or holds no whole periodic field.
    """
    with open_arrays(path) as file:
        found = find_trajectories(file, Request(variable, ndim=ndim, one_frame=True, **request))
        name = found.views[0].name
        if len(found.shape) != ndim or found.samples > 1 or "t" in found.by_place:
            raise InputError(
                f"{name} in {path} has shape {file.shape(name)}, which is neither a {ndim}-D field nor a "
                f"{ndim}-D velocity"
            )
        if found.not_periodic:
            raise InputError(f"the field in {path} is not periodic: {found.not_periodic}")
        values = found.frame(0, -1)
    if not np.isfinite(values).all():
        raise InputError(f"{name} in {path} holds NaN or infinite values")
    frames = torch.from_numpy(values.copy())[None, None]
    field = shifted(frames, found.shifts(forced))[0, 0]
    return Snapshot(field, found.kind, found.stated, None if found.times is None else float(found.times[-1]))

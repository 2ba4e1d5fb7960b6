"""Dedalus' analysis files: `tasks/NAME` (t, [component,] x, y), with the coordinates under `scales`."""

import numpy as np

from torch_cfd.errors import InputError
from torch_cfd.storage.arrays import ArrayFile, Request, Trajectories, find_trajectories


def recognises(file: ArrayFile) -> bool:
    """Whether `file` has these groups."""
    return "scales/sim_time" in file.arrays and "tasks" in file.attributes


def read(file: ArrayFile, request: Request) -> Trajectories:
    """One task of `file`, at its own times, which adaptive steps make uneven."""
    for name in [name for name in file.arrays if not np.all(file.attribute(name, "grid_space", True))]:
        del file.arrays[name]
    if not any(name.startswith("tasks/") for name in file.arrays):
        raise InputError(f"{file.path} holds spectral coefficients only. Write the tasks with layout='g'.")
    return find_trajectories(file, request)

"""jax-cfd's netCDF files: `u` and `v` (sample, time, x, y), each staggered by its attribute `offset`."""

from torch_cfd.storage.arrays import ArrayFile, Request, Trajectories, find_trajectories


def recognises(file: ArrayFile) -> bool:
    """Whether the velocity in `file` is staggered so."""
    return "u" in file.arrays and file.attribute("u", "offset") is not None


def read(file: ArrayFile, request: Request) -> Trajectories:
    """The velocity in `file`. The times come from `time`: the attribute `stable_time_step` is the solver's step."""
    found = find_trajectories(file, request)
    found.movable = False  # the offsets count from the box's corner
    return found

"""neuraloperator's `nsforcing` files, which hold no trajectories."""

from typing import NoReturn

from torch_cfd.errors import InputError
from torch_cfd.storage.arrays import ArrayFile, Request


def recognises(file: ArrayFile) -> bool:
    """Whether `file` holds only inputs `x` and outputs `y`."""
    return file.arrays.keys() == {"x", "y"}


def read(file: ArrayFile, request: Request) -> NoReturn:
    """Refuse `file`."""
    raise InputError(
        f"{file.path} holds pairs x and y, as neuraloperator's nsforcing does: a forcing and one late field. "
        "They are not trajectories."
    )

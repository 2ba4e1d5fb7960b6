"""PINO's `.npy` files: Kolmogorov flow (N, T, x, y), whose rows are pieces of one run that each span 1.0."""

import math
import re

from torch_cfd.storage.arrays import ArrayFile, Request, Trajectories, View

CUSTOMARY = {
    "length": 2 * math.pi,
    "viscosity": 1 / 500,
    "drag": 0.0,
    "forcing": "kolmogorov",
    "forcing_wavenumber": 4,
    "forcing_amplitude": 1.0,
}
REYNOLDS_IN_NAME = re.compile(r"Re_?([1-9]\d*)")


def recognises(file: ArrayFile) -> bool:
    """Never: `file` would be a bare array."""
    return False


def read(file: ArrayFile, request: Request) -> Trajectories:
    """The vorticity in `file`. Its rows count as consecutive unless its name or its frames say otherwise."""
    view = View(file, file.only(request.variable, range(3, 5)), request.axes or "ntxy")
    found = Trajectories([view], kind="vorticity")
    found.customary = CUSTOMARY | {"spacing": 1 / max(view.frames - 1, 1)}
    found.customary["consecutive"] = "shuffle" not in file.path.name.lower() and not _is_shuffled(found)
    if named := REYNOLDS_IN_NAME.search(file.path.name):
        found.stated["viscosity"] = 1 / int(named[1])
    return found


def _is_shuffled(found: Trajectories) -> bool:
    """Whether some row starts where another ends that is not the one before it."""
    rows = range(found.samples)
    ends = {hash(found.frame(row, -1).tobytes()): row for row in rows}
    return any(ends.get(hash(found.frame(row, 0).tobytes()), row - 1) != row - 1 for row in rows)

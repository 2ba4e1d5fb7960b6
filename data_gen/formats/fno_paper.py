"""The FNO paper's MATLAB files: `a` (N, x, y) at t = 0, `u` (N, x, y, T) after it, and `t` (1, T)."""

import re

import numpy as np

from torch_cfd.storage.arrays import ArrayFile, Request, Trajectories, View

CUSTOMARY = {
    "length": 1.0,
    "drag": 0.0,
    "forcing": "diagonal-wave",
    "forcing_wavenumber": 1,
    "forcing_amplitude": 0.1,
}
VISCOSITY_IN_NAME = re.compile(r"(?<![a-z])v_?(\d+(?:\.\d+)?e-\d+)", re.IGNORECASE)


def recognises(file: ArrayFile) -> bool:
    """Whether `file` has these arrays, and none that would make `u` a velocity or give it a box."""
    names = file.arrays.keys()
    if file.path.suffix.lower() != ".mat" or not {"u", "t"} <= names or names & {"v", "x", "y"}:
        return False
    return file.shape("u")[3:] == (max(file.shape("t")),)


def read(file: ArrayFile, request: Request) -> Trajectories:
    """The vorticity in `file`, from t = 0. Only the file's name gives the viscosity."""
    times = file.read("t").ravel()
    first_frame = None
    if "a" in file.arrays and times[0] > 0:
        first_frame = View(file, "a", "nxy")
        times = np.insert(times, 0, 0)
    found = Trajectories([View(file, "u", "nxyt")], first_frame, times, "vorticity", customary=CUSTOMARY)
    if named := VISCOSITY_IN_NAME.search(file.path.name):
        found.stated["viscosity"] = float(named[1])
        found.notes.append(f"the file's name gives the viscosity as {named[1]}")
    return found

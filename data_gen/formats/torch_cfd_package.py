"""The torch-cfd package's `.pt` files: a dict with `vorticity` (N, T, x, y), and no physics or times."""

import dataclasses

from torch_cfd.storage.arrays import ArrayFile, Request, Trajectories, find_trajectories


def recognises(file: ArrayFile) -> bool:
    """Whether `file` is such a dict."""
    is_torch = file.path.suffix.lower() in (".pt", ".pth")
    return is_torch and "vorticity" in file.arrays and not file.arrays.keys() & {"t", "time", "times", "x"}


def read(file: ArrayFile, request: Request) -> Trajectories:
    """The vorticity in `file`, unshifted: the file does not say whether it was coarsened."""
    found = find_trajectories(file, dataclasses.replace(request, variable=request.variable or "vorticity"))
    found.notes.append("if torch-cfd coarsened these frames r-fold, pass --offset (r - 1)/2r, such as 0.375 for r = 4")
    return found

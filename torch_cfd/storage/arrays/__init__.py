"""The array files that users bring, read by the names and coordinates that they state.

`containers` opens a file, `axes` says which axis is which, `geometry` reads the box off the coordinates, and
`discovery` joins them into `Trajectories`.
"""

from torch_cfd.storage.arrays.containers import open_arrays
from torch_cfd.storage.arrays.discovery import Request, find_trajectories
from torch_cfd.storage.arrays.file import ArrayFile
from torch_cfd.storage.arrays.snapshot import Snapshot, read_snapshot
from torch_cfd.storage.arrays.trajectories import Trajectories, View

__all__ = [
    "ArrayFile",
    "Request",
    "Snapshot",
    "Trajectories",
    "View",
    "find_trajectories",
    "open_arrays",
    "read_snapshot",
]

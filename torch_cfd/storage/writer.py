"""Put values into a dataset so that a kill at any moment loses only the work in hand.

HDF5 does not survive a kill while it changes its own structure. So the structure is written once, and values then go
straight to their byte offsets. `frames_written` rises only after they are on the disk.
"""

import os
import time
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import ArrayLike

from torch_cfd.storage.blueprint import Blueprint, Piece

COMMIT_SECONDS = 2.0
"""Long enough that waiting for the disk costs little, and short enough that a kill does."""


class Writer:
    """Writes into a file that `Blueprint.create` made.

    Args:
        path: That file.
        blueprint: Its layout.

    Attributes:
        frames_written: Each sample's count, (sample,). The next `commit` stores it.
    """

    def __init__(self, path: Path, blueprint: Blueprint) -> None:
        self.path = path
        self.blueprint = blueprint
        with h5py.File(path, "r") as file:
            self.frames_written: np.ndarray = file["frames_written"][:]
            self._offsets = {name: file[name].id.get_offset() for name in (*blueprint.variables, "frames_written")}
        self._file = path.open("rb+")
        self._committed_at = time.monotonic()

    @property
    def unfinished(self) -> list[int]:
        """The rows that still lack frames."""
        return np.flatnonzero(self.frames_written < len(self.blueprint.times)).tolist()

    def write(self, piece: Piece) -> int:
        """Store a `piece`, count its frames as written, and return how many it has for each sample.

        A sample's other variables must not come after its last frame.
        """
        frames = self.store(piece)
        if frames:
            self.frames_written[list(piece.samples)] = piece.first_frame + frames
        if time.monotonic() - self._committed_at > COMMIT_SECONDS:
            self.commit()
        return frames

    def store(self, piece: Piece) -> int:
        """Put the values of a `piece` in place without counting them, and return its number of frames."""
        frames = 0
        for name, values in piece.arrays.items():
            dims, _ = self.blueprint.variables[name]
            has_time = "time" in dims[1:2]
            if has_time:
                frames = values.shape[1]
            for sample, row in zip(piece.samples, values):
                self.put(name, (sample, piece.first_frame) if has_time else (sample,), row)
        return frames

    def put(self, name: str, index: tuple[int, ...], values: ArrayLike) -> None:
        """Store consecutive `values` of the variable `name`, from the leading indices `index` on."""
        _, dtype = self.blueprint.variables[name]
        shape = self.blueprint.shape_of(name)
        start = np.ravel_multi_index(index + (0,) * (len(shape) - len(index)), shape)
        self._file.seek(self._offsets[name] + int(start) * np.dtype(dtype).itemsize)
        self._file.write(np.ascontiguousarray(values, dtype).data)

    def commit(self) -> None:
        """Make all that is stored so far survive a kill or a power cut."""
        self._sync()
        self._file.seek(self._offsets["frames_written"])
        self._file.write(self.frames_written.tobytes())
        self._sync()
        self._committed_at = time.monotonic()

    def close(self) -> None:
        """Commit, and let go of the file."""
        with self._file:
            self.commit()

    def _sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

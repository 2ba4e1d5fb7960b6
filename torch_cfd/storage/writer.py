"""Fill a dataset so that a kill at any moment loses only the work in hand.

HDF5 does not survive a kill while it changes its own structure. So the structure is written once, and
values then go straight to their byte offsets. `frames_written` rises only after they are on the disk.
Until every sample is whole, the file's name ends in `.partial`.
"""

import functools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from tqdm import tqdm

from torch_cfd._support import cluster
from torch_cfd._support.files import changed_settings, differences, exclusive, replacing, require_distinct
from torch_cfd.errors import InputError
from torch_cfd.storage.blueprint import FORMAT_VERSION, Blueprint, Piece
from torch_cfd.storage.reader import partial_path

COMMIT_SECONDS = 2.0
COPY_BYTES = 64 * 1024**2


class Writer:
    """Writes into a file that `Blueprint.create` made."""

    def __init__(self, path: Path, blueprint: Blueprint) -> None:
        self.path, self.blueprint = path, blueprint
        with h5py.File(path, "r") as file:
            self.frames_written: np.ndarray = file["frames_written"][:]
            self._offsets = {name: file[name].id.get_offset() for name in (*blueprint.variables, "frames_written")}
        self._file = path.open("rb+")
        self._committed_at = time.monotonic()

    @property
    def unfinished(self) -> list[int]:
        return np.flatnonzero(self.frames_written < len(self.blueprint.times)).tolist()

    def write(self, piece: Piece) -> None:
        """Store a piece and count its frames as written. A sample's other variables must not come after its last."""
        if frames := self.store(piece):
            self.frames_written[list(piece.samples)] = piece.first_frame + frames
        if time.monotonic() - self._committed_at > COMMIT_SECONDS:
            self.commit()

    def store(self, piece: Piece) -> int:
        """Put a piece's values in place, and return its number of frames."""
        frames = 0
        for name, values in piece.arrays.items():
            timed = self.blueprint.variables[name][0][1:2] == ("time",)
            frames = values.shape[1] if timed else frames
            for sample, row in zip(piece.samples, values):
                self.put(name, (sample, piece.first_frame) if timed else (sample,), row)
        return frames

    def put(self, name: str, index: tuple[int, ...], values: Any) -> None:
        """Store consecutive values of a variable, from the leading indices `index` on."""
        dims, dtype = self.blueprint.variables[name]
        start = np.ravel_multi_index(index + (0,) * (len(dims) - len(index)), [self.blueprint.sizes[d] for d in dims])
        self._file.seek(self._offsets[name] + int(start) * np.dtype(dtype).itemsize)
        self._file.write(np.ascontiguousarray(values, dtype).data)

    def commit(self) -> None:
        self._sync()
        self._file.seek(self._offsets["frames_written"])
        self._file.write(self.frames_written.tobytes())
        self._sync()
        self._committed_at = time.monotonic()

    def close(self) -> None:
        with self._file:
            self.commit()

    def _sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())


@contextmanager
def writing(path: Path, blueprint: Blueprint, overwrite: bool = False, extend: bool = False) -> Iterator[Writer | None]:
    """Start or continue the job that `blueprint` describes. Yield None if `path` already holds its result.

    `overwrite` replaces a file of other settings once the new one is whole. `extend` keeps the values of
    a file that differs only in a smaller value of the `extensible` setting.
    """
    require_distinct(path)
    partial = partial_path(path)
    with exclusive(path):
        if _settings(path) == blueprint.settings:
            yield None
            return
        donors = [old for old in (partial, path) if old.exists() and _is_donor(old, blueprint, overwrite, extend)]
        if _settings(partial) != blueprint.settings:
            _start(partial, blueprint, donors[0] if donors else None)
        writer = Writer(partial, blueprint)
        try:
            yield writer
        finally:
            writer.close()
            if not writer.unfinished:
                partial.replace(path)
            elif not writer.frames_written.any():  # nothing to continue from, and it would block other settings
                partial.unlink()


def fill(
    path: Path,
    blueprint: Blueprint,
    compute: Callable[[list[int]], Iterable[Piece]],
    batch: int,
    description: str,
    overwrite: bool = False,
    extend: bool = False,
) -> bool:
    """Compute the unfinished samples in batches, shared among the processes of a job. False if there was nothing to
    do.
    """
    with ExitStack() as stack:
        writers: list[Writer] = []  # the leader's

        def begin() -> list[int] | None:
            writer = stack.enter_context(writing(path, blueprint, overwrite, extend))
            writers.extend([writer] if writer else [])
            return writer.unfinished if writer else None

        def share(rows: list[int]) -> Iterable[Piece]:
            """Alone, the pieces stream to the file. In a team they travel to the leader, a batch at a time."""
            pieces = compute(rows) if rows else []
            return pieces if cluster.size() == 1 else list(pieces)

        todo = cluster.on_leader(begin)
        if todo is None:
            cluster.say(f"{path} is up to date.")
            return False
        frames, team = len(blueprint.times), cluster.size()
        bar = stack.enter_context(
            progress(description, len(blueprint.samples) * frames, (len(blueprint.samples) - len(todo)) * frames)
        )
        batch = max(1, min(batch, -(-len(todo) // team)))
        for first in range(cluster.rank() * batch, len(todo) + cluster.rank() * batch, batch * team):
            for pieces in cluster.gather(functools.partial(share, todo[first : first + batch])):
                for piece in pieces:
                    writers[0].write(piece)
                    bar.update(_frame_count(piece, blueprint))
    cluster.on_leader(lambda: None)  # nobody reads the file before it has its name
    return True


def progress(description: str, total: int, initial: int = 0, unit: str = "frame") -> tqdm:
    return tqdm(
        desc=description, total=total, initial=initial, unit=unit, disable=not cluster.is_leader(), mininterval=0.5
    )


def _frame_count(piece: Piece, blueprint: Blueprint) -> int:
    values = piece.arrays.get(next(iter(blueprint.fields)))
    return 0 if values is None else values.shape[0] * values.shape[1]


def _settings(path: Path) -> dict[str, Any]:
    """The settings that made a file, or none if it is missing, damaged or not ours."""
    with suppress(OSError, KeyError, ValueError, TypeError), h5py.File(path, "r") as file:
        if file.attrs["format_version"] == FORMAT_VERSION and (
            path.suffix == ".partial" or file["frames_written"][:].min() == len(file["time"])
        ):
            return dict(json.loads(file.attrs["settings"]))
    return {}


def _is_donor(old: Path, blueprint: Blueprint, overwrite: bool, extend: bool) -> bool:
    """Whether an existing file's values carry over. Raise if it is in the way."""
    settings, wanted = _settings(old), blueprint.settings
    changed = differences(settings, wanted)
    grows = bool(settings) and changed == [blueprint.extensible] and settings[changed[0]] < wanted[changed[0]]
    if not changed or (grows and extend):
        return True
    if overwrite:
        return False
    raise changed_settings(old, settings, wanted, "Pass --extend to keep its data and add to it. " * grows)


def _start(partial: Path, blueprint: Blueprint, donor: Path | None) -> None:
    free = shutil.disk_usage(partial.parent).free
    if blueprint.nbytes > free:
        raise InputError(
            f"the output needs {blueprint.nbytes / 1e9:,.2f} GB, and {partial.parent} has {free / 1e9:,.2f} GB free"
        )
    with replacing(partial, locked=True) as temporary:
        blueprint.create(temporary)
        if donor:
            with h5py.File(donor, "r") as old, h5py.File(temporary, "r+") as new:
                for name in (*blueprint.variables, "frames_written"):
                    for block in _blocks(old[name].shape, old[name].dtype.itemsize):
                        new[name][block] = old[name][block]


def _blocks(shape: Sequence[int], itemsize: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cover an array in bounded memory."""
    whole = tuple(slice(0, n) for n in shape)
    if len(shape) == 1:
        yield whole
        return
    step = max(1, COPY_BYTES // (int(np.prod(shape[2:])) * itemsize))
    for sample in range(shape[0]):
        for first in range(0, shape[1], step):
            yield (slice(sample, sample + 1), slice(first, min(first + step, shape[1])), *whole[2:])

"""A dataset as the output of a job: start, resume, extend or replace it, and give it its name once it is whole."""

import logging
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import h5py
import numpy as np

from torch_cfd._support import cluster, files
from torch_cfd._support.jobs import Stored
from torch_cfd._support.memory import gigabytes, ulimit
from torch_cfd._support.progress import progress
from torch_cfd._support.sharing import share
from torch_cfd.errors import InputError
from torch_cfd.storage.blueprint import FORMAT_VERSION, Blueprint, Piece, recorded_settings
from torch_cfd.storage.writer import Writer

logger = logging.getLogger(__name__)

COPY_BYTES = 2**26


def fill(
    path: Path,
    blueprint: Blueprint,
    compute: Callable[[list[int]], Iterable[Piece]],
    batch: int,
    description: str,
    overwrite: bool = False,
    extend: bool = False,
    when_whole: Callable[[], None] | None = None,
) -> bool:
    """Compute the unfinished samples of a dataset in batches, shared among the processes of a job.

    Args:
        path: The dataset.
        blueprint: Its layout and job.
        compute: Yields the pieces of some rows, each row's frames in order.
        batch: The most rows for one call of `compute`.
        description: The progress bar's words.
        overwrite: As in `writing`.
        extend: As in `writing`.
        when_whole: As in `writing`.

    Returns:
        False if the file was up to date.
    """
    frames = len(blueprint.times)
    writer: Writer | None = None  # only the leader gets one
    with ExitStack() as stack:

        def begin() -> list[int] | None:
            nonlocal writer
            writer = stack.enter_context(writing(path, blueprint, overwrite, extend, when_whole))
            return writer.unfinished if writer else None

        def store(piece: Piece) -> None:
            assert writer is not None
            bar.update(len(piece.samples) * writer.write(piece))

        rows = cluster.on_leader(begin)
        if rows is None:
            logger.info("%s is up to date.", path)
            return False
        total = len(blueprint.samples) * frames
        bar = stack.enter_context(progress(description, total, total - len(rows) * frames))
        batch = max(1, min(batch, math.ceil(len(rows) / cluster.size())))
        share(range(0, len(rows), batch), lambda first: compute(rows[first : first + batch]), store)
        cluster.on_leader(stack.close)  # nobody reads the file before it has its name
    return True


@contextmanager
def writing(
    path: Path,
    blueprint: Blueprint,
    overwrite: bool = False,
    extend: bool = False,
    when_whole: Callable[[], None] | None = None,
) -> Iterator[Writer | None]:
    """Start or continue the job that `blueprint` describes. Yield None if `path` already holds its result.

    Args:
        path: The dataset. Until it is whole, its name ends in `.partial`.
        blueprint: Its layout and job.
        overwrite: Do the work even if its result is there, and replace other jobs' files once the new one is whole.
        extend: Keep the values of a file that differs only in a smaller value of the `extensible` setting.
        when_whole: Called just before the file gets its name, and again in the rerun if a kill comes between.
    """
    files.require_distinct(path)
    if path.suffix == files.PARTIAL:
        raise InputError(f"an output cannot be named {path}: {files.PARTIAL} marks an unfinished file")
    with files.exclusive(path):
        stored = _stored_settings(path)
        if blueprint.job.matches(stored) and blueprint.job.is_done(path, stored, overwrite):
            yield None
            return
        working = _prepared(path, blueprint, overwrite, extend)
        writer = Writer(working, blueprint)
        try:
            yield writer
        finally:
            writer.close()
            if not writer.unfinished:
                if when_whole:
                    when_whole()
                _give_name(working, path, overwrite)
            elif not writer.frames_written.any():  # nothing to continue from, and it would block other settings
                working.unlink()


def require_room(path: Path, size: float) -> None:
    """Refuse at once a dataset that cannot fit, before any time goes into describing it.

    Args:
        path: The dataset. What an earlier run has written there counts as room, since it may be this job's.
        size: Its bytes.
    """
    earlier = [file.stat().st_size for file in (path, *files.unfinished_paths(path)) if file.is_file()]
    if size > max(earlier, default=0):
        _require_free(files.link_target(path), size)


def _prepared(path: Path, blueprint: Blueprint, overwrite: bool, extend: bool) -> Path:
    """The unfinished file to write into. It holds all earlier values that this job may keep."""
    job = blueprint.job
    partial = files.partial_path(path)
    donors = [old for old in (partial, path) if _may_extend(old, blueprint, overwrite, extend)]
    for unfinished in files.unfinished_paths(path):
        if job.matches(_stored_settings(unfinished)):
            if not _has_layout(unfinished, blueprint):
                _create(unfinished, blueprint, donor=unfinished)
            return unfinished
    in_the_way = partial.exists() and partial not in donors
    working = files.replacement_path(path, job.key) if in_the_way else partial
    _create(working, blueprint, donors[0] if donors else None)
    return working


def _may_extend(old: Path, blueprint: Blueprint, overwrite: bool, extend: bool) -> bool:
    """Whether `old` is a shorter run of this job that the user asked to extend. Raises if it is in the way."""
    job = blueprint.job
    stored = _stored_settings(old)
    name = blueprint.extensible
    if stored and job.differences(stored).keys() == {name} and stored[name] < job.settings[name]:
        if not (extend or overwrite):
            raise job.refusal(old, stored, "Pass --extend to keep its data and add to it. ")
        return extend
    job.can_resume(old, stored, overwrite)
    return False


def _give_name(working: Path, path: Path, overwrite: bool) -> None:
    working.replace(files.link_target(path))
    if overwrite:
        for replaced in files.unfinished_paths(path):
            replaced.unlink()


def _stored_settings(path: Path) -> Stored:
    if not path.exists():
        return None
    with suppress(OSError, KeyError, ValueError, TypeError), h5py.File(path, "r") as file:
        as_named = path.suffix == files.PARTIAL or file["frames_written"][:].min() == len(file["time"])
        if as_named and file.attrs["format_version"] <= FORMAT_VERSION:
            return recorded_settings(file)
    return {}


def _has_layout(path: Path, blueprint: Blueprint) -> bool:
    """An earlier release may have begun the same job with fewer variables."""
    with h5py.File(path, "r") as file:
        return all(
            name in file and file[name].shape == blueprint.shape_of(name) and file[name].dtype == dtype
            for name, (_, dtype) in blueprint.variables.items()
        )


def _require_free(path: Path, size: float) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    limits = {f"{folder} has only": shutil.disk_usage(folder).free, "`ulimit -f` allows": ulimit("RLIMIT_FSIZE")}
    for origin, limit in limits.items():
        if size > limit:
            raise InputError(f"the output needs {gigabytes(size)} free, and {origin} {gigabytes(limit)}")


def _create(path: Path, blueprint: Blueprint, donor: Path | None) -> None:
    _require_free(path, blueprint.nbytes)
    with files.replacing(path, locked=True) as temporary:
        blueprint.create(temporary)
        if donor is None:
            return
        with h5py.File(donor, "r") as old, h5py.File(temporary, "r+") as new:
            # The trajectories keep their numbers, which the models that have seen them know.
            for name in (*blueprint.variables, "frames_written", "trajectory"):
                if name in new:
                    _carry_over(old, new[name], name)


def _carry_over(old: h5py.File, variable: h5py.Dataset, name: str) -> None:
    """Copy what `old` has of a variable. If it has none, NaN says that the values are unknown."""
    if name in old and old[name].ndim == variable.ndim:
        for block in _blocks(np.minimum(old[name].shape, variable.shape).tolist(), variable.dtype.itemsize):
            variable[block] = old[name][block]
    elif variable.dtype.kind == "f":
        for block in _blocks(variable.shape, variable.dtype.itemsize):
            variable[block] = np.nan


def _blocks(shape: Sequence[int], itemsize: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cover an array in bounded memory."""
    whole = tuple(slice(0, size) for size in shape)
    if len(shape) == 1:
        yield whole
        return
    step = max(1, COPY_BYTES // (math.prod(shape[2:]) * itemsize))
    for sample in range(shape[0]):
        for first in range(0, shape[1], step):
            yield (slice(sample, sample + 1), slice(first, min(first + step, shape[1])), *whole[2:])

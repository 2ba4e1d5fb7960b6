"""Outputs: never half-written under their final name, never shared by two writers, never replaced unasked."""

import errno
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch_cfd.errors import InputError

PARTIAL = ".partial"
LOCK_WAIT_SECONDS = 1.0
LEASE_SECONDS = 15.0
"""Without flock, a lock that its holder has not renewed for this long is taken to be a dead process's."""
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)
"""What Lustre, NFS and others answer where flock is switched off. 524 is the Linux kernel's own ENOTSUPP."""


def link_target(path: Path) -> Path:
    """Where a write to `path` must go, so that a symbolic link stays one."""
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def partial_path(path: Path) -> Path:
    """The name that the dataset `path` has until it is whole."""
    target = link_target(path)
    return target.with_name(target.name + PARTIAL)


def replacement_path(path: Path, key: str) -> Path:
    """The name in its place for the job `key`, while another job's unfinished frames lie under `partial_path`."""
    target = link_target(path)
    return target.with_name(f"{target.name}.replacement-{key}{PARTIAL}")


def unfinished_paths(path: Path) -> list[Path]:
    """The unfinished files of the dataset `path` that exist."""
    partial = partial_path(path)
    pattern = f"{glob.escape(link_target(path).name)}.replacement-*{PARTIAL}"
    return [file for file in (partial, *sorted(partial.parent.glob(pattern))) if file.exists()]


@contextmanager
def replacing(path: Path, locked: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` once the block has ended without an error.

    Args:
        path: The file to write. A symbolic link is written through.
        locked: Whether the caller is the only writer. It then always gets the same temporary path, so that kills
            leave no pile of them.
    """
    require_distinct(path)
    target = link_target(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    tag = "tmp" if locked else f"{uuid.uuid4().hex[:8]}.tmp"
    temporary = target.with_name(f".{target.stem}.{tag}{path.suffix}")  # writers pick their format by the suffix
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


class StagedFolder:
    """A folder of outputs that changes only once all of its new files are there.

    Files are written under `staging`, which outlasts a kill, and `publish` then puts them in place.

    Args:
        folder: The folder that users see.
        pattern: A glob for the files in it that are ours. Others are left alone.
        key: The `Job.key`, which keeps apart what different jobs have staged.
    """

    def __init__(self, folder: Path, pattern: str, key: str) -> None:
        self.folder = link_target(folder)
        self.pattern = pattern
        self.staging = self.folder.with_name(f".{self.folder.name}.staged-{key}")

    def publish(self) -> None:
        """Make the staged files the only ones that match the pattern. After a kill, call it again."""
        if not self.staging.exists():
            return
        staged = {file.name: file for file in self.staging.glob(self.pattern)}
        for name, file in staged.items():
            with replacing(self.folder / name, locked=True) as temporary:
                shutil.copyfile(file, temporary)
        for file in self.folder.glob(self.pattern):
            if file.name not in staged:
                file.unlink()
        # One rename ends the staging, so that a kill cannot leave a part of it to be published as the whole.
        self.staging.rename(self.staging.with_name(f"{self.staging.name}-{uuid.uuid4().hex[:8]}"))
        for leftover in self.folder.parent.glob(f".{glob.escape(self.folder.name)}.staged-*"):
            shutil.rmtree(leftover)


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Be the only process that writes `path`. The lock does not outlast a process that dies."""
    import filelock  # it loads asyncio, which the solver alone should not wait for

    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), LOCK_WAIT_SECONDS, fallback_to_soft=False)
    with ExitStack() as stack:
        try:
            try:
                stack.enter_context(lock)
            except OSError as error:
                if error.errno not in NO_FLOCK:
                    raise
                lease = path.with_name(f".{path.name}.lease")
                wait = LEASE_SECONDS + 2 * LOCK_WAIT_SECONDS
                stack.enter_context(filelock.SoftFileLease(lease, lease_duration=LEASE_SECONDS, timeout=wait))
        except filelock.Timeout:
            raise InputError(f"another process is writing {path}") from None
        yield


def require_writable(path: Path, overwrite: bool, *inputs: Path) -> None:
    """Refuse all that `require_distinct` refuses, and any existing file `path` unless told to `overwrite`."""
    require_distinct(path, *inputs)
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another --out, or pass --overwrite to replace it.")


def require_distinct(path: Path, *inputs: Path) -> None:
    """Refuse an output that is no ordinary file, or whose writing would destroy an input.

    Args:
        path: The output. Its unfinished files count as written too.
        *inputs: The command's input files, under any name or link. Their unfinished files count as inputs too.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder; the output is a file")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a device or a pipe; the output is an ordinary file")
    written = [file for file in (path, *unfinished_paths(path)) if file.exists()]
    read = [file for source in inputs for file in (source, *unfinished_paths(source)) if file.exists()]
    for output in written:
        if any(output.samefile(source) for source in read):
            raise InputError(f"{output} is an input of this command, and cannot also be its output")

"""Outputs: never half-written under their final name, never shared by two writers, never replaced unasked."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch_cfd.errors import InputError


@contextmanager
def replacing(path: Path, locked: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` once the block has ended without an error.

    A caller that has `locked` the path always gets the same one, so that kills leave no pile of them.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.stem}.{'' if locked else uuid.uuid4().hex[:8] + '.'}tmp{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Be the only process that writes `path`. The operating system drops the lock if the process dies."""
    import filelock  # it loads asyncio, which the solver alone should not wait for

    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        raise InputError(f"another process is writing {path}") from None
    try:
        yield
    finally:
        lock.release()


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]


def changed_settings(path: Path, old: Mapping[str, Any], new: Mapping[str, Any], hint: str = "") -> InputError:
    """The refusal to replace `path`, which was made with the settings `old`."""
    changes = "; ".join(f"{name} was {old.get(name)} and is now {new.get(name)}" for name in differences(old, new))
    reason = f"was made with other settings: {changes}" if old else "exists, and is not an output of this command"
    return InputError(f"{path} {reason}. {hint}Choose another --out, or pass --overwrite to replace it.")


def require_writable(path: Path, overwrite: bool, *inputs: Path) -> None:
    """Refuse to replace a folder, one of the command's `inputs`, or any file unless told to `overwrite`."""
    require_distinct(path, *inputs)
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another --out, or pass --overwrite to replace it.")


def require_distinct(path: Path, *inputs: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder; the output is a file")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is an input of this command, and cannot also be its output")

"""Hashes that tell whether an input's content has changed, wherever it lies."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

PREFIX = "xxh3:"
"""Marks a hash of the whole content. Outputs of release 0.1 record a hash of a part of it, with no prefix."""
BLOCK_BYTES = 2**20
SAMPLED_BLOCKS = 64


class Fingerprint(str):
    """A hash of all of an input's content.

    Args:
        digest: The hash, in hexadecimal.
        earlier: Computes the hash that release 0.1 recorded for this input, so that its outputs still resume.
    """

    earlier: Callable[[], str] | None

    def __new__(cls, digest: str, earlier: Callable[[], str] | None = None) -> Self:
        fingerprint = super().__new__(cls, PREFIX + digest)
        fingerprint.earlier = earlier
        return fingerprint

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies are plain text, since `earlier` may hold an open file."""
        return str, (str(self),)

    def matches(self, recorded: object) -> bool:
        """Whether an output that has `recorded` this hash was made from this input."""
        if not isinstance(recorded, str) or recorded.startswith(PREFIX) or self.earlier is None:
            return recorded == self
        return recorded == self.earlier()


def file_fingerprint(path: Path) -> Fingerprint:
    """The hash of every byte of the file `path`, or of the names and bytes of all files in that folder."""
    total = xxhash.xxh3_64()
    if path.is_dir():
        for member in sorted(filter(Path.is_file, path.rglob("*"))):
            total.update(f"{member.relative_to(path).as_posix()} {file_fingerprint(member)}".encode())
        return Fingerprint(total.hexdigest())
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            total.update(block)
    return Fingerprint(total.hexdigest(), lambda: _sampled_fingerprint(path))


def _sampled_fingerprint(path: Path) -> str:
    """What release 0.1 recorded of an imported file: its size, and a hash of evenly spread blocks."""
    size = path.stat().st_size
    count = min(SAMPLED_BLOCKS, size // BLOCK_BYTES + 2)
    total = hashlib.sha256()
    with path.open("rb") as file:
        for start in np.linspace(0, max(0, size - BLOCK_BYTES), count).astype(int):
            file.seek(start)
            total.update(file.read(BLOCK_BYTES))
    return f"{size} bytes, {total.hexdigest()[:16]}"

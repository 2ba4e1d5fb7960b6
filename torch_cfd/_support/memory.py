"""Refuse work that cannot fit, before the operating system kills the process for it."""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

from torch_cfd.errors import InputError

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
ALWAYS_FITS = 2**24
"""Bytes that are not worth a system call. Every `Grid` asks, and most are small."""


def require_memory(size: float, work: str) -> None:
    """Refuse work that needs more than the machine, the job's cgroup or the process's `ulimit` allows.

    Args:
        size: The bytes that it needs.
        work: What it is, as the subject of a sentence.
    """
    if size <= ALWAYS_FITS:
        return
    limit, origin = min([*_fixed_limits(), *_room_under_ulimits()])
    if size > limit:
        raise InputError(f"{work} needs about {gigabytes(size)} of memory, and {origin} {gigabytes(limit)}")


def gigabytes(size: float) -> str:
    """`size` bytes as text, with enough digits to tell two sizes apart."""
    return f"{size / 1e9:,.0f} GB" if size >= 100 * 10**9 else f"{size / 1e9:.3g} GB"


def ulimit(name: str) -> float:
    """This process's limit of that `name`, such as RLIMIT_AS. It is infinite where the system has none."""
    if not hasattr(psutil, name):
        return math.inf
    soft, _ = psutil.Process().rlimit(getattr(psutil, name))
    return math.inf if soft == psutil.RLIM_INFINITY else soft


@cache
def _fixed_limits() -> list[tuple[float, str]]:
    limits: list[tuple[float, str]] = [(psutil.virtual_memory().total, "this machine has")]
    for file in _cgroup_limit_files():
        text = file.read_text().strip() if file.exists() else "max"
        if text != "max":
            limits.append((int(text), "this job's cgroup limit is"))
    return limits


def _cgroup_limit_files() -> Iterator[Path]:
    """Where containers and SLURM set a limit: on this process's group or on any above it, in cgroup v2 or v1."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:
                yield CGROUP_ROOT / level / "memory.max"
            elif "memory" in controllers.split(","):
                yield CGROUP_ROOT / "memory" / level / "memory.limit_in_bytes"


def _room_under_ulimits() -> Iterator[tuple[float, str]]:
    """These limits count address space, of which torch's libraries already take much."""
    for name, usage, flag in (("RLIMIT_AS", "vms", "-v"), ("RLIMIT_DATA", "data", "-d")):
        limit = ulimit(name)
        if limit < math.inf:
            used = getattr(psutil.Process().memory_info(), usage)
            yield max(0, limit - used), f"`ulimit {flag}` leaves"

"""Refuse work that cannot fit, before the operating system kills the process for it."""

from functools import cache

import psutil

from torch_cfd.errors import InputError


def require_memory(size: float, work: str) -> None:
    if size > _installed():
        raise InputError(
            f"{work} needs about {size / 1e9:,.0f} GB of memory, and this machine has {_installed() / 1e9:.0f} GB"
        )


@cache
def _installed() -> int:
    return int(psutil.virtual_memory().total)

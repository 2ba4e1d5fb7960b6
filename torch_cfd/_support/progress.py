"""Progress bars, for a person at a terminal and never for a log."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm.auto import tqdm

REFRESH_SECONDS = 0.5

_hidden = ContextVar("hidden", default=False)


def progress(description: str, total: float, initial: float = 0, unit: str = "frame", shown: bool = True) -> tqdm:
    """A bar on stderr, to use in a `with` block.

    It draws nothing if stderr is a pipe or a file, under `--quiet`, or on a process other than a job's first.
    `update(n)` advances it, and `set_postfix_str(text)` changes its text at once, also within one item.

    Args:
        description: The words before the bar.
        total: The number of items.
        initial: How many of them are done already.
        unit: What one item is called.
        shown: False gives a bar that never draws.
    """
    wanted = shown and is_first_process() and not _hidden.get()
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=unit,
        mininterval=REFRESH_SECONDS,
        disable=None if wanted else True,  # None leaves it to whether stderr is a terminal
    )


@contextmanager
def bars_hidden(hidden: bool = True) -> Iterator[None]:
    """Draw no bar that is made within this block."""
    token = _hidden.set(hidden)
    try:
        yield
    finally:
        _hidden.reset(token)


def is_first_process() -> bool:
    """False on all processes of a `torchrun` job but one. It needs no torch, and no process group."""
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"

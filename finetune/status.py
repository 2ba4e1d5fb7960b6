"""What a refinement is doing now, for a progress bar. It travels as a log record, so no function has to carry it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOGGER = logging.getLogger(__name__)


def status(text: str) -> None:
    """Announce the step that starts now."""
    _LOGGER.debug(text)


@contextmanager
def following(show: Callable[[str], object]) -> Iterator[None]:
    """Call `show` with the text of each step that starts inside the block."""

    def intercept(record: logging.LogRecord) -> bool:
        show(record.getMessage())
        return False

    level = _LOGGER.level
    _LOGGER.setLevel(logging.DEBUG)
    _LOGGER.addFilter(intercept)
    try:
        yield
    finally:
        _LOGGER.removeFilter(intercept)
        _LOGGER.setLevel(level)

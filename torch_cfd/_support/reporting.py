"""What a command shows of the library's logs, warnings and failures."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pydantic import ValidationError
from tqdm import tqdm

from torch_cfd._support.progress import bars_hidden, is_first_process
from torch_cfd.errors import ReportedError, explained

PACKAGES = ("torch_cfd", "data_gen", "fno", "finetune")

# torch raises a plain RuntimeError for most failed allocations, so only the words tell.
GPU_MEMORY_SIGNS = ("CUDA out of memory", "CUDA error: out of memory", "_ALLOC_FAILED")
CPU_MEMORY_SIGNS = ("DefaultCPUAllocator", "bad_alloc", "Not enough memory", "Cannot allocate memory")
MEMORY_ADVICE = "Use a smaller grid, batch or model."


class _Lines(logging.Handler):
    """Writes news to stdout and warnings to stderr, around any progress bar."""

    def __init__(self, program: str) -> None:
        super().__init__()
        self.program = program

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            tqdm.write(f"{self.program}: warning: {record.getMessage()}", sys.stderr)
        elif is_first_process():
            tqdm.write(record.getMessage(), sys.stdout)
            sys.stdout.flush()


@contextmanager
def showing_logs(program: str, quiet: bool) -> Iterator[None]:
    """Show the packages' log records and Python's warnings as plain lines.

    Args:
        program: The name that a warning starts with.
        quiet: Show only warnings, and no progress bars.
    """
    handler = _Lines(program)
    with ExitStack() as stack:
        for package in PACKAGES:
            logger = logging.getLogger(package)
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, handler)
            logger.setLevel(logging.WARNING if quiet else logging.INFO)
            logger.addHandler(handler)
        stack.enter_context(bars_hidden(quiet))
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_, **__: logging.getLogger(__name__).warning("%s", message)
        yield


def one_line(error: Exception) -> str | None:
    """The cause of a failure that the user can mend, or None for any other, whose traceback is needed."""
    if isinstance(error, ValidationError):
        return explained(error)
    if isinstance(error, ReportedError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"out of memory. {MEMORY_ADVICE}"
    if isinstance(error, RuntimeError):
        if type(error).__name__ == "OutOfMemoryError" or any(sign in str(error) for sign in GPU_MEMORY_SIGNS):
            return f"the GPU is out of memory. {MEMORY_ADVICE}"
        if any(sign in str(error) for sign in CPU_MEMORY_SIGNS):
            return f"out of memory. {MEMORY_ADVICE}"
    return None

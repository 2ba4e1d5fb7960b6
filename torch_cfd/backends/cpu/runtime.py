"""What the kernel needs of the installation: a working LLVM, torch's thread pool, and memory."""

import ctypes
import importlib
import logging
import platform
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

KEEP_UP_TO = 64 * 1024**2
"""Bytes of working memory kept between calls, which spares small runs the page faults."""
TRIM_FROM = 512 * 1024**2
"""Bytes of working memory before which the heap gives back what is free. A step takes far longer than that."""

_kept = threading.local()
_log = logging.getLogger(__name__)
_FIRST_CHECK = threading.Lock()


class Spec(Protocol):
    """All that shapes a kernel's code, in a frozen dataclass whose `repr` holds every digit."""

    def build(self) -> Any:
        """A `simd.Module` whose `main` takes the address of the arguments."""

    def __hash__(self) -> int: ...


def compiled(spec: Spec) -> Callable[[int], None]:
    """The kernel for `spec`, as a function of the address of its arguments."""
    return importlib.import_module("torch_cfd.backends.cpu.jit").kernel(spec)  # loads LLVM, which may be missing


def working_memory(size: int) -> Tensor:
    """At least `size` bytes, which are this thread's until it next asks."""
    memory = getattr(_kept, "memory", None)
    if memory is None or memory.numel() < size:
        if size >= TRIM_FROM:
            _trim_heap()
        memory = own_memory(size)
        if size <= KEEP_UP_TO:
            _kept.memory = memory
    return memory


def own_memory(size: int) -> Tensor:
    """`size` bytes that nothing else uses."""
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def available() -> bool:
    """Whether kernels can run here. If not, the first call logs why."""
    with _FIRST_CHECK:
        return _works()


@cache
def parallel_for_address() -> int:
    """`torch_parallel_for` of torch's stable C interface, so that kernels run on torch's own threads."""
    folder = Path(torch.__file__).parent / "lib"
    library = next(folder.glob("*torch_cpu.[sd]*"), None)
    if library is None:
        raise FileNotFoundError(f"torch's library is not in {folder}")
    return ctypes.cast(ctypes.CDLL(str(library)).torch_parallel_for, ctypes.c_void_p).value or 0


def _trim_heap() -> None:
    """glibc keeps what arrays below 32 MB have left, which on a large grid comes to several states."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _works() -> bool:
    try:
        parallel_for_address()
        importlib.import_module("torch_cfd.backends.cpu.jit").check()
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        _log.warning("The compiled CPU kernel is not available (%s). Using plain torch, which is slower.", cause)
        return False
    return True

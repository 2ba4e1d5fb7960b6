"""What the kernel needs of the installation: a working LLVM, and torch's thread pool."""

import ctypes
import importlib
import logging
import threading
from functools import cache
from pathlib import Path

import torch

_log = logging.getLogger(__name__)
_FIRST_CHECK = threading.Lock()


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

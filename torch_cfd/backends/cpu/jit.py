"""Compile kernels for this processor, and keep the machine code in the user's cache folder."""

import contextlib
import ctypes
import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs
import torch

from torch_cfd._support.files import replacing
from torch_cfd.backends.cpu.spec import KernelSpec

_LOCK = threading.Lock()
_ENGINES: list[llvm.ExecutionEngine] = []  # they own the code that `kernel` hands out


@cache
def kernel(spec: KernelSpec) -> Callable[[int], None]:
    """A function of the address of the kernel's arguments. It runs without the GIL."""
    with _LOCK:
        machine = _target_machine()
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(_machine_code(spec, machine)))
        engine.finalize_object()
        _ENGINES.append(engine)
        return ctypes.CFUNCTYPE(None, ctypes.c_int64)(engine.get_function_address("main"))


@cache
def parallel_for_address() -> int:
    """`torch_parallel_for` of torch's stable C interface, so that kernels run on torch's own threads."""
    (library,) = (Path(torch.__file__).parent / "lib").glob("*torch_cpu.[sd]*")
    return ctypes.cast(ctypes.CDLL(str(library)).torch_parallel_for, ctypes.c_void_p).value or 0


def cache_folder() -> Path:
    return Path(os.environ.get("SPECTRAL_REFINER_CACHE") or platformdirs.user_cache_dir("spectral-refiner"))


def _machine_code(spec: KernelSpec, machine: llvm.TargetMachine) -> bytes:
    """Cached files end in a checksum, so that a damaged one is compiled again and never run."""
    path = cache_folder() / f"{hashlib.sha256((_fingerprint() + repr(spec)).encode()).hexdigest()}.o"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[:-32]).digest() == stored[-32:]:
            return stored[:-32]
    from torch_cfd.backends.cpu.kernel import build

    module = llvm.parse_assembly(str(build(spec).raw))
    module.triple, module.data_layout = llvm.get_process_triple(), str(machine.target_data)
    code: bytes = machine.emit_object(module)
    with contextlib.suppress(OSError), replacing(path) as temporary:  # a read-only home only costs time
        temporary.write_bytes(code + hashlib.sha256(code).digest())
    return code


def _target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=2, jit=True
    )


@cache
def _fingerprint() -> str:
    """Everything but the spec that the machine code depends on."""
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parents[2] / "grid.py"]
    processor = llvm.get_process_triple() + llvm.get_host_cpu_name() + llvm.get_host_cpu_features().flatten()
    return llvmlite.__version__ + processor + hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()

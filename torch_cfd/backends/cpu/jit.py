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

from torch_cfd._support.files import replacing
from torch_cfd.backends.cpu.runtime import Spec

CHECKSUM_BYTES = hashlib.sha256().digest_size

_LOCK = threading.Lock()
_ENGINES: list[llvm.ExecutionEngine] = []  # they own the code that `kernel` hands out


def check() -> None:
    """Raise unless LLVM knows this processor and the system lets generated code run."""
    with _LOCK:
        llvm.check_jit_execution()
        _target_machine()


@cache
def kernel(spec: Spec) -> Callable[[int], None]:
    """The kernel for `spec`, as a function of the address of its arguments. It runs without the GIL."""
    with _LOCK:
        machine = _target_machine()
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(_machine_code(spec, machine)))
        engine.finalize_object()
        _ENGINES.append(engine)
        return ctypes.CFUNCTYPE(None, ctypes.c_int64)(engine.get_function_address("main"))


def cache_folder() -> Path:
    """Where compiled kernels are kept."""
    return Path(os.environ.get("SPECTRAL_REFINER_CACHE") or platformdirs.user_cache_dir("spectral-refiner"))


def _machine_code(spec: Spec, machine: llvm.TargetMachine) -> bytes:
    """Cached files end in a checksum, so that a damaged one is compiled again and never run."""
    key = hashlib.sha256((_fingerprint() + repr(spec)).encode()).hexdigest()
    path = cache_folder() / f"{key}.o"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        code = stored[:-CHECKSUM_BYTES]
        if hashlib.sha256(code).digest() == stored[-CHECKSUM_BYTES:]:
            return code
    code = _compile(spec, machine)
    with contextlib.suppress(OSError), replacing(path) as temporary:  # a read-only home only costs time
        temporary.write_bytes(code + hashlib.sha256(code).digest())
    return code


def _compile(spec: Spec, machine: llvm.TargetMachine) -> bytes:
    module = llvm.parse_assembly(str(spec.build().raw))
    module.triple = llvm.get_process_triple()
    module.data_layout = str(machine.target_data)
    return machine.emit_object(module)


def _target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    features = llvm.get_host_cpu_features().flatten()
    return target.create_target_machine(llvm.get_host_cpu_name(), features, opt=2, jit=True)


@cache
def _fingerprint() -> str:
    """Everything but the spec that the machine code depends on."""
    package = Path(__file__).parents[2]
    helpers = [package / "spectra.py", package / "equations" / "wiring.py", package / "stepping" / "tableau.py"]
    sources = b"".join(path.read_bytes() for path in [*sorted(Path(__file__).parent.glob("*.py")), *helpers])
    processor = llvm.get_process_triple() + llvm.get_host_cpu_name() + llvm.get_host_cpu_features().flatten()
    return llvmlite.__version__ + processor + hashlib.sha256(sources).hexdigest()

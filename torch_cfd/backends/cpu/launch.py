"""Run a kernel on torch tensors."""

import ctypes
import threading

import torch
from torch import Tensor

from torch_cfd.backends.cpu import jit, products
from torch_cfd.backends.cpu.simd import VECTOR_BYTES
from torch_cfd.backends.cpu.spec import ARGUMENTS, KernelSpec

SHARE_FROM = 12 * 1024
"""Bytes of state for each further thread that shares a sample: less would not repay its synchronisation."""
ALWAYS_SHARE_FROM = 3 * 1024**2
"""Bytes of state from which samples run one after another, to fit the shared cache and save memory."""
KEEP_UP_TO = 64 * 1024**2
"""Bytes of working memory kept between calls, which spares small runs the page faults."""

_kept = threading.local()


def launch(spec: KernelSpec, state: Tensor, steps: int, every: int, symbols: Tensor, **arrays: Tensor | None) -> Tensor:
    """Advance `state` (sample, field, *modes), and return (sample, steps // every, field, *modes).

    `arrays` are the packed `STRIDED_ARRAYS`, with leading dimensions (sample, step, stage); one of size 1
    is shared. The kernel reads `base` from its last step and stage to its first.
    """
    layout, state = spec.layout, state.resolve_conj().contiguous()
    samples, threads = len(state), torch.get_num_threads()
    frames = state.new_empty((samples, steps // every, *state.shape[1:]))
    state_bytes = spec.state_vectors * VECTOR_BYTES
    parts = min(threads, 1 + state_bytes // SHARE_FROM)
    if state_bytes >= ALWAYS_SHARE_FROM:
        whole = 0
    else:
        whole = samples - samples % threads if samples % threads < parts else samples
    workers = max(1, min(whole, threads))

    slot_bytes = state_bytes + 4 * VECTOR_BYTES
    mixed_bytes = layout.columns * products.channels(spec.wiring) * layout.line(0) * VECTOR_BYTES
    scratch_bytes = products.scratch_vectors(layout, spec.wiring) * VECTOR_BYTES
    memory = _working_memory(workers * (mixed_bytes + spec.stages * slot_bytes) + threads * scratch_bytes)
    values = dict.fromkeys(ARGUMENTS, 0)
    values.update(parallel_for=jit.parallel_for_address(), steps=steps, every=every, symbols=symbols.data_ptr())
    values.update(initial=state.data_ptr(), frames=frames.data_ptr(), mixed=memory.data_ptr())
    values["scratch"] = values["mixed"] + workers * mixed_bytes
    if arrays.get("slots") is None:
        values.update(
            slots=values["scratch"] + threads * scratch_bytes,
            slots_stage=slot_bytes,
            slots_worker=spec.stages * slot_bytes,
        )
    for name, array in arrays.items():
        if array is not None:
            strides = [array.stride(axis) * layout.itemsize * (array.shape[axis] > 1) for axis in range(3)]
            values[name] = array.data_ptr()
            if name == "base":
                values[name] += (steps - 1) * strides[1] + (spec.stages - 1) * strides[2]
                strides[1:] = -strides[1], -strides[2]
            values[f"{name}_sample"], values[f"{name}_step"], values[f"{name}_stage"] = strides

    for first, last, team, split in ((0, whole, workers, 1), (whole, samples, 1, parts)):
        if first < last:
            values.update(first_sample=first, samples=last, workers=team, parts=split)
            arguments = (ctypes.c_int64 * len(values))(*values.values())
            jit.kernel(spec)(ctypes.addressof(arguments))
    return frames


def _working_memory(size: int) -> Tensor:
    memory = getattr(_kept, "memory", None)
    if memory is None or len(memory) < size:
        memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        if size <= KEEP_UP_TO:
            _kept.memory = memory
    return memory

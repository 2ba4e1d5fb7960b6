"""Run a kernel on torch tensors."""

import ctypes
import threading

import torch
from torch import Tensor

from torch_cfd.backends.cpu.layout import VECTOR_BYTES
from torch_cfd.backends.cpu.runtime import parallel_for_address
from torch_cfd.backends.cpu.spec import ARGUMENTS, KernelSpec

SHARE_FROM = 12 * 1024
"""Bytes of state for each further thread that shares a sample: less would not repay its synchronisation."""
ALWAYS_SHARE_FROM = 3 * 1024**2
"""Bytes of state from which samples run one after another, to fit the shared cache and save memory."""
KEEP_UP_TO = 64 * 1024**2
"""Bytes of working memory kept between calls, which spares small runs the page faults."""
SLOT_GAP = 4 * VECTOR_BYTES
"""Bytes between slots, which keep them from competing for the same cache sets."""

_kept = threading.local()


def launch(spec: KernelSpec, state: Tensor, steps: int, every: int, symbols: Tensor, **arrays: Tensor | None) -> Tensor:
    """Advance a state.

    Args:
        spec: Which kernel runs.
        state: (sample, field, *modes).
        steps: How many to take.
        every: The steps between the states that are returned.
        symbols: The term's symbols, packed.
        **arrays: The packed `STRIDED_ARRAYS`, with leading dimensions (sample, step, stage); one of size 1 is shared.

    Returns:
        (sample, steps // every, field, *modes).
    """
    from torch_cfd.backends.cpu import jit  # it loads LLVM, which only `runtime.available` may fail on

    state = state.resolve_conj().contiguous()
    samples = len(state)
    threads = torch.get_num_threads()
    frames = state.new_empty((samples, steps // every, *state.shape[1:]))
    whole, parts = _shares(spec, samples, threads)
    workers = max(1, min(whole, threads))

    slot_bytes = spec.state_vectors * VECTOR_BYTES + SLOT_GAP
    all_mixed_bytes = workers * spec.layout.columns * spec.mixed_column_vectors * VECTOR_BYTES
    all_scratch_bytes = threads * spec.scratch_vectors * VECTOR_BYTES
    memory = _working_memory(all_mixed_bytes + all_scratch_bytes + workers * spec.stages * slot_bytes)
    values = dict.fromkeys(ARGUMENTS, 0)
    values.update(parallel_for=parallel_for_address(), steps=steps, every=every, symbols=symbols.data_ptr())
    values.update(initial=state.data_ptr(), frames=frames.data_ptr(), mixed=memory.data_ptr())
    values["scratch"] = values["mixed"] + all_mixed_bytes
    if arrays.get("slots") is None:
        values["slots"] = values["scratch"] + all_scratch_bytes
        values.update(slots_stage=slot_bytes, slots_worker=spec.stages * slot_bytes)
    for name, array in arrays.items():
        if array is not None:
            values.update(_strided(name, array, steps, spec.stages))

    def run(**team: int) -> None:
        values.update(team)
        arguments = (ctypes.c_int64 * len(values))(*values.values())
        jit.kernel(spec)(ctypes.addressof(arguments))

    if whole:
        run(first_sample=0, samples=whole, workers=workers, parts=1)
    if whole < samples:
        run(first_sample=whole, samples=samples, workers=1, parts=parts)
    return frames


def _shares(spec: KernelSpec, samples: int, threads: int) -> tuple[int, int]:
    """How many samples threads take whole, and how many threads share each of the rest."""
    state_bytes = spec.state_vectors * VECTOR_BYTES
    parts = min(threads, 1 + state_bytes // SHARE_FROM)
    if state_bytes >= ALWAYS_SHARE_FROM:
        return 0, parts
    left_over = samples % threads
    return (samples - left_over if left_over < parts else samples), parts


def _strided(name: str, array: Tensor, steps: int, stages: int) -> dict[str, int]:
    """An array's four arguments: its address, and the bytes between its samples, steps and stages."""
    sample, step, stage = (array.stride(axis) * array.itemsize if array.shape[axis] > 1 else 0 for axis in range(3))
    address = array.data_ptr()
    if name == "base":  # the adjoint reads the forward run from its end
        address += (steps - 1) * step + (stages - 1) * stage
        step = -step
        stage = -stage
    return {name: address, f"{name}_sample": sample, f"{name}_step": step, f"{name}_stage": stage}


def _working_memory(size: int) -> Tensor:
    memory = getattr(_kept, "memory", None)
    if memory is None or len(memory) < size:
        memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        if size <= KEEP_UP_TO:
            _kept.memory = memory
    return memory

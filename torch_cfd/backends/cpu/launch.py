"""Run a kernel of time steps on torch tensors."""

import array
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from torch_cfd.backends.cpu.runtime import compiled, own_memory, parallel_for_address, working_memory
from torch_cfd.backends.cpu.spec import ARGUMENTS, STRIDED_ARRAYS, KernelSpec

SHARE_FROM = 24 * 1024
"""Bytes of state for each further thread that shares a sample: less would not repay its synchronisation."""
ALWAYS_SHARE_FROM = 3 * 1024**2
"""Bytes of state from which samples run one after another, to fit the shared cache and save memory."""
SLOT_GAP = 128
"""Bytes between slots, which keep them from competing for the same cache sets."""

_PLACE = {name: index for index, name in enumerate(ARGUMENTS)}


class Kernel:
    """A compiled kernel, with the arguments that never change. Any number of threads may call it.

    Args:
        spec: Which kernel.
        symbols: The term's symbols, packed.
    """

    def __init__(self, spec: KernelSpec, symbols: Tensor) -> None:
        layout = spec.layout
        self._function = compiled(spec)
        self._symbols = symbols  # the arguments hold only its address
        self._stages = spec.stages
        self._state_bytes = spec.state_vectors * layout.vector_bytes
        self._slot_bytes = self._state_bytes + SLOT_GAP
        self._mixed_bytes = layout.columns * spec.mixed_column_vectors * layout.vector_bytes
        self._scratch_bytes = spec.scratch_vectors * layout.vector_bytes
        self._most_parts = 1 if layout.ndim == 1 else 1 + self._state_bytes // SHARE_FROM
        self._constants = array.array("q", [0] * len(ARGUMENTS))
        self._constants[_PLACE["parallel_for"]] = parallel_for_address()
        self._constants[_PLACE["symbols"]] = symbols.data_ptr()

    def __call__(self, state: Tensor, steps: int, every: int, arrays: Mapping[str, Tensor | int | None]) -> Tensor:
        """Advance a state.

        Args:
            state: (sample, field, *modes).
            steps: How many to take.
            every: The steps between the states that are returned.
            arrays: Further `ARGUMENTS`. The `STRIDED_ARRAYS` have leading dimensions (sample, step, stage), and one
                of size 1 is shared.

        Returns:
            (sample, steps // every, field, *modes).
        """
        state = state.resolve_conj().contiguous()
        samples, *shape = state.shape
        frames = state.new_empty((samples, steps // every, *shape))
        self.prepared(samples, steps, every, arrays, working_memory)(state, frames)
        return frames

    def prepared(
        self,
        samples: int,
        steps: int,
        every: int,
        arrays: Mapping[str, Tensor | int | None],
        memory: Callable[[int], Tensor] = own_memory,
    ) -> Callable[..., None]:
        """A call for so many `samples`, with scratch from `memory`. The caller keeps the `arrays` alive.

        Returns:
            A function of a contiguous state and of the frames to fill. Its keywords replace `arrays` of one step and
            stage by others with the same strides, or by None.
        """
        threads = torch.get_num_threads()
        whole, parts = self._shares(samples, threads)
        workers = max(1, min(whole, threads))
        slots_bytes = self._stages * self._slot_bytes
        scratch_start = workers * self._mixed_bytes
        slots_start = scratch_start + threads * self._scratch_bytes
        scratch = memory(slots_start + workers * slots_bytes)
        values = self._constants[:]
        values[_PLACE["steps"]] = steps
        values[_PLACE["every"]] = every
        values[_PLACE["scratch"]] = scratch.data_ptr() + scratch_start
        if arrays.get("slots") is None:
            values[_PLACE["slots"]] = scratch.data_ptr() + slots_start
            values[_PLACE["slots_stage"]] = self._slot_bytes
            values[_PLACE["slots_worker"]] = slots_bytes
        for name, value in arrays.items():
            if value is not None:
                self._enter(values, name, value, steps)

        def call(state: Tensor, frames: Tensor, **replaced: Tensor | None) -> None:
            values[_PLACE["mixed"]] = scratch.data_ptr()
            values[_PLACE["initial"]] = state.data_ptr()
            values[_PLACE["frames"]] = frames.data_ptr()
            for name, other in replaced.items():
                values[_PLACE[name]] = 0 if other is None else other.data_ptr()
            if whole:
                self._run(values, range(whole), workers, parts=1)
            if whole < samples:
                self._run(values, range(whole, samples), 1, parts)

        return call

    def _run(self, values: array.array, samples: range, workers: int, parts: int) -> None:
        values[_PLACE["first_sample"]] = samples.start
        values[_PLACE["samples"]] = samples.stop
        values[_PLACE["workers"]] = workers
        values[_PLACE["parts"]] = parts
        address, _ = values.buffer_info()
        self._function(address)

    def _shares(self, samples: int, threads: int) -> tuple[int, int]:
        """How many samples threads take whole, and how many threads share each of the rest."""
        parts = min(threads, self._most_parts)
        if self._state_bytes >= ALWAYS_SHARE_FROM and parts > 1:
            return 0, parts
        left_over = samples % threads
        return (samples - left_over if left_over < parts else samples), parts

    def _enter(self, values: array.array, name: str, value: Tensor | int, steps: int) -> None:
        """Set one argument. A strided array's address is followed by the bytes between samples, steps and stages."""
        place = _PLACE[name]
        if isinstance(value, int):
            values[place] = value
            return
        values[place] = value.data_ptr()
        if name not in STRIDED_ARRAYS:
            return
        itemsize = value.itemsize
        for offset, size, stride in zip((1, 2, 3), value.shape, value.stride()):
            values[place + offset] = stride * itemsize if size > 1 else 0
        if name in ("base", "partner"):  # a run and its adjoint read each other's tapes from the end
            for offset, count in ((2, steps), (3, self._stages)):
                values[place] += (count - 1) * values[place + offset]
                values[place + offset] *= -1

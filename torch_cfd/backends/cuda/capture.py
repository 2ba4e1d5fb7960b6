"""Capture a function's work on the GPU as a graph, which repeats it without Python and without launch overhead."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_cfd.devices import kept_symbols

_CAPTURE = threading.Lock()
"""torch allows one capture at a time in a process."""


class Graph:
    """A captured call of `work`, on the current device.

    Args:
        work: It runs twice: to plan its transforms and compile its kernels, and then to be captured.
        examples: Its arguments are copies of these.

    Attributes:
        buffers: Those copies. The first run has changed them.
        result: What `work` returned. Each replay writes the tensors in it anew.
    """

    def __init__(self, work: Callable[..., Any], examples: Sequence[Tensor | None]) -> None:
        self.buffers = [None if tensor is None else tensor.detach().contiguous().clone() for tensor in examples]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            work(*self.buffers)
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        with _CAPTURE, torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
            self.result = work(*self.buffers)
        self._read = (work, kept_symbols())  # a graph holds only the addresses of what it reads

    def load(self, tensors: Sequence[Tensor | None]) -> None:
        """Copy `tensors` into the first buffers, and leave those for which there is None."""
        for buffer, tensor in zip(self.buffers, tensors):
            if buffer is not None and tensor is not None:
                buffer.copy_(tensor)

    def replay(self) -> None:
        """Do the work again."""
        self._graph.replay()

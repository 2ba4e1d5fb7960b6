"""A training step's forward and backward pass as a CUDA graph. A small network otherwise waits on its launches."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torch_cfd.backends.cuda.capture import Graph

GRAPHS_KEPT = 2
"""One for whole batches, and one for the shorter batch that ends an epoch. Each holds the memory of a step."""


class CapturedPasses:
    """Replays passes that differ only in their frames.

    Args:
        weights: Those that get gradients.
        device: Their GPU.
    """

    def __init__(self, weights: Sequence[Tensor], device: torch.device) -> None:
        self._weights = weights
        self._device = device
        self._uploads = _KeptUploads()
        self._graphs: LRUCache[Hashable, Graph] = LRUCache(GRAPHS_KEPT)

    def run(
        self, passes: Callable[[Tensor, Tensor], Tensor], kind: Hashable, history: Tensor, future: Tensor
    ) -> Tensor:
        """What `passes(history, future)` returns, with the gradients that it leaves in the weights.

        Args:
            passes: It must not wait for the GPU.
            kind: Equal for all `passes` that run the same Python, given frames of the same shapes.
            history: On the GPU.
            future: On the GPU.
        """

        def work(*frames: Tensor) -> tuple[Tensor, list[Tensor | None]]:
            with self._uploads:
                return passes(*frames), [weight.grad for weight in self._weights]

        key = (kind, history.shape, future.shape)
        with torch.cuda.device(self._device):
            if key not in self._graphs:
                if len(self._graphs) == GRAPHS_KEPT:
                    self._graphs.popitem()  # before the capture, which needs its memory
                self._graphs[key] = Graph(work, (history, future))
            graph = self._graphs[key]
            graph.load((history, future))
            graph.replay()
        loss: Tensor
        loss, gradients = graph.result
        for weight, gradient in zip(self._weights, gradients):
            weight.grad = gradient
        return loss


class _KeptUploads(TorchDispatchMode):
    """Keeps on the GPU what is copied there, such as a grid's wavenumbers, since a graph cannot copy from the host."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[Hashable, Tensor] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        is_copy = operation is torch.ops.aten._to_copy.default
        if not (is_copy and args[0].is_cpu and kwargs.get("device", args[0].device).type != "cpu"):
            return operation(*args, **kwargs)
        source = args[0]
        key = (source.dtype, source.shape, kwargs.get("dtype"), source.numpy(force=True).tobytes())
        if key not in self._kept:
            self._kept[key] = operation(*args, **kwargs)
        return self._kept[key].clone()

"""The CUDA path: one step of the plain torch code, captured as a graph and replayed without launch overhead."""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_cfd.stepping.tableau import Pattern, Tableau

GRAPHS_KEPT = 8
"""Each holds the memory of a step, and chosen steps need one for each size of a group of samples."""
WARM_UP_STEPS = 2
"""They plan the transforms and compile, which must not happen during the capture."""
_CAPTURE = threading.Lock()
"""torch allows one capture at a time in a process."""


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # the state, which a replay advances in place, the weights, and any forcing


def step_function(
    nonlinear: Callable[[Tensor], Tensor], pattern: Pattern, coupled: bool = False
) -> Callable[..., Tensor]:
    """One step, as a function of the state, the weights and any forcing.

    SPECTRAL_REFINER_FUSE=1 fuses its pointwise work, at the price of compiling for each shape.

    Args:
        nonlinear: N, for states (sample, field, *modes).
        pattern: That of the `Tableau`.
        coupled: Whether its weights are matrices.
    """

    def step(state: Tensor, weights: Tensor, forcing: Tensor | None = None) -> Tensor:
        return Tableau(pattern, weights, coupled).march(lambda u, *_: nonlinear(u), state, forcing, 1, 1)[:, 0]

    return torch.compile(step, dynamic=False) if os.environ.get("SPECTRAL_REFINER_FUSE") == "1" else step


class StepGraphs:
    """The graphs of one equation and stepper. The weights are an input, so all step sizes share a graph."""

    def __init__(self, nonlinear: Callable[[Tensor], Tensor]) -> None:
        self._nonlinear = nonlinear
        self._in_use = threading.Lock()
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}

    @torch.no_grad()
    def march(self, tableau: Tableau, state: Tensor, forcing: Tensor | None, steps: int, every: int) -> Tensor:
        """What `Tableau.march` does, for a steady forcing and without derivatives."""
        inputs = [tensor for tensor in (state, tableau.weights, forcing) if tensor is not None]
        shapes = tuple(tensor.shape for tensor in inputs)
        frames = state.new_empty((len(state), steps // every, *state.shape[1:]))
        with self._in_use, torch.cuda.device(state.device):
            if shapes not in self._graphs:
                if len(self._graphs) == GRAPHS_KEPT:
                    del self._graphs[next(iter(self._graphs))]
                self._graphs[shapes] = self._capture(tableau, [tensor.clone() for tensor in inputs])
            graph, buffers = self._graphs[shapes]
            for buffer, tensor in zip(buffers, inputs):
                buffer.copy_(tensor)
            for frame in frames.unbind(1):
                for _ in range(every):
                    graph.replay()
                frame.copy_(buffers[0])
        return frames

    def _capture(self, tableau: Tableau, inputs: list[Tensor]) -> _Graph:
        step = step_function(self._nonlinear, tableau.pattern, tableau.coupled)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(WARM_UP_STEPS):
                step(*inputs)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with _CAPTURE, torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            inputs[0].copy_(step(*inputs))
        return _Graph(graph, inputs)

"""Runs of steps from the graph of one.

The weights and the forcing are inputs of the graph, so one graph serves all step sizes and times, also where they
differ by sample. A second graph takes a cotangent back through one step.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from torch_cfd.backends.cuda.capture import Graph
from torch_cfd.backends.cuda.scheme import Inputs, Scheme
from torch_cfd.derivatives import is_first_order, plain_gradients, records_graph
from torch_cfd.stepping.drive import Drive

GRAPHS_KEPT = 8
"""Each holds the memory of a step."""
SHRINKING = 4
"""A part of a batch is filled up to the whole, or to the whole divided by a power of this, to need few graphs."""
LEAST_MODES = 2**18
"""A smaller graph is taken to be bound by its launches, and so no faster."""


class StepGraphs:
    """The graphs of one `scheme`, for a `batch` of this many samples and for parts of it."""

    def __init__(self, scheme: Scheme, batch: int) -> None:
        self.scheme = scheme
        self._batch = batch
        self._in_use = threading.RLock()
        self._graphs: LRUCache[tuple, Graph] = LRUCache(GRAPHS_KEPT)

    def march(self, weights: Tensor, state: Tensor, drive: Drive, steps: int, every: int) -> Tensor:
        """What `Tableau.march` does. A backward pass needs `every == steps`, and holds all their stages."""
        inputs = self._filled(weights, state, drive)
        if records_graph(*inputs):
            return _Replayed.apply(self, steps, *inputs)[: len(state), None]
        return self.frames(inputs, steps, every)[: len(state)]

    @torch.no_grad()
    def march_rows(self, weights: Tensor, state: Tensor, drive: Drive, every: np.ndarray, counts: np.ndarray) -> Tensor:
        """Give each row its own number of frames, with its own steps between them, and no derivatives.

        Args:
            weights: Those of a `Tableau`, with one sample for each row.
            state: (row, field, *modes).
            drive: One that is steady.
            every: The steps between frames, (row,).
            counts: The frames, (row,).

        Returns:
            (row, frame, field, *modes), where a row with fewer frames repeats its last.
        """
        due = every[:, None] * np.minimum(np.arange(1, counts.max() + 1), counts[:, None])
        order = np.argsort(due, axis=None, kind="stable")
        taken = np.bincount(due.flatten())[1:].tolist()
        places = torch.from_numpy(np.stack([order, order // due.shape[1]])).to(state.device).split(taken, 1)
        frames = state.new_empty((due.size, *state.shape[1:]))
        for current, count, place in zip(self._states(self._filled(weights, state, drive), len(taken)), taken, places):
            if count:
                frames.index_copy_(0, place[0], current.index_select(0, place[1]))
        return frames.unflatten(0, due.shape)

    @torch.no_grad()
    def frames(self, inputs: Inputs, steps: int, every: int) -> Tensor:
        """(sample, steps // every, field, *modes) from `inputs`."""
        frames = inputs.state.new_empty((len(inputs.state), steps // every, *inputs.state.shape[1:]))
        for done, current in enumerate(self._states(inputs, steps), 1):
            if done % every == 0:
                frames[:, done // every - 1].copy_(current)
        return frames

    @torch.no_grad()
    def adjoint(self, inputs: Inputs, steps: int, cotangent: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        """The gradients for those `inputs` that are `wanted`, from the `cotangent` of the state after `steps`."""
        if self.scheme.is_fused and inputs.rates is None and not any(wanted[1:]):
            return [self._fused_adjoint(inputs, steps, cotangent), None, None, None]
        starts = [inputs.state, *self.frames(inputs, steps - 1, 1).unbind(1)]
        first = inputs.at(0)
        sums = [torch.zeros_like(given) if needed else None for given, needed in zip(first[1:], wanted[1:])]  # type: ignore[arg-type]
        by_step = []
        with self._graph(self.scheme.step_back, (*first, cotangent, *sums)) as graph:
            gradients = graph.buffers[len(inputs) :]
            forcing_gradient = gradients[Inputs._fields.index("forcing")]
            for step in reversed(range(steps)):
                graph.load([starts[step], None, inputs.at(step).forcing if inputs.is_unsteady else None])
                graph.replay()
                if inputs.is_unsteady and forcing_gradient is not None:
                    by_step.append(forcing_gradient.clone())
                    forcing_gradient.zero_()
            result = Inputs(*(None if gradient is None else gradient.clone() for gradient in gradients))  # type: ignore[arg-type]
        return list(result._replace(forcing=torch.cat(by_step[::-1], 1)) if by_step else result)

    def _fused_adjoint(self, inputs: Inputs, steps: int, cotangent: Tensor) -> Tensor:
        """The gradient for the state alone."""
        state = inputs.state
        tape = state.new_empty((steps, len(self.scheme.pattern) - 1, *state.shape))
        for step, graph in enumerate(self._steps(inputs, steps, record=tape[0].zero_())):
            tape[step].copy_(graph.buffers[-1])  # type: ignore[arg-type]
        # The adjoint is that of the L² product of fields, in which a stored mode may count twice.
        multiplicity = 1 + torch.arange(state.shape[-1], device=state.device).clamp(max=1)
        weights = self.scheme.adjoint_weights(inputs.weights)
        with self._graph(self.scheme.fused_step_back, (cotangent / multiplicity, weights, tape[-1])) as graph:
            for record in reversed(tape.unbind()):
                graph.load([None, None, record])
                graph.replay()
            return graph.buffers[0] * multiplicity  # type: ignore[operator]

    def _states(self, inputs: Inputs, steps: int) -> Iterator[Tensor]:
        """The graph's own state after each of the `steps`."""
        return (graph.buffers[0] for graph in self._steps(inputs, steps))  # type: ignore[misc]

    def _steps(self, inputs: Inputs, steps: int, record: Tensor | None = None) -> Iterator[Graph]:
        """The graph after each of the `steps`. Its buffers are the arguments of `Scheme.step`."""
        with self._graph(self.scheme.step, (*inputs.at(0), record)) as graph:
            for step in range(steps):
                if step and inputs.is_unsteady:
                    graph.load([None, None, inputs.at(step).forcing])
                graph.replay()
                yield graph

    @contextmanager
    def _graph(self, work: Callable[..., object], tensors: Sequence[Tensor | None]) -> Iterator[Graph]:
        """The graph of `work` for `tensors` of these shapes, loaded with them."""
        key = (work.__name__, *(None if tensor is None else tensor.shape for tensor in tensors))
        with self._in_use, torch.cuda.device(tensors[0].device):  # type: ignore[union-attr]
            if key not in self._graphs:
                self._graphs[key] = Graph(work, tensors)
            graph = self._graphs[key]
            graph.load(tensors)
            yield graph

    def _filled(self, weights: Tensor, state: Tensor, drive: Drive) -> Inputs:
        """The inputs, with the last row repeated up to one of a few sizes."""
        count = len(state)
        size = max(count, self._batch)
        while size // SHRINKING >= max(count, LEAST_MODES / state[0].numel()):
            size //= SHRINKING

        def filled(tensor: Tensor, axis: int) -> Tensor:
            if tensor.shape[axis] != count or count == size or (count == 1 and tensor is not state):
                return tensor
            return tensor.index_select(axis, torch.arange(size, device=state.device).clamp(max=count - 1))

        table = drive.whole_table()
        rates = None if drive.feedback is None else filled(drive.feedback.rates, 0)
        return Inputs(filled(state, 0), filled(weights, 1), None if table is None else filled(table, 0), rates)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: StepGraphs, steps: int, *inputs: Any) -> Tensor:
        ctx.graphs = graphs
        ctx.steps = steps
        ctx.save_for_backward(*inputs)
        return graphs.frames(Inputs(*inputs), steps, steps).squeeze(1)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        inputs = Inputs(*ctx.saved_tensors)
        wanted = ctx.needs_input_grad[2:]
        if is_first_order(cotangent):
            return None, None, *ctx.graphs.adjoint(inputs, ctx.steps, cotangent, wanted)
        return None, None, *plain_gradients(partial(ctx.graphs.scheme.march, ctx.steps), inputs, wanted, cotangent)

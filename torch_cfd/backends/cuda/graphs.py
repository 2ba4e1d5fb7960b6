"""The CUDA path: one step of the plain torch code, captured as a graph and replayed without launch overhead.

The weights and the forcing are inputs of the graph, so one graph serves all step sizes and times, also where they
differ by sample. A second graph takes a cotangent back through one step.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_cfd.derivatives import is_first_order, plain_gradients, records_graph
from torch_cfd.forcings.forms import Feedback
from torch_cfd.stepping.drive import Drive
from torch_cfd.stepping.tableau import Pattern, Tableau

GRAPHS_KEPT = 8
"""Each holds the memory of a step."""
WARM_UP_STEPS = 2
"""They plan the transforms and compile, which must not happen during the capture."""
SHRINKING = 4
"""A part of a batch is filled up to the whole, or to the whole divided by a power of this, to need few graphs."""
LEAST_MODES = 2**18
"""A smaller graph is taken to be bound by its launches, and so no faster."""
_CAPTURE = threading.Lock()
"""torch allows one capture at a time in a process."""


class Inputs(NamedTuple):
    """All that a step reads: as in `Tableau.march`, and the rates of a `Feedback`."""

    state: Tensor
    weights: Tensor
    forcing: Tensor | None
    rates: Tensor | None

    def at(self, step: int) -> "Inputs":
        """With the forcing of one `step`."""
        return self._replace(forcing=self.forcing[:, step : step + 1]) if self.is_unsteady else self  # type: ignore[index]

    @property
    def is_unsteady(self) -> bool:
        """Whether the forcing differs by step."""
        return self.forcing is not None and self.forcing.shape[1] > 1


@dataclass(frozen=True)
class Scheme:
    """What is the same in all steps of a run.

    Attributes:
        polynomial: That part of N, for states (sample, field, *modes).
        feedback: Another part, whose rates are an input.
        pattern: That of the `Tableau`.
        coupled: Whether its weights are matrices.
    """

    polynomial: Callable[[Tensor], Tensor]
    feedback: Feedback | None
    pattern: Pattern
    coupled: bool = False

    def march(self, steps: int, state: Tensor, weights: Tensor, forcing: Tensor | None, rates: Tensor | None) -> Tensor:
        """The state after `steps`, in plain torch. The other arguments are those of `Inputs`."""

        def nonlinear(stage_input: Tensor, *_: int) -> Tensor:
            term = self.polynomial(stage_input)
            if self.feedback is None or rates is None:
                return term
            return term + self.feedback._replace(rates=rates).source(stage_input.flatten(1)).view_as(term)

        return Tableau(self.pattern, weights, self.coupled).march(nonlinear, state, forcing, steps, steps)[:, 0]

    def step_function(self) -> Callable[..., Tensor]:
        """One step of `march`. SPECTRAL_REFINER_FUSE=1 fuses its pointwise work, and compiles for each shape."""

        def step(*inputs: Any) -> Tensor:
            return self.march(1, *inputs)

        return torch.compile(step, dynamic=False) if os.environ.get("SPECTRAL_REFINER_FUSE") == "1" else step


class _Graph:
    """A captured call of `work`, which changes its arguments in place. Those are `buffers` shaped like `examples`."""

    def __init__(self, work: Callable[..., object], examples: Sequence[Tensor | None]) -> None:
        self.buffers = [None if tensor is None else tensor.detach().contiguous().clone() for tensor in examples]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(WARM_UP_STEPS):
                work(*self.buffers)
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        with _CAPTURE, torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
            work(*self.buffers)

    def load(self, tensors: Sequence[Tensor | None]) -> None:
        """Copy `tensors` into the first buffers, and leave those for which there is None."""
        for buffer, tensor in zip(self.buffers, tensors):
            if buffer is not None and tensor is not None:
                buffer.copy_(tensor)

    def replay(self) -> None:
        """Do the work again."""
        self._graph.replay()


class StepGraphs:
    """The graphs of one `scheme`, for a `batch` of this many samples and for parts of it."""

    def __init__(self, scheme: Scheme, batch: int) -> None:
        self.scheme = scheme
        self._batch = batch
        self._in_use = threading.RLock()
        self._graphs: dict[tuple, _Graph] = {}

    def march(self, weights: Tensor, state: Tensor, drive: Drive, steps: int, every: int) -> Tensor:
        """What `Tableau.march` does. A backward pass needs `every == steps`, and holds one state for each step."""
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
        starts = [inputs.state, *self.frames(inputs, steps - 1, 1).unbind(1)]
        first = inputs.at(0)
        sums = [torch.zeros_like(given) if needed else None for given, needed in zip(first[1:], wanted[1:])]  # type: ignore[arg-type]
        by_step = []
        with self._graph(partial(_step_back, self.scheme), (*first, cotangent, *sums)) as graph:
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

    def _states(self, inputs: Inputs, steps: int) -> Iterator[Tensor]:
        """The graph's own state after each of the `steps`."""
        step_function = self.scheme.step_function()

        def advance(state: Tensor, *others: Tensor | None) -> None:
            state.copy_(step_function(state, *others))

        with self._graph(advance, inputs.at(0)) as graph:
            for step in range(steps):
                if step and inputs.is_unsteady:
                    graph.load([None, None, inputs.at(step).forcing])
                graph.replay()
                yield graph.buffers[0]  # type: ignore[misc]

    @contextmanager
    def _graph(self, work: Callable[..., object], tensors: Sequence[Tensor | None]) -> Iterator[_Graph]:
        """The graph for `tensors` of these shapes, loaded with them. A new one is captured from `work`."""
        shapes = tuple(None if tensor is None else tensor.shape for tensor in tensors)
        with self._in_use, torch.cuda.device(tensors[0].device):  # type: ignore[union-attr]
            graph = self._graphs.pop(shapes, None) or _Graph(work, tensors)
            self._graphs[shapes] = graph
            if len(self._graphs) > GRAPHS_KEPT:
                del self._graphs[next(iter(self._graphs))]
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


def _step_back(scheme: Scheme, *buffers: Any) -> None:
    """Take the cotangent, which follows the `Inputs`, back through a step. The sums after it get their gradients."""
    count = len(Inputs._fields)
    cotangent, *sums = buffers[count:]
    totals = [cotangent, *sums]
    with torch.enable_grad():
        pairs = zip(buffers, totals)
        inputs = [given if total is None else given.detach().requires_grad_() for given, total in pairs]
        varied = [given for given, total in zip(inputs, totals) if total is not None]
        earlier, *gradients = torch.autograd.grad(scheme.march(1, *inputs), varied, cotangent)
    for total, gradient in zip((total for total in sums if total is not None), gradients):
        total.add_(gradient)
    cotangent.copy_(earlier)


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

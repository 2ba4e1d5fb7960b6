"""Which backend is exact for the tensors at hand, and what each keeps between blocks of steps."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torch_cfd.backends import cpu
from torch_cfd.backends.cuda import Scheme, StepGraphs
from torch_cfd.derivatives import is_transformed, records_graph
from torch_cfd.equations.folding import SymbolList
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.parameters import Samples, per_sample, rows
from torch_cfd.stepping.drive import Drive
from torch_cfd.stepping.sources import Sources, Varying
from torch_cfd.stepping.tableau import Tableau


class Steps(NamedTuple):
    """Steps that run in one call, after others that are `done` since `time`."""

    term: PolynomialTerm
    tableau: Tableau
    time: float
    dt: float
    done: int
    steps: int
    every: int
    samples: Samples


class Paths:
    """The ways to evaluate one equation's terms.

    Args:
        term: The polynomial part of N.
        sources: The rest of it.
        example: A state with the type and device to serve.
        compiled: False keeps to plain torch operations.
    """

    def __init__(self, term: PolynomialTerm, sources: Sources, example: Tensor, compiled: bool) -> None:
        self.term = term
        self.sources = sources
        self.compiled = compiled
        self._example = example
        self._step_graphs: dict[PolynomialTerm, StepGraphs] = {}
        self._last_stages: tuple[tuple, cpu.staged.Stages] | None = None

    def in_backend(self, block: Steps, state: Tensor, drive: Drive) -> Tensor | None:
        """The frames of a block without closures, from the kernel or from graphs. None if neither serves."""
        if self.compiled and cpu.supports(self.term, state, block.tableau.weights, drive):
            return cpu.march(block.term, block.tableau, state, drive, block.steps, block.every)
        if self.graphs_serve(state):
            graphs = self.graphs(block.term, block.tableau)
            return graphs.march(block.tableau.weights, state, drive, block.steps, block.every)
        return None

    def staged(self, block: Steps, state: Tensor, drive: Drive, varying: Varying) -> Tensor | None:
        """The frame of a block whose one closure is a function of the fields, from the CPU's stages, if they serve."""
        is_steady = drive.blend is None and drive.feedback is None and not records_graph(drive.table)
        if not is_steady or is_transformed() or self.term.tracked or not self.term.wiring.products:
            return None
        if not (self.kernel_serves(state) and cpu.staged.supports(self.term.grid, block.tableau, state)):
            return None
        function = self.sources.on_fields(varying.closures, state)
        if function is None:
            return None
        key = (block.tableau, state.shape, None if block.samples is None else tuple(block.samples))
        last = self._last_stages  # a graph holds them, so its blocks share them
        if last is None or last[0] != key:
            forcing = None if drive.table is None else drive.table[:, 0, 0]
            last = self._last_stages = (key, cpu.staged.Stages(self._kernel_polynomial, block.tableau, forcing, state))
        return last[1].march(function, state, block.steps)[:, None]

    def kernel_serves(self, state: Tensor) -> bool:
        """Whether the CPU's kernel evaluates the term for this `state`."""
        return self.compiled and cpu.supports(self.term, state)

    def graphs_serve(self, state: Tensor) -> bool:
        """Whether CUDA graphs take steps from this `state`."""
        constant_term = not (self.term.differs_by_sample or self.term.tracked)
        return self.compiled and state.is_cuda and constant_term and not is_transformed()

    def polynomial(self, state: Tensor, samples: Samples) -> Callable[[Tensor], Tensor]:
        """The polynomial term as a function. It is prepared here, outside any block that is recomputed."""
        term = self.term
        if term.differs_by_sample:
            own = [self._rows_of(symbol, samples) for symbol in term.symbols]
            return replace(term, symbols=SymbolList(own)).in_torch(state)
        if not term.wiring.products:
            return torch.zeros_like
        if not self.kernel_serves(state):
            return self._shared_polynomial
        in_kernel = self._kernel_polynomial
        if not is_transformed():
            return in_kernel
        in_torch = self._shared_polynomial  # a closure may bring in a tangent or a graph at any stage
        return lambda spectra: in_kernel(spectra) if self.kernel_serves(spectra) else in_torch(spectra)

    def _rows_of(self, symbol: Tensor, samples: Samples) -> Tensor:
        ndim = self.term.grid.ndim
        if symbol.ndim <= ndim:
            return symbol
        return rows(per_sample(symbol, ndim + 1, self.sources.batch_shape, "a parameter"), samples)

    @cached_property
    def _kernel_polynomial(self) -> cpu.Evaluator:
        return cpu.Evaluator(self.term, self._example)

    @cached_property
    def _shared_polynomial(self) -> Callable[[Tensor], Tensor]:
        with torch.set_grad_enabled(self.term.tracked):  # a trial step under no_grad may be the first to need it
            return self.term.in_torch(self._example)

    def graphs(self, term: PolynomialTerm, tableau: Tableau) -> StepGraphs:
        """Those of a `term`, for tables with the pattern of this `tableau`."""
        if term not in self._step_graphs:
            scheme = Scheme(term, self._example.detach(), self.sources.feedback, tableau.pattern, tableau.coupled)
            self._step_graphs[term] = StepGraphs(scheme, math.prod(self.sources.batch_shape))
        return self._step_graphs[term]

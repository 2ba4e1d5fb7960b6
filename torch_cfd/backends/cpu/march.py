"""The fast path's one primitive, a run of time steps, with its adjoint and its tangent."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

from torch_cfd.backends.cpu.launch import launch
from torch_cfd.backends.cpu.layout import Layout
from torch_cfd.backends.cpu.runtime import available
from torch_cfd.backends.cpu.spec import KernelSpec
from torch_cfd.derivatives import has_tangent, records_graph, under_torch_func
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.equations.wiring import Wiring
from torch_cfd.stepping.tableau import ONE, Pattern, Tableau, summands

_EVALUATION: Pattern = (((ONE,),), ((), (ONE,)))
"""The table of a step that returns its only stage, N(u)."""


def supports(term: PolynomialTerm, state: Tensor, *parameters: Tensor | None) -> bool:
    """Whether `march` computes the values and every derivative of a run exactly. Plain torch takes all others.

    Args:
        term: The polynomial term.
        state: Where the run starts.
        *parameters: Its weights and forcing.
    """
    if state.device.type != "cpu" or under_torch_func() or not _compiles(term):
        return False
    given = [parameter for parameter in parameters if parameter is not None]
    if any(map(has_tangent, given)):
        return False
    primal, tangent = unpack_dual(state)
    both_modes = tangent is not None and records_graph(primal, tangent, *given)
    return not both_modes and available()


def march(
    term: PolynomialTerm, tableau: Tableau, state: Tensor, forcing: Tensor | None, steps: int, every: int
) -> Tensor:
    """What `Tableau.march` does, with `term` as N.

    A backward pass needs `every == steps`; it recomputes the run and holds all its stages.
    """
    primal, tangent = unpack_dual(state)
    if tangent is not None:
        frames = march(term.tangent, tableau, torch.cat([primal, tangent], 1), forcing, steps, every)
        return make_dual(*(half.contiguous() for half in frames.chunk(2, 2)))
    layout = _layout(term.grid.max_modes, state.itemsize // 2, term.points)
    if term.grid.ndim > 1:
        return _Run(layout, term, tableau, steps, every)(state, forcing)
    tableau = Tableau(tableau.pattern, _fold(tableau.weights, 1, layout.lanes), tableau.coupled)
    forcing = None if forcing is None else _fold(forcing, 0, layout.lanes)
    run = _Run(layout, term, tableau, steps, every)
    frames = run(_fold(state, 0, layout.lanes), forcing)
    return frames.movedim(-2, 1).flatten(0, 1)[: len(state)]


def evaluate(term: PolynomialTerm, state: Tensor) -> Tensor:
    """`term` for `state` (sample, field, *modes)."""
    unused_weights = state.real.new_zeros(()).expand(1, 1, 1, *term.grid.spectral_shape)
    return march(term, Tableau(_EVALUATION, unused_weights), state, None, 1, 1)[:, 0]


def _compiles(term: PolynomialTerm) -> bool:
    """The kernel takes symbols as constants that all samples share, and needs a factor to form products from."""
    if term.differs_by_sample or (term.wiring.products and not term.wiring.factors):
        return False
    return not (term.tracked and (records_graph(*term.symbols) or any(map(has_tangent, term.symbols))))


def _fold(array: Tensor, axis: int, lanes: int) -> Tensor:
    """Group the samples along `axis` by `lanes`, on a new axis before the modes, repeating the last to fill up."""
    count = array.shape[axis]
    filled = array.index_select(axis, torch.arange(math.ceil(count / lanes) * lanes).clamp(max=count - 1))
    return filled.unflatten(axis, (-1, lanes)).movedim(axis + 1, -2)


_layout = cache(Layout)


@dataclass
class _Run:
    """All of a run but the tensors that it is differentiated in."""

    layout: Layout
    term: PolynomialTerm
    tableau: Tableau
    steps: int
    every: int

    def __call__(self, state: Tensor, forcing: Tensor | None) -> Tensor:
        if records_graph(state, self.tableau.weights, forcing):
            return _March.apply(self, state, self.tableau.weights, forcing)
        return self.forward(state, forcing)

    def forward(self, state: Tensor, forcing: Tensor | None, **tapes: Tensor | None) -> Tensor:
        return self._launch(self.term.wiring, self.tableau.pattern, self._weights(), state, forcing, **tapes)

    def in_torch(self, state: Tensor, weights: Tensor, forcing: Tensor | None) -> Tensor:
        """The same run in plain torch, whose derivatives can be differentiated again."""
        evaluate = self.term.in_torch(state)
        field_axis = -self.term.grid.ndim - 1  # in 1-D, the samples in a vector stand after the fields

        def nonlinear(spectra: Tensor, *_: int) -> Tensor:
            return evaluate(spectra.movedim(1, field_axis)).movedim(field_axis, 1)

        return replace(self.tableau, weights=weights).march(nonlinear, state, forcing, self.steps, self.every)

    def adjoint(
        self, state: Tensor, forcing: Tensor | None, cotangent: Tensor, wanted: tuple[bool, ...]
    ) -> list[Tensor | None]:
        """The gradients for the state, the weights and the forcing, as far as they are `wanted`."""
        _, wants_weights, wants_forcing = wanted
        base = self._tape(state, 0)
        slots = self._tape(state, 1) if wants_weights else None
        adjoint_slots = self._tape(state, 1) if wants_weights else None
        adjoint_inputs = self._tape(state, 0) if wants_forcing else None
        self.forward(state, forcing, record=base, slots=slots)

        # The adjoint is that of the L² product of fields, in which a stored mode may count twice.
        multiplicity = self.term.grid.multiplicity().to(state.real.dtype)
        mirrored = (self.term.wiring.adjoint, _adjoint_pattern(self.tableau.pattern), self._adjoint_weights())
        end = cotangent[:, 0] / multiplicity
        start = self._launch(*mirrored, end, None, base=base, slots=adjoint_slots, record=adjoint_inputs)

        gradients: list[Tensor | None] = [start[:, 0], None, None]
        if slots is not None and adjoint_slots is not None:
            gradients[1] = self._weight_gradient(slots[:, :-1], adjoint_slots[:, :-1])
        if adjoint_inputs is not None and forcing is not None:
            summed = adjoint_inputs.sum_to_size(*forcing.shape[:4], *adjoint_inputs.shape[4:])
            gradients[2] = self.layout.unpack(summed.flip(1, 2))
        return [None if gradient is None else gradient * multiplicity for gradient in gradients]

    def _launch(
        self,
        wiring: Wiring,
        pattern: Pattern,
        weights: Tensor,
        state: Tensor,
        forcing: Tensor | None,
        **tapes: Tensor | None,
    ) -> Tensor:
        spec = KernelSpec(
            layout=self.layout,
            wiring=wiring,
            pattern=pattern,
            weight_entries=weights.shape[3],
            coupled=self.tableau.coupled,
            complex_weights=self.tableau.weights.is_complex(),
            forced_fields=0 if forcing is None else forcing.shape[3],
        )
        forcing = None if forcing is None else self.layout.pack(forcing)
        symbols = self._symbols(weights.dtype)
        return launch(spec, state, self.steps, self.every, symbols, weights=weights, forcing=forcing, **tapes)

    def _symbols(self, dtype: torch.dtype) -> Tensor:
        """The term's symbols, packed once."""
        term = self.term
        if dtype not in term.packed:
            each = [self.layout.pack(symbol.detach().to(dtype).expand(self.layout.modes)) for symbol in term.symbols]
            term.packed.setdefault(dtype, torch.stack(each) if each else torch.empty(0, dtype=dtype))
        return term.packed[dtype]

    def _weights(self) -> Tensor:
        """The weights, packed once, as (sample, 1, weight, entry, column, lead, part, lane)."""
        tableau = self.tableau
        if tableau.packed is None:
            tableau.packed = self.layout.pack(tableau.weights.detach().transpose(0, 1)[:, None])
        return tableau.packed

    def _adjoint_weights(self) -> Tensor:
        """Their conjugate transposes."""
        weights = self._weights()
        if self.tableau.weights.is_complex():
            weights = weights * weights.new_tensor([[1.0], [-1.0]])
        if self.tableau.coupled:
            fields = self.term.wiring.fields
            weights = weights.unflatten(3, (fields, fields)).transpose(3, 4).flatten(3, 4).contiguous()
        return weights

    def _tape(self, state: Tensor, extra: int) -> Tensor:
        """Room for a packed state at each step and stage, and `extra` more of both."""
        layout = self.layout
        packed = (self.term.wiring.fields, layout.columns, layout.modes[0], 2, layout.lanes)
        return state.real.new_empty((len(state), self.steps + extra, self.tableau.stages + extra, *packed))

    def _weight_gradient(self, slots: Tensor, adjoint_slots: Tensor) -> Tensor:
        """Each weight joins a column of the forward run to a row, whose cotangent is a column of the adjoint run."""
        tableau = self.tableau
        weights = tableau.weights
        if tableau.coupled:  # entry (i, j) joins field j of the column to field i of the row
            slots = slots.unsqueeze(3)
            adjoint_slots = adjoint_slots.unsqueeze(4)
        product_shape = torch.broadcast_shapes(slots[:, 0, 0].shape, adjoint_slots[:, 0, 0].shape)
        straight = slots.new_zeros((len(weights), *product_shape))  # re·re and im·im
        crossed = torch.zeros_like(straight) if weights.is_complex() else None  # re·im and im·re
        places = [(row, *summand) for row, entries in enumerate(tableau.pattern) for summand in summands(entries)]
        for step in range(self.steps):
            columns = slots[:, step].unbind(1)
            rows = adjoint_slots[:, -1 - step].unbind(1)[::-1]
            for row, weight, column in places:
                if weight == ONE:
                    continue
                straight[weight].addcmul_(rows[row], columns[column])
                if crossed is not None:
                    crossed[weight].addcmul_(rows[row], columns[column].flip(-2))
        parts = straight.sum(-2, keepdim=True)
        if crossed is not None:
            parts = torch.cat([parts, crossed.diff(dim=-2)], -2)
        return self.layout.unpack(parts.flatten(2, -5)).sum_to_size(weights.shape)


@cache
def _adjoint_pattern(pattern: Pattern) -> Pattern:
    """The adjoint of a step is a step with the table mirrored in its anti-diagonal."""
    last = len(pattern) - 1
    return tuple(tuple(pattern[last - j][last - i] for j in range(i + 1)) for i in range(last + 1))


class _March(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, state: Tensor, weights: Tensor, forcing: Tensor | None) -> Tensor:
        ctx.run = run
        ctx.save_for_backward(state, weights, forcing)
        return run.forward(state, forcing)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        wanted = ctx.needs_input_grad[1:]
        keep_graph = torch.is_grad_enabled()
        is_plain_tensor = torch._C._has_storage(cotangent) and not has_tangent(cotangent)
        if is_plain_tensor and not keep_graph:
            state, _, forcing = inputs
            return None, *ctx.run.adjoint(state, forcing, cotangent, wanted)
        with torch.enable_grad():
            # Aliases keep a gradient from also flowing through the history that the inputs share.
            aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
            result = ctx.run.in_torch(*aliases)
        varied = [alias for alias, needed in zip(aliases, wanted) if needed and alias is not None]
        gradients = iter(torch.autograd.grad(result, varied, cotangent, create_graph=keep_graph))
        return None, *(next(gradients) if needed else None for needed in wanted)

"""The fast path's one primitive, a run of time steps, with its adjoint and its tangent."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

from torch_cfd.backends.cpu.launch import launch
from torch_cfd.backends.cpu.layout import Layout
from torch_cfd.backends.cpu.spec import KernelSpec
from torch_cfd.equations.quadratic import QuadraticTerm, Wiring
from torch_cfd.stepping.steppers import ONE, Pattern, Tableau, summands


def supports(state: Tensor, *parameters: Tensor | None) -> bool:
    """Whether `march` serves these tensors. Plain torch takes other devices and the rarer derivatives."""
    if state.device.type != "cpu" or torch._C._are_functorch_transforms_active():
        return False
    given = [parameter for parameter in parameters if parameter is not None]
    if any(unpack_dual(parameter).tangent is not None for parameter in given):
        return False
    parts = unpack_dual(state)
    return parts.tangent is None or not (torch.is_grad_enabled() and any(t.requires_grad for t in (*parts, *given)))


def march(
    term: QuadraticTerm, tableau: Tableau, state: Tensor, forcing: Tensor | None, steps: int, every: int
) -> Tensor:
    """Take `steps` steps from `state` (sample, field, *modes), and return every `every`-th state along axis 1.

    `forcing` is (sample, step, stage, field, *modes), with one sample if all share it, and one
    step and stage if it is steady.
    A backward pass needs `every == steps`; it recomputes the run and holds all its stages.
    """
    primal, tangent = unpack_dual(state)
    if tangent is not None:
        doubled = replace(term, wiring=term.wiring.tangent)
        frames = march(doubled, tableau, torch.cat([primal, tangent], 1), forcing, steps, every)
        return make_dual(*(half.contiguous() for half in frames.chunk(2, 2)))
    if term.grid.ndim > 1:
        return _March.apply(_Run(term, tableau, steps, every), state, tableau.weights, forcing)
    lanes, samples = _layout(term.grid.max_modes, state.real.itemsize).lanes, len(state)
    tableau = Tableau(tableau.pattern, _fold(tableau.weights, 1, lanes))
    forcing = None if forcing is None else _fold(forcing, 0, lanes)
    frames = _March.apply(_Run(term, tableau, steps, every), _fold(state, 0, lanes), tableau.weights, forcing)
    return frames.movedim(-2, 1).flatten(0, 1)[:samples]


def evaluate(term: QuadraticTerm, state: Tensor) -> Tensor:
    """N(state), as one step of the table that returns its only stage."""
    unused = state.real.new_zeros(()).expand(1, 1, 1, *term.grid.spectral_shape)
    return march(term, Tableau((((ONE,),), ((), (ONE,))), unused), state, None, 1, 1)[:, 0]


def _fold(array: Tensor, axis: int, lanes: int) -> Tensor:
    """Group the samples along `axis` by `lanes`, on a new axis before the modes, repeating the last to fill up."""
    count = array.shape[axis]
    filled = array.index_select(axis, torch.arange(-(-count // lanes) * lanes).clamp(max=count - 1))
    return filled.unflatten(axis, (-1, lanes)).movedim(axis + 1, -2)


_layout = cache(Layout)


@dataclass
class _Run:
    term: QuadraticTerm
    tableau: Tableau
    steps: int
    every: int

    @property
    def layout(self) -> Layout:
        return _layout(self.term.grid.max_modes, self.tableau.weights.real.itemsize)

    def launch(self, wiring: Wiring, state: Tensor, forcing: Tensor | None, **arrays: Tensor | None) -> Tensor:
        layout, term, tableau, dtype = self.layout, self.term, self.tableau, state.real.dtype
        if dtype not in term.packed:
            term.packed[dtype] = torch.stack([layout.pack(s.to(dtype).expand(layout.modes)) for s in term.symbols])
        if tableau.packed is None:
            tableau.packed = layout.pack(tableau.weights.detach().transpose(0, 1)[:, None])
        pattern, weights = tableau.pattern, tableau.packed
        if "base" in arrays:
            pattern = _adjoint_pattern(pattern)
            weights = weights * weights.new_tensor([[1.0], [-1.0]]) if tableau.weights.is_complex() else weights
        forced_fields = 0 if forcing is None else forcing.shape[3]
        spec = KernelSpec(layout, wiring, pattern, weights.shape[3], tableau.weights.is_complex(), forced_fields)
        forcing = None if forcing is None else layout.pack(forcing)
        return launch(
            spec, state, self.steps, self.every, term.packed[dtype], weights=weights, forcing=forcing, **arrays
        )

    def in_torch(self, state: Tensor, weights: Tensor, forcing: Tensor | None) -> Tensor:
        """The same run in plain torch, whose derivatives can be differentiated again."""
        tableau, quadratic = replace(self.tableau, weights=weights), self.term.in_torch(state)
        return tableau.march(lambda u, *_: quadratic(u), state, forcing, self.steps, self.every)

    def adjoint(
        self, state: Tensor, forcing: Tensor | None, cotangent: Tensor, wanted: list[bool]
    ) -> list[Tensor | None]:
        """The gradients for the state, the weights and the forcing, as far as they are `wanted`."""
        layout, stages, wiring = self.layout, self.tableau.stages, self.term.wiring
        multiplicity = self.term.grid.multiplicity().to(state.real.dtype)

        def tape(needed: bool, extra: int) -> Tensor | None:
            packed = (wiring.fields, layout.columns, layout.modes[0], 2, layout.lanes)
            return state.real.new_empty((len(state), self.steps + extra, stages + extra, *packed)) if needed else None

        base, slots, adjoint_slots, inputs = tape(True, 0), tape(wanted[1], 1), tape(wanted[1], 1), tape(wanted[2], 0)
        self.launch(wiring, state, forcing, record=base, slots=slots)
        initial = self.launch(
            wiring.adjoint, cotangent[:, 0] / multiplicity, None, base=base, slots=adjoint_slots, record=inputs
        )
        gradients: list[Tensor | None] = [initial[:, 0], None, None]
        if slots is not None and adjoint_slots is not None:
            gradients[1] = self._weight_gradient(slots[:, :-1], adjoint_slots[:, :-1])
        if inputs is not None and forcing is not None:
            gradients[2] = layout.unpack(inputs.sum_to_size(*forcing.shape[:4], *inputs.shape[4:]).flip(1, 2))
        return [None if gradient is None else gradient * multiplicity for gradient in gradients]

    def _weight_gradient(self, slots: Tensor, adjoint_slots: Tensor) -> Tensor:
        """Each weight joins a column of the forward run to a row, whose cotangent is a column of the adjoint run."""
        weights, stages = self.tableau.weights, self.tableau.stages
        totals = slots.new_zeros((len(weights), 1 + weights.is_complex(), len(slots), *slots.shape[3:]))
        entries = [(i, j, w) for i, row in enumerate(self.tableau.pattern) for w, j in summands(row) if w != ONE]
        for step in range(self.steps):
            columns, rows = slots[:, step].unbind(1), adjoint_slots[:, -1 - step].unbind(1)
            for row, column, weight in entries:
                totals[weight, 0].addcmul_(rows[stages - row], columns[column])
                if weights.is_complex():
                    totals[weight, 1].addcmul_(rows[stages - row], columns[column].flip(-2))
        parts = [totals[:, 0].sum(-2), *(total.diff(dim=-2)[..., 0, :] for total in totals.unbind(1)[1:])]
        return self.layout.unpack(torch.stack(parts, -2)).sum_to_size(weights.shape)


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
        return run.launch(run.term.wiring, state, forcing)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        state, _, forcing = inputs = ctx.saved_tensors
        wanted = ctx.needs_input_grad[1:]
        if not torch.is_grad_enabled() and torch._C._has_storage(cotangent):
            return None, *ctx.run.adjoint(state, forcing, cotangent, wanted)
        keep_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases keep a gradient from also flowing through the history that the inputs share.
            aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
            result = ctx.run.in_torch(*aliases)
        varied = [alias for alias, needed in zip(aliases, wanted) if needed and alias is not None]
        gradients = iter(torch.autograd.grad(result, varied, cotangent, create_graph=keep_graph))
        return None, *(next(gradients) if needed else None for needed in wanted)

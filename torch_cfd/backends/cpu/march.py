"""The fast path's one primitive, a run of time steps, with its adjoint and its tangent."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

from torch_cfd.backends.cpu.adjoint import gradients
from torch_cfd.backends.cpu.run import Run
from torch_cfd.backends.cpu.runtime import available
from torch_cfd.derivatives import (
    has_tangent,
    is_first_order,
    is_transformed,
    plain_gradients,
    records_graph,
    under_torch_func,
)
from torch_cfd.equations.folding import SymbolList
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.forcings.forms import Blend
from torch_cfd.stepping.drive import Drive
from torch_cfd.stepping.tableau import Tableau

UNFORCED = Drive()


def supports(term: PolynomialTerm, state: Tensor, weights: Tensor | None = None, drive: Drive = UNFORCED) -> bool:
    """Whether `march` computes the values and every derivative of a run exactly. Plain torch takes all others.

    Args:
        term: The polynomial term.
        state: Where the run starts.
        weights: Those of its `Tableau`.
        drive: What is added to the term.
    """
    if not state.is_cpu or under_torch_func() or not _compiles(term):
        return False
    given = [weights, *drive.tensors, *(term.symbols if term.tracked else ())]
    if drive.feedback is not None and (has_tangent(state) or records_graph(state, *given)):
        return False
    if is_transformed():
        primal, tangent = unpack_dual(state)
        both_modes = tangent is not None and records_graph(primal, tangent, *given)
        if both_modes or any(tensor is not None and has_tangent(tensor) for tensor in given):
            return False
    return available()


def march(term: PolynomialTerm, tableau: Tableau, state: Tensor, drive: Drive, steps: int, every: int) -> Tensor:
    """What `Tableau.march` does, with `term` and `drive` as N.

    A backward pass needs `every == steps`; it recomputes the run and holds all its stages.
    """
    primal, tangent = unpack_dual(state)
    if tangent is not None:
        frames = march(term.tangent, tableau, torch.cat([primal, tangent], 1), drive, steps, every)
        return make_dual(*(half.contiguous() for half in frames.chunk(2, 2)))
    symbols = term.symbols if term.tracked else ()
    if not records_graph(state, tableau.weights, *drive.tensors, *symbols):
        return Run(term, tableau, steps, every, state.itemsize // 2).forward(state, drive)
    if drive.blend is not None and drive.blend.spectra.requires_grad:
        drive = Drive(drive.whole_table())
    run = Run(term, tableau, steps, every, state.itemsize // 2)
    spectra = None if drive.blend is None else drive.blend.spectra
    return _March.apply(run, drive, state, tableau.weights, drive.table, spectra, *symbols)


def _compiles(term: PolynomialTerm) -> bool:
    """The kernel takes symbols as constants that all samples share, and needs a factor to form products from."""
    return not (term.differs_by_sample or (term.wiring.products and not term.wiring.factors))


class _March(torch.autograd.Function):
    """Its tensors are the state, the weights, the drive's table and spectra, and any symbols that are tracked."""

    @staticmethod
    def forward(ctx: Any, run: Run, drive: Drive, *tensors: Any) -> Tensor:
        ctx.run = run
        ctx.times = drive.blend and drive.blend[1:]  # the tensors themselves must go where a checkpoint can drop them
        ctx.save_for_backward(*tensors)
        return run.forward(tensors[0], drive)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        run: Run = ctx.run
        tensors = ctx.saved_tensors
        wanted = ctx.needs_input_grad[2:]

        def drive_of(table: Tensor | None, spectra: Tensor | None) -> Drive:
            return Drive(table, None if spectra is None else Blend(spectra, *ctx.times))

        def in_torch(state: Tensor, weights: Tensor, table: Tensor, spectra: Tensor, *symbols: Tensor) -> Tensor:
            evaluate = (replace(run.term, symbols=SymbolList(symbols)) if symbols else run.term).in_torch(state)
            forcing = drive_of(table, spectra).whole_table()
            tableau = replace(run.tableau, weights=weights)
            return tableau.march(lambda u, *_: evaluate(u), state, forcing, run.steps, run.every)

        if not is_first_order(cotangent):
            return None, None, *plain_gradients(in_torch, tensors, wanted, cotangent)
        state, _, table, spectra, *_ = tensors
        _, wants_weights, wants_table, _, *wants_symbols = wanted
        found = gradients(
            run, state, drive_of(table, spectra), cotangent, wants_weights, wants_table, any(wants_symbols)
        )
        symbols = found.symbols or (None,) * len(wants_symbols)
        return None, None, found.state, found.weights, found.table, None, *symbols

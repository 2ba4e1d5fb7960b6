"""The gradients of a run in the kernel, from the tapes of that run and of its adjoint."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_cfd.backends.cpu.run import Run
from torch_cfd.stepping.drive import Drive
from torch_cfd.stepping.tableau import ONE, summands


class Gradients(NamedTuple):
    """Those for the first state, and if wanted for the weights, the drive's table and each of the term's symbols."""

    state: Tensor
    weights: Tensor | None
    table: Tensor | None
    symbols: list[Tensor] | None


def gradients(
    run: Run,
    state: Tensor,
    drive: Drive,
    cotangent: Tensor,
    wants_weights: bool,
    wants_table: bool,
    wants_symbols: bool,
) -> Gradients:
    """Recompute a run, and take a cotangent back through it.

    Args:
        run: One with a single frame.
        state: Where it started, (sample, field, *modes).
        drive: Its forcing.
        cotangent: That of its frames, (sample, 1, field, *modes).
        wants_weights: Whether to find the gradient for the weights.
        wants_table: The same for the table of the `drive`.
        wants_symbols: The same for the symbols of the term.
    """
    stages = run.tableau.stages
    base = run.tape(state, run.steps, stages)
    slots = run.tape(state, run.steps + 1, stages + 1) if wants_weights else None
    adjoint_slots = run.tape(state, run.steps + 1, stages + 1) if wants_weights else None
    adjoint_inputs = run.tape(state, run.steps, stages) if wants_table or wants_symbols else None
    sums = base.new_zeros((len(state), 1, 1, *run.symbols().shape)) if wants_symbols else None
    run.forward(state, drive, record=base, slots=slots)

    # The adjoint is that of the L² product of fields, in which a stored mode may count twice.
    multiplicity = run.term.grid.multiplicity().to(base)
    end = cotangent.squeeze(1) / multiplicity
    start = run.backward(end, base=base, slots=adjoint_slots, record=adjoint_inputs, partner=base, sums=sums)

    found = Gradients(start * multiplicity, None, None, None)
    if slots is not None and adjoint_slots is not None:
        found = found._replace(weights=_weight_gradient(run, slots[:, :-1], adjoint_slots[:, :-1]) * multiplicity)
    if wants_table and adjoint_inputs is not None and drive.table is not None:
        summed = adjoint_inputs.sum_to_size(*drive.table.shape[:4], *adjoint_inputs.shape[4:])
        found = found._replace(table=run.layout.unpack(summed.flip(1, 2)) * multiplicity)
    if sums is not None:
        # The adjoint's products gave the symbols before the factors. The run's own give those after the products.
        run.forward(state, drive, partner=adjoint_inputs, sums=sums)
        each = run.layout.unpack(sums.sum((0, 1, 2))).double() * (multiplicity * run.layout.product_scale)
        found = found._replace(symbols=[part.sum_to_size(like.shape) for part, like in zip(each, run.term.symbols)])
    return found


def _weight_gradient(run: Run, slots: Tensor, adjoint_slots: Tensor) -> Tensor:
    """Each weight joins a column of the forward run to a row, whose cotangent is a column of the adjoint run."""
    tableau = run.tableau
    weights = tableau.weights
    if tableau.coupled:  # entry (i, j) joins field j of the column to field i of the row
        slots = slots.unsqueeze(3)
        adjoint_slots = adjoint_slots.unsqueeze(4)
    product_shape = torch.broadcast_shapes(slots[:, 0, 0].shape, adjoint_slots[:, 0, 0].shape)
    straight = slots.new_zeros((len(weights), *product_shape))  # re·re and im·im
    crossed = torch.zeros_like(straight) if weights.is_complex() else None  # re·im and im·re
    places = [(row, *summand) for row, entries in enumerate(tableau.pattern) for summand in summands(entries)]
    for step in range(run.steps):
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
    return run.layout.unpack(parts.flatten(2, -5)).sum_to_size(weights.shape)

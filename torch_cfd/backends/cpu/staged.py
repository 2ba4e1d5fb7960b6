"""Steps with a function of the fields at every stage, such as a network, and little else in Python.

Each stage is one node of the graph. From the function's value it finishes N, combines the table's next row, and
gives that row's fields to the function.
"""

import math
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torch_cfd.backends.cpu.evaluation import Evaluator
from torch_cfd.backends.cpu.planes import plane_transforms
from torch_cfd.derivatives import is_first_order, plain_gradients, records_graph
from torch_cfd.grid import Grid
from torch_cfd.stepping.tableau import ONE, Tableau, summands

MOST_MODES = 2**17
"""In a batch. The work of a larger one outweighs its Python."""


def supports(grid: Grid, tableau: Tableau, state: Tensor) -> bool:
    """Whether `Stages` serve a `tableau` on this `grid`, for a `state` and a constant term that the kernel serves."""
    has_transforms = plane_transforms(grid, state) is not None
    return has_transforms and state.numel() <= MOST_MODES and not tableau.coupled and not tableau.weights.requires_grad


class Stages:
    """The stages of steps with one table.

    Args:
        evaluator: The polynomial term.
        tableau: The table.
        forcing: A steady source (sample or 1, field, *modes) without derivatives, or None.
        like: A state (sample, field, *modes).
    """

    def __init__(self, evaluator: Evaluator, tableau: Tableau, forcing: Tensor | None, like: Tensor) -> None:
        grid = evaluator.run.term.grid
        self._grid = grid
        self._evaluator = evaluator
        self._forcing = forcing
        self._like = like.new_zeros(()).expand(like.shape)
        self._field_shape = (*like.shape[:2], *grid.shape) if like.shape[1] > 1 else (len(like), *grid.shape)
        weights = tableau.weights.to(like).unbind()  # a complex product is one operation, without views
        *inner, last = tableau.pattern[1:]
        # An inner row's weights of one column are added up once. The last adds u on its own, to round less.
        self._rows: list[list[tuple[Any, int]]] = [
            [(_summed(weights, entry), column) for column, entry in enumerate(row) if entry] for row in inner
        ]
        self._rows.append([(None if index == ONE else weights[index], column) for index, column in summands(last)])
        self._adjoint_rows = [[(_conjugate(weight), column) for weight, column in row] for row in self._rows]
        self._multiplicity = grid.multiplicity().to(like)
        self._per_mode = 1 / self._multiplicity
        self._launchers = _Launchers(evaluator, self._like, self._field_shape)

    def march(self, function: Callable[[Tensor], Tensor], state: Tensor, steps: int) -> Tensor:
        """The `state` after `steps`, with the source that `function` gives for the fields (sample, *field_shape)."""
        state = state.resolve_conj().contiguous()
        fields = self._grid.to_physical(state, repeatable=True).view(self._field_shape)
        for _ in range(steps):
            columns = [state]
            for _ in self._rows:
                given = (function(fields), state, *columns)
                term, state, fields = (
                    _Stage.apply(self, *given) if records_graph(*given) else self.forward(None, *given)
                )
                columns.append(term)
        return state

    def forward(self, record: Tensor | None, source: Tensor, state: Tensor, *columns: Tensor) -> tuple[Tensor, ...]:
        """N, and the next row as a state and as fields. A `record` receives the packed `state`."""
        launchers = self._launchers
        term = launchers.term(state, record).add_(launchers.to_modes(source.resolve_neg().contiguous()))
        if self._forcing is not None:
            term.add_(self._forcing)
        combined = self._combined([*columns, term])
        return term, combined, launchers.to_values(combined)

    def backward(self, record: Tensor, stage: int, *cotangents: Tensor) -> list[Tensor | None]:
        """From the `cotangents` of what `forward` gave at a `stage` to those of its tensors."""
        launchers = self._launchers
        of_term, of_combined, of_fields = cotangents
        # A transform's adjoint is the opposite one, with each mode weighted by how many it stands for.
        points = math.prod(self._grid.shape)
        of_row = torch.addcmul(
            of_combined, launchers.to_modes(of_fields.contiguous()), self._multiplicity, value=points
        )
        of_columns: list[Any] = [*[None] * (stage + 1), of_term]
        for weight, column in self._adjoint_rows[stage]:
            earlier = of_columns[column]
            if weight is None:
                of_columns[column] = of_row if earlier is None else earlier + of_row
            else:
                of_columns[column] = weight * of_row if earlier is None else torch.addcmul(earlier, weight, of_row)
        in_l2 = (of_columns.pop() * self._per_mode).contiguous()
        of_state = launchers.adjoint_term()(in_l2, record).mul_(self._multiplicity)
        return [launchers.to_values(in_l2).div_(points), of_state, *of_columns]

    def in_torch(self, source: Tensor, state: Tensor, *columns: Tensor) -> tuple[Tensor, ...]:
        """`forward` with derivatives of any order."""
        term = self._evaluator.run.term.in_torch(state)(state) + self._grid.to_spectral(source).view_as(state)
        term = term if self._forcing is None else term + self._forcing
        combined = self._combined([*columns, term])
        return term, combined, self._grid.to_physical(combined).view(self._field_shape)

    def new_record(self) -> Tensor:
        """Room for one packed state."""
        return self._evaluator.run.tape(self._like, 1, 1)

    def _combined(self, columns: Sequence[Tensor]) -> Tensor:
        (weight, column), *others = self._rows[len(columns) - 2]
        total = weight * columns[column]
        for weight, column in others:
            if weight is None:
                total.add_(columns[column])
            else:
                total.addcmul_(weight, columns[column])
        return total


class _Launchers(threading.local):
    """The compiled calls for states `like` this one. Each thread that uses them gets its own, with their scratch."""

    def __init__(self, evaluator: Evaluator, like: Tensor, field_shape: tuple[int, ...]) -> None:
        grid = evaluator.run.term.grid
        transforms = plane_transforms(grid, like)
        assert transforms is not None
        forward, inverse = transforms
        self.to_values = inverse.prepared(field_shape)
        self.to_modes = forward.prepared(like.shape)
        self.term = evaluator.prepared(like, is_adjoint=False)
        self.adjoint_term = cache(lambda: evaluator.prepared(like, is_adjoint=True))  # compiled only if needed


def _summed(weights: Sequence[Tensor], entry: Sequence[int]) -> Any:
    return sum(1 if index == ONE else weights[index] for index in entry)


def _conjugate(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.conj_physical()


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stages: Stages, *given: Tensor) -> tuple[Tensor, ...]:
        record = stages.new_record()
        ctx.stages = stages
        ctx.save_for_backward(record, *given)
        return stages.forward(record, *given)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        record, *given = ctx.saved_tensors
        if all(map(is_first_order, cotangents)):
            return None, *ctx.stages.backward(record, len(given) - 3, *cotangents)
        return None, *plain_gradients(ctx.stages.in_torch, given, ctx.needs_input_grad[1:], cotangents)

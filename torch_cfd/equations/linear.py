"""The linear term L of an equation: one symbol for each field, or a matrix that couples them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_cfd.equations.terms import as_double, checked_symbol
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.parameters import broadcasts_to


class Coupled:
    """What `Equation.linear` returns if L couples the fields: ∂t uᵢ gains Σⱼ matrix[i][j] uⱼ, mode by mode.

    Args:
        matrix: A square nested list of symbols, each a number or a tensor that broadcasts to (..., 1, *modes).
            A tensor (field, field, *modes) serves too.
    """

    def __init__(self, matrix: Sequence[Sequence[Tensor | complex]] | Tensor) -> None:
        self.matrix = [list(row) for row in matrix]
        if any(len(row) != len(self.matrix) for row in self.matrix):
            raise InputError(f"a Coupled matrix must be square; its rows have {[len(row) for row in matrix]} entries")


Linear = Tensor | complex | Sequence[Tensor | complex] | Coupled
"""A symbol that broadcasts to a state, a list with one symbol for each field, or a `Coupled` matrix."""


class LinearTerm(NamedTuple):
    """L in double precision.

    Attributes:
        symbols: (..., entry, *modes). The entries are one that all fields share, one for each field, or, if
            `coupled`, a matrix row by row.
        coupled: Whether the entries are a matrix.
    """

    symbols: Tensor
    coupled: bool

    @classmethod
    def of(cls, grid: Grid, linear: Linear) -> "LinearTerm":
        """Bring any form that `Equation.linear` may return into this one."""
        if isinstance(linear, Coupled):
            return cls(_stacked(grid, [entry for row in linear.matrix for entry in row]), coupled=True)
        if isinstance(linear, list | tuple):
            return cls(_stacked(grid, linear), coupled=False)
        symbols = as_double(linear)
        if not broadcasts_to(symbols.shape[-grid.ndim :], grid.spectral_shape):
            raise InputError(
                f"`linear` returned the shape {tuple(symbols.shape)}, which must end in the grid's modes "
                f"{grid.spectral_shape}. Return a matrix that couples the fields as `Coupled(matrix)`."
            )
        leading = symbols.shape[: -grid.ndim] or (1,)
        return cls(symbols.expand(*leading, *grid.spectral_shape), coupled=False)


def applied(symbols: Tensor, coupled: bool, state: Tensor, ndim: int) -> Tensor:
    """Multiply a state by a `LinearTerm`'s symbols, or by a function of them in the same form.

    Args:
        symbols: (..., entry, *modes).
        coupled: Whether the entries are a matrix.
        state: (..., field, *modes).
        ndim: How many dimensions follow the field axis.
    """
    if not coupled:
        return symbols * state
    axis = -ndim - 1
    fields = state.split(1, axis)
    columns = symbols.unflatten(axis, (len(fields), len(fields))).unbind(axis)
    total = columns[0] * fields[0]
    for column, field in zip(columns[1:], fields[1:]):
        total = total + column * field
    return total


def _stacked(grid: Grid, entries: Sequence[Tensor | complex]) -> Tensor:
    one_field = torch.empty((1, *grid.spectral_shape))
    _, *symbols = torch.broadcast_tensors(one_field, *(checked_symbol(grid, entry) for entry in entries))
    return torch.cat(symbols, -grid.ndim - 1)

"""A time step as a table of weights, and its plain torch interpreter.

Row i of a table gives the input of stage i, and the last row the new state, as a combination of the columns
(u, N₀, N₁, …), where N_j is the nonlinear term of stage j.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_cfd.equations.linear import applied

Row = tuple[tuple[int, ...], ...]
"""For each column, what to multiply it by and add up: indices into the weights, and `ONE`."""
Pattern = tuple[Row, ...]
ONE: Final = -1


class RowSteps(NamedTuple):
    """For each row of a state from `time` on, so many `frames`, each after `every` steps of `dt`. Arrays are (row,)."""

    time: float
    dt: np.ndarray
    every: np.ndarray
    frames: np.ndarray

    def instead(self, every: int) -> "RowSteps":
        """One frame after `every` of the same steps."""
        return self._replace(every=np.full_like(self.every, every), frames=np.ones_like(self.frames))


@dataclass(eq=False)
class Tableau:
    """A stepper's table for one equation and step.

    Attributes:
        pattern: Which weight stands where.
        weights: (weight, sample or 1, entry, *modes), with the entries of a `LinearTerm`.
        coupled: Whether the entries are a matrix.
        packed: The CPU kernel's copies of the weights, by the lanes in a vector.
    """

    pattern: Pattern
    weights: Tensor
    coupled: bool = False
    packed: dict[int, Tensor] = field(default_factory=dict, repr=False)

    @property
    def stages(self) -> int:
        """The evaluations of N in one step."""
        return len(self.pattern) - 1

    def march(
        self,
        nonlinear: Callable[[Tensor, int, int], Tensor],
        state: Tensor,
        forcing: Tensor | None,
        steps: int,
        every: int,
    ) -> Tensor:
        """Take steps in plain torch.

        Args:
            nonlinear: N, from a stage's input, the step's number and the stage's.
            state: (sample, field, *modes).
            forcing: (sample, step, stage, field, *modes), with one sample if all share it, and one step and stage
                if it is steady.
            steps: How many to take.
            every: The steps between the states that are returned.

        Returns:
            (sample, steps // every, field, *modes).
        """
        # Real weights act on pairs of reals, which `torch.compile` can fuse; it cannot fuse complex arithmetic.
        real = not self.weights.is_complex()
        weights = (torch.stack([self.weights] * 2, -1) if real else self.weights).unbind()
        sources = () if forcing is None else forcing.flatten(1, 2).unbind(1)
        rows = [summands(row) for row in self.pattern[1:]]
        frames = []
        for step in range(steps):
            columns = [torch.view_as_real(state) if real else state]
            for stage, row in enumerate(rows):
                term = nonlinear(state, step, stage)
                if sources:
                    term = term + sources[(step * self.stages + stage) % len(sources)]
                columns.append(torch.view_as_real(term) if real else term)
                combined = self._combine(row, weights, columns)
                state = torch.view_as_complex(combined) if real else combined
            if (step + 1) % every == 0:
                frames.append(state)
        return torch.stack(frames, 1)

    def _combine(self, row: list[tuple[int, int]], weights: Sequence[Tensor], columns: Sequence[Tensor]) -> Tensor:
        def term(index: int, column: Tensor) -> Tensor:
            return column if index == ONE else applied(weights[index], self.coupled, column, column.ndim - 2)

        (index, column), *others = row
        total = term(index, columns[column])
        for index, column in others:
            if index == ONE or self.coupled:
                total = total + term(index, columns[column])
            else:
                total = torch.addcmul(total, weights[index], columns[column])
        return total


def summands(row: Row) -> list[tuple[int, int]]:
    """The pairs (weight, column) of a row, with the unweighted ones last."""
    return sorted(((index, column) for column, entry in enumerate(row) for index in entry), reverse=True)


def mirrored(pattern: Pattern) -> Pattern:
    """The adjoint of a step is a step with the table mirrored in its anti-diagonal."""
    last = len(pattern) - 1
    return tuple(tuple(pattern[last - j][last - i] for j in range(i + 1)) for i in range(last + 1))

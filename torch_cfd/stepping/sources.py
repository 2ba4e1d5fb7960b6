"""All that a step adds to L u and the polynomial term, sorted by what it depends on."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import Forced, Forcing, summed
from torch_cfd.parameters import Samples, Selection, per_sample, rows


class Varying(NamedTuple):
    """The parts that a block of steps evaluates: functions of time alone, and functions of the state."""

    timed: Sequence[Forcing]
    closures: Sequence[Forcing]


class Sources:
    """An equation's forcings, `constant_part` and `nonlinear` term, for states (sample, field, *modes).

    Args:
        equation: Whose they are.
        example: A state whose leading dimensions are the batch.

    Attributes:
        steady: The sum of the steady parts, (sample or 1, field, *modes), or None.
        timed: The parts that depend on time alone.
        closures: The parts that depend on the state.
        coarsest_eps: The relative rounding error of the least precise varying part seen so far.
    """

    def __init__(self, equation: Equation, example: Tensor) -> None:
        self.equation = equation
        self.example = example
        self.batch_shape = example.shape[: -equation.grid.ndim - 1]
        forcings = equation.forcings
        self.timed = [part for part in forcings if part.depends_on_time and not part.depends_on_state]
        self.closures = [part for part in forcings if part.depends_on_state] + equation.stepped_closures
        if equation.has_nonlinear:
            self.closures.append(_OwnTerm(equation))
        steady = [part for part in forcings if not (part.depends_on_time or part.depends_on_state)]
        constant = equation.constant_part()
        if constant is not None:
            steady.append(_Recorded({0.0: constant.to(torch.complex128)}))
        self.steady = self.at(0.0, steady) if steady else None
        self.coarsest_eps = 0.0

    def at(self, time: float, forcings: Sequence[Forcing]) -> Tensor:
        """The checked sum (sample or 1, field, *modes) at `time` of `forcings` that do not depend on the state."""
        source = self.total(forcings, time, self.example)
        if not source.is_cuda and not torch.view_as_real(source).sum().isfinite():
            raise InputError(f"the forcing holds NaN or infinite values at t = {time:.6g}")
        return per_sample(source, self.equation.grid.ndim + 1, self.batch_shape, "the forcing")

    def total(self, forcings: Sequence[Forcing], time: float, state: Tensor) -> Tensor:
        """The sum of `forcings` at `time`, like `state` (..., field, *modes)."""
        spectra = [part.spectrum(self.equation, time, state) for part in forcings]
        if state.dtype == torch.complex128 and any(spectrum.dtype == torch.complex64 for spectrum in spectra):
            self.coarsest_eps = torch.finfo(torch.float32).eps
        return summed(spectra, self.equation, state)

    def varying(self, samples: Samples) -> Varying:
        """The varying parts, with the closures' parameters narrowed to `samples`."""
        count = math.prod(self.batch_shape)
        if count == 1 or not self.closures:
            return Varying(self.timed, self.closures)
        chosen = range(count) if samples is None else samples
        return Varying(self.timed, [part.select(chosen, self.batch_shape) for part in self.closures])

    def table(self, timed: Sequence[Forcing], times: list[list[float]], samples: Samples) -> Tensor | None:
        """The steady and the `timed` parts at each step's stage `times`, as the `forcing` of `Tableau.march`."""
        steady = None if self.steady is None else rows(self.steady, samples)[:, None, None]
        if not timed:
            return steady
        in_order = [time for step in times for time in step]
        values = {time: rows(self.at(time, timed), samples) for time in dict.fromkeys(in_order)}
        table = torch.stack(torch.broadcast_tensors(*(values[time] for time in in_order)), 1)
        table = table.unflatten(1, (len(times), -1))
        return table if steady is None else table + steady

    def replayable(self, varying: Varying, times: list[list[float]]) -> tuple[Varying, Varying] | None:
        """The parts for a block's forward pass, and equal ones that a backward pass can evaluate whenever it comes.

        A function of time may read anything, so its values are kept. A closure is copied, and if it cannot be, the
        result is None.
        """
        closures = [part.snapshot() for part in varying.closures]
        if None in closures:
            return None
        timed = [part.snapshot() or self._recorded(part, times) for part in varying.timed]
        return Varying(timed, varying.closures), Varying(timed, closures)  # type: ignore[arg-type]

    def _recorded(self, forcing: Forcing, times: list[list[float]]) -> Forcing:
        distinct = dict.fromkeys(time for step in times for time in step)
        return _Recorded({time: forcing.spectrum(self.equation, time, self.example) for time in distinct})


@dataclass(eq=False)
class _Recorded(Forcing):
    """A function of time at the times that were asked for."""

    spectra: dict[float, Tensor]

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        return self.spectra[time]


@dataclass(eq=False)
class _OwnTerm(Forcing):
    """An equation's `nonlinear` method."""

    owner: Equation
    depends_on_state = True

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        term = self.owner.nonlinear(state)
        if term.shape != state.shape or not term.is_complex():
            raise InputError(
                f"`nonlinear` must return spectra like its input {tuple(state.shape)}; got {term.dtype} of shape "
                f"{tuple(term.shape)}. `grid.pointwise` applies a function in physical space."
            )
        return term

    def snapshot(self) -> Forcing:
        return _OwnTerm(copy.copy(self.owner))

    def select(self, sample: Selection, batch_shape: Sequence[int]) -> Forcing:
        return _OwnTerm(self.owner.with_forcing(None).select(sample, batch_shape))

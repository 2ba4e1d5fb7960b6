"""All that a step adds to L u and the polynomial term, sorted by what it depends on."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from torch_cfd.derivatives import is_transformed
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import Forced, Forcing, summed
from torch_cfd.forcings.closure import Closure
from torch_cfd.forcings.forms import Blend, Feedback
from torch_cfd.forcings.stirring import RandomRing
from torch_cfd.parameters import Samples, Selection, per_sample, rows
from torch_cfd.stepping.drive import Drive
from torch_cfd.stepping.patterns import Patterns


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
        patterns: Serves the timed parts, if they are one `RandomRing` through which no derivative passes.
        feedback: A part that depends on the state and that the backends can apply, or None.
        closures: The other parts that depend on the state.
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
        self.steady = self._steady_sum()
        self.feedback = self._taken_feedback()
        self.patterns = self._ring_patterns()
        self.coarsest_eps = 0.0
        self._whole_drive = Drive(None if self.steady is None else self.steady[:, None, None], feedback=self.feedback)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """Those of the steady parts and the feedback, through which derivatives may pass."""
        return self._whole_drive.tensors

    def at(self, times: np.ndarray, timed: Sequence[Forcing]) -> Tensor:
        """The checked sum (sample or 1, time, field, *modes) of the `timed` parts at `times` (time,)."""
        return self._blend(timed, times, None).values(self.equation.grid.ndim)

    def total(self, forcings: Sequence[Forcing], time: float, state: Tensor) -> Tensor:
        """The sum of `forcings` at `time`, like `state` (..., field, *modes)."""
        spectra = [part.spectrum(self.equation, time, state) for part in forcings]
        self._note_precision(spectra, state)
        return summed(spectra, self.equation, state)

    def on_fields(self, closures: Sequence[Forcing], like: Tensor) -> Callable[[Tensor], Tensor] | None:
        """The `closures` as a function of the fields of states `like` this one, if they are just that. Else None."""
        closure, *others = closures
        is_free = type(self.equation).constrained is Equation.constrained
        if others or type(closure) is not Closure or closure.degree != 1 or not is_free:
            return None
        real = like.dtype.to_real()
        if closure.as_given(like.new_empty(0, dtype=real)).dtype != real:
            return None

        def source(fields: Tensor) -> Tensor:
            value = closure.value_of(fields)
            if value.dtype == real and value.is_cpu and type(value) is Tensor:
                return value
            self.equation.grid.require_field(value)
            self._note_precision([value], like)
            return fields.new_empty(fields.shape).copy_(value)

        return source

    def varying(self, samples: Samples) -> Varying:
        """The varying parts, with the closures' parameters narrowed to `samples`."""
        count = math.prod(self.batch_shape)
        if count == 1 or not self.closures:
            return Varying(self.timed, self.closures)
        chosen = range(count) if samples is None else samples
        return Varying(self.timed, [part.select(chosen, self.batch_shape) for part in self.closures])

    def drive(self, timed: Sequence[Forcing], times: np.ndarray, samples: Samples) -> Drive:
        """All but the closures, for `samples`. The `timed` parts are taken at the `times` (step, stage)."""
        steady = self.steady_drive(samples)
        if not timed:
            return steady
        if self.patterns is not None and timed is self.timed and not is_transformed():
            return replace(steady, blend=self.patterns.blend(times, samples))
        distinct, places = np.unique(times, return_inverse=True)
        spectra, first, shares = self._blend(timed, distinct, samples)
        places = places.reshape(times.shape)
        return replace(steady, blend=Blend(spectra, first[places], shares[places]))

    def steady_drive(self, samples: Samples) -> Drive:
        """The steady parts and the feedback, for `samples`."""
        whole = self._whole_drive
        if samples is None or all(tensor is None or len(tensor) == 1 for tensor in whole.tensors):
            return whole
        feedback = self.feedback and self.feedback._replace(rates=rows(self.feedback.rates, samples))
        return Drive(None if whole.table is None else rows(whole.table, samples), feedback=feedback)

    def replayable(self, varying: Varying, times: np.ndarray) -> tuple[Varying, Varying] | None:
        """The parts for a block's forward pass, and equal ones that a backward pass can evaluate whenever it comes.

        A function of time may read anything, so its values are kept. A closure is copied, and if it cannot be, the
        result is None.
        """
        closures = [part.snapshot() for part in varying.closures]
        if None in closures:
            return None
        timed = [part.snapshot() or self._recorded(part, times) for part in varying.timed]
        return Varying(timed, varying.closures), Varying(timed, closures)  # type: ignore[arg-type]

    def _recorded(self, forcing: Forcing, times: np.ndarray) -> Forcing:
        distinct = np.unique(times)
        return _Recorded(distinct, forcing.blend(self.equation, distinct, self.example))

    def _blend(self, timed: Sequence[Forcing], times: np.ndarray, samples: Samples) -> Blend:
        """The checked sum of the `timed` parts at `times` (time,), with spectra (row or 1, item, field, *modes)."""
        ndim = self.equation.grid.ndim
        blends = [self._part_blend(part, times, samples) for part in timed]
        if len(blends) > 1:
            blends = [Blend.of_each(blend.values(ndim), ndim) for blend in blends]
        spectra = [blend.spectra for blend in blends]
        self._note_precision(spectra, self.example)
        return blends[0]._replace(spectra=summed(spectra, self.equation, self.example))

    def _part_blend(self, part: Forcing, times: np.ndarray, samples: Samples) -> Blend:
        ndim = self.equation.grid.ndim
        blend = part.blend(self.equation, times, self.example)
        spectra = per_sample(blend.spectra, ndim + 2, self.batch_shape, "the forcing")
        blend = blend._replace(spectra=rows(spectra, samples))
        if not _is_finite(blend.spectra):
            _refuse(
                next((time for time, at in zip(times, blend.values(ndim).unbind(1)) if not _is_finite(at)), times[0])
            )
        return blend

    def _ring_patterns(self) -> Patterns | None:
        ring = self.timed[0] if len(self.timed) == 1 else None
        if type(ring) is not RandomRing or any(isinstance(value, Tensor) for value in ring.parameters.values()):
            return None
        streams = len(ring.streams)
        if streams > 1 and self.batch_shape != (streams,):
            return None
        equation = self.equation
        example = self.example

        def draw(slots: np.ndarray, samples: Samples) -> Tensor:
            own = ring if samples is None else ring.select(samples, [streams])
            spectra = own.patterns(equation, slots)  # type: ignore[attr-defined]
            if not _is_finite(spectra):
                _refuse(slots[0] * ring.correlation_time)
            return summed([spectra], equation, example)

        return Patterns(ring, draw, streams * equation.fields * math.prod(equation.grid.spectral_shape))

    def _steady_sum(self) -> Tensor | None:
        equation = self.equation
        parts = [part for part in equation.forcings if not (part.depends_on_time or part.depends_on_state)]
        spectra = [part.spectrum(equation, 0.0, self.example) for part in parts]
        constant = equation.constant_part()
        if constant is not None:
            spectra.append(constant)
        if not spectra:
            return None
        source = summed(spectra, equation, self.example)
        if not _is_finite(source):
            _refuse(0.0)
        return per_sample(source, equation.grid.ndim + 1, self.batch_shape, "the forcing")

    def _taken_feedback(self) -> Feedback | None:
        """The first closure that is a `Feedback`, which then leaves the `closures`."""
        for index, part in enumerate(self.closures):
            feedback = part.feedback(self.equation)
            if feedback is not None:
                del self.closures[index]
                rates = per_sample(feedback.rates, 0, self.batch_shape, "the injection rate")
                return feedback._replace(rates=rates).like(self.example)
        return None

    def _note_precision(self, spectra: Sequence[Tensor], state: Tensor) -> None:
        if state.dtype == torch.complex128 and any(spectrum.dtype.to_real() == torch.float32 for spectrum in spectra):
            self.coarsest_eps = torch.finfo(torch.float32).eps


def _is_finite(spectra: Tensor) -> bool:
    return math.isfinite(torch.view_as_real(spectra.detach()).sum().item())


def _refuse(time: float) -> NoReturn:
    raise InputError(f"the forcing holds NaN or infinite values at t = {time:.6g}")


@dataclass(eq=False)
class _Recorded(Forcing):
    """A function of time at the increasing `times` that were asked for."""

    times: np.ndarray
    values: Blend

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        return self.blend(equation, np.array([time]), state).only_value(equation.grid.ndim)

    def blend(self, equation: Forced, times: np.ndarray, state: Tensor) -> Blend:
        places = np.searchsorted(self.times, times)
        return Blend(self.values.spectra, self.values.first[places], self.values.shares[places])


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

"""What a forcing is. A bare tensor or function of time is a source, which adds to ∂t of the equation's fields."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.forcings.forms import Blend, Feedback
from torch_cfd.forcings.functions import at_times
from torch_cfd.grid import Grid, as_tensor
from torch_cfd.operators import vector_spectrum
from torch_cfd.parameters import Parameter, Parametrised, Selection, selected


class Forced(Protocol):
    """What a forcing may ask of the equation that it drives. `Equation` documents each."""

    @property
    def grid(self) -> Grid: ...
    @property
    def fields(self) -> int: ...
    @property
    def flow_fields(self) -> int: ...
    @property
    def channels(self) -> dict[str, slice]: ...
    @property
    def momentum(self) -> Any: ...
    def to_state(self, field: Tensor, name: str = ...) -> Tensor: ...
    def to_field(self, state: Tensor) -> Tensor: ...
    def constrained(self, state: Tensor) -> Tensor: ...
    def part(self, state: Tensor, name: str) -> Tensor: ...
    def placed(self, spectrum: Tensor, name: str) -> Tensor: ...
    def source_of_force(self, force: Tensor) -> Tensor: ...
    def coefficient(self, value: Parameter, name: str, signed: bool = ...) -> Tensor: ...


class Forcing(Parametrised, ABC):
    """A contribution to ∂t of a state. Those that depend on neither time nor state run fastest.

    Attributes:
        depends_on_time: Whether `spectrum` uses the time.
        depends_on_state: Whether it uses the state.
        smooth: Whether it never switches or pulses in time, so that chosen steps need not search for that.
    """

    depends_on_time = False
    depends_on_state = False
    smooth = False

    @abstractmethod
    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        """What the forcing adds to ∂t of the first fields.

        Args:
            equation: The equation that it drives.
            time: Use it only if `depends_on_time`.
            state: (..., field, *modes). Use it only if `depends_on_state`.

        Returns:
            (..., field, *modes), with batch dimensions only if it differs by sample.
        """

    def __init_subclass__(cls) -> None:
        """A class with a `spectrum` of its own must not inherit the shortcuts to another's."""
        super().__init_subclass__()
        for name in ("blend", "feedback"):
            if "spectrum" in vars(cls) and name not in vars(cls):
                setattr(cls, name, getattr(Forcing, name))

    def blend(self, equation: Forced, times: np.ndarray, state: Tensor) -> Blend:
        """`spectrum` at all the `times` (time,), for a forcing that does not depend on the state."""
        spectra = [self.spectrum(equation, time, state).clone() for time in times.tolist()]
        return _each(spectra, equation.grid.ndim)

    @property
    def knot_spacing(self) -> float | None:
        """For a forcing that is pieced together at the multiples of some time, that time."""
        return None

    def feedback(self, equation: Forced) -> Feedback | None:
        """The forcing of `equation` as a `Feedback`, if it is one."""
        return None

    @property
    def is_closure(self) -> bool:
        """Whether budgets count it as a closure, and not as injection."""
        return self.depends_on_state

    def snapshot(self) -> "Forcing | None":
        """A copy that later changes cannot reach, for a backward pass to evaluate again. None if there is none."""
        return None

    def select(self, sample: Selection, batch_shape: Sequence[int]) -> "Forcing":
        """The forcing of `sample` in a batch of `batch_shape`, as in `Equation.select`."""
        return self if self.depends_on_state else Selected(self, sample, tuple(batch_shape))

    def resampled(self, origin: Forced) -> "Forcing":
        """The forcing of the equation `origin`, for the same equation on another grid."""
        return Resampled(self, origin)

    def report(self, equation: Forced, fields: Tensor) -> dict[str, Tensor]:
        """Numbers (...) of its own by name, such as a drag, for `fields` (..., *field_shape) of `equation`."""
        return {}


class NamedForcing(Forcing):
    """A forcing that is a fixed, smooth function of its parameters."""

    smooth = True

    @property
    def is_closure(self) -> bool:
        return False

    def snapshot(self) -> Forcing | None:
        return frozen_copy(self, self.parameters.values())

    def select(self, sample: Selection, batch_shape: Sequence[int]) -> Forcing:
        values = self._selected_parameters(sample, batch_shape)
        return self._rebuilt(**values) if values else self


ForcingLike: TypeAlias = "Forcing | Tensor | np.ndarray | Callable[[Tensor], Tensor] | Sequence[ForcingLike] | None"


class Source(Forcing):
    """A source, shaped like the fields.

    Args:
        value: An array (..., *field_shape), a function of time that returns one, or an `nn.Module` of the fields.
            Time arrives as a float64 scalar tensor, so both `math` and `torch` functions take it.
    """

    def __init__(self, value: Tensor | np.ndarray | Callable[[Tensor], Tensor]) -> None:
        if not isinstance(value, Tensor | np.ndarray) and not callable(value):
            raise InputError(f"a forcing must be a named forcing, a tensor or a function; got {type(value).__name__}")
        self.value = as_tensor(value)
        self.depends_on_state = isinstance(value, torch.nn.Module)
        self.depends_on_time = callable(value) and not self.depends_on_state

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        return self._transformed(equation, self._field(equation, time, state))

    def blend(self, equation: Forced, times: np.ndarray, state: Tensor) -> Blend:
        ndim = equation.grid.ndim
        fields = at_times(self.value, times.tolist())
        if len({(field.shape, field.dtype, field.device) for field in fields}) > 1:
            return _each([self._transformed(equation, field) for field in fields], ndim)
        self._transformed(equation, fields[0])  # refuses a wrong shape, which the time axis could hide
        return Blend.of_each(self._transformed(equation, torch.stack(fields)).movedim(0, -ndim - 2), ndim)

    def snapshot(self) -> Forcing | None:
        return frozen_copy(self, [self.value]) if self.depends_on_state else None

    def _transformed(self, equation: Forced, field: Tensor) -> Tensor:
        return equation.to_state(field, "the forcing")

    def _field(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        if self.depends_on_state:
            fields = equation.to_field(flat_batch(equation, state))
            value = self.value(in_precision_of(self.value, fields))
            shared = value.ndim < fields.ndim or len(value) != len(fields)
            return value if shared else value.reshape((*state.shape[: -equation.grid.ndim - 1], *value.shape[1:]))
        return at_times(self.value, [time])[0] if self.depends_on_time else self.value


class Force(Source):
    """A body force on the momentum.

    Args:
        value: (..., axis, *grid.shape), in any of the forms that `Source` takes.
    """

    def _transformed(self, equation: Forced, field: Tensor) -> Tensor:
        force = vector_spectrum(equation.grid, field, "the force", repeatable=True)
        source = equation.source_of_force(force)
        return equation.constrained(summed([source], equation, source))


@dataclass(eq=False)
class Wrapper(Forcing):
    """A change to another `forcing`, whose traits it keeps."""

    forcing: Forcing

    def __post_init__(self) -> None:
        self.depends_on_time = self.forcing.depends_on_time
        self.depends_on_state = self.forcing.depends_on_state
        self.smooth = self.forcing.smooth

    @property
    def is_closure(self) -> bool:
        return self.forcing.is_closure

    @property
    def knot_spacing(self) -> float | None:
        return self.forcing.knot_spacing

    def snapshot(self) -> Forcing | None:
        inner = self.forcing.snapshot()
        return None if inner is None else self._rebuilt(forcing=inner)

    def select(self, sample: Selection, batch_shape: Sequence[int]) -> Forcing:
        return self._rebuilt(forcing=self.forcing.select(sample, batch_shape))


@dataclass(eq=False)
class Resampled(Wrapper):
    """A `forcing` of the equation `origin`, for the same equation on another grid."""

    origin: Forced

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        state = self.origin.grid.retain(state) if self.depends_on_state else state
        return equation.grid.retain(self.forcing.spectrum(self.origin, time, state))

    def blend(self, equation: Forced, times: np.ndarray, state: Tensor) -> Blend:
        blend = self.forcing.blend(self.origin, times, state)
        return blend._replace(spectra=equation.grid.retain(blend.spectra))


@dataclass(eq=False)
class Scaled(Wrapper):
    """A `forcing` times a `factor`, which is a number or a scalar tensor."""

    factor: Parameter

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        return self.factor * self.forcing.spectrum(equation, time, state)


@dataclass(eq=False)
class Selected(Wrapper):
    """The part of a `forcing` that belongs to `sample` in a batch of `batch_shape`."""

    sample: Selection
    batch_shape: tuple[int, ...]

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        whole = self.forcing.spectrum(equation, time, state)
        return selected(whole, equation.grid.ndim + 1, self.sample, self.batch_shape, "the forcing")

    def select(self, sample: Selection, batch_shape: Sequence[int]) -> Forcing:
        return Forcing.select(self, sample, batch_shape)


def as_forcings(forcing: ForcingLike) -> list[Forcing]:
    """The parts of a `forcing` that is None, a `Forcing`, anything that `Source` takes, or a list of these."""
    if forcing is None:
        return []
    if isinstance(forcing, list | tuple):
        return [part for item in forcing for part in as_forcings(item)]
    return [forcing if isinstance(forcing, Forcing) else Source(forcing)]  # type: ignore[arg-type]


def total_source(forcings: Sequence[Forcing], equation: Forced, time: float, state: Tensor) -> Tensor:
    """The sum of `forcings` at `time` over all fields of `equation`, in the type and on the device of `state`."""
    return summed([forcing.spectrum(equation, time, state) for forcing in forcings], equation, state)


def summed(spectra: Sequence[Tensor], equation: Forced, like: Tensor) -> Tensor:
    """The sum of `spectra` of the first fields of `equation`, over all its fields, in the type of `like`."""
    ndim = equation.grid.ndim
    fields = equation.fields
    parts = []
    for spectrum in spectra:
        part = spectrum.to(like)
        missing = fields - part.shape[-ndim - 1]
        parts.append(torch.nn.functional.pad(part, (0, 0) * ndim + (0, missing)) if missing else part)
    return sum(parts[1:], parts[0]) if parts else torch.zeros_like(like)


def _each(spectra: Sequence[Tensor], ndim: int) -> Blend:
    """The blend of one spectrum for each time."""
    return Blend.of_each(torch.stack(torch.broadcast_tensors(*spectra), -ndim - 2), ndim)


def flat_batch(equation: Forced, state: Tensor) -> Tensor:
    """`state` (..., field, *modes) of `equation` with exactly one batch dimension, which a closure expects."""
    own = equation.grid.ndim + 1
    return state if state.ndim == own + 1 else state.reshape(-1, *state.shape[-own:])


def in_precision_of(function: Any, field: Tensor) -> Tensor:
    """`field` in the floating-point type of the weights of `function`, if that is a module with any."""
    if not isinstance(function, torch.nn.Module):
        return field
    modules = list(function.modules())  # `parameters` and `buffers` take several times as long, at every stage
    weights: list[Tensor] = [weight for part in modules for weight in part._parameters.values() if weight is not None]
    weights = weights or [weight for part in modules for weight in part._buffers.values() if weight is not None]
    types = {weight.dtype.to_real() for weight in weights if weight.is_floating_point() or weight.is_complex()}
    arrays = any(weight.numel() > 1 for weight in weights)  # single numbers mix with any precision
    return field.to(types.pop()) if len(types) == 1 and arrays else field


def frozen_copy(owner: Any, values: Any) -> Any:
    """A deep copy of `owner` that shares what is being trained in `values`, or None if it cannot be copied."""
    shared: dict[int, Any] = {}
    for value in values:
        tensors = value.parameters() if isinstance(value, torch.nn.Module) else [value]
        shared |= {id(tensor): tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.requires_grad}
    try:
        return copy.deepcopy(owner, shared)
    except (RuntimeError, TypeError):  # it holds part of a graph, or something like a lock
        return None

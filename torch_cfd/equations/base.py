"""`Equation`: one class states a whole equation, and everything else follows from it."""

import copy
import math
import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from torch_cfd.derivatives import under_torch_func
from torch_cfd.devices import on_host
from torch_cfd.equations.fields import Fields
from torch_cfd.equations.linear import Linear, LinearTerm
from torch_cfd.equations.symmetries import Symmetry
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.equations.variables import Variable
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import Forcing, ForcingLike, Source, as_forcings, total_source
from torch_cfd.grid import Grid
from torch_cfd.parameters import Parameter, Parametrised, Selection, broadcasts_to, frozen

__all__ = ["Equation", "Parameter"]


class Equation(Fields, Parametrised):
    """∂t u = L u + N(u) + f on a periodic grid.

    A subclass is a dataclass of `grid`, its parameters and, if wanted, `forcing`. It names its fields in `unknowns`,
    and defines whichever it has of `linear`, `polynomial`, `nonlinear`, `quantities` and `symmetries`.

    Attributes:
        grid: The box and its resolution. `on` changes it.
        forcing: f, in any form that `as_forcings` takes.
        closure: A model of the scales that the grid lacks. Only a subclass of `closures.Closed` has one.
        quadratic: A term set by the constructor, in place of a `polynomial` method.
        dimensions: The numbers of axes that the equation is defined for.
    """

    grid: Grid
    forcing: ForcingLike = None
    closure: Any = None
    quadratic: PolynomialTerm | None = None
    dimensions: ClassVar[tuple[int, ...]] = (1, 2, 3)
    _not_parameters = ("grid", "forcing")
    _last_term: tuple[Any, PolynomialTerm | None] | None = None  # with the parameters that it was built from

    def __init_subclass__(cls) -> None:
        """A subclass may compute symbols as it checks its parameters."""
        super().__init_subclass__()
        if "__post_init__" in vars(cls):
            cls.__post_init__ = on_host(cls.__post_init__)  # type: ignore[attr-defined]

    def linear(self) -> Linear:
        """L: a symbol that broadcasts to a state, a list with each field's symbol, or a `Coupled` matrix."""
        return 0.0

    def dissipative_part(self) -> Linear:
        """The part of L that budgets count as dissipation, by default all. The rest counts as injection."""
        return self.linear()

    def constant_part(self) -> Tensor | None:
        """A constant term of the equation itself, which stays when the forcing changes.

        Returns:
            Its spectrum for the first fields, (*batch, field, *modes), or None.
        """
        return None

    def polynomial(self) -> PolynomialTerm | None:
        """The part of N that is a polynomial of the fields and their derivatives. It runs in the CPU kernel."""
        return None

    def nonlinear(self, state: Tensor) -> Tensor:
        """Any other part of N, as torch operations. `grid.pointwise` applies a function in physical space.

        Args:
            state: Spectra (..., field, *modes).

        Returns:
            Spectra of the same shape.
        """
        return torch.zeros_like(state)

    @property
    def has_nonlinear(self) -> bool:
        """Whether the class defines `nonlinear`."""
        method = type(self).nonlinear
        return callable(method) and method is not Equation.nonlinear

    @property
    def homogeneous(self) -> bool:
        """Whether shifts are symmetries of the unforced equation. A class with `nonlinear` sets it if they are."""
        return not self.has_nonlinear

    @property
    def unknowns(self) -> Sequence[Variable]:
        """The variables in the order of the field axis. A subclass sets it, as a class attribute or a property.

        Left alone, it is one variable "u" with as many components as the terms have fields. A single field in one
        dimension is then a velocity, and anything else is scalar.
        """
        fields = self._fields_of_terms
        kind = "velocity" if fields == self.grid.ndim == 1 else "scalar"
        return (Variable("u", kind, components=0 if fields == 1 else fields),)  # type: ignore[arg-type]

    def advecting_velocity(self, state: Tensor) -> Tensor | None:
        declared = type(self).unknowns is not Equation.unknowns
        return super().advecting_velocity(state) if declared else None

    def coefficient(self, value: Parameter, name: str, signed: bool = False) -> Tensor:
        """A checked parameter in float64 on the CPU, shaped to broadcast against a state.

        Args:
            value: A number, or a tensor (*batch) with a value for each sample.
            name: What to call it in an error.
            signed: Whether it may be negative.

        Returns:
            (*batch, 1, *[1] * grid.ndim).
        """
        tensor = torch.as_tensor(value, dtype=torch.float64).cpu()
        if not all(math.isfinite(number) and (signed or number >= 0) for number in tensor.flatten().tolist()):
            raise InputError(f"{name} must be finite{'' if signed else ' and not negative'}; got {tensor.tolist()}")
        return tensor.reshape((*tensor.shape, *[1] * (self.grid.ndim + 1)))

    def each_coefficient(
        self, values: Sequence[Parameter], name: str, count: int | None = None, signed: bool = False
    ) -> list[Tensor]:
        """`coefficient` of each of several `values`, which must number `count` if that is given."""
        is_listed = isinstance(values, Sequence) or getattr(values, "ndim", 0) > 0
        if not is_listed or count not in (None, len(values)):
            raise InputError(f"{name} must be a list of {count or 'some'} values; got {values}")
        return [self.coefficient(value, name, signed) for value in values]

    @property
    def forcings(self) -> list[Forcing]:
        """The parts of `forcing`."""
        return as_forcings(self.forcing)

    @property
    def closures(self) -> list[Forcing]:
        """Every closure, whether it was given as `closure` or in `forcing`."""
        return [part for part in self.forcings if part.is_closure]

    @property
    def stepped_closures(self) -> list[Forcing]:
        """The parts of `closure` that neither `linear_term` nor `polynomial_term` holds."""
        return []

    @property
    def has_own_closure(self) -> bool:
        """Whether `closure` holds a user's code, whose symmetries are unknown."""
        return False

    def symmetry_group(self) -> list[Symmetry]:
        group = super().symmetry_group()
        return group[:1] if self.has_own_closure else group

    def unclosed(self) -> Self:
        """The same equation without its `closure`."""
        return self

    def source(self, time: float, state: Tensor) -> Tensor:
        """The whole forcing's part of ∂t `state` (..., field, *modes) at `time`."""
        return total_source(self.forcings, self, time, state)

    def with_forcing(self, forcing: ForcingLike) -> Self:
        """A copy with another `forcing`."""
        result = copy.copy(self)
        vars(result)["forcing"] = forcing  # also in a frozen dataclass
        return result

    def on(self, grid: Grid) -> Self:
        """The same equation and forcing on `grid`, which is the same box at another resolution."""
        return self._rebuilt(grid=grid).with_forcing([part.resampled(self) for part in self.forcings])

    def select(self, sample: Selection, batch_shape: Sequence[int]) -> Self:
        """The equation of one sample, where parameters or forcings differ by sample. Otherwise it is this one.

        Args:
            sample: An index into the flattened batch, or a list of them for a smaller batch.
            batch_shape: The shape of the whole batch.
        """
        values = self._selected_parameters(sample, batch_shape)
        parts = self.forcings
        forcings = [part if self._is_one_array(part) else part.select(sample, batch_shape) for part in parts]
        if not values and all(map(operator.is_, forcings, parts)):
            return self
        equation = self._rebuilt(**values) if values else self
        return equation.with_forcing(forcings or None)

    @on_host
    def linear_term(self) -> LinearTerm:
        """What `linear` returns, checked and in one form."""
        self._check_unknowns()
        term = LinearTerm.of(self.grid, self.linear())
        fields = self.fields
        *batch_shape, entries = term.symbols.shape[: -self.grid.ndim]
        if entries not in ((fields**2,) if term.coupled else (1, fields)):
            raise InputError(
                f"`linear` has {entries} symbols for {fields} fields. Declare the fields in `unknowns`, and pass "
                "values that differ by sample through `coefficient`."
            )
        could_be_matrix = not term.coupled and entries > 1 and batch_shape[-1:] == [entries]
        if could_be_matrix and not broadcasts_to(batch_shape, self._batch_of_coefficients()):
            raise InputError(
                f"`linear` returned {entries} × {entries} values for each mode. Return a matrix that couples the "
                "fields as `Coupled(matrix)`, and pass values that differ by sample through `coefficient`."
            )
        return term

    def polynomial_term(self) -> PolynomialTerm:
        """The polynomial part of N for the parameters as they are now. It is zero if there is none."""
        term = self._stated_term()
        if term is None:
            return PolynomialTerm.zero(self.grid, self.fields)
        if term.wiring.fields != self.fields:
            raise InputError(f"the term has tendencies for {term.wiring.fields} fields, but there are {self.fields}")
        if term.grid != self.grid:
            raise InputError(f"the term was built for {term.grid}, but the equation has {self.grid}")
        return term

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "grid":
            self._require_new_grid(value)
        super().__setattr__(name, value)
        if name == "quadratic":
            self._last_term = (self._term_inputs(), value)

    def _is_one_array(self, part: Forcing) -> bool:
        """Whether a `part` of the forcing is an array without a batch."""
        return type(part) is Source and isinstance(part.value, Tensor) and part.value.ndim <= len(self.field_shape)

    def _require_new_grid(self, grid: Grid) -> None:
        name = type(self).__name__
        if vars(self).get("grid", grid) != grid:
            raise InputError(f"the grid of an equation is fixed; use `flow.on(grid)`, or build another {name}")
        if not isinstance(grid, Grid):
            raise InputError(f"{name} needs a Grid; got {type(grid).__name__}")
        if grid.ndim not in self.dimensions:
            allowed = " or ".join(map(str, self.dimensions))
            raise InputError(f"{name} needs a grid of {allowed} dimensions; got {grid.shape}")

    def _term_inputs(self) -> Any:
        """A record of all that the polynomial term depends on. While it stays equal, the term is reused."""
        attributes = [value for name, value in vars(self).items() if name not in _NOT_TERM_INPUTS]
        return frozen(attributes if self.quadratic is None else list(self.parameters.values()))

    @on_host
    def _stated_term(self) -> PolynomialTerm | None:
        inputs = self._term_inputs()
        last = self._last_term
        if last is not None and last[0] == inputs:
            return last[1]
        if self.quadratic is None:
            term = self.polynomial()
        elif self.rebuildable:  # the constructor's term is out of date, or its graph is spent
            term = self._rebuilt().quadratic or self.quadratic
        else:
            term = self.quadratic
        if inputs == self._term_inputs() and not under_torch_func():  # a transform's tensors die with it
            vars(self)["_last_term"] = (inputs, term)
        return term

    def _rebuilt(self, **changes: Any) -> Self:
        result = super()._rebuilt(**changes)
        vars(result)["forcing"] = self.forcing
        return result

    @cached_property
    def _fields_of_terms(self) -> int:
        term = self.quadratic or self.polynomial()
        if term is not None:
            return term.wiring.fields
        symbols, coupled = LinearTerm.of(self.grid, self.linear())
        entries = symbols.shape[-self.grid.ndim - 1]
        return math.isqrt(entries) if coupled else entries

    def _batch_of_coefficients(self) -> torch.Size:
        """The batch shape of the values that `linear` passes through `coefficient`."""
        shapes = []

        def recording(*arguments: Any, **keywords: Any) -> Tensor:
            value = self.coefficient(*arguments, **keywords)
            shapes.append(value.shape[: -self.grid.ndim - 1])
            return value

        probe = copy.copy(self)
        vars(probe)["coefficient"] = recording
        probe.linear()
        return torch.broadcast_shapes((), *shapes)


_NOT_TERM_INPUTS = ("grid", "forcing", "_last_term", "_fields_of_terms")

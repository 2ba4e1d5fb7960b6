"""What follows from an equation's variables alone: the layout of its arrays, and how they transform."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from torch_cfd.devices import symbol_like
from torch_cfd.equations.symmetries import Symmetry, generated_group, unchanged
from torch_cfd.equations.variables import MOMENTUM_KINDS, VECTOR_KINDS, Quantity, Variable
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.operators import curl_spectrum, velocity_symbols


class Fields:
    """The half of `Equation` that does not depend on its terms.

    Users' arrays are (..., *grid.shape) for one field and (..., field, *grid.shape) for several.
    A state is their spectrum, always with a field axis: (..., field, *modes).
    """

    grid: Grid

    @property
    def unknowns(self) -> Sequence[Variable]:
        """The variables in the order of the field axis. A subclass sets it, as a class attribute or a property."""
        raise NotImplementedError

    @property
    def variables(self) -> dict[str, int]:
        """Each variable's number of components by name, with 0 for no component axis."""
        return {variable.name: variable.components for variable in self.unknowns}

    @property
    def kinds(self) -> dict[str, str]:
        """Each variable's kind by name."""
        return {variable.name: variable.kind for variable in self.unknowns}

    @property
    def channels(self) -> dict[str, slice]:
        """Each variable's part of the field axis by name."""
        parts = {}
        start = 0
        for variable in self.unknowns:
            parts[variable.name] = slice(start, start + variable.size)
            start += variable.size
        return parts

    @property
    def channel_names(self) -> list[str]:
        """A label for each field, such as "vorticity", "velocity x" or "scalars 2"."""
        names = []
        for variable in self.unknowns:
            labels = "xyz" if variable.kind in VECTOR_KINDS else range(1, variable.size + 1)
            own = [f"{variable.name} {label}" for label in labels][: variable.size]
            names += own if variable.components else [variable.name]
        return names

    @property
    def field_groups(self) -> list[slice]:
        """The parts of the field axis whose size is measured together: a whole vector, or else one field."""
        groups: list[slice] = []
        for variable, part in zip(self.unknowns, self.channels.values()):
            singles = [slice(index, index + 1) for index in range(part.start, part.stop)]
            groups += [part] if variable.kind in VECTOR_KINDS else singles
        return groups

    @property
    def fields(self) -> int:
        """The length of the field axis."""
        return sum(variable.size for variable in self.unknowns)

    @property
    def flow_fields(self) -> int:
        """How many of the fields are not passive."""
        return sum(variable.size for variable in self.unknowns if not variable.passive)

    @property
    def field_shape(self) -> tuple[int, ...]:
        """The trailing dimensions of users' arrays."""
        fields = self.fields
        return self.grid.shape if fields == 1 else (fields, *self.grid.shape)

    @property
    def momentum(self) -> Variable | None:
        """The first variable that is a velocity or a vorticity."""
        return next((variable for variable in self.unknowns if variable.kind in MOMENTUM_KINDS), None)

    @property
    def holds_vorticity(self) -> bool:
        """Whether the `momentum` is a 2-D vorticity."""
        momentum = self.momentum
        return momentum is not None and momentum.kind == "vorticity"

    def to_state(self, field: Tensor, name: str = "the field") -> Tensor:
        """The admissible state (..., field, *modes) of an array (..., *field_shape), called `name` in errors."""
        self.grid.require_field(field, name)
        shape = self.field_shape
        if field.shape[-len(shape) :] != shape:
            raise InputError(f"{name} has shape {tuple(field.shape)}, which must end in {shape}")
        spectrum = self.grid.to_spectral(field, repeatable=True)
        return self.constrained(spectrum.unsqueeze(-self.grid.ndim - 1) if shape == self.grid.shape else spectrum)

    def to_field(self, state: Tensor) -> Tensor:
        """The array (..., *field_shape) of a state (..., field, *modes)."""
        return self.grid.to_physical(state.squeeze(-self.grid.ndim - 1), repeatable=True)

    def constrained(self, state: Tensor) -> Tensor:
        """The admissible state nearest to `state` (..., field, *modes). It applies to initial fields and sources."""
        return state

    def part(self, state: Tensor, name: str) -> Tensor:
        """The fields (..., component, *modes) of the variable `name` in a state (..., field, *modes)."""
        channels = self.channels[name]
        return state.narrow(-self.grid.ndim - 1, channels.start, channels.stop - channels.start)

    def placed(self, spectrum: Tensor, name: str) -> Tensor:
        """The variable `name`'s spectrum (..., component, *modes), after zeros for the fields before it."""
        before = self.channels[name].start
        return torch.nn.functional.pad(spectrum, (0, 0) * self.grid.ndim + (before, 0)) if before else spectrum

    def advecting_velocity(self, state: Tensor) -> Tensor | None:
        """The velocity that limits the step: by default the `momentum`'s, and None if there is none.

        Args:
            state: (..., field, *modes).

        Returns:
            Its spectrum (..., axis, *modes). For several layers, list one velocity after another on that axis.
        """
        momentum = self.momentum
        if momentum is None:
            return None
        own = self.part(state, momentum.name)
        if momentum.kind == "velocity":
            return own
        return (symbol_like(velocity_symbols, self.grid, state) * own.unsqueeze(-3)).flatten(-4, -3)

    def source_of_force(self, force: Tensor) -> Tensor:
        """What a body force, a spectrum (..., axis, *modes), adds to ∂t of the first fields."""
        momentum = self.momentum
        if momentum is None:
            raise InputError(
                f"a body force needs a variable of kind velocity or vorticity, and {type(self).__name__} declares "
                "none in its `unknowns`; give a source instead"
            )
        source = curl_spectrum(self.grid, force).unsqueeze(-3) if momentum.kind == "vorticity" else force
        return self.placed(source, momentum.name)

    def quantities(self) -> dict[str, Quantity]:
        """What `diagnostics` reports, by name. By default, the `momentum`'s energy and enstrophy."""
        momentum = self.momentum
        if momentum is None:
            return {}
        indices = range(self.fields)[self.channels[momentum.name]]
        order = -1 if momentum.kind == "vorticity" else 0
        return {
            "energy": Quantity(lambda squared: dict.fromkeys(indices, squared**order)),
            "enstrophy": Quantity(lambda squared: dict.fromkeys(indices, squared ** (order + 1))),
        }

    @property
    def spectral_quantities(self) -> list[str]:
        """The names of the `quantities` that have a spectrum and a flux."""
        return [name for name, quantity in self.quantities().items() if quantity.weights is not None]

    def symmetries(self) -> Sequence[Symmetry]:
        """The symmetries of the unforced equation, from `mirror` and `swap`. Their products need no listing."""
        return []

    def mirror(self, axis: int, odd: Collection[str] = ()) -> Symmetry:
        """The reversal of `axis`. Variables transform by their kind, and those named in `odd` also change sign."""
        axes = list(unchanged(self.grid.ndim))
        axes[axis] = (axes[axis][0], -1)
        return Symmetry.of(tuple(axes), self.unknowns, odd)

    def swap(self, first: int, second: int, odd: Collection[str] = ()) -> Symmetry:
        """The exchange of the axes `first` and `second`, with `odd` as in `mirror`."""
        axes = list(unchanged(self.grid.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return Symmetry.of(tuple(axes), self.unknowns, odd)

    def symmetry_group(self) -> list[Symmetry]:
        """Every product of the `symmetries` that maps this grid onto itself, the identity first."""
        identity = Symmetry(unchanged(self.grid.ndim), unchanged(self.fields))
        sides = list(zip(self.grid.shape, self.grid.length))
        group = generated_group(identity, self.symmetries())
        return [member for member in group if [sides[source] for source, _ in member.axes] == sides]

    def _check_unknowns(self) -> None:
        name = type(self).__name__
        ndim = self.grid.ndim
        if len(self.variables) != len(self.unknowns):
            raise InputError(f"two variables of {name} share a name")
        for variable in self.unknowns:
            if variable.kind in VECTOR_KINDS and variable.size != ndim:
                raise InputError(f"the {variable.kind} {variable.name!r} of {name} needs components={ndim}")
            if variable.kind == "vorticity" and ndim != 2:
                raise InputError(f"{name} has a vorticity, which needs a 2-D grid; got {self.grid.shape}")

"""An equation as settings. It loads no torch."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_serializer,
    model_validator,
)

from torch_cfd._support.flags import flag_for, literal
from torch_cfd._support.plugins import is_reference
from torch_cfd.errors import InputError
from torch_cfd.runs.catalogue import CLASSIC_PARAMETERS, CLASSICS, EQUATIONS, FORCING_SETTINGS, FORCINGS
from torch_cfd.runs.values import Listed, Settings

ForcingName = Literal["none", "kolmogorov", "diagonal-wave", "random-ring", "constant-power"]


class Physics(Settings):
    """An equation as plain data. Making one imports nothing.

    The classic equations (see `catalogue`) have a setting for each parameter. Any other keeps all of them in
    `parameters`, where keywords such as `Physics(equation=..., feed=0.04)` also go. Its `viscosity` and `drag`
    only repeat those parameters, and are 0 if it has none.
    """

    equation: str = "navier-stokes-2d"
    """What to solve: a built-in name, or your own package.module:Class."""
    parameters: dict[str, Any] = Field(default_factory=dict)
    """The arguments of the equation's class that have no setting of their own."""
    dimensions: Annotated[int, Field(ge=1, le=3)] | None = None
    """The number of axes, for an equation that allows several."""
    form: Literal["vorticity", "velocity"] = "vorticity"
    """The variable of navier-stokes-2d."""
    length: Annotated[tuple[PositiveFloat, ...], Listed] = (2 * math.pi,)
    """The side of the periodic box: one number, or one per axis."""
    viscosity: NonNegativeFloat = 1e-3
    """Kinematic viscosity; for Kuramoto-Sivashinsky, the coefficient of the fourth derivative."""
    drag: NonNegativeFloat = 0.0
    """Linear drag."""
    hyperviscosity: NonNegativeFloat = 0.0
    """The coefficient of a higher power of the Laplacian."""
    hyperviscosity_order: PositiveInt = 2
    """That power."""
    beta: float = 0.0
    """The planetary vorticity gradient of a 2-D flow."""
    mean_flow: Annotated[tuple[float, ...], Listed] = ()
    """A uniform background velocity, one number per axis."""
    diffusivities: Annotated[tuple[NonNegativeFloat, ...], Listed] = ()
    """One number for each passive scalar."""
    reaction_rates: Annotated[tuple[NonNegativeFloat, ...], Listed] = ()
    """One number for each scalar s, which gains the source rate * s * (1 - |s|)."""
    forcing: ForcingName = "none"
    """The kind of forcing."""
    forcing_wavenumber: PositiveFloat = 4.0
    """Periods across the box (kolmogorov, diagonal-wave), the ring's |k| (random-ring), or the |k| below which
    modes are forced (constant-power).
    """
    forcing_amplitude: float = 1.0
    """For kolmogorov and diagonal-wave."""
    injection_rate: NonNegativeFloat = 0.1
    """Energy per unit time, for random-ring and constant-power."""
    correlation_time: PositiveFloat = 0.05
    """For random-ring."""
    dealias: Literal["3/2", "2/3"] = "3/2"
    """Pad products and keep every mode, or keep two thirds of the modes."""
    seed: NonNegativeInt = 0
    """With a sample's index, it fixes the initial field and any random forcing."""

    @property
    def is_classic(self) -> bool:
        """Whether each parameter of the equation has a setting of its own."""
        return self.equation in CLASSICS

    @property
    def ndim(self) -> int:
        """The number of axes."""
        if self.is_classic:
            return CLASSICS[self.equation].ndim
        if self.dimensions is None:
            raise InputError(f"give the number of axes of {self.equation} with --dimensions")
        return self.dimensions

    @property
    def arguments(self) -> dict[str, Any]:
        """What the equation's class takes besides the grid and the named forcing, as data."""
        own = CLASSICS[self.equation].parameters if self.is_classic else ()
        return {name: getattr(self, name) for name in own} | self.parameters

    @property
    def fields(self) -> dict[str, int]:
        """The stored variables and their numbers of components, 0 for no such axis. It may need the class."""
        if not self.is_classic:
            from torch_cfd.runs.flows import variables_of

            return variables_of(self)
        if self.ndim == 1:
            return {"u": 0}
        fields = {"vorticity": 0} if self.ndim == 2 and self.form == "vorticity" else {"velocity": self.ndim}
        if self.diffusivities:
            fields["scalars"] = len(self.diffusivities)
        return fields

    def but(self, **changes: Any) -> Self:
        """A checked copy with other values. `parameters` add to the present ones, unless the equation changes."""
        values = dict(self)
        equation = changes.get("equation", self.equation)
        if equation != self.equation and not (self.is_classic and equation in CLASSICS):
            for name in (*CLASSIC_PARAMETERS, "parameters", "dimensions", "form"):
                values.pop(name, None)
        parameters = values.get("parameters", {}) | changes.get("parameters", {})
        return self.model_validate(values | changes | {"parameters": parameters})

    @classmethod
    def part_of(cls, values: Any) -> Self:
        """These settings, picked from `values`: a mapping, a file's attributes, or wider settings."""
        values = dict(values)
        if isinstance(values.get("parameters"), str):
            values["parameters"] = json.loads(values["parameters"])
            if values.get("equation") not in CLASSICS:
                values = {name: value for name, value in values.items() if name not in CLASSIC_PARAMETERS}
        return super().part_of(values)

    def attributes(self) -> dict[str, Any]:
        """The settings as a file's attributes, from which `part_of` restores them."""
        values = {name: value for name, value in self if value is not None and value != ()}
        if "parameters" in values:
            values["parameters"] = json.dumps(self.parameters)
        return values | {"viscosity": self.viscosity, "drag": self.drag}

    def refuse_unused(self, names: Iterable[str]) -> None:
        """Raise if one of the settings `names`, which a user gave, is foreign to the equation or the forcing."""
        foreign = self._foreign()
        for name in names:
            if name in foreign:
                raise InputError(f"{foreign[name]} has no {name}, so {flag_for(name)} would do nothing")

    def normalised(self) -> Self:
        """The same job, in the one way that all its spellings share: no idle values, and (1,) for (1, 1)."""
        values = {name: value for name, value in self if name not in self._idle()}
        for name in ("length", "resolution", "grid"):
            if values.get(name) and len(set(values[name])) == 1:
                values[name] = values[name][:1]
        return self.model_validate(values)

    def identity(self) -> dict[str, Any]:
        """The values that differ from the defaults and matter. A setting that is added later leaves it unchanged."""
        return self.normalised().model_dump(exclude_defaults=True)

    def _foreign(self) -> dict[str, str]:
        """The settings of other equations and forcings, each with the name of the choice that lacks it."""
        driver = "a flow without forcing" if self.forcing == "none" else f"the forcing {self.forcing}"
        foreign = dict.fromkeys(FORCING_SETTINGS - set(FORCINGS[self.forcing]), driver)
        if self.is_classic:
            foreign |= dict.fromkeys(set(CLASSIC_PARAMETERS) - set(self.arguments), self.equation)
        if self.equation != "navier-stokes-2d" and (self.equation, self.form) != ("navier-stokes-3d", "velocity"):
            foreign["form"] = self.equation
        return foreign

    def _idle(self) -> set[str]:
        """The settings whose values change nothing."""
        idle = set(self._foreign())
        if self.equation != "navier-stokes-2d":
            idle.add("form")
        if not self.hyperviscosity:
            idle.add("hyperviscosity_order")
        if not any(self.mean_flow):
            idle.add("mean_flow")
        if not self._is_random():
            idle.add("seed")
        return idle

    def _is_random(self) -> bool:
        return self.forcing == "random-ring"

    def _absent(self) -> set[str]:
        """The fields that are no settings for this equation. Iteration and dumps leave them out."""
        if self.is_classic:
            return {"dimensions"} if self.parameters else {"dimensions", "parameters"}
        return set(CLASSIC_PARAMETERS)

    def __iter__(self) -> Any:
        absent = self._absent()
        return ((name, value) for name, value in super().__iter__() if name not in absent)

    @model_serializer(mode="wrap")
    def _without_absent(self, serialise: Any) -> dict[str, Any]:
        absent = self._absent()
        return {name: value for name, value in serialise(self).items() if name not in absent}

    @field_validator("equation")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in EQUATIONS and not is_reference(name):
            raise ValueError(f"Choose from {', '.join(EQUATIONS)}, or give package.module:Class")
        return name

    @model_validator(mode="before")
    @classmethod
    def _gather_parameters(cls, values: Any) -> Any:
        if not isinstance(values, Mapping) or str(values.get("equation", "navier-stokes-2d")) in CLASSICS:
            return values
        loose = [name for name in values if name in CLASSIC_PARAMETERS or name not in cls.model_fields]
        parameters = dict(values.get("parameters", {})) | {name: _parsed(values[name]) for name in loose}
        settings = {name: value for name, value in values.items() if name not in loose}
        for name in ("viscosity", "drag"):
            value = parameters.get(name)
            settings[name] = value if isinstance(value, int | float) and value > 0 else 0.0
        return settings | {"parameters": parameters}

    @model_validator(mode="after")
    def _fits_the_equation(self) -> Self:
        if not self.is_classic and self.dimensions is None:
            return self
        if self.dimensions not in (None, self.ndim):
            raise ValueError(f"{self.equation} has {self.ndim} axes; got {self.dimensions}")
        for name in ("length", "resolution", "grid"):
            sizes = getattr(self, name, None)
            if sizes is not None and len(sizes) not in (1, self.ndim):
                raise ValueError(f"{name} needs one value, or one for each of the {self.ndim} axes")
        for name in ("hyperviscosity", "beta", "mean_flow", "diffusivities"):
            if getattr(self, name) and name not in self.arguments:
                raise ValueError(f"{self.equation} has no {name}")
        if self.is_classic and len(self.reaction_rates) not in (0, len(self.diffusivities)):
            raise ValueError("reaction_rates needs one value for each of the diffusivities")
        if self.forcing == "diagonal-wave" and self.ndim == 3:
            raise ValueError("diagonal-wave is a 1-D or 2-D forcing")
        return self


def _parsed(value: Any) -> Any:
    """A parameter with numbers for the words of a flag, and lists for tuples, as JSON has them."""
    if isinstance(value, list | tuple):
        return [_parsed(item) for item in value]
    return literal(value) if isinstance(value, str) else value

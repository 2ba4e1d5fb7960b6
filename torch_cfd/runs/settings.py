"""What describes a simulation: as flags, as a TOML file and as a dataset's attributes. It loads no torch."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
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
from torch_cfd.runs.catalogue import CLASSIC_PARAMETERS, CLASSICS, EQUATIONS, FORCINGS, INITIAL_KINDS

MOST_FRAMES = 10**7
SPACING_PRECISION = 1e-4
"""The share of the spacing that a frame's time may lose to rounding."""
FORCING_SETTINGS = {name for own in FORCINGS.values() for name in own}


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else (value,)


Listed = BeforeValidator(_listed)
Sizes = Annotated[tuple[Annotated[int, Field(ge=4)], ...], Listed]
StepperName = Literal["etdrk4", "rk2-cn", "rk4-cn", "euler-cn"]
Tolerance = Annotated[float, Field(gt=0, lt=1)]
ForcingName = Literal["none", "kolmogorov", "diagonal-wave", "random-ring", "constant-power"]
EquationName = str
InitialKind = Literal["gaussian", "mcwilliams", "log-normal", "taylor-green", "rest"]


class Settings(BaseModel):
    """Values that are checked when they are made, and never change."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def but(self, **changes: Any) -> Self:
        """A checked copy with other values."""
        return self.model_validate({**dict(self), **changes})

    @classmethod
    def part_of(cls, values: Any) -> Self:
        """These settings, picked from `values`: a mapping, or wider settings."""
        return cls.model_validate({name: value for name, value in dict(values).items() if name in cls.model_fields})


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


class RunSettings(Physics):
    """The equation, its initial fields, its frames and its numerics."""

    initial: str = "log-normal"
    """The initial field: gaussian, mcwilliams, log-normal, taylor-green, rest, one that the equation's class
    defines, or your own package.module:function.
    """
    initial_wavenumber: PositiveFloat = 4.0
    """The peak of its spectrum, tau for gaussian, or the first sample's kappa for taylor-green."""
    initial_amplitude: NonNegativeFloat = 1.0
    """Its top speed (log-normal, taylor-green), its RMS speed (mcwilliams), or a factor (gaussian)."""
    viscosity_max: PositiveFloat | None = None
    """Give each sample its own viscosity, log-uniform between --viscosity and this."""
    warmup: NonNegativeFloat = 0.0
    """The time of the first stored frame."""
    spacing: PositiveFloat = 0.1
    """The time between frames."""
    frames: Annotated[int, Field(ge=1, le=MOST_FRAMES)] = 100
    """Frames per trajectory."""
    resolution: Sizes = (64,)
    """The stored grid: one size, or one per axis."""
    sampling: Literal["truncated", "points"] = "truncated"
    """Store the modes that fit the stored grid, or the computed field's values at its points."""
    grid: Sizes | None = None
    """The computing grid. By default it is the preset's, or one on which a trial run resolves the flow."""
    min_grid: NonNegativeInt = 0
    """The least that this default may be. It is never below --resolution."""
    stepper: StepperName = "etdrk4"
    """The time-stepping scheme."""
    dt: PositiveFloat | None = None
    """An upper bound on the step. By default each sample picks its own."""
    tolerance: Tolerance = 1e-6
    """The relative error that the chosen steps may add while the field changes by its own size."""
    dtype: Literal["float32", "float64"] = "float32"
    """The precision of the computation and of the file."""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The points of a stored frame, per axis."""
        return self.resolution * (self.ndim // len(self.resolution))

    @property
    def computing_shape(self) -> tuple[int, ...]:
        """The computing grid if there is one, and else the least that it may be."""
        if self.grid:
            return self.grid * (self.ndim // len(self.grid))
        return tuple(max(n, self.min_grid) for n in self.stored_shape)

    @property
    def times(self) -> list[float]:
        """The time of each frame."""
        return [self.warmup + frame * self.spacing for frame in range(self.frames)]

    def _foreign(self) -> dict[str, str]:
        foreign = super()._foreign()
        if is_reference(self.initial) or (self.initial == "rest" and not self.diffusivities):
            foreign["initial_wavenumber"] = "this initial field"
        if is_reference(self.initial) or self.initial == "rest":
            foreign["initial_amplitude"] = "this initial field"
        return foreign

    def _idle(self) -> set[str]:
        idle = super()._idle()
        if self.dt is not None:
            idle.add("tolerance")
        if self.grid is not None or self.min_grid <= min(self.resolution):
            idle.add("min_grid")
        return idle

    def _is_random(self) -> bool:
        is_fixed = self.is_classic and self.initial in ("taylor-green", "rest") and not self.diffusivities
        return super()._is_random() or not is_fixed or self.viscosity_max is not None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.viscosity_max is not None and not 0 < self.viscosity <= self.viscosity_max:
            raise ValueError("viscosity_max needs a viscosity above 0 and no larger than it")
        if self.frames > 1 and math.ulp(self.warmup) > SPACING_PRECISION * self.spacing:
            raise ValueError(
                f"after a warmup of {self.warmup:g}, floating point cannot tell times {self.spacing:g} apart"
            )
        allowed = INITIAL_KINDS.get(self.initial)
        if allowed and (self.is_classic or self.dimensions) and self.ndim not in allowed:
            raise ValueError(f"{self.initial} is a {' or '.join(f'{n}-D' for n in allowed)} initial field")
        return self


Flow = RunSettings


def canonical(job: Mapping[str, Any]) -> dict[str, Any]:
    """A job's settings, as a file stores them, spelt so that two jobs that do the same work are equal."""
    if "equation" not in job:
        return dict(job)
    kind = RunSettings if job.get("command") in ("generate", "simulate") else Physics
    settings = kind.part_of(job).normalised().model_dump(mode="json")
    return settings | {name: value for name, value in job.items() if name not in kind.model_fields}


def _parsed(value: Any) -> Any:
    """A parameter with numbers for the words of a flag, and lists for tuples, as JSON has them."""
    if isinstance(value, list | tuple):
        return [_parsed(item) for item in value]
    return literal(value) if isinstance(value, str) else value

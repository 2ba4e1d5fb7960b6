"""What describes a simulation: as flags, as a TOML file and as a dataset's attributes. It loads no torch."""

import math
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
    model_validator,
)


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else (value,)


Listed = BeforeValidator(_listed)
Sizes = Annotated[tuple[Annotated[int, Field(ge=4)], ...], Listed]
StepperName = Literal["etdrk4", "rk2-cn", "rk4-cn", "euler-cn"]
Tolerance = Annotated[float, Field(gt=0, lt=1)]
InitialKind = Literal["gaussian", "mcwilliams", "log-normal", "taylor-green", "rest"]
EquationName = Literal["navier-stokes-2d", "navier-stokes-3d", "burgers", "kuramoto-sivashinsky"]
DIMENSIONS = {"navier-stokes-2d": 2, "navier-stokes-3d": 3, "burgers": 1, "kuramoto-sivashinsky": 1}


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def but(self, **changes: Any) -> Self:
        """A checked copy with other values."""
        return self.model_validate({**dict(self), **changes})

    @classmethod
    def part_of(cls, values: Any) -> Self:
        """These settings, picked from a mapping or from wider settings."""
        return cls.model_validate({name: value for name, value in dict(values).items() if name in cls.model_fields})


class Physics(Settings):
    """The equation."""

    equation: EquationName = "navier-stokes-2d"
    """What to solve."""
    form: Literal["vorticity", "velocity"] = "vorticity"
    """The variable of a 2-D flow."""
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
    forcing: Literal["none", "kolmogorov", "diagonal-wave", "random-ring", "constant-power"] = "none"
    """The kind of forcing."""
    forcing_wavenumber: PositiveFloat = 4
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
    def ndim(self) -> int:
        return DIMENSIONS[self.equation]

    @property
    def fields(self) -> dict[str, int]:
        """The stored variables, and how many components each has. 0 means no component axis."""
        flow = (
            {"u": 0}
            if self.ndim == 1
            else {"vorticity": 0}
            if (self.ndim, self.form) == (2, "vorticity")
            else {"velocity": self.ndim}
        )
        return flow | ({"scalars": len(self.diffusivities)} if self.diffusivities else {})

    @model_validator(mode="after")
    def _fits_the_equation(self) -> Self:
        for name in ("length", "resolution", "grid"):
            if len(getattr(self, name, None) or [0]) not in (1, self.ndim) or getattr(self, name, None) == ():
                raise ValueError(f"{name} needs one value, or one for each of the {self.ndim} axes")
        unused = {1: ("hyperviscosity", "beta", "mean_flow", "diffusivities"), 2: (), 3: ("beta",)}[self.ndim]
        if given := [name for name in unused if getattr(self, name)]:
            raise ValueError(f"{self.equation} has no {given[0]}")
        if len(self.reaction_rates) not in (0, len(self.diffusivities)):
            raise ValueError("reaction_rates needs one value for each of the diffusivities")
        if self.forcing == "diagonal-wave" and "velocity" in self.fields and self.ndim == 3:
            raise ValueError("diagonal-wave is a 1-D or 2-D forcing")
        return self


class Flow(Physics):
    """The equation, its initial fields, its frames and its numerics."""

    initial: InitialKind = "log-normal"
    """The kind of initial field."""
    initial_wavenumber: PositiveFloat = 4
    """The peak of its spectrum, tau for gaussian, or the first sample's kappa for taylor-green."""
    initial_amplitude: NonNegativeFloat = 1.0
    """Its top speed (log-normal, taylor-green), its RMS speed (mcwilliams), or a factor (gaussian)."""
    viscosity_max: PositiveFloat | None = None
    """Give each sample its own viscosity, log-uniform between --viscosity and this."""
    warmup: NonNegativeFloat = 0.0
    """The time of the first stored frame."""
    spacing: PositiveFloat = 0.1
    """The time between frames."""
    frames: PositiveInt = 100
    """Frames per trajectory."""
    resolution: Sizes = (64,)
    """The stored grid: one size, or one per axis."""
    grid: Sizes | None = None
    """The computing grid. By default it is the larger of --resolution and --min-grid."""
    min_grid: NonNegativeInt = 0
    """The smallest grid that resolves this flow."""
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
        return self.resolution * (self.ndim // len(self.resolution))

    @property
    def computing_shape(self) -> tuple[int, ...]:
        if self.grid:
            return self.grid * (self.ndim // len(self.grid))
        return tuple(max(n, self.min_grid) for n in self.stored_shape)

    @property
    def times(self) -> list[float]:
        return [self.warmup + frame * self.spacing for frame in range(self.frames)]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.viscosity_max is not None and not 0 < self.viscosity <= self.viscosity_max:
            raise ValueError("viscosity_max needs a viscosity above 0 and no larger than it")
        if self.initial == "mcwilliams" and self.ndim != 2:
            raise ValueError("mcwilliams is a 2-D initial field")
        if self.initial == "gaussian" and self.ndim == 3:
            raise ValueError("gaussian is a 1-D or 2-D initial field")
        if self.frames > 10**7:
            raise ValueError("frames is limited to 10,000,000")
        return self

"""What describes a run: as flags, as a TOML file and as a dataset's attributes. It loads no torch."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from torch_cfd._support.plugins import is_reference
from torch_cfd.runs.catalogue import INITIAL_KINDS
from torch_cfd.runs.physics import Physics
from torch_cfd.runs.values import Listed, Settings, Sizes, StepperName, Tolerance

__all__ = ["Listed", "Physics", "RunSettings", "Settings", "StepperName", "Tolerance", "canonical"]

MOST_FRAMES = 10**7
SPACING_PRECISION = 1e-4
"""The share of the spacing that a frame's time may lose to rounding."""


class RunSettings(Physics):
    """The equation, its initial fields, its frames and its numerics."""

    initial: str = "log-normal"
    """The initial field: gaussian, mcwilliams, log-normal, power-law, taylor-green, rest, one that the equation's
    class defines, or your own package.module:function.
    """
    initial_wavenumber: PositiveFloat = 4.0
    """The peak of its spectrum, where a power-law begins, tau for gaussian, or the first sample's kappa for
    taylor-green.
    """
    initial_amplitude: NonNegativeFloat = 1.0
    """Its top speed (log-normal, taylor-green), its RMS speed (mcwilliams, power-law), or a factor (gaussian)."""
    initial_slope: float = -5 / 3
    """The exponent of a power-law's spectrum: of the energy for a velocity or vorticity, else of the variance."""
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
    filter: Literal["none", "sharp", "gaussian", "box"] = "none"
    """Store filtered fields, each with its exact subgrid term as NAME_subgrid."""
    filter_width: PositiveFloat = 1.0
    """The filter's width, in cells of the stored grid."""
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
        if self.filter == "none":
            foreign["filter_width"] = "a run without a filter"
        if self.initial != "power-law":
            foreign["initial_slope"] = "this initial field"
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
        if self.filter != "none" and self.sampling == "points":
            raise ValueError("a filter ends with truncation to the stored grid, so it cannot go with sampling points")
        allowed = INITIAL_KINDS.get(self.initial)
        if allowed and (self.is_classic or self.dimensions) and self.ndim not in allowed:
            raise ValueError(f"{self.initial} is a {' or '.join(f'{n}-D' for n in allowed)} initial field")
        return self


def canonical(job: Mapping[str, Any]) -> dict[str, Any]:
    """A job's settings, as a file stores them, spelt so that two jobs that do the same work are equal."""
    if "equation" not in job:
        return dict(job)
    kind = RunSettings if job.get("command") in ("generate", "simulate") else Physics
    settings = kind.part_of(job).normalised().model_dump(mode="json")
    return settings | {name: value for name, value in job.items() if name not in kind.model_fields}

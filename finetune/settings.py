"""The options of a refinement. They load no torch."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from torch_cfd.runs.settings import Listed, Settings, Sizes, StepperName, Tolerance

DEFAULT_ITERATIONS = {"gauss-newton": 30, "adam": 200, "lbfgs": 200}


class History(Settings):
    """What is known of the known frames. By default everything is worked out from them."""

    sampling: Literal["auto", "exact", "truncated", "points"] = "auto"
    """How the frames come from the flow: they are all of it, its large scales, or its values at their points."""
    noise: Annotated[float, Field(ge=0)] | None = None
    """The RMS of the frames' noise, as a share of theirs. By default it is measured."""
    fine_grid: Sizes | None = None
    """The grid on which the flow is recovered: one size, or one per axis. By default as fine as helps."""
    fit: Annotated[tuple[str, ...], Listed] = ()
    """Estimate these from the known frames: viscosity, drag or another parameter, or forcing (its amplitude)."""
    effort: PositiveFloat = 1.0
    """Scales the work that recovering the flow may take."""
    check: bool = True
    """Refuse known frames that do not satisfy the equation."""

    @model_validator(mode="after")
    def _exact_frames_hide_nothing(self) -> Self:
        if self.sampling == "exact" and (self.noise or self.fine_grid):
            raise ValueError("exact frames have no noise and need no fine_grid")
        return self


class Tuning(History):
    """The keyword options of `refine`, `refine_frames` and `estimate_error`, and the flags of `finetune`."""

    norm: Literal["h-1", "l2"] = "h-1"
    """The norm of the residual that is minimised."""
    optimizer: Literal["gauss-newton", "adam", "lbfgs"] = "gauss-newton"
    """Adam and L-BFGS seldom reach the default tolerance."""
    tolerance: Tolerance = 1e-8
    """Refine until the estimated relative error of every frame is below this, or as low as the known frames allow."""
    iterations: NonNegativeInt | None = None
    """At most this many updates. By default 30 for Gauss-Newton, and 200 for the others."""
    stepper: StepperName = "etdrk4"
    """The scheme that bridges consecutive frames."""
    dt: PositiveFloat | None = None
    """An upper bound on its step, which is otherwise chosen to meet the tolerance."""

    @property
    def budget(self) -> int:
        """The most updates."""
        return DEFAULT_ITERATIONS[self.optimizer] if self.iterations is None else self.iterations

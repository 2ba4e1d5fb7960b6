"""The options of a refinement. They load no torch."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat

from torch_cfd.runs.settings import Settings, StepperName, Tolerance

DEFAULT_ITERATIONS = {"gauss-newton": 30, "adam": 200, "lbfgs": 200}


class Tuning(Settings):
    norm: Literal["h-1", "l2"] = "h-1"
    """The norm of the residual that is minimised."""
    optimizer: Literal["gauss-newton", "adam", "lbfgs"] = "gauss-newton"
    """Adam and L-BFGS seldom reach the default tolerance."""
    tolerance: Tolerance = 1e-8
    """Refine until the estimated relative error of every frame is below this."""
    iterations: NonNegativeInt | None = None
    """At most this many updates. By default 30 for Gauss-Newton, and 200 for the others."""
    stepper: StepperName = "etdrk4"
    """The scheme that bridges consecutive frames."""
    dt: PositiveFloat | None = None
    """An upper bound on its step, which is otherwise chosen to meet the tolerance."""
    check: bool = True
    """First test that the known frames satisfy the equation, and refuse to tune if they do not."""

    @property
    def budget(self) -> int:
        return DEFAULT_ITERATIONS[self.optimizer] if self.iterations is None else self.iterations

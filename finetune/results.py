"""What a refinement returns."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from finetune.history.findings import Findings
from torch_cfd.equations.base import Equation

TRUSTED_ERROR = 0.1
"""A forecast is trusted until its estimated error first exceeds this."""


class Report(NamedTuple):
    """How a refinement went. Each estimate is a relative L² error for each future frame, (time,).

    Attributes:
        residuals: The residual's norm at the start, and after each update.
        residual_after: That of the result.
        estimate_before: The prediction's distance from the real flow.
        estimate_after: The result's. It includes `floor`.
        failure: Why tuning did not converge, or None.
        dt: The step of the solver that bridged the frames.
        floor: What no tuning can remove: the work of hidden scales, noise and the grid.
        trusted_until: The time of the last frame before `estimate_after` first exceeds 10%.
        findings: What the known frames turned out to be.
    """

    residuals: list[float]
    residual_after: float
    estimate_before: Tensor
    estimate_after: Tensor
    failure: str | None
    dt: float
    floor: Tensor
    trusted_until: float
    findings: Findings


@dataclass
class Refinement:
    """One trajectory's result. Fields are in float64, and have a field axis only if the equation has several.

    Attributes:
        times: (time,) of the future frames.
        prediction: (time, [field,] *shape) before tuning.
        trajectory: The same after tuning, on the input's grid and sampled as the input is.
        fine_trajectory: The same on the grid of `flow`, with the recovered small scales.
        fine_state: ([field,] *that grid's shape) at the last known frame.
        flow: The equation that was solved, with any fitted values.
        report: The residuals and the estimates.
        seconds: The time taken.
        model: The tuned model, whose forward pass gives `trajectory`. Its last layer is `model.output`.
    """

    times: np.ndarray
    prediction: Tensor
    trajectory: Tensor
    fine_trajectory: Tensor
    fine_state: Tensor
    flow: Equation
    report: Report
    seconds: float
    model: nn.Module | None = None

    @property
    def converged(self) -> bool:
        """Whether tuning reached the tolerance, or the least error that the known frames and the flow allow."""
        return self.report.failure is None


def trusted_until(times: np.ndarray, estimates: Tensor) -> float:
    """The last of `times` (1 + time,), from the last known frame on, up to which `estimates` (time,) are small."""
    trusted = int((estimates <= TRUSTED_ERROR).cumprod(0).sum())
    return float(times[trusted])


def without_floor(estimate: ArrayLike, floor: ArrayLike) -> np.ndarray:
    """The part of an `estimate` that tuning could remove, for a truth that is solved from the same state."""
    squares = np.asarray(estimate) ** 2 - np.nan_to_num(np.asarray(floor)) ** 2
    return np.asarray(np.sqrt(squares.clip(min=0)))

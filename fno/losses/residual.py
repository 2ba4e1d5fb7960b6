"""The equation's residual as a training loss. It needs no true future."""

import warnings
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from fno.data.windows import Window
from torch_cfd.errors import ResolutionWarning
from torch_cfd.stepping.solver import solve
from torch_cfd.storage import Dataset

TOLERANCE = 1e-4
"""Of the solver between two frames: far below the error of any network."""
CACHED_EQUATIONS = 64


class Defects:
    """How far each frame lies from where the solver takes the frame before it: ω_i − Φ(ω_{i−1}).

    They couple the frames, and given the first they vanish only on the true trajectory.

    Args:
        data: A dataset that states its equation.
    """

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self._equation = lru_cache(CACHED_EQUATIONS)(data.equation)
        self.timed = any(forcing.depends_on_time for forcing in self._equation(0).forcings)
        self._shared = not self.timed and data.viscosities([0]) is None

    def __call__(self, frames: Tensor, windows: Sequence[Window], first: int) -> Tensor:
        """The defects (batch, time − 1, channel, *space), which are differentiable in `frames`.

        Args:
            frames: (batch, time, channel, *space), at the data's spacing.
            windows: Where in the dataset each comes from, which sets its equation and its time.
            first: The position of the first frame in its window.
        """
        starts = frames[:, :-1]
        if self._shared:
            return frames[:, 1:] - self._advanced(starts, 0, 0.0)
        ends = []
        for window, trajectory in zip(windows, starts):
            if self.timed:
                t0 = self.data.times[window.start] + first * self.data.spacing
                times = [t0 + index * self.data.spacing for index in range(len(trajectory))]
                ends.append(torch.stack([self._advanced(frame, window.row, t) for frame, t in zip(trajectory, times)]))
            else:
                ends.append(self._advanced(trajectory, window.row, 0.0))
        return frames[:, 1:] - torch.stack(ends)

    def _advanced(self, frames: Tensor, row: int, t0: float) -> Tensor:
        """Φ on frames (..., channel, *space), all in one batch."""
        if not frames.isfinite().all():
            return frames  # the loop reports a loss that is not finite, with advice that fits
        flow = self._equation(row)
        fields = frames.reshape(-1, *flow.field_shape)
        with warnings.catch_warnings(action="ignore", category=ResolutionWarning):  # an untrained network is rough
            ends = solve(flow, fields, [t0 + self.data.spacing], t0=t0, tolerance=TOLERANCE)
        return ends.reshape(frames.shape)

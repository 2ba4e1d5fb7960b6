"""The largest stable step, and the detection of runs that exceeded it."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torch_cfd.errors import BlowUpError
from torch_cfd.integrator import Integrator, Samples, rows

FRACTIONS = np.linspace(0, 1, 17)[1:]
"""The modes that are examined, as fractions of the highest."""


class Stability:
    """A frozen-coefficient bound: dt × (advection rate − damping rate) ≤ the stepper's limit, at every scale."""

    def __init__(self, integrator: Integrator) -> None:
        self.integrator, self.equation = integrator, integrator.equation

    @torch.no_grad()
    def largest_step(self, state: Tensor, samples: Samples = None) -> np.ndarray:
        """One step per sample: infinite where damping outruns advection, and NaN for a state that blew up."""
        rate = self._fastest(state, self.equation.grid.max_wavenumbers)
        excess = (rate[:, None] * FRACTIONS - to_numpy(rows(self._damping, samples))).max(1)
        with np.errstate(divide="ignore"):
            return self.integrator.stepper.stability / excess.clip(min=0)

    def blow_up(self, sample: int, time: float, earlier_state: Tensor, dt: float) -> BlowUpError:
        grid = self.equation.grid
        cells = tuple(n / length for n, length in zip(grid.shape, grid.length))
        return BlowUpError(sample, time, dt * float(self._fastest(earlier_state.detach()[None], cells)[0]))

    def _fastest(self, state: Tensor, scales: tuple[float, ...]) -> np.ndarray:
        """max over space of Σ_axis |velocity| × scale."""
        speed = self.equation.grid.to_physical(self.equation.advecting_velocity(state.detach())).abs().flatten(2)
        return to_numpy(sum(component * scale for component, scale in zip(speed.unbind(1), scales)).amax(1))  # type: ignore[union-attr]

    @cached_property
    def _damping(self) -> Tensor:
        """The weakest damping of any field along any axis, as (sample, fraction)."""
        grid, linear = self.equation.grid, self.integrator.linear.detach().real
        along_axes = []
        for axis, top in enumerate(grid.max_modes):
            index = [(FRACTIONS * top).astype(int).tolist() if other == axis else 0 for other in range(grid.ndim)]
            along_axes.append(linear[(slice(None), slice(None), *index)])
        return (-torch.cat(along_axes, 1).amax(1)).clamp(min=0)


def norms(state: Tensor) -> np.ndarray:
    """The Euclidean norm of each sample's stored modes."""
    return to_numpy(torch.linalg.vector_norm(torch.view_as_real(state.detach()).flatten(1), dim=1))


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Unlike `Tensor.numpy`, this also works inside `torch.func` transforms."""
    return np.array(tensor.tolist())

"""The largest stable step, and the detection of runs that exceeded it."""

import itertools
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torch_cfd.errors import BlowUpError
from torch_cfd.stepping.integrator import Integrator, Samples, rows

FRACTIONS = np.linspace(0, 1, 17)[1:]
"""The modes that are examined, as fractions of the highest."""


class Stability:
    """The stepper's bound with frozen coefficients, for modes along each axis and each diagonal."""

    def __init__(self, integrator: Integrator) -> None:
        self.integrator, self.equation = integrator, integrator.equation
        self._directions = np.array(list(itertools.product((0, 1), repeat=self.equation.grid.ndim))[1:])

    @torch.no_grad()
    def largest_step(self, state: Tensor, samples: Samples = None) -> np.ndarray:
        """One step per sample: infinite where damping outruns advection, and NaN for a state that blew up."""
        limit, relief = self.integrator.stepper.stability
        rates = self._fastest(state, self._directions * self.equation.grid.max_wavenumbers)
        excess = (rates[..., None] * FRACTIONS - relief * rows(self._damping, samples)).max((1, 2))
        with np.errstate(divide="ignore"):
            return limit / excess.clip(min=0)

    def blow_up(self, sample: int, time: float, earlier_state: Tensor, dt: float) -> BlowUpError:
        cells = np.array([self.equation.grid.shape]) / self.equation.grid.length
        return BlowUpError(sample, time, dt * self._fastest(earlier_state[None], cells).item())

    def _fastest(self, state: Tensor, scales: np.ndarray) -> np.ndarray:
        """The maximum over space of Σ_axis |velocity| × scale, for each sample and each row of `scales`."""
        velocity = self.equation.advecting_velocity(state.detach()).to(torch.complex64)
        speed = self.equation.grid.to_physical(velocity).abs().flatten(2)
        return to_numpy((torch.from_numpy(scales[:, : speed.shape[1]]).to(speed) @ speed).amax(2))

    @cached_property
    def _damping(self) -> np.ndarray:
        """The weakest damping of any field, as (sample, direction, fraction)."""
        modes = ((self._directions * self.equation.grid.max_modes).T[..., None] * FRACTIONS).astype(int)
        flat = torch.from_numpy(np.ravel_multi_index(modes, self.equation.grid.spectral_shape))
        return -to_numpy(self.integrator.linear.detach().flatten(2)[:, :, flat].real.amax(1).clamp(max=0))


def norms(state: Tensor) -> np.ndarray:
    """The Euclidean norm of each sample's stored modes."""
    return to_numpy(torch.linalg.vector_norm(torch.view_as_real(state.detach()).flatten(1), dim=1))


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Unlike `Tensor.numpy`, this also works inside `torch.func` transforms."""
    return np.array(tensor.tolist())

"""The largest stable step, and the detection of runs that exceeded it."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torch_cfd.errors import BlowUpError
from torch_cfd.forcings.obstacles.penalties import stiffness
from torch_cfd.parameters import Samples, rows
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.linear_part import decay_rates

FRACTIONS = np.linspace(0, 1, 17)[1:]
"""The modes that are examined, as fractions of the highest."""
SINGLE_RANGE = (1e-15, 1e15)
"""Speeds need only single precision. States of other sizes are rescaled for it."""
PIECE_NUMBERS = 2**20
"""Norms are taken in pieces of this size, since each is first copied into float64."""
STIFFNESS_MARGIN = 1.1
"""Runge–Kutta's stable region is this much narrower between the axes, where a penalty's damping meets advection."""


class Stability:
    """The stepper's bound with frozen coefficients, for modes along each axis and each diagonal.

    Args:
        integrator: Whose equation and stepper it is for.
    """

    def __init__(self, integrator: Integrator) -> None:
        self.integrator = integrator
        self.equation = integrator.equation
        self._directions = np.array(list(itertools.product((0, 1), repeat=self.equation.grid.ndim))[1:])

    @torch.no_grad()
    def largest_step(self, state: Tensor, samples: Samples = None) -> np.ndarray:
        """A step for each row of `state` (row, field, *modes), whose `samples` are as in `Integrator.advance`.

        It is infinite where damping outruns advection, and NaN for a state that blew up.
        """
        limit, relief = self.integrator.stepper.stability
        rates = self._fastest(state, self._directions * self.equation.grid.max_wavenumbers)
        rates = np.hypot(rates[..., None] * FRACTIONS, STIFFNESS_MARGIN * self._stiffness)
        excess = (rates - relief * rows(self._damping, samples)).max((1, 2))
        with np.errstate(divide="ignore"):
            return limit / excess.clip(min=0)

    def blow_up(self, sample: int, time: float, earlier_state: Tensor, dt: float) -> BlowUpError:
        """The error for `sample` at `time`, with the CFL number of `dt` for `earlier_state` (field, *modes)."""
        cells = np.array([self.equation.grid.shape]) / self.equation.grid.length
        return BlowUpError(sample, time, dt * self._fastest(earlier_state[None], cells).item())

    def _fastest(self, state: Tensor, scales: np.ndarray) -> np.ndarray:
        """The maximum over space of Σ_axis |velocity| × scale, for each sample and each row of `scales`."""
        grid = self.equation.grid
        state = state.detach()
        velocity = self.equation.advecting_velocity(state)
        size = norms(state)[:, None]
        at_rest = np.where(np.isfinite(size), 0.0, np.nan)
        if velocity is None:
            return at_rest.repeat(len(scales), 1)
        unit = np.ones_like(size)
        if not ((size > SINGLE_RANGE[0]) & (size < SINGLE_RANGE[1])).all():
            unit = np.ldexp(1.0, np.frexp(size)[1])  # a power of two changes no digit
            velocity = velocity / torch.from_numpy(unit).to(velocity.device).view(-1, *[1] * (velocity.ndim - 1))
        speed = grid.to_physical(velocity.to(torch.complex64), repeatable=True).abs_().flatten(2)
        components = speed.unflatten(1, (-1, min(grid.ndim, speed.shape[1]))).unbind(2)
        fastest = []
        for row in scales.tolist():
            terms = [component * scale for component, scale in zip(components, row) if scale] or [0 * components[0]]
            fastest.append(sum(terms[1:], terms[0]).amax((1, 2)))
        return at_rest + to_numpy(torch.stack(fastest, 1)) * unit

    @cached_property
    def _stiffness(self) -> float:
        return stiffness(self.equation.forcings, self.equation.grid)

    @cached_property
    def _damping(self) -> np.ndarray:
        """The weakest damping of any field, as (sample, direction, fraction)."""
        grid = self.equation.grid
        modes = ((self._directions * grid.max_modes).T[..., None] * FRACTIONS).astype(int)
        flat = torch.from_numpy(np.ravel_multi_index(modes, grid.spectral_shape))
        rates = decay_rates(self.integrator.linear.detach().flatten(2)[:, :, flat], self.integrator.coupled)
        return to_numpy(rates.amin(1).clamp(min=0))


def norms(state: Tensor) -> np.ndarray:
    """The Euclidean norm of each row's stored modes, for `state` (row, ...)."""
    return to_numpy(_norms(state))


def group_norms(state: Tensor, groups: Sequence[slice]) -> np.ndarray:
    """`norms` of each of the `groups` of fields in `state` (row, field, *modes), as (row, group)."""
    return to_numpy(torch.stack([_norms(state[:, group]) for group in groups], 1))


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Unlike `Tensor.numpy`, this also works inside `torch.func` transforms."""
    return np.array(tensor.tolist())


def _norms(state: Tensor) -> Tensor:
    """In float64, where the squares of float32 values can neither vanish nor overflow."""
    numbers = torch.view_as_real(state.detach()).flatten(1)
    if numbers.is_cuda or numbers.shape[1] <= PIECE_NUMBERS:
        return torch.linalg.vector_norm(numbers, dim=1, dtype=torch.float64)
    pieces = [torch.linalg.vector_norm(piece, dim=1, dtype=torch.float64) for piece in numbers.split(PIECE_NUMBERS, 1)]
    return torch.linalg.vector_norm(torch.stack(pieces), dim=0)

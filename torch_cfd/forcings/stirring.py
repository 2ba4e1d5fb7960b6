"""Forcings that keep turbulence and its scalars statistically steady."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import Forcing
from torch_cfd.grid import Grid
from torch_cfd.operators import solenoidal

_ENVELOPE_AREA = 1.204389402511
"""∫ cos(π/2 · sin²(πs/2)) ds over −1 < s < 1."""


@dataclass(eq=False)
class RandomRing(Forcing):
    """A random divergence-free force on the physical wavenumbers within `width`/2 of `wavenumber`.

    Independent patterns, `correlation_time` apart, fade smoothly into each other. The force is thus a
    fixed function of the seed and of time, whatever the steps and the resolution. Its mean injection of
    energy is `injection_rate` while the correlation time is short beside the forced eddies' turnover.
    `streams` gives each sample its own force; by default a batch shares one.
    """

    wavenumber: float
    injection_rate: float
    correlation_time: float = 0.05
    width: float = 2.0
    seed: int = 0
    streams: Sequence[int] = (0,)
    _patterns: dict[tuple[Equation, int], Tensor] = field(default_factory=dict, init=False, repr=False)
    depends_on_time = True

    def __post_init__(self) -> None:
        if not (self.injection_rate >= 0 and self.correlation_time > 0):
            raise InputError("injection_rate must not be negative, and correlation_time must be positive")

    def spectrum(self, equation: Equation, time: float, state: Tensor) -> Tensor:
        slot, phase = divmod(time / self.correlation_time, 1)
        angle = math.pi / 2 * math.sin(math.pi / 2 * phase) ** 2
        size = math.sqrt(2 * self.injection_rate / self.correlation_time) / _ENVELOPE_AREA
        earlier, later = (self._pattern(equation, int(slot) + ahead) for ahead in (0, 1))
        return torch.add(size * math.cos(angle) * earlier, later, alpha=size * math.sin(angle))

    def _pattern(self, equation: Equation, slot: int) -> Tensor:
        """The source of a force with mean |f|² = 1."""
        if (equation, slot) not in self._patterns:
            small = _band_grid(equation.grid, self.wavenumber + self.width / 2)
            ring = _band(small, self.wavenumber - self.width / 2, self.wavenumber + self.width / 2)
            shape = (small.ndim, *small.shape)
            noise = [
                np.random.default_rng([self.seed, stream, slot % 2**63, 1]).standard_normal(shape)
                for stream in self.streams
            ]
            force = small.to_spectral(torch.from_numpy(np.stack(noise))) * ring
            force = solenoidal(small, force) if small.ndim > 1 else force
            force = force / small.mean_square(force).sum(1).sqrt().view(-1, *[1] * (small.ndim + 1))
            if len(self._patterns) >= 4:
                del self._patterns[next(iter(self._patterns))]
            self._patterns[equation, slot] = equation.source_of_force(equation.grid.retain(force))
        return self._patterns[equation, slot]


@dataclass(frozen=True)
class ConstantPower(Forcing):
    """Amplifies the flow's modes with 0 < |k| < `below`, so that they receive exactly `injection_rate`.

    It cannot start a flow from rest.
    """

    injection_rate: float
    below: float = 1.5
    depends_on_state = True

    def spectrum(self, equation: Equation, time: float, state: Tensor) -> Tensor:
        grid, small = equation.grid, _band_grid(equation.grid, self.below)
        flow = small.retain(state.narrow(-grid.ndim - 1, 0, equation.flow_fields))
        forced = flow * _band(small, 0, self.below).to(state.device)
        weight = small.inverse_wavenumber_squared() if equation.holds_vorticity else 1.0
        square = small.mean_square(forced, weight).sum(-1)
        gain = self.injection_rate / torch.where(square > 0, square, 1.0)
        return grid.retain(forced * gain.view(*gain.shape, *[1] * (grid.ndim + 1)))


@dataclass(frozen=True)
class Reaction(Forcing):
    """The source rate · θ (1 − |θ|) for each passive scalar, which sustains it within ±1.

    It is the reaction-analogy forcing of the BSP paper's 3-D data, with both exponents 1. A higher rate
    flattens the scalar's PDF. The source's mean is removed, so that the scalar's stays fixed.
    """

    rates: Sequence[float]
    depends_on_state = True

    def spectrum(self, equation: Equation, time: float, state: Tensor) -> Tensor:
        grid, axis = equation.grid, -equation.grid.ndim - 1
        flow, scalars = state.tensor_split([equation.flow_fields], axis)
        if len(self.rates) != scalars.shape[axis]:
            raise InputError(f"there are {len(self.rates)} reaction rates for {scalars.shape[axis]} scalars")
        values = grid.to_physical(scalars)
        source = values.new_tensor(self.rates).view(-1, *[1] * grid.ndim) * values * (1 - values.abs())
        return torch.cat(
            [torch.zeros_like(flow), grid.to_spectral(source - source.mean(grid.axes, keepdim=True))], axis
        )


def _band_grid(grid: Grid, highest: float) -> Grid:
    """The smallest grid that holds the wavenumbers below `highest`."""
    modes = [max(1, math.ceil(highest * length / (2 * math.pi)) - 1) for length in grid.length]
    if any(needed > held for needed, held in zip(modes, grid.max_modes)):
        raise InputError(
            f"the forcing reaches wavenumber {highest:g}, but the grid ends at {min(grid.max_wavenumbers):g}"
        )
    return Grid([2 * m + 2 for m in modes], grid.length)


def _band(grid: Grid, lowest: float, highest: float) -> Tensor:
    magnitude = grid.wavenumber_squared().sqrt()
    band = (magnitude > 0) & (magnitude >= lowest) & (magnitude < highest)
    if not band.any():
        raise InputError(f"the box has no physical wavenumber 2π m / L from {lowest:g} to below {highest:g} to force")
    return band

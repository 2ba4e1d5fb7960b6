"""Forcings that keep turbulence and its scalars statistically steady."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.forcings.base import Forced, Forcing, NamedForcing
from torch_cfd.grid import Grid
from torch_cfd.operators import solenoidal
from torch_cfd.parameters import Parameter, Selection

_ENVELOPE_AREA = 1.204389402511
"""∫ cos(π/2 · sin²(πs/2)) ds over −1 < s < 1."""
_PATTERNS_KEPT = 4
"""A step needs two or three neighbouring patterns."""


@dataclass(eq=False)
class RandomRing(NamedForcing):
    """A random divergence-free force on a ring of wavenumbers.

    Independent patterns fade smoothly into each other. The force is thus a fixed function of the seed and of time,
    whatever the steps and the resolution.

    Args:
        wavenumber: The ring's physical wavenumber.
        injection_rate: The mean injection of energy, while the correlation time is short beside the forced eddies'
            turnover.
        correlation_time: The time between patterns.
        width: The ring reaches half of this to each side.
        seed: Picks the patterns.
        streams: A number for each sample gives each its own force. By default a batch shares one.
    """

    wavenumber: float
    injection_rate: float
    correlation_time: float = 0.05
    width: float = 2.0
    seed: int = 0
    streams: Sequence[int] = (0,)
    _patterns: dict[tuple, tuple[Forced, Tensor]] = field(default_factory=dict, init=False, repr=False)
    depends_on_time = True

    def __post_init__(self) -> None:
        if not (self.injection_rate >= 0 and self.correlation_time > 0):
            raise InputError("injection_rate must not be negative, and correlation_time must be positive")

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        slot, phase = divmod(time / self.correlation_time, 1)
        angle = math.pi / 2 * math.sin(math.pi / 2 * phase) ** 2
        size = (2 * self.injection_rate / self.correlation_time) ** 0.5 / _ENVELOPE_AREA
        earlier = self._pattern(equation, int(slot))
        later = self._pattern(equation, int(slot) + 1)
        return size * math.cos(angle) * earlier + size * math.sin(angle) * later

    def snapshot(self) -> Forcing:
        return self._rebuilt(streams=tuple(self.streams))

    def select(self, sample: Selection, batch_shape: Sequence[int]) -> Forcing:
        if len(self.streams) == 1:
            return self
        streams = np.broadcast_to(np.asarray(self.streams), batch_shape).flatten()
        return self._rebuilt(streams=streams[np.atleast_1d(sample)].tolist())

    def _pattern(self, equation: Forced, slot: int) -> Tensor:
        key = (id(equation), slot, self.wavenumber, self.width, self.seed, tuple(self.streams))
        owner, pattern = self._patterns.get(key, (None, None))
        if pattern is None or owner is not equation:
            pattern = self._draw(equation, slot)
            recent = list(self._patterns.items())[1 - _PATTERNS_KEPT :]
            self._patterns = dict([*recent, (key, (equation, pattern))])  # replaced whole, as threads may share it
        return pattern

    def _draw(self, equation: Forced, slot: int) -> Tensor:
        """The source (stream, field, *modes) of a force with mean |f|² = 1."""
        small = _band_grid(equation.grid, self.wavenumber + self.width / 2)
        ring = _band(small, self.wavenumber - self.width / 2, self.wavenumber + self.width / 2)
        forces = []
        for stream in self.streams:
            generator = np.random.default_rng([self.seed, stream, slot % 2**63, 1])
            noise = torch.from_numpy(generator.standard_normal((small.ndim, *small.shape)))
            force = small.to_spectral(noise, repeatable=True) * ring
            if small.ndim > 1:
                force = solenoidal(small, force)
            forces.append(force / small.mean_square(force).sum().sqrt())
        return equation.source_of_force(equation.grid.retain(torch.stack(forces)))


@dataclass(frozen=True)
class ConstantPower(NamedForcing):
    """Amplifies the flow's largest scales at a fixed power. It cannot start a flow from rest.

    Args:
        injection_rate: The energy that they receive in a unit of time.
        below: The modes with 0 < |k| < `below` are amplified.
    """

    injection_rate: Parameter
    below: float = 1.5
    depends_on_state = True

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        grid = equation.grid
        momentum = equation.momentum
        if momentum is None:
            raise InputError("ConstantPower needs a variable of kind velocity or vorticity in the `unknowns`")
        small = _band_grid(grid, self.below)
        forced = small.retain(equation.part(state, momentum.name)) * _band(small, 0, self.below).to(state.device)
        weight = small.inverse_wavenumber_squared() if momentum.kind == "vorticity" else 1.0
        twice_energy = small.mean_square(forced, weight).sum(-1)
        rate = torch.as_tensor(self.injection_rate, dtype=twice_energy.dtype).to(state.device, non_blocking=True)
        gain = rate / torch.where(twice_energy > 0, twice_energy, 1.0)
        source = forced * gain.view(*gain.shape, *[1] * (grid.ndim + 1))
        return equation.placed(grid.retain(source), momentum.name)


@dataclass(frozen=True)
class Reaction(NamedForcing):
    """The source rate · θ (1 − |θ|) for each passive scalar, which sustains it within ±1.

    It is the reaction-analogy forcing with both exponents 1. The source's mean is removed, so that the scalar's
    stays fixed.

    Args:
        rates: One for each scalar. A higher rate flattens the scalar's PDF.
    """

    rates: Sequence[Parameter]
    depends_on_state = True
    parameter_axes: ClassVar[Mapping[str, int]] = {"rates": 1}

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        grid = equation.grid
        axis = -grid.ndim - 1
        active, scalars = state.tensor_split([equation.flow_fields], axis)
        if len(self.rates) != scalars.shape[axis]:
            raise InputError(f"there are {len(self.rates)} reaction rates for {scalars.shape[axis]} scalars")
        values = grid.to_physical(scalars, repeatable=True)
        each_rate = [equation.coefficient(rate, "a reaction rate", signed=True) for rate in self.rates]
        rates = torch.cat(torch.broadcast_tensors(*each_rate), axis).to(values)
        source = grid.to_spectral(rates * values * (1 - values.abs()), repeatable=True)
        without_mean = source * grid.wavenumber_squared().sign().to(values)
        return torch.cat([torch.zeros_like(active), without_mean], axis)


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

"""Forcings that keep turbulence and its scalars statistically steady."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from torch_cfd.derivatives import under_torch_func
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import Forced, Forcing, NamedForcing
from torch_cfd.forcings.forms import Blend, Feedback
from torch_cfd.grid import Grid
from torch_cfd.operators import solenoidal
from torch_cfd.parameters import Parameter, Selection
from torch_cfd.spectra import mode_numbers

_ENVELOPE_AREA = 1.204389402511
"""∫ cos(π/2 · sin²(πs/2)) ds over −1 < s < 1."""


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
    depends_on_time = True

    def __post_init__(self) -> None:
        if not (self.injection_rate >= 0 and self.correlation_time > 0):
            raise InputError("injection_rate must not be negative, and correlation_time must be positive")

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        return self.blend(equation, np.array([time]), state).only_value(equation.grid.ndim)

    def blend(self, equation: Forced, times: np.ndarray, state: Tensor) -> Blend:
        slots, shares = self.fading(times)
        drawn = np.union1d(slots, slots + 1)
        return Blend(self.patterns(equation, drawn), np.searchsorted(drawn, slots), shares)

    @property
    def knot_spacing(self) -> float:
        return float(self.correlation_time)

    def fading(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For `times` (...), the slot of the pattern that fades out, and the shares (..., 2) of it and the next."""
        slots, phases = np.divmod(times / self.correlation_time, 1)
        angles = math.pi / 2 * np.sin(math.pi / 2 * phases) ** 2
        return slots, np.stack([np.cos(angles), np.sin(angles)], -1)

    def patterns(self, equation: Forced, slots: np.ndarray) -> Tensor:
        """The sources (stream, slot, field, *modes) of `equation` in these `slots`, which count correlation times."""
        size = (2 * self.injection_rate / self.correlation_time) ** 0.5 / _ENVELOPE_AREA
        forces = size * self._forces(equation.grid, [int(slot) for slot in slots])
        return equation.source_of_force(equation.grid.retain(forces))

    def snapshot(self) -> Forcing:
        return self._rebuilt(streams=tuple(self.streams))

    def select(self, sample: Selection, batch_shape: Sequence[int]) -> Forcing:
        if len(self.streams) == 1:
            return self
        streams = np.broadcast_to(np.asarray(self.streams), batch_shape).flatten()
        return self._rebuilt(streams=streams[np.atleast_1d(sample)].tolist())

    def _forces(self, grid: Grid, slots: list[int]) -> Tensor:
        """The patterns (stream, slot, axis, *modes) with mean |f|² = 1, on the fewest modes that hold the ring."""
        small, ring = _band(grid, self.wavenumber - self.width / 2, self.wavenumber + self.width / 2)
        noise = np.empty((len(self.streams), len(slots), small.ndim, *small.shape))
        for stream, patterns in zip(self.streams, noise):
            for slot, pattern in zip(slots, patterns):
                np.random.default_rng([self.seed, stream, slot % 2**63, 1]).standard_normal(out=pattern)
        forces = small.to_spectral(torch.from_numpy(noise), repeatable=True) * torch.from_numpy(ring > 0)
        if small.ndim > 1:
            forces = solenoidal(small, forces)
        # NumPy adds up each pattern in the same order, however many there are.
        amplitudes = np.array(forces.tolist()) if under_torch_func() else forces.numpy()
        powers = (ring * (amplitudes.real**2 + amplitudes.imag**2)).reshape(*noise.shape[:2], -1).sum(-1)
        return forces * torch.from_numpy(powers**-0.5).view(*powers.shape, *[1] * (small.ndim + 1))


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
        flat = state.flatten(-equation.grid.ndim - 1)
        return self.feedback(equation).like(state).source(flat).view_as(state)

    def feedback(self, equation: Forced) -> Feedback:
        grid = equation.grid
        momentum = equation.momentum
        if momentum is None:
            raise InputError("ConstantPower needs a variable of kind velocity or vorticity in the `unknowns`")
        small, band = _band(grid, 0, self.below)
        inside = np.nonzero(band)
        numbers = [np.broadcast_to(axis, band.shape)[inside].astype(int) for axis in mode_numbers(small.max_modes)]
        squared = sum((2 * math.pi / length * m) ** 2 for m, length in zip(numbers, grid.length))
        weights = band[inside] / (squared if momentum.kind == "vorticity" else 1.0)
        fields = np.arange(equation.fields)[equation.channels[momentum.name], None]
        modes = np.ravel_multi_index((fields, *numbers), (equation.fields, *grid.spectral_shape), mode="wrap")
        rates = torch.as_tensor(self.injection_rate, dtype=torch.float64)
        return Feedback(torch.from_numpy(modes.flatten()), torch.from_numpy(np.tile(weights, len(fields))), rates)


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


@lru_cache(16)
def _band(grid: Grid, lowest: float, highest: float) -> tuple[Grid, np.ndarray]:
    """The smallest grid that holds a band of wavenumbers, and its modes' multiplicities, which are 0 outside it."""
    modes = [max(1, math.ceil(highest * length / (2 * math.pi)) - 1) for length in grid.length]
    if any(needed > held for needed, held in zip(modes, grid.max_modes)):
        raise InputError(
            f"the forcing reaches wavenumber {highest:g}, but the grid ends at {min(grid.max_wavenumbers):g}"
        )
    small = Grid([2 * m + 2 for m in modes], grid.length)
    numbers = mode_numbers(small.max_modes)
    magnitude = np.sqrt(sum((2 * math.pi / length * m) ** 2 for m, length in zip(numbers, grid.length)))
    band = (magnitude > 0) & (magnitude >= lowest) & (magnitude < highest)
    if not band.any():
        raise InputError(f"the box has no physical wavenumber 2π m / L from {lowest:g} to below {highest:g} to force")
    return small, band * (1.0 + np.sign(numbers[-1]))

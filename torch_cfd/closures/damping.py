"""Closures that damp each mode at a fixed rate. They join L, so they cost nothing and never limit the step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import torch
from torch import Tensor

from torch_cfd.closures.base import KernelClosure
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.parameters import Parameter


@dataclass(frozen=True, eq=False)
class SpectralViscosity(KernelClosure):
    """Spectral vanishing viscosity: ∂t û gains −viscosity Σᵢ Q(sᵢ) kᵢ² û, in every field.

    sᵢ is |kᵢ| as a share of the axis's highest wavenumber. Q = exp(−(1 − s)²/(s − onset)²) rises smoothly from 0 at
    the onset to 1.

    Args:
        viscosity: That of the highest mode.
        onset: The share below which nothing is damped.
        padded: As for `ShellDamping`.
    """

    viscosity: Parameter
    onset: float = 0.5
    padded: bool = True

    def linear(self, equation: Equation) -> Tensor:
        if not 0 <= self.onset < 1:
            raise InputError(f"onset must be at least 0 and below 1; got {self.onset}")
        total = torch.zeros((), dtype=torch.float64)
        for k, share in zip(equation.grid.wavenumbers(), mode_shares(equation.grid)):
            beyond = (share - self.onset).clamp(min=0)
            total = total + k**2 * torch.exp(-(((1 - share) / beyond) ** 2))
        return -equation.coefficient(self.viscosity, "the spectral viscosity") * total


@dataclass(frozen=True, eq=False)
class ShellDamping(KernelClosure):
    """A damping rate for each shell of modes, in every field. `fit_damping` learns the rates through the solver.

    The shells are squares or cubes, like the set of retained modes: a mode's shell is the largest |kᵢ| as a share of
    that axis's highest wavenumber. The mean is never damped.

    Args:
        rates: (shell,), or (shell, *batch) if they differ by sample. They stand at evenly spaced shares from 0 to 1,
            and are joined by straight lines. A negative rate is backscatter.
        padded: False forms the equation's products on the grid's own points, rounded up to a size with fast
            transforms. That takes half the time in 2-D, and leaves the damping to absorb the aliases too.
    """

    rates: Sequence[float] | Tensor
    padded: bool = True
    parameter_axes: ClassVar[Mapping[str, int]] = {"rates": 1}

    def linear(self, equation: Equation) -> Tensor:
        rates = torch.as_tensor(self.rates, dtype=torch.float64).cpu()
        if not rates.ndim or len(rates) < 2 or not rates.isfinite().all():
            raise InputError(f"rates must list two or more finite numbers; got {rates.tolist()}")
        rates = rates.movedim(0, -1).unsqueeze(-2)
        last = rates.shape[-1] - 1
        position = last * reduce(torch.maximum, mode_shares(equation.grid))
        lower = position.long().clamp(max=last - 1)
        return -torch.lerp(rates[..., lower], rates[..., lower + 1], position - lower) * position.sign()


def mode_shares(grid: Grid) -> list[Tensor]:
    """Each axis's |k| as a share of the highest that `grid` retains, shaped to broadcast against a spectrum."""
    return [modes.abs() / top for modes, top in zip(grid.modes(), grid.max_modes)]

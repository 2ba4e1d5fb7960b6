"""Equations as a user would write them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import torch_cfd as cfd


@dataclass(eq=False)
class Dispersive(cfd.Equation):
    """∂t u + u ∂x u + dispersion · ∂x³ u = 0, with nothing declared."""

    grid: cfd.Grid
    dispersion: float

    def __post_init__(self):
        (k,) = self.grid.wavenumbers()
        self.quadratic = cfd.QuadraticTerm.of(self.grid, [{0: 1}], lambda u: [u * u], [{0: -0.5j * k}])

    def linear(self):
        return 1j * self.dispersion * self.grid.wavenumbers()[0] ** 3


@dataclass(eq=False)
class Exchange(cfd.Equation):
    """Two substances that diffuse, and turn into each other at the `rates` of a matrix. It is linear."""

    grid: cfd.Grid
    rates: torch.Tensor
    diffusivities: Sequence[float] = (0.1, 0.2)
    viscosity: float = 0.25

    unknowns = (cfd.Variable("a"), cfd.Variable("b"))
    parameter_axes = {"rates": 2}  # noqa: RUF012

    def linear(self):
        squared = self.viscosity * self.grid.wavenumber_squared()
        diffusion = torch.diag(torch.tensor(self.diffusivities, dtype=torch.float64))
        space = [1] * self.grid.ndim
        return cfd.Coupled(self.rates.view(2, 2, *space) - diffusion.view(2, 2, *space) * squared)

    def initial_only_a(self, key, wavenumber, amplitude):
        return amplitude * torch.stack([torch.ones(self.grid.shape), torch.zeros(self.grid.shape)]).double()


@dataclass(eq=False)
class SelfForced(Dispersive):
    def __post_init__(self):
        super().__post_init__()
        self.forcing = lambda time: time * self.grid.coordinates()[0].sin()


def wave(grid, key):
    _, index = key
    return torch.sin((index + 1) * grid.coordinates()[0]).numpy()

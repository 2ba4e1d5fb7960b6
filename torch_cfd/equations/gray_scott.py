"""Two chemicals that react and diffuse."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_cfd import initial
from torch_cfd.closures.closed import Closed
from torch_cfd.equations.base import Parameter
from torch_cfd.equations.symmetries import Symmetry
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.equations.variables import Quantity, Variable
from torch_cfd.forcings.base import ForcingLike
from torch_cfd.grid import Grid

SPOTS = 6
"""In `initial_spots`: their fronts then meet early, which breaks their circular symmetry."""


@dataclass(eq=False)
class GrayScott(Closed):
    """∂t u = D_u Δu − uv² + feed·(1 − u) + f and ∂t v = D_v Δv + uv² − (feed + kill)·v.

    Arrays hold (u, v) as (..., 2, *grid.shape), in one to three dimensions.

    Args:
        grid: The box and its resolution.
        diffusivities: (D_u, D_v).
        feed: The rate at which fresh u replaces the mixture.
        kill: The rate at which v decays.
        forcing: f.
        closure: A model from `torch_cfd.closures`, a module or function of the fields, or a list of these.
    """

    grid: Grid
    diffusivities: Sequence[Parameter]
    feed: Parameter
    kill: Parameter
    forcing: ForcingLike = None
    _: KW_ONLY
    closure: Any = None

    unknowns = (Variable("u"), Variable("v"))
    parameter_axes: ClassVar[Mapping[str, int]] = {"diffusivities": 1}

    def __post_init__(self) -> None:
        self.linear()  # refuses bad parameters at once
        self.require_fitting_closure()

    def linear(self) -> list[Tensor]:
        squared = self.grid.wavenumber_squared()
        of_u, of_v = self.each_coefficient(self.diffusivities, "diffusivities", 2)
        feed = self.coefficient(self.feed, "feed")
        return [-of_u * squared - feed, -of_v * squared - feed - self.coefficient(self.kill, "kill")]

    def constant_part(self) -> Tensor:
        """The constant `feed` in ∂t u."""
        return torch.where(self.grid.wavenumber_squared() == 0, self.coefficient(self.feed, "feed"), 0.0)

    def polynomial(self) -> PolynomialTerm:
        return PolynomialTerm.of(
            self.grid,
            factors=[{0: 1}, {1: 1}],
            products=lambda u, v: [u * v * v],
            tendencies=[{0: -1}, {0: 1}],
            alike=[(0, 1)],
        )

    def quantities(self) -> dict[str, Quantity]:
        """mean(u² + v²)/2 stands in for an energy. The reaction keeps the mass, mean(u + v)."""
        axes = self.grid.axes
        return {
            "energy": Quantity(lambda squared: {0: 1.0, 1: 1.0}),
            "mass": Quantity(function=lambda fields: fields.mean(axes).sum(-1), conserved=True),
        }

    def symmetries(self) -> list[Symmetry]:
        return [self.mirror(0), *(self.swap(0, axis) for axis in range(1, self.grid.ndim))]

    def initial_spots(self, key: initial.Key, wavenumber: float, amplitude: float) -> Tensor:
        """The unreacted state (1, 0) with spots at random places, in which v takes u's place: (2, *grid.shape).

        Args:
            key: Seeds their places.
            wavenumber: The inverse of their width.
            amplitude: The top value of v.
        """
        spots = initial.bumps(self.grid, key, SPOTS, 1 / wavenumber)
        covered = 1 - (1 - spots).prod(0)  # it stays below 1 where spots overlap
        return torch.stack([1 - amplitude * covered, amplitude * covered])

"""Forces that pull the fluid towards a given velocity inside a region."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.forcings.base import Forced, Forcing, NamedForcing, summed
from torch_cfd.forcings.obstacles.masks import BALANCED_EDGE, Region, mask_spectrum, sharpest_edges, wall_offset
from torch_cfd.grid import Grid
from torch_cfd.kinematics import mean_flow_of, velocity_of
from torch_cfd.parameters import Parameter, Selection
from torch_cfd.shapes import Shape, as_numbers, as_positive

EDGE_CROSSINGS = 0.25
"""A fitted permeability is at most this share of the time that the flow takes to cross an edge."""
FORCE_NAMES = ("drag", "lift", "side force")


class Penalty(NamedForcing):
    """The force −rate(x) · (u − target), where u includes the equation's mean flow."""

    depends_on_state = True
    region: Region
    edge: float

    @abstractmethod
    def rate(self, grid: Grid) -> Tensor:
        """The modes (*modes) on `grid` of the rate, in double precision on the CPU."""

    @abstractmethod
    def target(self, equation: Forced) -> Tensor:
        """The velocity (axis,) that it pulls towards, less the mean flow of `equation`."""

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        grid = equation.grid
        rate = grid.padded.to_physical(self.rate(grid).to(state))
        product = grid.pointwise(lambda velocity: rate * velocity, velocity_of(equation, state), degree=2)
        return source_of(equation, self.pull(equation).to(state) - product)

    def pull(self, equation: Forced) -> Tensor:
        """The force (axis, *modes) on fluid that moves with the mean flow of `equation`."""
        grid = equation.grid
        return self.target(equation).view(-1, *[1] * grid.ndim) * self.rate(grid)

    def force(self, flow: Any, fields: Tensor) -> Tensor:
        """The force of the fluid on the region, at a density of 1. In 2-D it is that on a unit of span.

        Args:
            flow: The equation.
            fields: (..., *field_shape), such as the frames that `solve` returns.

        Returns:
            (..., axis), differentiable in the fields and in the region.
        """
        grid = flow.grid
        velocity = velocity_of(flow, flow.to_state(fields))
        rate = self.rate(grid)
        weights = (rate.conj() * grid.multiplicity()).to(velocity)
        mean = (weights * velocity).real.sum(grid.axes)
        mean_pull = self.target(flow) * rate.flatten()[0].real
        return math.prod(grid.length) * (mean - mean_pull.to(mean))

    def resampled(self, origin: Forced) -> Forcing:
        return self

    def select(self, sample: Selection, batch_shape: Sequence[int]) -> Forcing:
        return self

    def _check_region(self) -> None:
        if not isinstance(self.region, Shape | Tensor | np.ndarray):
            raise InputError(f"a region must be one of `shapes`, or an array; got {type(self.region).__name__}")
        if isinstance(self.edge, Tensor) or not 0 <= self.edge < math.inf:
            raise InputError(f"edge must be a plain number, 0 or more; got {self.edge!r}")


@dataclass(frozen=True, eq=False)
class Obstacle(Penalty):
    """A solid body or wall: the force −mask · (u − velocity) / permeability. `fitted` picks the numbers for a grid.

    Args:
        region: A shape, or an array over the whole box at any resolution, with 1 in the solid and 0 in the fluid.
        permeability: The time in which the solid stops the fluid in it.
        edge: The standard deviation of the Gaussian that blurs the surface. It is never below 0.8 cells.
        inset: How far inside a shape's surface the mask is ½.
        velocity: That of the solid's surface, such as a sliding wall's. The region stays in place.
    """

    region: Region
    permeability: Parameter
    _: KW_ONLY
    edge: float = 0.0
    inset: float = 0.0
    velocity: Sequence[Parameter] = ()

    def __post_init__(self) -> None:
        self._check_region()
        as_positive(self.permeability, "the permeability")
        if isinstance(self.inset, Tensor) or not math.isfinite(self.inset):
            raise InputError(f"inset must be a plain, finite number; got {self.inset!r}")
        if self.inset and not isinstance(self.region, Shape):
            raise InputError("an array has no surface to inset; give a shape, such as a Polygon")

    @classmethod
    def fitted(
        cls, region: Region, grid: Grid, viscosity: float, speed: float, velocity: Sequence[Parameter] = ()
    ) -> Self:
        """The sharpest obstacle that a grid holds, with its no-slip wall on the region's surface.

        Args:
            region: As in the class, like `velocity`.
            grid: The equation's grid. Its finest axis sets the edge.
            viscosity: The equation's.
            speed: The flow's typical speed.
        """
        viscosity = as_positive(viscosity, "the viscosity").item()
        speed = as_positive(speed, "the speed").item()
        edge = min(sharpest_edges(grid))
        if not isinstance(region, Shape):  # it cannot be inset, so only the balanced permeability serves
            edge = max(edge, min(sharpest_edges(Grid(np.shape(region), grid.length))))
            return cls(region, (edge / BALANCED_EDGE) ** 2 / viscosity, edge=edge, velocity=velocity)
        permeability = min((edge / BALANCED_EDGE) ** 2 / viscosity, EDGE_CROSSINGS * edge / speed)
        inset = wall_offset(edge, viscosity, permeability)
        return cls(region, permeability, edge=edge, inset=inset, velocity=velocity)

    def mask(self, grid: Grid) -> Tensor:
        """The mask (*grid.shape) as the solver sees it on `grid`."""
        return grid.to_physical(mask_spectrum(self.region, grid, self.edge, self.inset))

    def rate(self, grid: Grid) -> Tensor:
        permeability = as_positive(self.permeability, "the permeability")
        return mask_spectrum(self.region, grid, self.edge, self.inset) / permeability

    def target(self, equation: Forced) -> Tensor:
        stream = mean_flow_of(equation)
        if stream.ndim > 1:
            raise InputError("an obstacle needs one mean_flow for all samples")
        if not len(self.velocity):
            return -stream
        velocity = as_numbers(self.velocity, "the obstacle's velocity", axes=1)
        if len(velocity) != len(stream):
            raise InputError(f"the obstacle's velocity needs {len(stream)} components; got {len(velocity)}")
        return velocity - stream

    def report(self, equation: Forced, fields: Tensor) -> dict[str, Tensor]:
        return dict(zip(FORCE_NAMES, self.force(equation, fields).unbind(-1)))


@dataclass(frozen=True, eq=False)
class Sponge(Penalty):
    """Removes a wake before it wraps around the box, by the force −strength · mask · (u − mean_flow).

    Args:
        region: A shape, usually a `Slab` across the stream, or an array as for an `Obstacle`.
        strength: The rate of damping. A wake that crosses a width w at the speed U shrinks by exp(−strength · w / U).
        edge: As for an `Obstacle`. A wide edge disturbs the flow before it least.
    """

    region: Region
    strength: Parameter
    _: KW_ONLY
    edge: float = 0.0

    def __post_init__(self) -> None:
        self._check_region()
        as_positive(self.strength, "the sponge's strength")

    def rate(self, grid: Grid) -> Tensor:
        return mask_spectrum(self.region, grid, self.edge, 0.0) * as_positive(self.strength, "the sponge's strength")

    def target(self, equation: Forced) -> Tensor:
        return torch.zeros(equation.grid.ndim, dtype=torch.float64)


def source_of(equation: Forced, force: Tensor) -> Tensor:
    """What a `force` (..., axis, *modes) adds to ∂t of all fields of `equation`, as (..., field, *modes)."""
    source = equation.source_of_force(force)
    return equation.constrained(summed([source], equation, source))


def total_rate(forcings: Sequence[Forcing], grid: Grid) -> Tensor | None:
    """The sum (*modes) on `grid` of the rates of the penalties among `forcings`, or None if there are none."""
    rates = [part.rate(grid) for part in forcings if isinstance(part, Penalty)]
    return sum(rates[1:], rates[0]) if rates else None


@torch.no_grad()
def stiffness(forcings: Sequence[Forcing], grid: Grid) -> float:
    """The highest rate anywhere on `grid` at which the penalties among `forcings` damp the flow."""
    rate = total_rate(forcings, grid)
    return 0.0 if rate is None else grid.to_physical(rate.detach()).max().item()

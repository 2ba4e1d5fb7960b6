"""The shapes of obstacles and sponges. Any of their numbers may be a tensor that requires gradients."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.parameters import Parameter

__all__ = ["Airfoil", "Circle", "Polygon", "Shape", "Slab"]

NACA_THICKNESS = (0.2969, -0.1260, -0.3516, 0.2843, -0.1036)
"""The half-thickness over 5 t is these times √x, x, x², x³ and x⁴. The last one closes the trailing edge."""
AIRFOIL_PANELS = 64
"""On each side. The polygon then lies within 1e-4 chords of the curve."""
ON_SIDE = 1e-10
"""A point this near to a polygon's side, as a share of the polygon's size, lies on it."""
PAIRS_AT_ONCE = 2**18
"""Of a point and a polygon's side, so that temporaries stay in the cache."""


class Shape(ABC):
    """A region of the periodic box. A subclass is a dataclass whose `distance` depends on its fields alone."""

    @abstractmethod
    def distance(self, grid: Grid, reach: float = math.inf) -> Tensor:
        """The distance from each point of a grid to the surface, negative inside.

        Args:
            grid: The box and its points.
            reach: Where the distance is larger than this, any value from `reach` on may stand for it.

        Returns:
            Float64 on the CPU, in a shape that broadcasts to `grid.shape`.
        """


@dataclass(frozen=True)
class Circle(Shape):
    """A disc in 2-D. In 3-D it is a sphere, or a cylinder along z if its centre has two coordinates.

    Args:
        centre: (x, y) or (x, y, z).
        radius: Half its diameter.
    """

    centre: Sequence[Parameter] | Tensor
    radius: Parameter

    def distance(self, grid: Grid, reach: float = math.inf) -> Tensor:
        offsets = _offsets(grid, as_numbers(self.centre, "the centre", axes=1))
        radius = as_positive(self.radius, "the radius")
        _require_room(grid, [2 * radius] * len(offsets))
        return _root(torch.as_tensor(sum(offset**2 for offset in offsets))) - radius


@dataclass(frozen=True)
class Slab(Shape):
    """All points between two planes: a wall, or the place of a sponge.

    Args:
        axis: The one that the planes cut: 0, 1 or 2 for x, y or z.
        start: Where it begins on that axis.
        stop: Where it ends. Either may lie outside the box, around which the slab then wraps.
    """

    axis: int
    start: Parameter
    stop: Parameter

    def distance(self, grid: Grid, reach: float = math.inf) -> Tensor:
        if self.axis not in range(grid.ndim):
            raise InputError(f"the axis of a slab must be one of {list(range(grid.ndim))}; got {self.axis!r}")
        start = as_numbers(self.start, "the slab's start")
        width = as_positive(as_numbers(self.stop, "the slab's stop") - start, "the slab's width, stop − start,")
        _require_room(grid, [*[0 * width] * self.axis, width])
        offset = _wrapped(grid.coordinates()[self.axis] - (start + width / 2), grid.length[self.axis])
        return offset.abs() - width / 2


@dataclass(frozen=True)
class Polygon(Shape):
    """A polygon in the x–y plane. In 3-D it spans z.

    Args:
        corners: (corner, 2), in order around it.
    """

    corners: Sequence[Sequence[Parameter]] | Tensor

    def distance(self, grid: Grid, reach: float = math.inf) -> Tensor:
        corners = as_numbers(self.corners, "the corners", axes=2)
        if len(corners) < 3 or corners.shape[1] != 2:
            raise InputError(f"a polygon needs three or more corners (x, y); got the shape {tuple(corners.shape)}")
        lowest, highest = corners.detach().aminmax(dim=0)
        middle = (lowest + highest) / 2
        x, y = _offsets(grid, middle)
        _require_room(grid, list(highest - lowest))
        starts = corners - middle
        ends = starts.roll(-1, 0)
        is_inside = _is_inside(x, y, starts.detach(), ends.detach())

        # Farther from the bounding box than `reach`, the distance to that box serves.
        gap_x, gap_y = (offset.abs() - half for offset, half in zip((x, y), (highest - lowest) / 2))
        to_box = torch.maximum(gap_x, gap_y)
        is_near = to_box < reach
        points = torch.stack(torch.broadcast_tensors(x, y), -1)[is_near]
        nearest = _nearest_sides(points, starts.detach(), ends.detach())  # only that side enters the graph
        near = _root(_squared_distance(points, starts[nearest], ends[nearest]))
        near = torch.where(is_inside[is_near], -near, near)

        # On a side itself the root has no gradient, but the height above the side's line has.
        sides = (ends - starts)[nearest]
        turning = _cross(starts, ends).sum().sign()
        height = turning * _cross(points - starts[nearest], sides) / _root(sides.square().sum(1))
        is_on_side = near.abs() < ON_SIDE * (highest - lowest).max()
        return to_box.masked_scatter(is_near, torch.where(is_on_side, height, near))


@dataclass(frozen=True)
class Airfoil(Shape):
    """A four-digit NACA profile that faces a stream along +x. In 3-D it spans z. The defaults give the NACA 0012.

    Args:
        nose: (x, y) of the leading edge, about which it turns.
        chord: Its length.
        angle: The angle of attack in degrees. A positive one lifts it towards +y.
        thickness: As a share of the chord: the last two digits, over 100.
        camber: The height of the mean line, as a share of the chord: the first digit, over 100.
        camber_position: Where the mean line is highest, as a share of the chord: the second digit, over 10.
    """

    nose: Sequence[Parameter] | Tensor
    chord: Parameter = 1.0
    angle: Parameter = 0.0
    thickness: Parameter = 0.12
    camber: Parameter = 0.0
    camber_position: Parameter = 0.4

    def distance(self, grid: Grid, reach: float = math.inf) -> Tensor:
        return Polygon(self.outline()).distance(grid, reach)

    def outline(self) -> Tensor:
        """Points (corner, 2) from the nose along the upper side to the tail, and back along the lower side."""
        nose = as_numbers(self.nose, "the nose", axes=1)
        if len(nose) != 2:
            raise InputError(f"the nose needs two coordinates; got {len(nose)}")
        x = (1 - torch.linspace(0, math.pi, AIRFOIL_PANELS + 1, dtype=torch.float64).cos()) / 2
        powers = (x.sqrt(), x, x**2, x**3, x**4)
        profile = sum(coefficient * power for coefficient, power in zip(NACA_THICKNESS, powers))
        half_thickness = 5 * as_positive(self.thickness, "the thickness") * profile
        height, slope = self._mean_line(x)
        # Points are complex numbers x + iy, so that a product turns them.
        mean_line = torch.complex(x, height)
        upward = 1j * half_thickness * torch.exp(1j * slope.atan())
        upper = mean_line + upward
        lower = mean_line - upward
        turn = torch.exp(-1j * torch.deg2rad(as_numbers(self.angle, "the angle")))
        outline = torch.cat([upper, lower[1:-1].flip(0)]) * turn * as_positive(self.chord, "the chord")
        return nose + torch.view_as_real(outline)

    def _mean_line(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Its height and slope at `x`: two parabolas that meet at their top."""
        camber = as_numbers(self.camber, "the camber")
        top = as_positive(self.camber_position, "camber_position")
        if top >= 1:
            raise InputError(f"camber_position must lie between 0 and 1; got {top.item():g}")
        reach = torch.where(x < top, top, 1 - top)
        return camber * (1 - ((x - top) / reach) ** 2), -2 * camber * (x - top) / reach**2


def as_numbers(value: Any, name: str, axes: int = 0) -> Tensor:
    """A finite float64 tensor on the CPU that keeps its gradients.

    Args:
        value: A number, an array, or nested sequences of these.
        name: What to call it in an error.
        axes: How many axes it must have.
    """
    try:
        tensor = _stacked(value)
    except (RuntimeError, TypeError, ValueError):
        raise InputError(f"{name} must hold real numbers, in rows of equal length; got {value!r}") from None
    if tensor.ndim != axes:
        wanted = ("one number", "a list of numbers")[axes] if axes < 2 else f"an array with {axes} axes"
        raise InputError(f"{name} must be {wanted}, which all samples share; got the shape {tuple(tensor.shape)}")
    if not tensor.isfinite().all():
        raise InputError(f"{name} holds NaN or infinite values")
    return tensor


def as_positive(value: Any, name: str) -> Tensor:
    """`as_numbers` for one `value` above zero, which errors call `name`."""
    tensor = as_numbers(value, name)
    if tensor <= 0:
        raise InputError(f"{name} must be positive; got {tensor.item():g}")
    return tensor


def _stacked(value: Any) -> Tensor:
    if isinstance(value, list | tuple):
        return torch.stack([_stacked(item) for item in value])
    return torch.as_tensor(value, dtype=torch.float64).cpu()


def _wrapped(offset: Tensor, length: float) -> Tensor:
    """The offset from the nearest periodic image."""
    return offset - length * (offset / length).round()


def _offsets(grid: Grid, centre: Tensor) -> list[Tensor]:
    """Each coordinate of `grid` from the nearest image of `centre`, for as many axes as that has."""
    if not 2 <= len(centre) <= grid.ndim:
        raise InputError(f"a shape with {len(centre)} coordinates does not suit a grid of {grid.ndim} dimensions")
    axes = zip(grid.coordinates(), centre, grid.length)
    return [_wrapped(points - middle, length) for points, middle, length in axes]


def _require_room(grid: Grid, extents: Sequence[Tensor]) -> None:
    for axis, extent, length in zip("xyz", extents, grid.length):
        if extent >= length:
            raise InputError(f"the shape spans {extent.item():g} along {axis}, and the box only {length:g}")


def _root(squared: Tensor) -> Tensor:
    """A square root whose gradient at 0 is 0."""
    return squared.clamp(min=torch.finfo(squared.dtype).tiny).sqrt()


def _cross(first: Tensor, second: Tensor) -> Tensor:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


def _squared_distance(points: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """From points to segments, all (..., 2)."""
    along_x, along_y = (ends - starts).unbind(-1)
    x = points[..., 0] - starts[..., 0]
    y = points[..., 1] - starts[..., 1]
    squared_length = (along_x**2 + along_y**2).clamp(min=torch.finfo(x.dtype).tiny)
    share = ((x * along_x + y * along_y) / squared_length).clamp(0, 1)
    return (x - share * along_x) ** 2 + (y - share * along_y) ** 2


def _nearest_sides(points: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """The index of the nearest side for each of the `points` (point, 2)."""
    pieces = points[:, None].split(max(1, PAIRS_AT_ONCE // len(starts)))
    return torch.cat([_squared_distance(piece, starts, ends).argmin(1) for piece in pieces])


def _is_inside(x: Tensor, y: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """For the points that `x` and `y` span, whether a ray towards +x crosses an odd number of sides."""
    is_inside = torch.zeros(torch.broadcast_shapes(x.shape, y.shape), dtype=torch.bool)
    for (start_x, start_y), (end_x, end_y) in zip(starts, ends):
        straddles = (start_y > y) != (end_y > y)
        crossing = start_x + (y - start_y) * (end_x - start_x) / (end_y - start_y)
        is_inside = is_inside ^ (straddles & (x < crossing))
    return is_inside

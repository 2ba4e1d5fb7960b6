"""A cylinder at Re = 100: how its drag and its shedding converge with the grid and with the box.

Lengths are in diameters, and speeds in that of the stream.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

import torch_cfd as cfd
from benchmarks.harness import Bench, Row

VISCOSITY = 0.01
PUBLISHED = {"Strouhal": 0.165, "drag": 1.34}
"""In an open stream."""

TARGET = 5.0
"""Per cent."""

CELLS = (12, 16, 24, 32, 48, 64)
"""Across the cylinder, in the smallest box. With 32 it is the preset."""
HEIGHTS = (8, 16, 32)
"""Of the boxes, which are twice as long. The cylinder stands half a height behind the sponge."""
CELLS_IN_LARGE_BOXES = 16
SPONGE_SHARE = 1 / 8
SPONGE_DAMPING = 8.0
"""The sponge takes this share of the box's length, and shrinks a wake by this many factors of e."""

TOLERANCE = 1e-3
SAMPLING = 0.25
"""The time between readings of the force, about 24 in a period."""
READINGS_AT_ONCE = 8
MEASURED_TIME = 18.0
"""It holds two whole periods, wherever it begins."""
FIRST_SETTLING = 60.0
FINER_SETTLING = 12.0
WIDER_SETTLING = 40.0
"""The time before measuring: from a kick, from a coarser grid's wake, and from a smaller box's."""


class Wake(NamedTuple):
    """An equation, and its vorticity (nx, ny) at one time."""

    flow: cfd.NavierStokes2D
    vorticity: Tensor


def cylinder(bench: Bench) -> Iterator[Row]:
    """A cylinder at Re = 100 on finer grids and in larger boxes, against the published values for an open stream.

    The allowance for blockage is the ratio between the smallest box and a parabola in 1/height through all three,
    taken at 0. The last rows divide the smallest box's values by it.
    """
    wakes: dict[int, Wake] = {}
    by_cells = {}
    for coarser, cells in zip([None, *CELLS], CELLS):
        flow = stream_past_cylinder(cells, HEIGHTS[0])
        start = flow.grid.resample(wakes[coarser].vorticity) if coarser else _kick(flow.grid).to(bench.device)
        wakes[cells], by_cells[cells] = measured(Wake(flow, start), FINER_SETTLING if coarser else FIRST_SETTLING)
        yield {"case": f"{cells} cells, height {HEIGHTS[0]}"} | by_cells[cells]

    wake = wakes[CELLS_IN_LARGE_BOXES]
    by_height = [by_cells[CELLS_IN_LARGE_BOXES]]
    for height in HEIGHTS[1:]:
        flow = stream_past_cylinder(CELLS_IN_LARGE_BOXES, height)
        wake, numbers = measured(Wake(flow, _embedded(wake, flow.grid)), WIDER_SETTLING)
        by_height.append(numbers)
        yield {"case": f"{CELLS_IN_LARGE_BOXES} cells, height {height}"} | numbers

    allowance = {name: blockage([numbers[name] for numbers in by_height]) for name in PUBLISHED}
    yield {"case": f"allowance for height {HEIGHTS[0]}"} | allowance
    for cells, numbers in by_cells.items():
        values = {name: numbers[name] / allowance[name] for name in PUBLISHED}
        misses = {f"{name} off, %": 100 * (values[name] / PUBLISHED[name] - 1) for name in PUBLISHED}
        yield {"case": f"{cells} cells, open stream"} | values | misses


def meets_published(rows: list[Row]) -> bool:
    """Whether the finest grid among the `rows` of `cylinder` is within the target."""
    return all(abs(rows[-1][f"{name} off, %"]) < TARGET for name in PUBLISHED)


def blockage(values: list[float]) -> float:
    """The first of the `values` for the `HEIGHTS`, over their limit in an infinite box."""
    parabola = np.polynomial.Polynomial.fit(1 / np.array(HEIGHTS), values, 2)
    return values[0] / parabola(0)


def stream_past_cylinder(cells: int, height: int) -> cfd.NavierStokes2D:
    """The equation with so many `cells` across the cylinder, in a box of this `height`."""
    length = 2 * height
    grid = cfd.Grid((length * cells, height * cells), (length, height))
    body = cfd.Obstacle.fitted(cfd.shapes.Circle((height / 2, height / 2), 0.5), grid, VISCOSITY, speed=1.0)
    width = SPONGE_SHARE * length
    sponge = cfd.Sponge(cfd.shapes.Slab(0, length - width, length), SPONGE_DAMPING / width, edge=width / 5)
    return cfd.NavierStokes2D(grid, VISCOSITY, mean_flow=(1.0, 0.0), forcing=[body, sponge])


def measured(wake: Wake, settling: float) -> tuple[Wake, dict[str, float]]:
    """Let a `wake` settle for the time `settling`, and measure it. Returns its last state and its numbers."""
    flow = wake.flow
    body, _ = flow.forcings
    frames = cfd.solve(flow, wake.vorticity, [settling], tolerance=TOLERANCE)
    times = SAMPLING * np.arange(1, READINGS_AT_ONCE + 1)
    forces = []
    while len(forces) * SAMPLING < MEASURED_TIME:
        frames = cfd.solve(flow, frames[-1], times, tolerance=TOLERANCE)
        forces += body.force(flow, frames).tolist()
    drag, lift = 2 * np.array(forces).T
    return Wake(flow, frames[-1]), shedding(drag, lift)


def shedding(drag: np.ndarray, lift: np.ndarray) -> dict[str, float]:
    """The Strouhal number, the mean of `drag` and the amplitude of `lift`, over the whole periods that they hold."""
    times = SAMPLING * np.arange(len(lift))
    before = np.flatnonzero((lift[:-1] < 0) & (lift[1:] >= 0))
    rises = times[before] + SAMPLING * lift[before] / (lift[before] - lift[before + 1])
    periods = CubicSpline(times, np.stack([drag, lift**2], 1))
    mean_drag, mean_square_lift = periods.integrate(rises[0], rises[-1]) / (rises[-1] - rises[0])
    return {"Strouhal": 1 / np.diff(rises).mean(), "drag": mean_drag, "lift": np.sqrt(2 * mean_square_lift)}


def _kick(grid: cfd.Grid) -> Tensor:
    """A vortex behind the cylinder, which starts the shedding sooner than round-off would."""
    x, y = (points - grid.length[1] / 2 for points in grid.coordinates())
    vortex = 2 * torch.exp(-2 * ((x - 1.5) ** 2 + y**2))
    return (vortex - vortex.mean()).float()


def _embedded(wake: Wake, grid: cfd.Grid) -> Tensor:
    """The vorticity of `wake` around the cylinder of a larger box `grid`, whose cells have the same size."""
    columns, rows = wake.vorticity.shape
    margin = (grid.shape[1] - rows) // 2
    return torch.nn.functional.pad(wake.vorticity, (margin, margin, margin, grid.shape[0] - columns - margin))

"""Accuracy studies: the presets' grids and steps, and the 3-D Taylor–Green vortex."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from benchmarks.harness import Bench, Row
from benchmarks.solver import initial_fields
from torch_cfd import diagnostics
from torch_cfd.equations.base import Equation
from torch_cfd.grid import Grid
from torch_cfd.runs import flows
from torch_cfd.runs.presets import PRESETS
from torch_cfd.runs.settings import RunSettings
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.solver import solve, trajectory


class Study(NamedTuple):
    """How one preset's accuracy is measured.

    Args:
        horizon: The length of a forecast.
        samples: How many trajectories.
        grids: The sizes to try.
        reference_grid: The size that gives the truth.
        spin_up: The time in which the flow develops, if that is not its warm-up.
    """

    horizon: float
    samples: int
    grids: tuple[int, ...]
    reference_grid: int
    spin_up: float = 0.0


STUDIES = {
    "forced-turbulence": Study(8.0, 8, (32, 40, 48, 64), 128),
    "decaying-turbulence": Study(0.55, 2, (96, 128, 160, 192, 256), 384),
    "kolmogorov": Study(0.88, 1, (128, 160, 192, 256), 512),
    "korteweg-de-vries": Study(0.2, 4, (128,), 256, spin_up=0.8),
    "quasi-geostrophic": Study(1.0, 2, (64,), 128),
    "quasi-geostrophic-layers": Study(10.0, 2, (64,), 128, spin_up=300),
    "surface-quasi-geostrophic": Study(2.5, 2, (96,), 192, spin_up=10),
    "boussinesq": Study(1.0, 2, (96,), 192, spin_up=4),
    "boussinesq-3d": Study(1.0, 1, (32,), 48, spin_up=1),
    "magnetohydrodynamics": Study(0.4, 2, (128,), 256, spin_up=1.6),
    "gray-scott": Study(200.0, 2, (96,), 160, spin_up=800),
}

# The spin-up need only give a developed flow, so it is cheap and rough.
SPIN_UP_GRID = 192
SPIN_UP_TIME = 30
SPIN_UP_TOLERANCE = 1e-3

# The Taylor–Green vortex at Re = 1600 on 512³.
REFERENCE_PEAK = 0.01286
REFERENCE_PEAK_TIME = 8.97


def convergence(bench: Bench) -> Iterator[Row]:
    """The worst error of the stored field over one horizon, from a developed flow, against a finer float64 run."""
    for name, study in STUDIES.items():
        settings = PRESETS[name].settings
        stored = Grid(settings.stored_shape)
        reference = flows.build_equation(settings, (study.reference_grid,) * settings.ndim)
        start = _developed(settings, study, reference, bench.device)
        truth = stored.resample(solve(reference, start.double(), [study.horizon], tolerance=settings.tolerance / 100))

        cases = [(size, settings.tolerance) for size in study.grids]
        cases += [(settings.min_grid, settings.tolerance * factor) for factor in (10, 0.1)]
        for size, tolerance in cases:
            flow = flows.build_equation(settings, (size,) * settings.ndim)
            result = solve(flow, flow.grid.resample(start), [study.horizon], tolerance=tolerance)
            errors = diagnostics.relative_error(stored.resample(result), truth, len(flow.field_shape))
            is_default = size == settings.min_grid and tolerance == settings.tolerance
            yield {
                "case": name,
                "grid": size,
                "tolerance": tolerance,
                "error": errors.max().item(),
                "default": "yes" if is_default else "",
            }


def taylor_green(bench: Bench) -> Iterator[Row]:
    """The dissipation of the 3-D Taylor–Green vortex at Re = 1600 on 128³, against the peak on 512³."""
    settings = PRESETS["taylor-green-3d"].settings
    flow = flows.build_equation(settings, settings.computing_shape)
    times = np.arange(121) / 10
    state = flow.to_state(initial_fields(settings, 1, bench.device))
    curve = []
    for block in trajectory(Integrator(flow, state), state, times, None, tolerance=settings.tolerance):
        curve += [diagnostics.dissipation(flow, flow.to_field(frame)).item() for frame in block.frames[0]]
    peak = int(np.argmax(curve))
    yield {
        "case": "128³, 3/2 rule",
        "peak": curve[peak],
        "time": times[peak],
        "height off, %": 100 * (curve[peak] / REFERENCE_PEAK - 1),
        "time off, %": 100 * (times[peak] / REFERENCE_PEAK_TIME - 1),
        "curves": list(zip(times.tolist(), curve)),
    }


def _developed(settings: RunSettings, study: Study, reference: Equation, device: str) -> Tensor:
    """Fields (sample, ...) on the grid of `reference`, after half a horizon there has filled their small scales."""
    rough = settings.but(grid=min(study.grids[-1], SPIN_UP_GRID), dtype="float32")
    flow = flows.build_equation(rough, rough.computing_shape)
    fields = initial_fields(rough, study.samples, device)
    time = study.spin_up or min(settings.warmup, SPIN_UP_TIME)
    fields = solve(flow, fields, [time], tolerance=SPIN_UP_TOLERANCE)[:, 0]
    return solve(reference, reference.grid.resample(fields), [study.horizon / 2], tolerance=SPIN_UP_TOLERANCE)[:, 0]

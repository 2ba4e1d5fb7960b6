"""Accuracy studies: the presets' grids and steps, and the 3-D Taylor–Green vortex."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.harness import Bench, Row
from benchmarks.solver import initial_fields
from torch_cfd import diagnostics
from torch_cfd.grid import Grid
from torch_cfd.runs import flows
from torch_cfd.runs.presets import PRESETS
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.solver import solve, trajectory

STUDIES = {
    "forced-turbulence": (8.0, 8, (32, 40, 48, 64), 128),
    "decaying-turbulence": (0.55, 2, (96, 128, 160, 192, 256), 384),
    "kolmogorov": (0.88, 1, (128, 160, 192, 256), 512),
}
"""For each preset: the forecast horizon, the samples, the grids to try, and the reference grid."""


def convergence(bench: Bench) -> Iterator[Row]:
    """The worst error of the stored 64² field over one horizon, from a developed flow, against a finer float64 run."""
    for name, (horizon, batch, sizes, finest) in STUDIES.items():
        flow = PRESETS[name].flow
        spun = flow.but(grid=min(sizes[-1], 192), dtype="float32")
        start = solve(
            flows.build_equation(spun, spun.computing_shape),
            initial_fields(spun, batch, bench.device),
            [min(flow.warmup, 30)],
            tolerance=1e-3,
        )[:, 0]
        reference = flows.build_equation(flow, (finest, finest))
        start = solve(reference, reference.grid.resample(start), [horizon / 2], tolerance=1e-3)[
            :, 0
        ]  # fills its small scales
        stored = Grid(flow.stored_shape)
        truth = stored.resample(solve(reference, start.double(), [horizon], tolerance=flow.tolerance / 100))
        for size, tolerance in [
            *((n, flow.tolerance) for n in sizes),
            *((flow.min_grid, flow.tolerance * factor) for factor in (10, 0.1)),
        ]:
            equation = flows.build_equation(flow, (size, size))
            result = solve(equation, equation.grid.resample(start), [horizon], tolerance=tolerance)
            error = diagnostics.relative_error(stored.resample(result), truth).max().item()
            yield {
                "case": name,
                "grid": size,
                "tolerance": tolerance,
                "error": error,
                "default": "yes" * ((size, tolerance) == (flow.min_grid, flow.tolerance)),
            }


def taylor_green(bench: Bench) -> Iterator[Row]:
    """The dissipation of the 3-D Taylor–Green vortex at Re = 1600 on 128³. At 512³ it peaks at 0.01286, at t = 8.97."""
    flow = PRESETS["taylor-green-3d"].flow
    equation, times = flows.build_equation(flow, flow.computing_shape), np.arange(121) / 10
    state, curve = equation.to_state(initial_fields(flow, 1, bench.device)), []
    for block in trajectory(Integrator(equation, state), state, times, None, tolerance=flow.tolerance):
        curve += [diagnostics.dissipation(equation, equation.to_field(frame)).item() for frame in block.frames[0]]
    peak = int(torch.tensor(curve).argmax())
    row = {"case": "128³, 3/2 rule", "peak": curve[peak], "time": times[peak]}
    yield row | {
        "height off, %": 100 * (curve[peak] / 0.01286 - 1),
        "time off, %": 100 * (times[peak] / 8.97 - 1),
        "curves": list(zip(times.tolist(), curve)),
    }

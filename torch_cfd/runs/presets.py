"""Named flows. docs/presets.md shows that each grid and tolerance meets its accuracy."""

import math
from typing import Any, NamedTuple

from torch_cfd.errors import InputError
from torch_cfd.runs.settings import RunSettings


class Preset(NamedTuple):
    """A flow with its initial fields, frames and numerics.

    Args:
        summary: One line for the help.
        settings: All of its settings.
        samples: The size of its dataset.
        published: The original work's numerics, where they differ from ours.
    """

    summary: str
    settings: RunSettings
    samples: int
    published: dict[str, Any]

    @property
    def flow(self) -> RunSettings:
        return self.settings


_DIAGONAL_WAVE = RunSettings(
    length=(1.0,),
    forcing="diagonal-wave",
    forcing_wavenumber=1,
    forcing_amplitude=0.1,
    initial="gaussian",
    initial_wavenumber=7,
)


def _fno_benchmark(viscosity: float, frames: int, **numerics: Any) -> Preset:
    """Point samples at t = 1, 2, …, of 1,000 trajectories for training and 200 for testing."""
    return Preset(
        f"The FNO paper's benchmark at a viscosity of {viscosity:g}, with {frames} frames.",
        _DIAGONAL_WAVE.but(viscosity=viscosity, frames=frames, warmup=1, spacing=1, sampling="points", **numerics),
        1200,
        {"grid": (256,), "dt": 1e-4, "stepper": "euler-cn", "dealias": "2/3"},
    )


PRESETS = {
    "forced-turbulence": Preset(
        "The FNO paper's flow on the unit square, driven by a diagonal wave.",
        _DIAGONAL_WAVE.but(warmup=30, spacing=0.2, tolerance=1e-5, min_grid=64),
        1296,
        {"grid": (256,), "dt": 1e-3, "stepper": "euler-cn", "dealias": "2/3"},
    ),
    "fno-1e-3": _fno_benchmark(1e-3, 50, min_grid=64, tolerance=1e-3),
    "fno-1e-4": _fno_benchmark(1e-4, 30, min_grid=96, tolerance=1e-2),
    "fno-1e-5": _fno_benchmark(1e-5, 20, min_grid=256, dealias="2/3", tolerance=1e-2),
    "decaying-turbulence": Preset(
        "McWilliams' freely decaying turbulence.",
        RunSettings(
            initial="mcwilliams",
            initial_amplitude=math.sqrt(0.5),
            warmup=4.5,
            spacing=0.055,
            min_grid=128,
            tolerance=1e-4,
        ),
        1104,
        {"grid": (256,), "dealias": "2/3"},
    ),
    "kolmogorov": Preset(
        "The BSP paper's chaotic flow, driven by the force (sin 4y, 0) against drag.",
        RunSettings(
            drag=0.1, forcing="kolmogorov", initial_amplitude=7, warmup=40, spacing=0.22, min_grid=192, tolerance=1e-3
        ),
        32,
        {"grid": (512,), "dealias": "2/3"},
    ),
    "taylor-green": Preset(
        "Decaying 2-D vortex arrays with an exact solution. Sample i has wavenumber i + 1.",
        RunSettings(
            viscosity=1e-2, initial="taylor-green", initial_wavenumber=1, frames=20, min_grid=24, dtype="float64"
        ),
        11,
        {"grid": (256,), "dt": 1e-4, "stepper": "rk2-cn"},
    ),
    "taylor-green-3d": Preset(
        "The 3-D Taylor-Green vortex at Re = 1600, which breaks down into turbulence.",
        RunSettings(
            equation="navier-stokes-3d",
            viscosity=1 / 1600,
            initial="taylor-green",
            initial_wavenumber=1,
            spacing=0.25,
            frames=49,
            resolution=(128,),
            tolerance=1e-3,
        ),
        1,
        {"grid": (512,), "dealias": "2/3"},
    ),
    "isotropic-turbulence": Preset(
        "3-D turbulence forced at |k| < 1.5, with two forced passive scalars.",
        RunSettings(
            equation="navier-stokes-3d",
            viscosity=0.01,
            diffusivities=(0.01, 0.01),
            forcing="constant-power",
            forcing_wavenumber=1.5,
            reaction_rates=(0.36, 0.55),
            initial_wavenumber=1.5,
            initial_amplitude=2,
            warmup=10,
            resolution=(32,),
            min_grid=64,
            tolerance=1e-4,
        ),
        4,
        {"grid": (128,), "resolution": (128,), "viscosity": 0.0034, "diffusivities": (0.0034, 0.0034)},
    ),
    "kuramoto-sivashinsky": Preset(
        "Spatiotemporal chaos in 1-D, on a box of length 22.",
        RunSettings(
            equation="kuramoto-sivashinsky",
            length=(22.0,),
            viscosity=1,
            initial_wavenumber=0.7,
            warmup=100,
            spacing=0.25,
            frames=1000,
            min_grid=48,
        ),
        64,
        {},
    ),
    "burgers": Preset(
        "Random 1-D waves that steepen into viscous shocks.",
        RunSettings(
            equation="burgers", viscosity=0.02, initial_wavenumber=2, spacing=0.05, resolution=(256,), min_grid=256
        ),
        256,
        {},
    ),
}


def preset_named(name: str) -> Preset:
    """The preset called `name`."""
    if name not in PRESETS:
        raise InputError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]

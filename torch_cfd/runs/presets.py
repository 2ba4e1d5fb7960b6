"""Named flows. docs/presets.md shows that each grid and tolerance meets its accuracy."""

import math
from typing import Any, NamedTuple

from torch_cfd.errors import InputError
from torch_cfd.runs import wakes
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


def _of_class(summary: str, samples: int, **settings: Any) -> Preset:
    """A preset that lists every parameter of its equation's class, so that the help can show them without torch."""
    usual: dict[str, Any] = {"dimensions": 2, "tolerance": 1e-4}
    return Preset(summary, RunSettings(**usual | settings), samples, {})


_NO_HYPERVISCOSITY = {"hyperviscosity": 0.0, "hyperviscosity_order": 2}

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
    "korteweg-de-vries": _of_class(
        "Random 1-D waves that break up into solitons.",
        64,
        equation="korteweg-de-vries",
        dimensions=1,
        parameters={"dispersion": 0.0025, "viscosity": 0.0, "advection": 1.0},
        length=(2.0,),
        initial_wavenumber=math.pi,
        spacing=0.02,
        resolution=(128,),
        min_grid=128,
    ),
    "quasi-geostrophic": _of_class(
        "Two layers whose shear feeds eddies by baroclinic instability.",
        16,
        equation="quasi-geostrophic",
        parameters={
            "stretching": [[-20.0, 20.0], [5.0, -5.0]],
            "beta": 2.0,
            "shear": [0.5, 0.0],
            "bottom_drag": 1.0,
            "viscosity": 0.0,
            "hyperviscosity": 1e-10,
            "hyperviscosity_order": 4,
        },
        initial_amplitude=10,
        warmup=30,
        min_grid=64,
    ),
    "quasi-geostrophic-layers": _of_class(
        "An ocean of three layers under a sheared current, in kilometres and days.",
        16,
        equation="quasi-geostrophic-layers",
        parameters={
            "depths": [0.5, 1.0, 2.5],
            "reduced_gravities": [100_000.0, 50_000.0],
            "coriolis": 8.64,
            "beta": 1e-3,
            "shear": [8.0, 3.0, 0.0],
            "bottom_drag": 0.1,
            "viscosity": 0.0,
            "hyperviscosity": 2e6,
            "hyperviscosity_order": 4,
        },
        length=(1000.0,),
        initial_wavenumber=0.03,
        initial_amplitude=1,
        warmup=300,
        spacing=1,
        min_grid=64,
    ),
    "surface-quasi-geostrophic": _of_class(
        "Decaying surface buoyancy, which forms sharp fronts.",
        16,
        equation="surface-quasi-geostrophic",
        parameters={"viscosity": 0.0, "drag": 0.0, "hyperviscosity": 5e-6, "hyperviscosity_order": 2},
        initial_wavenumber=2,
        spacing=0.25,
        min_grid=96,
    ),
    "boussinesq": _of_class(
        "Light and heavy bubbles that rise and sink through a weak stratification.",
        16,
        equation="boussinesq",
        parameters={"viscosity": 5e-3, "diffusivity": 5e-3, "stratification": 0.05, "drag": 0.0} | _NO_HYPERVISCOSITY,
        initial="bubbles",
        initial_wavenumber=2.5,
        min_grid=96,
    ),
    "boussinesq-3d": _of_class(
        "Decaying 3-D turbulence under stratification and rotation.",
        4,
        equation="boussinesq-3d",
        dimensions=3,
        parameters={"viscosity": 0.01, "diffusivity": 0.01, "stratification": 4.0, "drag": 0.0, "coriolis": 1.0}
        | _NO_HYPERVISCOSITY,
        initial_wavenumber=1.5,
        initial_amplitude=1.5,
        frames=50,
        resolution=(32,),
        min_grid=32,
    ),
    "magnetohydrodynamics": _of_class(
        "The Orszag-Tang vortex, which forms current sheets. After sample 0 its phases are random.",
        16,
        equation="magnetohydrodynamics",
        parameters={"viscosity": 0.01, "resistivity": 0.01, "mean_field": [0.0, 0.0], "drag": 0.0} | _NO_HYPERVISCOSITY,
        initial="orszag-tang",
        initial_wavenumber=1,
        spacing=0.04,
        min_grid=128,
    ),
    "gray-scott": _of_class(
        "Two reacting chemicals, whose spots grow into a maze.",
        16,
        equation="gray-scott",
        parameters={"diffusivities": [2e-5, 1e-5], "feed": 0.03, "kill": 0.057},
        length=(1.0,),
        initial="spots",
        initial_wavenumber=30,
        initial_amplitude=0.5,
        spacing=20,
        min_grid=96,
    ),
    "cylinder": Preset("Vortex shedding behind a cylinder at Re = 100.", wakes.CYLINDER, 8, {}),
    "airfoil": Preset("The wake of a NACA 0012 at 6 degrees and Re = 4000.", wakes.AIRFOIL, 4, {}),
}


def preset_named(name: str) -> Preset:
    """The preset called `name`."""
    if name not in PRESETS:
        raise InputError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]

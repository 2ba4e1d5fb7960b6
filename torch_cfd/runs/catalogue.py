"""The names that settings and files may use, and what they stand for. It loads no torch."""

from typing import NamedTuple

EQUATIONS = {
    "navier-stokes-2d": "torch_cfd.equations.navier_stokes:NavierStokes2D",
    "navier-stokes-3d": "torch_cfd.equations.navier_stokes:NavierStokes3D",
    "burgers": "torch_cfd.equations.one_dimensional:Burgers",
    "kuramoto-sivashinsky": "torch_cfd.equations.one_dimensional:KuramotoSivashinsky",
    "korteweg-de-vries": "torch_cfd.equations.korteweg_de_vries:KortewegDeVries",
    "quasi-geostrophic": "torch_cfd.equations.quasi_geostrophic:QuasiGeostrophic",
    "quasi-geostrophic-layers": "torch_cfd.equations.quasi_geostrophic:QuasiGeostrophicLayers",
    "surface-quasi-geostrophic": "torch_cfd.equations.surface_quasi_geostrophic:SurfaceQuasiGeostrophic",
    "boussinesq": "torch_cfd.equations.boussinesq:Boussinesq2D",
    "boussinesq-3d": "torch_cfd.equations.boussinesq:Boussinesq3D",
    "magnetohydrodynamics": "torch_cfd.equations.magnetohydrodynamics:Magnetohydrodynamics2D",
    "gray-scott": "torch_cfd.equations.gray_scott:GrayScott",
}
"""The built-in equations. A line here makes a class known to every command and dataset."""

VELOCITY_FORM = "torch_cfd.equations.navier_stokes:NavierStokesVelocity"
"""What navier-stokes-2d stands for with `form="velocity"`."""

PARTS = {
    "kolmogorov": "torch_cfd:Kolmogorov",
    "diagonal-wave": "torch_cfd:DiagonalWave",
    "random-ring": "torch_cfd:RandomRing",
    "constant-power": "torch_cfd:ConstantPower",
    "reaction": "torch_cfd:Reaction",
    "smagorinsky": "torch_cfd.closures:Smagorinsky",
    "leith": "torch_cfd.closures:Leith",
    "dynamic-smagorinsky": "torch_cfd.closures:DynamicSmagorinsky",
    "dynamic-leith": "torch_cfd.closures:DynamicLeith",
    "gradient-model": "torch_cfd.closures:GradientModel",
    "spectral-viscosity": "torch_cfd.closures:SpectralViscosity",
    "shell-damping": "torch_cfd.closures:ShellDamping",
    "obstacle": "torch_cfd:Obstacle",
    "sponge": "torch_cfd:Sponge",
    "circle": "torch_cfd.shapes:Circle",
    "slab": "torch_cfd.shapes:Slab",
    "polygon": "torch_cfd.shapes:Polygon",
    "airfoil": "torch_cfd.shapes:Airfoil",
}
"""Dataclasses that may be a parameter's value. Settings and files hold one as {"kind": name, argument: value, ...}."""

FORCINGS: dict[str, dict[str, str]] = {
    "none": {},
    "kolmogorov": {"forcing_wavenumber": "wavenumber", "forcing_amplitude": "amplitude"},
    "diagonal-wave": {"forcing_wavenumber": "wavenumber", "forcing_amplitude": "amplitude"},
    "random-ring": {
        "forcing_wavenumber": "wavenumber",
        "injection_rate": "injection_rate",
        "correlation_time": "correlation_time",
    },
    "constant-power": {"forcing_wavenumber": "below", "injection_rate": "injection_rate"},
}
"""The parts that `--forcing` names. Each has its own settings, given with the argument that they fill."""
FORCING_SETTINGS = {name for own in FORCINGS.values() for name in own}

INITIAL_KINDS = {
    "gaussian": (1, 2),
    "mcwilliams": (2,),
    "log-normal": (1, 2, 3),
    "power-law": (1, 2, 3),
    "taylor-green": (2, 3),
    "rest": (1, 2, 3),
}
"""The initial fields that any equation can take, with the numbers of axes that they exist for."""


class Classic(NamedTuple):
    """An equation whose parameters are settings in their own right, as version 1 of the file format has them."""

    ndim: int
    parameters: tuple[str, ...]


_DAMPING = ("viscosity", "drag")
_INCOMPRESSIBLE = (*_DAMPING, "hyperviscosity", "hyperviscosity_order", "mean_flow", "diffusivities")
CLASSIC_PARAMETERS = (*_INCOMPRESSIBLE, "beta")

CLASSICS = {
    "navier-stokes-2d": Classic(2, CLASSIC_PARAMETERS),
    "navier-stokes-3d": Classic(3, _INCOMPRESSIBLE),
    "burgers": Classic(1, _DAMPING),
    "kuramoto-sivashinsky": Classic(1, _DAMPING),
}
"""This table is closed: every other equation keeps its parameters in the one setting `parameters`."""

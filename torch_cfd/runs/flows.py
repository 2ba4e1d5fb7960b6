"""Turn settings into an equation and initial fields."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_cfd import initial
from torch_cfd import operators
from torch_cfd.equations.base import Equation, Parameter
from torch_cfd.equations.navier_stokes import NavierStokes2D, NavierStokesVelocity
from torch_cfd.equations.one_dimensional import Burgers, KuramotoSivashinsky
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import DiagonalWave, ForcingLike, Kolmogorov
from torch_cfd.grid import Grid
from torch_cfd.runs.settings import Flow, Physics
from torch_cfd.forcings.stirring import ConstantPower, RandomRing, Reaction


def build_equation(
    physics: Physics,
    shape: Sequence[int],
    samples: Sequence[int] = (0,),
    viscosity: Parameter | None = None,
    source: Tensor | None = None,
) -> Equation:
    """The equation for the samples with these indices. `viscosity` and a steady `source` replace the settings'."""
    if not physics.is_classic or physics.parameters:
        raise InputError(f"{physics.equation} has no setting {next(iter(physics.parameters), '')!r}")
    grid = Grid(shape, physics.length, physics.dealias)
    forcing = _forcing(physics, samples) if source is None else grid.resample(source)
    if physics.reaction_rates:
        forcing = [forcing, Reaction(physics.reaction_rates)]
    arguments = (grid, physics.viscosity if viscosity is None else viscosity, physics.drag, forcing)
    if physics.ndim == 1:
        return (Burgers if physics.equation == "burgers" else KuramotoSivashinsky)(*arguments)
    options = physics.model_dump(
        include={"hyperviscosity", "hyperviscosity_order", "beta", "mean_flow", "diffusivities"}
    )
    return (NavierStokes2D if "vorticity" in physics.fields else NavierStokesVelocity)(*arguments, **options)


def steady_source(physics: Physics, shape: Sequence[int]) -> Tensor | None:
    """The forcing as an array shaped like the fields, if it is steady and the grid holds it."""
    if physics.forcing not in ("kolmogorov", "diagonal-wave") or 2 * physics.forcing_wavenumber >= min(shape):
        return None
    equation = build_equation(physics.but(dealias="3/2", reaction_rates=()), shape)
    example = torch.zeros((), dtype=torch.complex128)
    return equation.to_field(equation.source(0.0, example))


def viscosities(flow: Flow, samples: Sequence[int]) -> Tensor | None:
    """Each sample's own viscosity, if they differ."""
    if flow.viscosity_max is None:
        return None
    shares = np.array([np.random.default_rng([flow.seed, index, 0, 2]).random() for index in samples])
    return torch.from_numpy(flow.viscosity * (flow.viscosity_max / flow.viscosity) ** shares)


def initial_field(flow: Flow, index: int) -> Tensor:
    """Sample `index` at t = 0 on the computing grid, in float64, shaped like the equation's fields."""
    grid, key = Grid(flow.computing_shape, flow.length, flow.dealias), (flow.seed, index)
    peak, amplitude = flow.initial_wavenumber, flow.initial_amplitude
    if flow.initial == "gaussian":
        field = amplitude * initial.gaussian_random_field(grid, key, tau=peak)[None]
    elif flow.initial == "mcwilliams":
        field = initial.mcwilliams(grid, key, peak, amplitude)[None]
    elif flow.initial == "log-normal":
        field = initial.log_normal(grid, key, peak, amplitude)
    elif flow.initial == "taylor-green":
        if not float(peak).is_integer():
            raise InputError(f"initial_wavenumber must be a whole number for taylor-green; got {peak}")
        field = amplitude * initial.taylor_green(grid, int(peak) + index)
    else:
        field = torch.zeros((grid.ndim, *grid.shape), dtype=torch.float64)
    return completed(flow, grid, field, index)


def completed(flow: Flow, grid: Grid, field: Tensor, index: int) -> Tensor:
    """A vorticity or velocity (component, *shape) in the flow's form, with random fields for its scalars."""
    if "vorticity" in flow.fields and len(field) == 2:
        field = operators.vorticity(grid, field)[None]
    elif flow.fields.get("velocity") == 2 and len(field) == 1:
        field = operators.velocity(grid, field[0])
    keys = [(flow.seed, index, scalar, 3) for scalar in range(len(flow.diffusivities))]
    return torch.cat(
        [field, *(initial.log_normal(grid, key, flow.initial_wavenumber, 1.0, fields=1) for key in keys)]
    ).squeeze(0)


def _forcing(physics: Physics, samples: Sequence[int]) -> ForcingLike:
    wavenumber, amplitude, rate = physics.forcing_wavenumber, physics.forcing_amplitude, physics.injection_rate
    match physics.forcing:
        case "kolmogorov":
            return Kolmogorov(wavenumber, amplitude)
        case "diagonal-wave":
            return DiagonalWave(wavenumber, amplitude)
        case "random-ring":
            width = 4 * np.pi / max(physics.length)
            return RandomRing(wavenumber, rate, physics.correlation_time, width, physics.seed, samples)
        case "constant-power":
            return ConstantPower(rate, wavenumber)
    return None

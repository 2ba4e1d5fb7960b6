"""Initial fields for any equation, drawn at random or converted from another equation's by name."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from torch_cfd import initial, operators
from torch_cfd.equations.base import Equation
from torch_cfd.equations.variables import MOMENTUM_KINDS
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.runs.catalogue import INITIAL_KINDS
from torch_cfd.runs.settings import RunSettings

OWN_PREFIX = "initial_"
"""A method `initial_orszag_tang(key, wavenumber, amplitude)` gives its equation `--initial orszag-tang`."""
SCALAR_STREAM = 3
"""Ends the random key of a field after the first, so that nothing else shares it."""


class Named(NamedTuple):
    """The values (component, *shape) of one variable, and its kind."""

    kind: str
    values: Tensor


def initial_kinds(kind: type[Equation]) -> list[str]:
    """The names of the initial fields that the class `kind` can take."""
    methods = [name for name in dir(kind) if name.startswith(OWN_PREFIX) and callable(getattr(kind, name))]
    return [*INITIAL_KINDS, *(name.removeprefix(OWN_PREFIX).replace("_", "-") for name in methods)]


def initial_field(settings: RunSettings, flow: Equation, index: int) -> Tensor:
    """A sample at t = 0, in float64, shaped like the equation's fields.

    A general kind gives the first variable. Every other one is random, or zero if it is active and the start is rest.

    Args:
        settings: They name the kind, and give its size, its wavenumber and the seed.
        flow: The equation, on the grid that the field is for.
        index: The sample's index.
    """
    if settings.initial not in initial_kinds(type(flow)):
        choices = ", ".join(initial_kinds(type(flow)))
        raise InputError(f"initial must be one of {choices}, or package.module:function; got {settings.initial!r}")
    own = getattr(flow, OWN_PREFIX + settings.initial.replace("-", "_"), None)
    if own is not None:
        return own((settings.seed, index), settings.initial_wavenumber, settings.initial_amplitude)

    active_size = 0.0 if settings.initial == "rest" else settings.initial_amplitude
    first, *others = flow.variables
    parts = [_first_variable(settings, flow, first, index)]
    draw = random_channels(settings, flow.grid, index)
    for name in others:
        size = 1.0 if name in passive_variables(flow) else active_size
        start = flow.channels[name].start - len(parts[0])
        parts += [size * draw(start + component) for component in range(max(flow.variables[name], 1))]
    return torch.cat(parts).reshape(flow.field_shape)


def random_channels(settings: RunSettings, grid: Grid, index: int) -> Callable[[int], Tensor]:
    """A function from a number to a random field (1, *shape) on `grid` of size 1, for the sample `index`."""

    def draw(number: int) -> Tensor:
        key = (settings.seed, index, number, SCALAR_STREAM)
        return initial.log_normal(grid, key, settings.initial_wavenumber, 1.0, fields=1)

    return draw


def passive_variables(flow: Equation) -> list[str]:
    """The variables of `flow` that do not act on the others."""
    return [variable.name for variable in flow.unknowns if variable.passive]


def by_name(flow: Equation, field: Tensor) -> dict[str, Named]:
    """The variables of one frame `field` of `flow`, on any grid."""
    channels = field.reshape(-1, *field.shape[-flow.grid.ndim :])
    return {name: Named(flow.kinds[name], channels[part]) for name, part in flow.channels.items()}


def converted(held: Mapping[str, Named], flow: Equation, fill: Callable[[int], Tensor], origin: str) -> Tensor:
    """Fields for an equation from variables that may be another's.

    A variable is taken from the one with its name. A 2-D vorticity and a velocity stand in for each other.

    Args:
        held: The variables at hand, on any grid.
        flow: The equation.
        fill: Gives a passive component (1, *shape) that is not at hand, from its number.
        origin: What errors call the variables' owner.
    """
    parts = []
    for name, components in flow.variables.items():
        count = max(components, 1)
        values = _take(held, name, flow)
        if name in passive_variables(flow):
            present = [] if values is None else list(values[:count].split(1))
            values = torch.cat(present + [fill(number) for number in range(len(present), count)])
        if values is None or len(values) != count:
            listed = ", ".join(f"{other} ({len(variable.values)})" for other, variable in held.items())
            raise InputError(f"{origin} holds {listed}, and this equation needs {name} with {count} component(s)")
        parts.append(values)
    return torch.cat(parts).reshape(flow.field_shape)


def _take(held: Mapping[str, Named], name: str, flow: Equation) -> Tensor | None:
    if name in held:
        return flow.grid.resample(held[name].values.double())
    if flow.kinds[name] in MOMENTUM_KINDS:
        for other, variable in held.items():
            if variable.kind in MOMENTUM_KINDS and other not in flow.variables:
                return _in_form(flow.kinds[name], flow.grid, flow.grid.resample(variable.values.double()))
    return None


def _in_form(kind: str, grid: Grid, values: Tensor) -> Tensor:
    """A 2-D vorticity (1, *shape) or velocity (2, *shape), as the `kind` that is wanted."""
    if grid.ndim == 2 and kind == "vorticity" and len(values) == 2:
        return operators.vorticity(grid, values)[None]
    if grid.ndim == 2 and kind == "velocity" and len(values) == 1:
        return operators.velocity(grid, values[0])
    return values


def _first_variable(settings: RunSettings, flow: Equation, name: str, index: int) -> Tensor:
    grid = flow.grid
    kind = flow.kinds[name]
    count = max(flow.variables[name], 1)
    key = (settings.seed, index)
    peak = settings.initial_wavenumber
    amplitude = settings.initial_amplitude
    is_flow = (kind == "vorticity" and count == 1) or (kind == "velocity" and count == grid.ndim)

    if settings.initial == "rest":
        return torch.zeros((count, *grid.shape), dtype=torch.float64)
    if settings.initial == "log-normal":
        values = initial.log_normal(grid, key, peak, amplitude, fields=None if is_flow else count)
        return _in_form(kind, grid, values) if is_flow else values
    if settings.initial == "power-law":
        slope = settings.initial_slope
        values = initial.power_law(grid, key, slope, lowest=peak, rms=amplitude, fields=None if is_flow else count)
        return _in_form(kind, grid, values) if is_flow else values
    if settings.initial == "taylor-green":
        if not is_flow or not float(peak).is_integer():
            raise InputError(f"taylor-green needs a flow, and a whole number as initial_wavenumber; got {peak}")
        return _in_form(kind, grid, amplitude * initial.taylor_green(grid, int(peak) + index))

    draw = {
        "gaussian": lambda key: amplitude * initial.gaussian_random_field(grid, key, tau=peak),
        "mcwilliams": lambda key: initial.mcwilliams(grid, key, peak, amplitude),
    }[settings.initial]
    if is_flow:
        return _in_form(kind, grid, draw(key)[None])
    return torch.stack([draw(key), *(draw((*key, component, SCALAR_STREAM + 1)) for component in range(1, count))])

"""Turn settings into an equation."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torch_cfd.equations.base import Equation, Parameter
from torch_cfd.errors import InputError, ReportedError
from torch_cfd.grid import Grid
from torch_cfd.runs import describing, fields, parts
from torch_cfd.runs.catalogue import CLASSICS, FORCINGS
from torch_cfd.runs.classes import class_of
from torch_cfd.runs.settings import Physics, RunSettings

PhysicsT = TypeVar("PhysicsT", bound=Physics)

BAD_VALUE = (TypeError, ValueError, IndexError, RuntimeError)
"""What a class raises if it does not check its arguments."""
STEADY_FORCINGS = ("kolmogorov", "diagonal-wave")
RING_MODES = 2
"""The width of a random ring, in the box's smallest wavenumber."""
TRIAL_POINTS = {1: 4096, 2: 256, 3: 32}
"""The most per axis, by the number of axes, where an equation is built only to ask it something."""
VISCOSITY_STREAM = (0, 2)
"""Ends the random key of a sample's viscosity, so that no field shares it."""


def build_equation(
    physics: Physics,
    shape: Sequence[int],
    samples: Sequence[int] = (0,),
    viscosity: Parameter | None = None,
    source: Tensor | None = None,
    equation_class: type[Equation] | None = None,
) -> Equation:
    """The equation that settings describe.

    Args:
        physics: The settings.
        shape: The grid's points per axis.
        samples: The indices of the batch's samples, which a random forcing tells apart.
        viscosity: Replaces the settings' one. It may hold a value for each sample.
        source: A steady source, shaped like the fields on any grid, in place of the named forcing.
        equation_class: The class to build. By default `classes.class_of` finds it.
    """
    grid = Grid(shape, physics.length, physics.dealias)
    values = physics.arguments
    if viscosity is not None:
        values["viscosity"] = viscosity
    forcings = [_named_forcing(physics, samples) if source is None else grid.resample(source)]
    forcings.append(parts.from_data(values.pop("forcing", None), "forcing"))
    if physics.reaction_rates:
        forcings.append(parts.part_class("reaction")(physics.reaction_rates))
    forcings = [forcing for forcing in forcings if forcing is not None]

    kind = equation_class or class_of(physics)
    flow = _construct(kind, grid, values, physics.equation)
    if not forcings:
        return flow
    return flow.with_forcing(forcings[0] if len(forcings) == 1 else forcings)


def configured(defaults: PhysicsT, changes: Mapping[str, Any], inherit: bool = True) -> PhysicsT:
    """Settings with a user's changes, none of which may be foreign to the equation or the forcing.

    Args:
        defaults: The settings before, such as a preset's.
        changes: What the user gave.
        inherit: Whether another equation keeps those of the old one's parameters that it also has.
    """
    name = changes.get("equation", defaults.equation)
    base = defaults
    if inherit and name != defaults.equation and not (defaults.is_classic and name in CLASSICS):
        known = parts.keywords_of(class_of(Physics(equation=name)))
        stated = {"viscosity", *defaults.identity(), *defaults.parameters}
        shared = {key: value for key, value in defaults.arguments.items() if key in known and key in stated}
        base = defaults.but(equation=name, **shared)
    settings = base.but(**changes)
    settings.refuse_unused(changes)
    return resolved(settings)


def resolved(physics: PhysicsT) -> PhysicsT:
    """The same settings, checked against the equation's class, and with its defaults and its number of axes."""
    if physics.is_classic and not physics.parameters:
        return physics
    kind = class_of(physics)
    defaults = {
        name: parts.to_data(keyword.default)
        for name, keyword in parts.keywords_of(kind).items()
        if name not in physics.arguments and keyword.default is not keyword.empty
    }
    if not physics.is_classic:
        # None is left out, so that a class may gain optional arguments and still continue its files.
        plain = {name: value for name, value in defaults.items() if value is not None and not parts.names_code(value)}
        physics = physics.but(parameters=plain)
        physics = physics.but(dimensions=physics.dimensions or _dimensions(physics, kind))
    flow = _unforced(physics, kind, physics.ndim)
    _require_usable(flow, physics)
    if flow.forcings and physics.forcing != "none" and "forcing" not in inspect.signature(kind).parameters:
        raise InputError(f"{physics.equation} sets its own forcing, which --forcing {physics.forcing} would replace")
    return physics


def variables_of(physics: Physics) -> dict[str, int]:
    """The variables of the equation that `physics` describes, each with its number of components."""
    return _unforced(physics, class_of(physics), physics.ndim).variables


def kinds_of(physics: Physics) -> dict[str, str]:
    """The kind of each variable of the equation that `physics` describes."""
    return _unforced(physics, class_of(physics), physics.ndim).kinds


def steady_source(physics: Physics, shape: Sequence[int]) -> Tensor | None:
    """The named forcing of `physics` as fields on the grid `shape`, if it is steady and that grid holds it."""
    if physics.forcing not in STEADY_FORCINGS or 2 * physics.forcing_wavenumber >= min(shape):
        return None
    flow = build_equation(physics.but(dealias="3/2", reaction_rates=(), parameters={"forcing": None}), shape)
    return flow.to_field(flow.source(0.0, torch.zeros((), dtype=torch.complex128)))


def viscosities(settings: RunSettings, samples: Sequence[int]) -> Tensor | None:
    """The viscosity of each of the `samples`, as (sample,), or None if `settings` give them all one."""
    if settings.viscosity_max is None:
        return None
    ratio = settings.viscosity_max / settings.viscosity
    shares = [np.random.default_rng([settings.seed, index, *VISCOSITY_STREAM]).random() for index in samples]
    return torch.tensor([settings.viscosity * ratio**share for share in shares], dtype=torch.float64)


def initial_field(settings: RunSettings, index: int) -> Tensor:
    """Sample `index` of `settings` at t = 0, in float64, shaped like the fields on the computing grid."""
    return fields.initial_field(settings, build_equation(settings, settings.computing_shape), index)


def _construct(kind: type[Equation], grid: Grid, values: Mapping[str, Any], label: str) -> Equation:
    arguments = parts.arguments_for(kind, values, label)
    try:
        if "grid" in inspect.signature(kind).parameters:
            return kind(grid=grid, **arguments)  # type: ignore[call-arg]
        return kind(grid, **arguments)  # type: ignore[call-arg]
    except ReportedError:
        raise
    except BAD_VALUE as error:
        raise InputError(f"{label} cannot be built on {grid.shape} points from {dict(values)}: {error}") from error


def _unforced(physics: Physics, kind: type[Equation], ndim: int) -> Equation:
    values = {name: value for name, value in physics.arguments.items() if name != "forcing"}
    # The run's own grid serves best, since a parameter may be an array on it or need a wavenumber that it holds.
    sizes = physics.model_copy(update={"dimensions": ndim}).computing_shape if isinstance(physics, RunSettings) else ()
    shape = [min(size, TRIAL_POINTS[ndim]) for size in sizes or [TRIAL_POINTS[ndim]] * ndim]
    return _construct(kind, Grid(shape, physics.length), values, physics.equation)


def _require_usable(flow: Equation, physics: Physics) -> None:
    try:
        describing.require_one_sample(flow)
    except ReportedError:
        raise
    except BAD_VALUE as error:
        raise InputError(f"{physics.equation} fails in {flow.grid.ndim}-D with {physics.arguments}: {error}") from error


def _dimensions(physics: Physics, kind: type[Equation]) -> int:
    """The number of axes: what a size or a length states, or else the only one that the class accepts."""
    stated = max(len(getattr(physics, name, None) or ()) for name in ("length", "resolution", "grid"))
    if stated > 1:
        return stated
    possible = []
    failures = []
    for ndim in kind.dimensions:
        try:
            _require_usable(_unforced(physics, kind, ndim), physics)
            possible.append(ndim)
        except InputError as error:
            failures.append(str(error))
    if not possible:
        raise InputError("; ".join(dict.fromkeys(failures)))
    if len(possible) > 1:
        raise InputError(f"{physics.equation} works in {' or '.join(map(str, possible))} dimensions; give --dimensions")
    return possible[0]


def _named_forcing(physics: Physics, samples: Sequence[int]) -> Any:
    if physics.forcing == "none":
        return None
    arguments = {argument: getattr(physics, name) for name, argument in FORCINGS[physics.forcing].items()}
    if physics.forcing == "random-ring":
        width = RING_MODES * 2 * math.pi / max(physics.length)
        arguments |= {"width": width, "seed": physics.seed, "streams": samples}
    return parts.part_class(physics.forcing)(**arguments)

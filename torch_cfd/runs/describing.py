"""Describe an equation object as settings, so that a dataset can state it."""

import inspect
from typing import Any

import torch
from torch import Tensor

from torch_cfd import initial
from torch_cfd._support.plugins import is_reference, reference_to
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.runs import parts
from torch_cfd.runs.catalogue import CLASSICS, FORCINGS, VELOCITY_FORM
from torch_cfd.runs.classes import SCRIPT, name_of
from torch_cfd.runs.settings import Physics
from torch_cfd.stepping.integrator import Integrator

TRIAL_TIMES = (0.0, 0.618, 2.718)
"""Two forcings are compared at these, which are no zeros of a plain periodic one."""


def physics_of(flow: Equation) -> tuple[Physics, Tensor | None]:
    """The settings of `flow`, and its forcing as fields if that is steady and has no name."""
    grid = flow.grid
    name = name_of(type(flow))
    settings: dict[str, Any] = {"equation": name, "length": grid.length, "dealias": grid.dealias}
    if name == VELOCITY_FORM:
        settings |= {"equation": f"navier-stokes-{grid.ndim}d", "form": "velocity"}

    parameters = {key: parts.to_data(value) for key, value in flow.parameters.items() if value is not None}
    if not flow.rebuildable:  # what its constructor was given is unknown
        parameters["constructor"] = {parts.CODE: name}
    if settings["equation"] in CLASSICS:
        for key in CLASSICS[settings["equation"]].parameters:
            settings[key] = parameters.pop(key)
        parameters.pop("beta", None)  # 3-D flows share the argument, and refuse any value but 0
    else:
        settings["dimensions"] = grid.ndim

    source = None
    forcings = flow.forcings
    fresh = type(flow)(**{"grid": grid} | flow.parameters) if flow.rebuildable else flow.with_forcing(None)
    if fresh.forcings and _is_forced_alike(flow, fresh):  # the class supplies it
        return Physics(**settings, parameters=parameters), None
    named = _named(parts.to_data(forcings[0])) if len(forcings) == 1 else {}
    if named:
        settings |= named
    elif fresh.forcings or any(forcing.depends_on_time or forcing.depends_on_state for forcing in forcings):
        parameters["forcing"] = parts.to_data(forcings)
    elif forcings:
        source = flow.to_field(flow.source(0.0, torch.zeros((), dtype=torch.complex128))).detach()
        source = source.reshape(flow.field_shape)
    return Physics(**settings, parameters=parameters), source


def name_of_function(function: Any) -> str:
    """The package.module:name of `function`, or a stand-in of that form for a lambda or another callable."""
    reference = reference_to(function) if inspect.isfunction(function) else ""
    return reference if is_reference(reference) else f"{SCRIPT}:function"


def require_one_sample(flow: Equation) -> None:
    """Refuse an equation whose parameters or forcing hold a value for each sample of a batch."""
    state = flow.to_state(torch.zeros((1, *flow.field_shape), dtype=torch.float64))
    flow.linear_term()  # other faults keep their own message
    flow.polynomial_term()
    try:
        Integrator(flow, state, compiled=False).nonlinear(state, 0.0, None)
    except InputError as error:
        raise InputError(f"a dataset needs one equation for all samples, or viscosity_max: {error}") from None


def _is_forced_alike(flow: Equation, other: Equation) -> bool:
    state = initial.white_spectrum(flow.grid, 0, flow.fields)[None]
    is_same_kind = parts.to_data(flow.forcings) == parts.to_data(other.forcings)
    return is_same_kind and all(
        torch.equal(flow.source(time, state), other.source(time, state)) for time in TRIAL_TIMES
    )


def _named(part: dict[str, Any]) -> dict[str, Any]:
    """The settings that stand for a forcing, given as data. A random ring has more arguments than they hold."""
    own = FORCINGS.get(part.get("kind", ""), {})
    if not own or set(own.values()) != set(part) - {"kind"}:
        return {}
    return {"forcing": part["kind"]} | {name: part[argument] for name, argument in own.items()}

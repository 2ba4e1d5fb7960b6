"""Keep an equation's `Integrator` between calls of `solve`, for as long as nothing that it read has changed."""

import threading
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from torch_cfd.derivatives import is_transformed
from torch_cfd.equations.base import Equation
from torch_cfd.forcings.base import Forcing, Source
from torch_cfd.forcings.closure import Closure
from torch_cfd.grid import Grid
from torch_cfd.stepping.integrator import Integrator

KEPT = 4
"""The integrators that each thread keeps."""
LARGEST_BYTES = 8 * 1024**2
"""Of a sample's state or a parameter. Beyond it a step outweighs building an integrator, and memory matters more."""
LARGEST_GPU_BYTES = 64 * 1024**2
"""Of a whole batch's state on a GPU, where steps are cheaper, and where the graphs keep many such states."""

_PLAIN = (int, float, complex, str, type(None), np.number, torch.dtype, Grid)
_SOURCE_HOLDERS = ("forcing", "closure")


class _Unrecordable(Exception):
    """A value may change unseen, or carries a gradient."""


class _Entry(NamedTuple):
    integrator: Integrator
    record: tuple


class _Kept(threading.local):
    def __init__(self) -> None:
        self.entries: LRUCache[tuple, _Entry] = LRUCache(KEPT)


_kept = _Kept()


def integrator_for(equation: Equation, state: Tensor, stepper: str, compiled: bool) -> Integrator:
    """`Integrator(equation, state, stepper, compiled)`, or an earlier one that gives exactly the same results."""
    try:
        record = _equation_record(equation, state)
    except _Unrecordable:
        return Integrator(equation, state, stepper, compiled)
    entries = _kept.entries
    key = _key(equation, state, stepper, compiled)
    entry = entries.get(key)
    if entry is None or entry.record != record:
        entry = _Entry(Integrator(equation, state.detach(), stepper, compiled), record)
        entries[key] = entry  # it keeps the equation alive, so no other can take its id
    entry.integrator.begin_run()
    return entry.integrator


def is_current(integrator: Integrator, state: Tensor) -> bool:
    """Whether `integrator_for` would give this `integrator` again, for the `state` that it was asked for."""
    equation = integrator.equation
    entry = _kept.entries.get(_key(equation, state, integrator.stepper_name, integrator.compiled))
    if entry is None or entry.integrator is not integrator:
        return False
    try:
        return entry.record == _equation_record(equation, state)
    except _Unrecordable:
        return False


def _key(equation: Equation, state: Tensor, stepper: str, compiled: bool) -> tuple:
    inference = torch.is_inference_mode_enabled()
    return id(equation), state.shape, state.dtype, state.device, str(stepper), compiled, inference


def _equation_record(equation: Equation, state: Tensor) -> tuple:
    """All that an integrator reads once. A user's class may take its terms from anywhere, so they are part of it."""
    sample_bytes = state.shape[-equation.grid.ndim - 1 :].numel() * state.itemsize
    is_large = state.nbytes > LARGEST_GPU_BYTES if state.is_cuda else sample_bytes > LARGEST_BYTES
    if is_transformed() or is_large:
        raise _Unrecordable
    public = [(name, value) for name, value in vars(equation).items() if name[0] != "_" and name != "quadratic"]
    record = tuple((name, _record(value, name in _SOURCE_HOLDERS)) for name, value in public)
    if is_built_in(equation) and equation.quadratic is None:
        return record
    with torch.enable_grad():
        terms = (equation.linear_term(), equation.constant_part())
    polynomial = equation.polynomial_term()
    if polynomial.tracked:
        raise _Unrecordable
    return record, _record(terms), polynomial if polynomial.symbols else polynomial.wiring, equation.field_groups


def _record(value: Any, is_source: bool = False) -> Any:
    """A copy of `value` to compare with. A function that `is_source` is called afresh in any case."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple):
        return [_record(item, is_source) for item in value]
    if isinstance(value, Tensor | np.ndarray):
        return _contents(value)
    if isinstance(value, Source | Closure) and (value.depends_on_time or value.depends_on_state):
        return id(value), value, value.depends_on_time, value.depends_on_state
    if is_source and callable(value) and not isinstance(value, Forcing):
        return id(value), value
    if is_built_in(value) and hasattr(value, "__dict__"):
        attributes = [(name, _record(item, is_source and name == "forcing")) for name, item in vars(value).items()]
        return id(value), value, attributes
    raise _Unrecordable


def _contents(array: Tensor | np.ndarray) -> tuple:
    """The bytes themselves, since a tensor's version misses changes through NumPy or `data`."""
    if array.nbytes > LARGEST_BYTES or (isinstance(array, Tensor) and array.requires_grad):
        raise _Unrecordable
    if isinstance(array, Tensor):
        if array.dtype == torch.bfloat16:  # which NumPy lacks
            raise _Unrecordable
        array = array.cpu().numpy(force=True)
    return array.dtype, array.shape, array.tobytes()


def is_built_in(value: object) -> bool:
    """Whether `value` is of one of our own classes."""
    return type(value).__module__.startswith("torch_cfd.")

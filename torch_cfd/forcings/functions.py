"""Call a user's function of time."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_cfd.derivatives import under_torch_func
from torch_cfd.errors import InputError, ReportedError
from torch_cfd.grid import as_tensor

_CLOSURE_HINT = "A function as `forcing` gets the time; give a closure of the field as `Closure(f)` or an nn.Module."


def at_times(function: Callable[[Tensor], Tensor], times: Sequence[float]) -> list[Tensor]:
    """The values of `function` at `times`. They and their graphs keep copies, so it may reuse its own tensors."""
    arguments = torch.tensor(times, dtype=torch.float64, device="cpu").unbind()
    keeps_copies: contextlib.AbstractContextManager = contextlib.nullcontext()
    if torch.is_grad_enabled() and not under_torch_func():
        keeps_copies = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda kept: kept)
    with keeps_copies:
        return [_value(function, argument, time) for argument, time in zip(arguments, times)]


def _value(function: Callable[[Tensor], Tensor], argument: Tensor, time: float) -> Tensor:
    try:
        value = as_tensor(function(argument))
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, ReportedError | torch.OutOfMemoryError):
            raise
        raise InputError(f"the forcing failed at t = {time:.6g}: {error}. {_CLOSURE_HINT}") from error
    if not isinstance(value, Tensor) or value.numel() == 1:
        raise InputError(f"the forcing must return an array shaped like the fields; got {value!r}. {_CLOSURE_HINT}")
    return value.clone()

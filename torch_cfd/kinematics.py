"""The velocity of any equation that has a velocity or a vorticity among its unknowns."""

from typing import Any

import torch
from torch import Tensor

from torch_cfd.errors import InputError
from torch_cfd.operators import velocity_symbols


def velocity_factors(equation: Any) -> list[dict[int, Tensor | complex]]:
    """For each axis, the symbol by which one field of `equation` gives that component of its velocity."""
    momentum = equation.momentum
    if momentum is None or (momentum.kind == "vorticity" and momentum.size > 1):
        raise InputError(f"{type(equation).__name__} needs one velocity or vorticity among its `unknowns` for this")
    first = equation.channels[momentum.name].start
    if momentum.kind == "vorticity":
        return [{first: symbol} for symbol in velocity_symbols(equation.grid)]
    return [{first + axis: 1.0} for axis in range(momentum.size)]


def velocity_of(equation: Any, state: Tensor) -> Tensor:
    """The velocity (..., axis, *modes) of a `state` (..., field, *modes) of `equation`, without its mean flow."""
    axis = -equation.grid.ndim - 1
    components = [
        state.select(axis, field) * torch.as_tensor(symbol).to(state)
        for factor in velocity_factors(equation)
        for field, symbol in factor.items()
    ]
    return torch.stack(components, axis)


def mean_flow_of(equation: Any) -> Tensor:
    """The uniform velocity (*batch, axis) that carries the flow of `equation`, in float64 on the CPU."""
    speeds = getattr(equation, "mean_flow", ())
    if not len(speeds):
        return torch.zeros(equation.grid.ndim, dtype=torch.float64)
    components = [torch.as_tensor(speed, dtype=torch.float64).cpu() for speed in speeds]
    return torch.stack(torch.broadcast_tensors(*components), -1)

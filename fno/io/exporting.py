"""A trained model as a `torch.export` program, which runs without this package."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fno.models import Forecaster, NeuralODE, Wrapped, as_forecaster
from torch_cfd._support.files import replacing
from torch_cfd._support.memory import require_memory
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid

EXAMPLE_BATCH = 2
"""torch takes a batch of 1 for a fixed size."""
COPIES = 3
"""Of the frames of one call: they, their spectra and a temporary."""


class _FixedSteps(nn.Module):
    def __init__(self, model: Forecaster, out_steps: int) -> None:
        super().__init__()
        self.model = model
        self.out_steps = out_steps

    def forward(self, history: Tensor, viscosity: Tensor | None = None) -> Tensor:
        future: Tensor = self.model.given(viscosity)(history, self.out_steps)
        return future


def export(
    model: nn.Module, shape: Sequence[int], path: Path | str | None = None, out_steps: int | None = None
) -> torch.export.ExportedProgram:
    """Trace a model into a program for histories (batch, in_steps, [channel,] *shape) of any batch size.

    If the model takes the viscosity, that is the program's second input, (batch,).

    Args:
        model: One of ours, or a module that `train`, `load` or `wrap` has described.
        shape: The grid.
        path: A file to save the program to.
        out_steps: Frames over the model's horizon. By default as in training.
    """
    forecaster = as_forecaster(model)
    if isinstance(forecaster, NeuralODE):
        raise InputError("torch.export cannot trace a neural ODE, whose integrator branches on its times")
    config = forecaster.config
    if len(shape) != config.ndim:
        raise InputError(f"the model needs a grid of {config.ndim} dimension(s); got {tuple(shape)}")
    steps = forecaster.checked_steps(out_steps)
    weight = next(forecaster.parameters(), forecaster.units.mean).real
    values = EXAMPLE_BATCH * (config.in_steps + steps) * config.channels * math.prod(Grid(shape).shape)
    require_memory(COPIES * weight.itemsize * values, f"a program for {steps} frames on the grid {tuple(shape)}")

    example = weight.new_zeros((EXAMPLE_BATCH, config.in_steps, config.channels, *shape)).squeeze(2)
    inputs = [example]
    if config.viscosities is not None:
        inputs.append(weight.new_full((EXAMPLE_BATCH,), config.viscosities[0]))
    any_batch = [{0: torch.export.Dim.DYNAMIC}] * len(inputs)
    try:
        with forecaster.inference():
            program = torch.export.export(_FixedSteps(forecaster, steps), tuple(inputs), dynamic_shapes=any_batch)
    except (RuntimeError, ValueError) as error:
        if not isinstance(forecaster, Wrapped):
            raise
        raise InputError(f"torch.export cannot trace this model: {str(error).splitlines()[0]}") from error
    if path is not None:
        with replacing(Path(path)) as temporary:
            torch.export.save(program, temporary)
    return program

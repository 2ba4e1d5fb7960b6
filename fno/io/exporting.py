"""A trained model as a `torch.export` program, which runs without this package."""

from pathlib import Path

import torch
from torch import Tensor, nn

from fno.models import Forecaster, NeuralODE
from torch_cfd._support.files import replacing
from torch_cfd.errors import InputError


class _FixedSteps(nn.Module):
    def __init__(self, model: Forecaster, out_steps: int | None) -> None:
        super().__init__()
        self.model, self.out_steps = model, out_steps

    def forward(self, history: Tensor) -> Tensor:
        future: Tensor = self.model(history, self.out_steps)
        return future


def export(
    model: Forecaster, shape: tuple[int, ...], path: Path | str | None = None, out_steps: int | None = None
) -> torch.export.ExportedProgram:
    """A program for histories of any batch size on the grid `shape`, also saved to `path` if there is one."""
    if isinstance(model, NeuralODE):
        raise InputError("torch.export cannot trace a neural ODE, whose integrator branches on its times")
    config, parameter = model.config, next(model.parameters())
    example = parameter.new_zeros((2, config.in_steps, config.channels, *shape)).squeeze(2)
    program = torch.export.export(
        _FixedSteps(model, out_steps), (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    if path is not None:
        with replacing(Path(path)) as temporary:
            torch.export.save(program, temporary)
    return program

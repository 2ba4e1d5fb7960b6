"""ST-FNO's last layer: linear, spectral, and defined at every time and resolution."""

import copy
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from torch import Tensor, nn

from fno.io.tensor_files import read_tensors, write_tensors
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid

BIAS_UNIT = 2.0**-10
"""The bias is stored in this unit, so that one learning rate suits it and the weights."""


class SpectralOutput(nn.Module):
    """Turns the latent steps into the change since the last input frame.

    Each mode has a complex weight from every latent step to every knot, and a bias at every knot.
    The knots divide the horizon evenly, and a quintic spline that starts at zero joins them.
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        """`weight` is (knot, latent step, 1, *modes, 2), and `bias` (its own knots, channel, *its own modes, 2)."""
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)

    @classmethod
    def untrained(cls, steps: int, channels: int, grid: Grid) -> Self:
        weight = torch.zeros(steps, steps, 1, *grid.spectral_shape, 2)
        weight[..., 0] = (torch.eye(steps) * torch.arange(1, steps + 1) / steps)[..., None, None, None]
        return cls(weight, torch.zeros(steps, channels, *grid.spectral_shape, 2))

    def forward(self, latent: Tensor, out_steps: int, grid: Grid) -> Tensor:
        """From spectra (batch, latent step, channel, *modes) to (batch, out_steps, channel, *grid's modes)."""
        knots = (torch.view_as_complex(self.weight) * latent[:, None]).sum(2)
        change, bias = _interpolated(knots, out_steps), _interpolated(torch.view_as_complex(self.bias)[None], out_steps)
        if bias.shape[-2:] == change.shape[-2:]:
            return grid.retain(change.add(bias, alpha=BIAS_UNIT))
        return grid.retain(change).add(grid.retain(bias), alpha=BIAS_UNIT)

    def widened(self, change: Tensor, grid: Grid) -> Self:
        """A copy whose output grows by `change` (frame, channel, *modes), with a bias for each frame and mode of
        `grid`.
        """
        bias = grid.retain(_interpolated(torch.view_as_complex(self.bias.detach())[None], len(change))[0])
        return type(self)(
            copy.deepcopy(self.weight.data), torch.view_as_real(bias.add(grid.retain(change), alpha=1 / BIAS_UNIT))
        )

    def save(self, path: Path | str) -> None:
        write_tensors(Path(path), "layer", self.state_dict(), {})

    @classmethod
    def load(cls, path: Path | str) -> Self:
        tensors, _ = read_tensors(Path(path), "layer")
        if tensors.keys() != {"weight", "bias"}:
            raise InputError(f"{path} does not hold a layer's weight and bias")
        return cls(**tensors)


def _interpolated(knots: Tensor, steps: int) -> Tensor:
    """Evaluate the spline through complex `knots` (batch, knot, ...) at `steps` even times."""
    if knots.shape[1] == steps:
        return knots
    parts = torch.view_as_real(knots)
    values = torch.from_numpy(_spline_matrix(knots.shape[1], steps)).to(parts) @ parts.flatten(2)
    return torch.view_as_complex(values.view(-1, steps, *parts.shape[2:]))


@lru_cache(64)
def _spline_matrix(knots: int, steps: int) -> np.ndarray:
    spline = make_interp_spline(np.linspace(0, 1, knots + 1), np.eye(knots + 1), k=min(5, knots))
    return np.ascontiguousarray(spline(np.arange(1, steps + 1) / steps)[:, 1:])

"""The FNO paper's space-time network, as a baseline."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fno.models.base import Forecaster
from fno.models.layers import FourierLayer
from fno.settings import ModelConfig
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid


class FNO3d(Forecaster):
    """Takes the input frames as channels at every output time, under a pointwise Gaussian normaliser.

    The numbers of frames are fixed. Like ST-FNO, it computes on the latent grid.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.latent_grid = Grid(config.latent_shape, config.length)
        shape = (*config.latent_shape, config.out_steps)
        window = (config.in_steps + config.out_steps, config.channels, *config.latent_shape)
        self.register_buffer("mean", torch.zeros(window))
        self.register_buffer("deviation", torch.ones(window))
        self.lift_frames = nn.Linear(config.in_steps * config.channels, config.width)
        self.lift_position = nn.Linear(3, config.width, bias=False)
        self.layers = nn.Sequential(
            *(FourierLayer(config.width, shape, config.modes, config.time_modes) for _ in range(config.layers))
        )
        self.project = nn.Linear(config.width, config.channels)

    def calibrate(self, windows: Iterable[tuple[Tensor, Tensor]]) -> None:
        count, moments = 0, torch.zeros((2, *self.mean.shape), dtype=torch.float64)
        for history, future in windows:
            frames = self.latent_grid.resample(torch.cat([history, future], 1)[:, : len(self.mean)]).double()
            count, moments = count + len(frames), moments + torch.stack([frames, frames.square()]).sum(1)
        mean, square = moments / count
        self.mean.copy_(mean)
        self.deviation.copy_((square - mean.square() + 1e-10 * square.mean()).clamp(min=1e-30).sqrt())

    def forecast(self, history: Tensor, grid: Grid, out_steps: int) -> Tensor:
        config, split = self.config, self.config.in_steps
        if history.shape[1] < split or out_steps != config.out_steps:
            raise InputError(f"this FNO3d maps exactly {split} frames to {config.out_steps}")
        frames = self.latent_grid.resample(history[:, -split:]).to(self.mean)
        frames = (frames - self.mean[:split]) / self.deviation[:split]
        axes = [torch.linspace(0, 1, n).to(frames) for n in (*config.latent_shape, out_steps)]
        position = self.lift_position(torch.stack(torch.meshgrid(axes, indexing="ij"), -1))
        latent = (
            position[:, :, :, None]
            + self.lift_frames(frames.flatten(1, 2).permute(2, 3, 0, 1).contiguous())[:, :, None]
        )
        future = self.project(self.layers(latent)).permute(3, 2, 4, 0, 1) * self.deviation[split:] + self.mean[split:]
        return grid.resample(future.to(history.dtype))

"""The space-time network of Li et al., "Fourier Neural Operator for Parametric Partial Differential Equations"."""

import torch
from torch import Tensor, nn

from fno.models.base import Forecaster
from fno.models.layers import fourier_layers
from fno.models.scaling import Pairs
from fno.settings import ModelConfig
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid

VARIANCE_FLOOR = 1e-10
"""As a share of the mean square. It keeps a point that never changes from being divided by zero."""
SMALLEST_VARIANCE = 1e-30
"""For fields of zeros. Its root is still a normal float32."""


class FNO3d(Forecaster):
    """Takes the input frames as channels at every output time, under a pointwise Gaussian normaliser.

    The numbers of frames are fixed. Like ST-FNO, it computes on the latent grid.

    Args:
        config: The sizes, and the data that the model is made for.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.latent_grid = Grid(config.latent_shape, config.length)
        window = (config.in_steps + config.out_steps, config.channels, *config.latent_shape)
        self.register_buffer("mean", torch.zeros(window))
        self.register_buffer("deviation", torch.ones(window))
        self.lift_frames = nn.Linear(config.in_steps * config.channels, config.width)
        self.lift_position = nn.Linear(3, config.width, bias=False)
        self.layers = fourier_layers(config, config.out_steps)
        self.project = nn.Linear(config.width, config.channels)

    def calibrate(self, windows: Pairs) -> None:
        """See `Forecaster.calibrate`."""
        super().calibrate(windows)
        count = 0
        moments = torch.zeros((2, *self.mean.shape), dtype=torch.float64)
        for pair in windows:
            frames = self.latent_grid.resample(self.units(torch.cat(pair, 1))).double()
            # Frames with no labels take the statistics of the last one that has them.
            frames = frames[:, torch.arange(len(self.mean)).clamp(max=frames.shape[1] - 1)]
            count += len(frames)
            moments += torch.stack([frames, frames.square()]).sum(1)
        mean, square = moments / count
        variance = square - mean.square() + VARIANCE_FLOOR * square.mean()
        self.mean.copy_(mean)
        self.deviation.copy_(variance.clamp(min=SMALLEST_VARIANCE).sqrt())

    def forecast(self, history: Tensor, grid: Grid, out_steps: int) -> Tensor:
        """See `Forecaster.forecast`."""
        config = self.config
        in_steps = config.in_steps
        if history.shape[1] < in_steps or out_steps != config.out_steps:
            raise InputError(f"this FNO3d maps exactly {in_steps} frames to {config.out_steps}")
        frames = self.latent_grid.resample(self.units(history[:, -in_steps:])).to(self.mean)
        frames = (frames - self.mean[:in_steps]) / self.deviation[:in_steps]

        axes = [torch.linspace(0, 1, n).to(frames) for n in (*config.latent_shape, out_steps)]
        position = self.lift_position(torch.stack(torch.meshgrid(axes, indexing="ij"), -1))
        lifted = self.lift_frames(frames.flatten(1, 2).permute(2, 3, 0, 1).contiguous())
        latent = position[:, :, :, None] + lifted[:, :, None]  # (x, y, time, batch, channel)

        future = self.project(self.layers(latent)).permute(3, 2, 4, 0, 1)
        future = future * self.deviation[in_steps:] + self.mean[in_steps:]
        return self.units.restore(grid.resample(future.to(history.dtype)))

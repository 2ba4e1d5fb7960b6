"""What the models that advance a flow frame by frame share. They run on their training grid, in one to three
dimensions.
"""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from fno.models.base import CALIBRATION_BATCHES, Forecaster
from fno.settings import ModelConfig
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.shells import Shells


class Stepwise(Forecaster):
    """Adds a learnt change to the last frame. Each channel's input and change are scaled to unit size.

    On a periodic box each shell of the last frame is first damped by its correlation over that time in the training
    data. Small scales that the flow has moved on then need no cancelling, and their errors do not pile up.
    """

    damped = True

    mean: Tensor
    deviation: Tensor
    change_size: Tensor
    persistence: Tensor
    encoding: Tensor

    def __init__(self, config: ModelConfig, encoding: Tensor | None = None) -> None:
        super().__init__(config)
        per_channel = (config.channels, *[1] * config.ndim)
        self.register_buffer("mean", torch.zeros(per_channel))
        self.register_buffer("deviation", torch.ones(per_channel))
        self.register_buffer("change_size", torch.ones(per_channel))
        modes = Grid(config.shape).spectral_shape if config.periodic and self.damped else [1] * config.ndim
        self.register_buffer("persistence", torch.ones(config.out_steps if self.damped else 1, config.channels, *modes))
        fixed = torch.zeros(config.encoding_channels, *config.shape)
        self.register_buffer("encoding", fixed if encoding is None else encoding.to(fixed))

    def change(self, frames: Tensor, out_steps: int) -> Tensor:
        """From scaled frames (batch, in_steps, channel, *space) to scaled changes (batch, out_steps, ...)."""
        raise NotImplementedError

    def forecast(self, history: Tensor, grid: Grid, out_steps: int) -> Tensor:
        config = self.config
        if grid.shape != config.shape or history.shape[1] < config.in_steps:
            raise InputError(
                f"this {config.model} takes {config.in_steps} frame(s) on the grid {config.shape}; "
                f"got {history.shape[1]} on {grid.shape}"
            )
        frames = (history[:, -config.in_steps :].to(self.mean) - self.mean) / self.deviation
        output, last = self.change(frames, out_steps), history[:, -1:]
        if not config.residual:
            future = (self.mean + self.deviation * output).to(history.dtype)
        elif config.periodic and self.damped:
            future = grid.to_physical(self.persistence.to(last) * grid.to_spectral(last)) + (
                self.change_size * output
            ).to(last)
        else:
            future = last + (self.change_size * output).to(last)
        return grid.to_physical(self.constrained(grid, grid.to_spectral(future))) if config.periodic else future

    def checked_steps(self, out_steps: int | None) -> int:
        if out_steps not in (None, self.config.out_steps):
            raise InputError(
                f"this {self.config.model} gives {self.config.out_steps} frame(s) a call; roll it out for more"
            )
        return self.config.out_steps

    def calibrate(self, windows: Iterable[tuple[Tensor, Tensor]]) -> None:
        grid, moments, products = Grid(self.config.shape), [], torch.zeros(())
        for history, future in itertools.islice(windows, CALIBRATION_BATCHES):
            last, future = history[:, -1:].double(), future[:, : self.config.out_steps].double()
            parts = (last, last.square(), (future - last).square())
            moments.append(torch.stack([part.movedim(2, 0).flatten(1).mean(1) for part in parts]))
            spectra = grid.to_spectral(torch.cat([last, future], 1))
            products = products + (spectra[:, :1].conj() * spectra).real.sum(0)
        if self.config.periodic and self.damped:
            shells = Shells.uniform(grid.wavenumber_squared().sqrt(), 1.0)
            sums = shells.sum_with_rest(products)
            self.persistence.copy_(shells.spread((sums[1:] / sums[:1]).nan_to_num().clamp(0, 1)))
        mean, square, change = torch.stack(moments).mean(0).view(3, *self.mean.shape)
        variance = square - mean.square()
        self.mean.copy_(mean)
        self.deviation.copy_(torch.where(variance > 1e-12 * square, variance, 1.0).sqrt())
        self.change_size.copy_(change.sqrt())

    def with_encoding(self, channels: Tensor) -> Tensor:
        return torch.cat([channels, self.encoding.expand(channels.shape[0], *self.encoding.shape)], 1)

"""What the models that advance frame by frame share. They run on their training grid, in one to three dimensions."""

import itertools

import torch
from torch import Tensor

from fno.models.base import Forecaster
from fno.models.scaling import CALIBRATION_BATCHES, Pairs, channel_moments, root_or_one
from fno.settings import ModelConfig
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.shells import Shells


class Stepwise(Forecaster):
    """Adds a learnt change to the last frame. Each channel's input and change are scaled to unit size.

    On a periodic box each shell of the last frame is first damped by its correlation over that time in the training
    data. Small scales that the flow has moved on then need no cancelling, and their errors do not pile up.

    Args:
        config: The sizes, and the data that the model is made for.
        encoding: Fixed fields (channel, *space) that tell the network where it is. By default zeros.
    """

    damped = True

    mean: Tensor
    deviation: Tensor
    change_size: Tensor
    persistence: Tensor
    encoding: Tensor

    def __init__(self, config: ModelConfig, encoding: Tensor | None = None) -> None:
        super().__init__(config)
        self.damps_shells = config.periodic and self.damped
        per_channel = (config.channels, *[1] * config.ndim)
        self.register_buffer("mean", torch.zeros(per_channel))
        self.register_buffer("deviation", torch.ones(per_channel))
        self.register_buffer("change_size", torch.ones(per_channel))
        modes = Grid(config.shape).spectral_shape if self.damps_shells else [1] * config.ndim
        steps = config.out_steps if self.damped else 1
        self.register_buffer("persistence", torch.ones(steps, config.channels, *modes))
        fixed = torch.zeros(config.encoding_channels, *config.shape)
        self.register_buffer("encoding", fixed if encoding is None else encoding.to(fixed))

    def change(self, frames: Tensor, out_steps: int) -> Tensor:
        """The network itself, which each model defines.

        Args:
            frames: The scaled history (batch, in_steps, channel, *space).
            out_steps: The number of scaled changes in the result (batch, out_steps, channel, *space).
        """
        raise NotImplementedError

    def forecast(self, history: Tensor, grid: Grid, out_steps: int) -> Tensor:
        """See `Forecaster.forecast`."""
        config = self.config
        if grid.shape != config.shape or history.shape[1] < config.in_steps:
            raise InputError(
                f"this {config.model} takes {config.in_steps} frame(s) on the grid {config.shape}; "
                f"got {history.shape[1]} on {grid.shape}"
            )
        history = self.units(history[:, -config.in_steps :])
        output = self.change((history.to(self.mean) - self.mean) / self.deviation, out_steps)
        if config.residual:
            future = self._persisting(history[:, -1:], grid) + (self.change_size * output).to(history)
        else:
            future = (self.mean + self.deviation * output).to(history.dtype)
        if config.periodic:
            future = grid.to_physical(self.constrained(grid, grid.to_spectral(future)))
        return self.units.restore(future)

    def checked_steps(self, out_steps: int | None) -> int:
        """See `Forecaster.checked_steps`."""
        return self._trained_steps(out_steps)

    def calibrate(self, windows: Pairs) -> None:
        """See `Forecaster.calibrate`."""
        super().calibrate(windows)
        grid = Grid(self.config.shape)
        lasts = []
        changes = []
        products = torch.zeros(())
        for pair in itertools.islice(windows, CALIBRATION_BATCHES):
            last, future = self._last_and_future(*pair)
            lasts.append(last)
            changes.append((future - last).square().movedim(2, 0).flatten(1).mean(1))
            spectra = grid.to_spectral(torch.cat([last, future], 1))
            products = products + (spectra[:, :1].conj() * spectra).real.sum(0)
        if self.damps_shells:
            shells = Shells.uniform(grid.wavenumber_squared().sqrt(), 1.0)
            sums = shells.sum_with_rest(products)
            correlation = (sums[1:] / sums[:1]).nan_to_num().clamp(0, 1)
            self.persistence.copy_(shells.spread(correlation))
        mean, variance = channel_moments(lasts)
        self.mean.copy_(mean.view_as(self.mean))
        self.deviation.copy_(root_or_one(variance).view_as(self.mean))
        self.change_size.copy_(torch.stack(changes).mean(0).sqrt().view_as(self.mean))

    def with_encoding(self, channels: Tensor) -> Tensor:
        """Append the positional encoding.

        Args:
            channels: (batch, channel, *space).
        """
        return torch.cat([channels, self.encoding.expand(channels.shape[0], *self.encoding.shape)], 1)

    def _persisting(self, last: Tensor, grid: Grid) -> Tensor:
        """What remains of the last frame at each output time."""
        if not self.damps_shells:
            return last
        return grid.to_physical(self.persistence.to(last) * grid.to_spectral(last))

    def _last_and_future(self, history: Tensor, future: Tensor) -> tuple[Tensor, Tensor]:
        """One call's last input and its targets, in standard units. The last label stands in for missing ones."""
        frames = self.units(torch.cat([history[:, -1:], future], 1).double())
        if frames.shape[1] == 1:  # no labels at all, so the history's own change sets the sizes
            frames = self.units(history[:, -2:].double())
        targets = torch.arange(1, self.config.out_steps + 1).clamp(max=frames.shape[1] - 1)
        return frames[:, :1], frames[:, targets]

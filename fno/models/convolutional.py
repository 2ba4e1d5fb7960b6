"""The dilated CNN, the UNet, and a neural ODE whose right-hand side is a dilated CNN."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, interpolate, pad

from fno.models.base import Forecaster
from fno.models.stepwise import Stepwise
from fno.settings import ModelConfig
from torch_cfd.errors import InputError

DILATIONS = (1, 2, 4, 8, 4, 2, 1)


class Convolution(nn.Module):
    """A stencil of three points per axis. A periodic field wraps around; any other has zeros beyond its edges.

    Args:
        config: Gives the grid, and whether it is periodic.
        inputs: Channels in.
        outputs: Channels out.
        dilation: Cells between the stencil's points, up to half the shortest axis.
        stride: 2 halves the resolution.
    """

    def __init__(self, config: ModelConfig, inputs: int, outputs: int, dilation: int = 1, stride: int = 1) -> None:
        super().__init__()
        dilation = min(dilation, min(config.shape) // 2)
        self.halo = dilation if config.periodic else 0
        layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[config.ndim - 1]
        self.stencil = layer(inputs, outputs, 3, stride, padding=dilation - self.halo, dilation=dilation)
        nn.init.kaiming_normal_(self.stencil.weight)

    def forward(self, fields: Tensor) -> Tensor:
        """Convolve `fields` (batch, channel, *space)."""
        result: Tensor = self.stencil(_Wrap.apply(fields, self.halo) if self.halo else fields)
        return result

    def silenced(self) -> "Convolution":
        """Start from zero output."""
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        return self


class _Wrap(torch.autograd.Function):
    """Circular padding with the channels last in memory. torch's own spends more on its gradient than the stencil."""

    generate_vmap_rule = True

    @staticmethod
    def forward(fields: Tensor, halo: int) -> Tensor:
        padded = pad(fields.movedim(1, -1), (0, 0, *[halo] * (2 * fields.ndim - 4)))
        for axis in range(1, fields.ndim - 1):
            for ghost, owner in _halo_pairs(padded, axis, halo):
                ghost.copy_(owner)
        return padded.movedim(-1, 1)

    @staticmethod
    def setup_context(ctx: torch.autograd.function.FunctionCtx, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.halo = inputs[1]  # type: ignore[attr-defined]

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
        halo = ctx.halo  # type: ignore[attr-defined]
        gradient = gradient.clone()
        for axis in range(2, gradient.ndim):
            for ghost, owner in _halo_pairs(gradient, axis, halo):
                owner.add_(ghost)
            gradient = gradient.narrow(axis, halo, gradient.shape[axis] - 2 * halo)
        return gradient, None


def _halo_pairs(padded: Tensor, axis: int, halo: int) -> list[tuple[Tensor, Tensor]]:
    """Each end's padding, and the part of the field that it copies."""
    size = padded.shape[axis] - 2 * halo
    starts = ((0, size), (size + halo, halo))
    return [(padded.narrow(axis, ghost, halo), padded.narrow(axis, owner, halo)) for ghost, owner in starts]


class DilatedNetwork(nn.Module):
    """Two convolutions, `layers` residual blocks of seven dilated ones, and two more.

    Args:
        config: The width, the number of blocks and the grid.
        inputs: Channels in.
        outputs: Channels out, which start at zero.
    """

    def __init__(self, config: ModelConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        width = config.width
        self.encoder = _activated(Convolution(config, inputs, width), Convolution(config, width, width))
        self.blocks = nn.ModuleList(
            _activated(*(Convolution(config, width, width, dilation) for dilation in DILATIONS))
            for _ in range(config.layers)
        )
        self.decoder = _activated(Convolution(config, width, width))
        self.decoder.append(Convolution(config, width, outputs).silenced())

    def forward(self, fields: Tensor) -> Tensor:
        """From `fields` (batch, inputs, *space) to (batch, outputs, *space)."""
        hidden = self.encoder(fields)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        result: Tensor = self.decoder(hidden)
        return result


class DilatedCNN(Stepwise):
    """A `DilatedNetwork` on the input frames, stacked as channels.

    Args:
        config: The sizes, and the data that the model is made for.
        encoding: Fixed fields (channel, *space) that tell the network where it is. By default zeros.
    """

    def __init__(self, config: ModelConfig, encoding: Tensor | None = None) -> None:
        super().__init__(config, encoding)
        self.network = DilatedNetwork(config, *_channel_counts(config))

    def change(self, frames: Tensor, out_steps: int) -> Tensor:
        """See `Stepwise.change`."""
        result: Tensor = self.network(self.with_encoding(frames.flatten(1, 2)))
        return result.unflatten(1, (out_steps, -1))


class UNet(Stepwise):
    """`layers` levels, each with half the points per axis and twice the channels of the one above.

    Args:
        config: The sizes, and the data that the model is made for.
        encoding: Fixed fields (channel, *space) that tell the network where it is. By default zeros.
    """

    def __init__(self, config: ModelConfig, encoding: Tensor | None = None) -> None:
        super().__init__(config, encoding)
        inputs, outputs = _channel_counts(config)
        widths = [config.width * 2**level for level in range(config.layers)]
        self.down = nn.ModuleList(
            _activated(Convolution(config, above, width, stride=2 if level else 1), Convolution(config, width, width))
            for level, (above, width) in enumerate(zip([inputs, *widths], widths))
        )
        self.narrow = nn.ModuleList(Convolution(config, 2 * width, width) for width in widths[-2::-1])
        self.up = nn.ModuleList(_activated(Convolution(config, 2 * width, width)) for width in widths[-2::-1])
        self.project = Convolution(config, config.width, outputs).silenced()

    def change(self, frames: Tensor, out_steps: int) -> Tensor:
        """See `Stepwise.change`."""
        hidden = self.with_encoding(frames.flatten(1, 2))
        levels = []
        for block in self.down:
            hidden = block(hidden)
            levels.append(hidden)
        for narrow, block, skipped in zip(self.narrow, self.up, levels[-2::-1]):
            enlarged = interpolate(gelu(narrow(hidden)), skipped.shape[2:])
            hidden = block(torch.cat([enlarged, skipped], 1))
        result: Tensor = self.project(hidden)
        return result.unflatten(1, (out_steps, -1))


class NeuralODE(Stepwise):
    """du/dt = network(u) from the last frame, by one midpoint step per training frame. It gives any `out_steps`.

    Args:
        config: The sizes, and the data that the model is made for.
        encoding: Fixed fields (channel, *space) that tell the network where it is. By default zeros.
    """

    damped = False

    def __init__(self, config: ModelConfig, encoding: Tensor | None = None) -> None:
        if config.in_steps != 1 or not config.residual:
            raise InputError("a neural ODE adds to one frame, so it needs in_steps = 1 and residual = True")
        super().__init__(config, encoding)
        self.network = DilatedNetwork(config, config.channels + config.encoding_channels, config.channels)

    def checked_steps(self, out_steps: int | None) -> int:
        """See `Forecaster.checked_steps`."""
        return Forecaster.checked_steps(self, out_steps)

    def change(self, frames: Tensor, out_steps: int) -> Tensor:
        """See `Stepwise.change`."""
        from torchdiffeq import odeint  # it loads scipy.integrate

        start = frames[:, -1]
        unit = self.change_size / self.deviation

        def rate(_: Tensor, change: Tensor) -> Tensor:
            result: Tensor = self.network(self.with_encoding(start + unit * change))
            return result.to(change.dtype)

        times = torch.linspace(0, 1, out_steps + 1).to(start)
        step = {"step_size": 1 / self.config.out_steps}
        changes: Tensor = odeint(rate, torch.zeros_like(start), times, method="midpoint", options=step)
        return changes[1:].movedim(0, 1)


def _activated(*convolutions: Convolution) -> nn.Sequential:
    return nn.Sequential(*(module for convolution in convolutions for module in (convolution, nn.GELU())))


def _channel_counts(config: ModelConfig) -> tuple[int, int]:
    return config.in_steps * config.channels + config.encoding_channels, config.out_steps * config.channels

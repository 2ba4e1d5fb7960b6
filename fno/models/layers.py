"""Space-time spectral layers, on latent fields ordered (x, y, time, batch, channel).

Few modes are kept, so each transform is a small dense matrix. In this order every one of them is a
real matrix product on contiguous memory, and nothing is copied in between.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from fno.settings import ModelConfig

INITIAL_GAIN = 0.05
"""The spectral weights start small, so that a deep stack starts near its pointwise part."""


class SpectralConvolution(nn.Module):
    """A complex channel-mixing matrix for each mode of a latent field (x, y, time, batch, channel).

    Args:
        width: The number of channels.
        shape: The field's sizes in x, y and time.
        modes: It keeps |kx|, |ky| ≤ `modes`.
        time_modes: It keeps |kt| < `time_modes`, as far as the field has them.
    """

    along_x: Tensor
    along_y: Tensor
    along_time: Tensor
    times_i: Tensor
    back_x: Tensor

    def __init__(self, width: int, shape: tuple[int, int, int], modes: int, time_modes: int) -> None:
        super().__init__()
        nx, ny, steps = shape
        frequency = min(time_modes - 1, (steps - 1) // 2)
        along_x = _fourier_matrix(range(modes + 1), nx)[:, :, 0].flatten(0, 1)
        along_y = _fourier_matrix(range(-modes, modes + 1), ny).flatten(2).flatten(0, 1)
        along_time = _fourier_matrix(range(-frequency, frequency + 1), steps).flatten(2)
        mirrored = torch.tensor([1.0] * 2 + [2.0] * 2 * modes)  # kx > 0 also stands for −kx
        matrices = {
            "along_x": along_x,
            "along_y": along_y,
            "along_time": along_time.flatten(0, 1),
            "times_i": torch.stack([-along_time[:, 1], along_time[:, 0]], 1).flatten(0, 1),
            "back_x": along_x.T * mirrored,
        }
        for name, matrix in matrices.items():
            self.register_buffer(name, matrix.float().to(torch.get_default_dtype()).contiguous(), persistent=False)
        count = (modes + 1) * (2 * modes + 1) * (2 * frequency + 1)
        self.real = nn.Parameter(torch.randn(count, width, width) * INITIAL_GAIN / width**0.5)
        self.imag = nn.Parameter(torch.randn(count, width, width) * INITIAL_GAIN / width**0.5)

    def forward(self, latent: Tensor) -> Tensor:
        """Convolve `latent` (x, y, time, batch, channel) into a field of the same shape."""
        nx, _, _, batch, width = latent.shape
        x_modes = len(self.along_x) // 2  # each has a row for its real part and one for its imaginary part
        space_modes = x_modes * len(self.along_y) // 2

        spectrum = self.along_x @ latent.reshape(nx, -1)
        spectrum = _along(self.along_y, spectrum, x_modes)
        plain = _along(self.along_time, spectrum, space_modes).view(-1, 2 * batch, width)
        times_i = _along(self.times_i, spectrum, space_modes).view(-1, 2 * batch, width)

        mixed = torch.baddbmm(torch.bmm(plain, self.real), times_i, self.imag)

        spectrum = _along(self.along_time.T, mixed, space_modes)
        spectrum = _along(self.along_y.T, spectrum, x_modes)
        return (self.back_x @ spectrum.view(len(self.along_x), -1)).view(latent.shape)


class FourierLayer(nn.Module):
    """v ← v + B GELU(Kv + Av)/2, with A and B pointwise, and K the `SpectralConvolution` of these arguments."""

    def __init__(self, width: int, shape: tuple[int, int, int], modes: int, time_modes: int) -> None:
        super().__init__()
        self.convolution = SpectralConvolution(width, shape, modes, time_modes)
        self.skip = nn.Linear(width, width)
        self.mix = nn.Linear(width, width, bias=False)

    def forward(self, latent: Tensor) -> Tensor:
        """Update `latent` (x, y, time, batch, channel)."""
        points = latent.flatten(0, -2)
        hidden = gelu(self.skip(points).add_(self.convolution(latent).flatten(0, -2)))
        return torch.addmm(points, hidden, self.mix.weight.T, alpha=0.5).view(latent.shape)


def fourier_layers(config: ModelConfig, steps: int) -> nn.Sequential:
    """The stack of layers of an FNO.

    Args:
        config: Its sizes.
        steps: The latent field's time steps.
    """
    shape = (*config.latent_shape, steps)
    layers = [FourierLayer(config.width, shape, config.modes, config.time_modes) for _ in range(config.layers)]
    return nn.Sequential(*layers)


def _along(matrix: Tensor, array: Tensor, leading: int) -> Tensor:
    """Apply a matrix to the axes that follow the first `leading` elements."""
    return torch.bmm(matrix.expand(leading, -1, -1), array.view(leading, matrix.shape[1], -1))


def _fourier_matrix(modes: range, points: int) -> Tensor:
    """The unitary transform as real numbers: (mode, part of the output, part of the input, point)."""
    angle = 2 * math.pi / points * torch.outer(torch.tensor(modes), torch.arange(points)).double()
    real_part = torch.stack([angle.cos(), angle.sin()], 1)
    imaginary_part = torch.stack([-angle.sin(), angle.cos()], 1)
    return torch.stack([real_part, imaginary_part], 1) / math.sqrt(points)

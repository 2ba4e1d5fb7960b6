"""Space-time spectral layers, on latent fields ordered (x, y, time, batch, channel).

Few modes are kept, so each transform is a small dense matrix. In this order every one of them is a
real matrix product on contiguous memory, and nothing is copied in between.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu


class SpectralConvolution(nn.Module):
    """A complex channel-mixing matrix for each mode with |kx|, |ky| ≤ `modes` and |kt| < `time_modes`."""

    along_x: Tensor
    along_y: Tensor
    along_time: Tensor
    times_i: Tensor
    back_x: Tensor

    def __init__(self, width: int, shape: tuple[int, int, int], modes: int, time_modes: int) -> None:
        super().__init__()
        (nx, ny, steps), frequency = shape, min(time_modes - 1, (shape[2] - 1) // 2)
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
        self.real, self.imag = (nn.Parameter(torch.randn(count, width, width) * 0.05 / width**0.5) for _ in range(2))

    def forward(self, latent: Tensor) -> Tensor:
        nx, _, _, batch, width = latent.shape
        spectrum = self.along_x @ latent.reshape(nx, -1)
        spectrum = _along(self.along_y, spectrum, len(self.along_x) // 2)
        lines = len(self.along_x) * len(self.along_y) // 4
        plain, turned = (_along(m, spectrum, lines).view(-1, 2 * batch, width) for m in (self.along_time, self.times_i))
        mixed = torch.baddbmm(torch.bmm(plain, self.real), turned, self.imag)
        spectrum = _along(self.along_y.T, _along(self.along_time.T, mixed, lines), len(self.along_x) // 2)
        return (self.back_x @ spectrum.view(len(self.along_x), -1)).view(latent.shape)


class FourierLayer(nn.Module):
    """v ← v + B GELU(Kv + Av)/2, with K a spectral convolution, and A and B pointwise."""

    def __init__(self, width: int, shape: tuple[int, int, int], modes: int, time_modes: int) -> None:
        super().__init__()
        self.convolution = SpectralConvolution(width, shape, modes, time_modes)
        self.skip, self.mix = nn.Linear(width, width), nn.Linear(width, width, bias=False)

    def forward(self, latent: Tensor) -> Tensor:
        points = latent.flatten(0, -2)
        hidden = gelu(self.skip(points).add_(self.convolution(latent).flatten(0, -2)))
        return torch.addmm(points, hidden, self.mix.weight.T, alpha=0.5).view(latent.shape)


def _along(matrix: Tensor, array: Tensor, leading: int) -> Tensor:
    """Apply a matrix to the axes that follow the first `leading` elements."""
    return torch.bmm(matrix.expand(leading, -1, -1), array.view(leading, matrix.shape[1], -1))


def _fourier_matrix(modes: range, points: int) -> Tensor:
    """The unitary transform as real numbers: (mode, part of the output, part of the input, point)."""
    angle = 2 * math.pi / points * torch.outer(torch.tensor(modes), torch.arange(points)).double()
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([torch.stack([cos, sin], 1), torch.stack([-sin, cos], 1)], 1) / math.sqrt(points)

"""Space-time spectral layers, on latent fields ordered (x, y, time, batch, channel).

Few modes are kept, so each transform is a small dense matrix. In this order every one of them is a
real matrix product on contiguous memory, and nothing is copied in between.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fno.models import lean
from fno.settings import ModelConfig

INITIAL_GAIN = 0.05
"""The spectral weights start small, so that a deep stack starts near its pointwise part."""


class ModeMixer(nn.Module):
    """Multiplies each low mode of a latent field (*axes, batch, channel) by a complex matrix, and drops the others.

    The modes are in row-major order: 0…top on the first axis, and −top…top on the others.

    Args:
        shape: The field's size along each axis.
        tops: The highest mode that it keeps along each.
    """

    along_0: Tensor
    times_i: Tensor
    back: Tensor

    def __init__(self, shape: Sequence[int], tops: Sequence[int]) -> None:
        super().__init__()
        self.counts = [tops[0] + 1, *(2 * top + 1 for top in tops[1:])]
        transforms = [_fourier_matrix(range(tops[0] + 1), shape[0])[:, :, 0]]
        for points, top in zip(shape[1:], tops[1:]):
            transforms.append(_fourier_matrix(range(-top, top + 1), points).flatten(2))
        matrices = {f"along_{axis}": matrix.flatten(0, 1) for axis, matrix in enumerate(transforms)}
        last = transforms[-1]
        matrices["times_i"] = torch.stack([-last[:, 1], last[:, 0]], 1).flatten(0, 1)
        mirrored = torch.tensor([1.0] * 2 + [2.0] * 2 * tops[0])  # k > 0 also stands for −k
        matrices["back"] = matrices["along_0"].T * mirrored
        self._keep(**matrices)

    def _keep(self, **matrices: Tensor) -> None:
        for name, matrix in matrices.items():
            self.register_buffer(name, matrix.float().to(torch.get_default_dtype()).contiguous(), persistent=False)

    def mixed(self, latent: Tensor, real: Tensor, imag: Tensor) -> Tensor:
        """Convolve `latent` into a field of the same shape, with the matrices `real` + i `imag` (mode, in, out)."""
        batch = latent.shape[-2]
        axes = range(1, len(self.counts))
        along = [getattr(self, f"along_{axis}") for axis in axes]
        leading = [math.prod(self.counts[:axis]) for axis in axes]

        spectrum = _along(self.along_0, latent, 1)
        for matrix, count in zip(along[:-1], leading):
            spectrum = _along(matrix, spectrum, count)
        # Each mode has a row for its real part and one for its imaginary part.
        shape = (-1, 2 * batch, real.shape[1])
        if along:
            plain = _along(along[-1], spectrum, leading[-1]).view(shape)
            times_i = _along(self.times_i, spectrum, leading[-1]).view(shape)
        else:
            plain = spectrum.view(shape)
            real_part, imaginary_part = plain.chunk(2, 1)
            times_i = torch.cat([-imaginary_part, real_part], 1)

        spectrum = torch.baddbmm(torch.bmm(plain, real), times_i, imag)

        for matrix, count in zip(reversed(along), reversed(leading)):
            spectrum = _along(matrix.T, spectrum, count)
        return (self.back @ spectrum.reshape(self.back.shape[1], -1)).view(latent.shape)


class SpectralConvolution(ModeMixer):
    """A complex channel-mixing matrix for each mode of a latent field (x, y, time, batch, channel).

    Each plane of constant x is first reduced to its `waves`, the low cosines and sines along y. That is a batch of
    compact products, which run twice as fast as one along x over the whole field.

    Args:
        width: The number of channels.
        shape: The field's sizes in x, y and time.
        modes: It keeps |kx|, |ky| ≤ `modes`.
        time_modes: It keeps |kt| < `time_modes`, as far as the field has them.
    """

    waves: Tensor
    along_1: Tensor

    def __init__(self, width: int, shape: tuple[int, int, int], modes: int, time_modes: int) -> None:
        frequency = min(time_modes - 1, (shape[-1] - 1) // 2)
        super().__init__(shape, (modes, modes, frequency))
        cosines, sines = _fourier_matrix(range(modes + 1), shape[1])[:, :, 0].unbind(1)
        waves = torch.cat([cosines[:1], math.sqrt(2) * cosines[1:], math.sqrt(2) * sines[1:]])
        from_waves = _fourier_matrix(range(-modes, modes + 1), shape[1]) @ waves.T
        self._keep(waves=waves, along_1=from_waves.flatten(2).flatten(0, 1))
        count = math.prod(self.counts)
        self.real = nn.Parameter(torch.randn(count, width, width) * INITIAL_GAIN / width**0.5)
        self.imag = nn.Parameter(torch.randn(count, width, width) * INITIAL_GAIN / width**0.5)

    def forward(self, latent: Tensor) -> Tensor:
        """Convolve `latent` (x, y, time, batch, channel) into a field of the same shape."""
        planes = self.on_waves(lean.along_y(self.waves, latent), latent.shape)
        return lean.along_y(self.waves.T, planes).view(latent.shape)

    def on_waves(self, planes: Tensor, shape: torch.Size) -> Tensor:
        """Convolve a field of this `shape` that is given by its `planes` (x, wave, rest), into the same form."""
        return self.mixed(planes.unflatten(2, shape[2:]), self.real, self.imag).view(planes.shape)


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
        waves = self.convolution.waves
        is_lean = lean.serves(latent)
        if is_lean:
            points, planes = lean.Opened.apply(latent.contiguous(), waves)
        else:
            planes = lean.along_y(waves, latent)
        planes = self.convolution.on_waves(planes, latent.shape)
        # A's bias is constant in space, so it joins the first wave and needs no pass over the whole field.
        bias = math.sqrt(latent.shape[1]) * self.skip.bias.repeat(math.prod(latent.shape[2:4]))
        bias = pad(bias[None], (0, 0, 0, len(waves) - 1))
        update = lean.Updated.apply if is_lean else lean.updated
        result: Tensor = update(points, planes + bias.to(planes), waves, self.skip.weight, self.mix.weight / 2)
        return result.view(latent.shape)


def fourier_layers(config: ModelConfig, steps: int) -> nn.Sequential:
    """The stack of layers of an FNO.

    Args:
        config: Its sizes.
        steps: The latent field's time steps.
    """
    nx, ny = config.latent_shape
    shape = (nx, ny, steps)
    layers = [FourierLayer(config.width, shape, config.modes, config.time_modes) for _ in range(config.layers)]
    return nn.Sequential(*layers)


def _along(matrix: Tensor, array: Tensor, leading: int) -> Tensor:
    """Apply a matrix to the axes that follow the first `leading` elements."""
    if leading == 1:
        return matrix @ array.reshape(matrix.shape[1], -1)
    return torch.bmm(matrix.expand(leading, -1, -1), array.view(leading, matrix.shape[1], -1))


def _fourier_matrix(modes: range, points: int) -> Tensor:
    """The unitary transform as real numbers: (mode, part of the output, part of the input, point)."""
    angle = 2 * math.pi / points * torch.outer(torch.tensor(modes), torch.arange(points)).double()
    real_part = torch.stack([angle.cos(), angle.sin()], 1)
    imaginary_part = torch.stack([-angle.sin(), angle.cos()], 1)
    return torch.stack([real_part, imaginary_part], 1) / math.sqrt(points)

"""Gated Fourier layers on latent fields (*space, batch, channel), whose matrices vary smoothly with the wavenumber."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn.functional import hardtanh

from fno.models.layers import ModeMixer
from torch_cfd.grid import Grid

RADIAL_TERMS = 4
INITIAL_GAIN = 0.1
GATE_LIMIT = 3.0
"""Within it a layer is an exact product, as advection is. Beyond it, an unusual input grows only linearly."""

Matrices = tuple[Tensor, Tensor]
"""The real and the imaginary part of a matrix for each mode, (mode, in, out)."""


class GatedLayer(ModeMixer):
    """v ← v + C(Av · clip(Bv)), and then v ← v + Kv, with A, B and C pointwise and K a spectral convolution.

    K's matrices are a few learnt ones, weighted by fixed functions of the wavenumber's length and direction.
    All modes therefore train the same weights.

    Args:
        width: The number of channels.
        grid: The latent grid.
        modes: K keeps those up to this along each axis.
    """

    even: Tensor
    odd: Tensor

    def __init__(self, width: int, grid: Grid, modes: int) -> None:
        super().__init__(grid.shape, [modes] * grid.ndim)
        self.value = nn.Linear(width, width)
        self.gate = nn.Linear(width, width)
        self.mix = nn.Linear(width, width, bias=False)

        signed = torch.arange(-modes, modes + 1, dtype=torch.float64)
        numbers = torch.meshgrid(signed[modes:], *[signed] * (grid.ndim - 1), indexing="ij")
        length, direction = polar(grid, [number.flatten() for number in numbers])
        angles = math.pi * length.log1p() / length.max().log1p()
        radial = torch.cos(angles[:, None] * torch.arange(RADIAL_TERMS)) / math.sqrt(RADIAL_TERMS)
        # A real convolution has a real part that is even in the wavenumber, and an imaginary part that is odd.
        for name, angular in (("even", [torch.ones_like(length), *quadrupoles(direction)]), ("odd", direction)):
            basis = torch.cat([part[:, None] * radial for part in angular], 1)
            self.register_buffer(name, basis.float().to(torch.get_default_dtype()), persistent=False)
        size = INITIAL_GAIN / math.sqrt(width)
        self.real = nn.Parameter(size * torch.randn(self.even.shape[1], width, width))
        self.imag = nn.Parameter(size * torch.randn(self.odd.shape[1], width, width))

    def matrices(self) -> Matrices:
        """Those of K. A forecast computes them once for all its steps."""
        return torch.tensordot(self.even, self.real, 1), torch.tensordot(self.odd, self.imag, 1)

    def forward(self, latent: Tensor, matrices: Matrices) -> Tensor:
        """Update `latent` (*space, batch, channel), with what `matrices` gave."""
        points = latent.flatten(0, -2)
        product = self.value(points) * hardtanh(self.gate(points), -GATE_LIMIT, GATE_LIMIT)
        latent = torch.addmm(points, product, self.mix.weight.T).view(latent.shape)
        return latent + self.mixed(latent, *matrices)


def polar(grid: Grid, modes: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The length of each wavenumber, in units of the box's lowest, and the components of its direction.

    Args:
        grid: Gives the box.
        modes: The mode numbers along each axis. They broadcast against each other.
    """
    components = [number * max(grid.length) / side for number, side in zip(modes, grid.length)]
    length = torch.stack(torch.broadcast_tensors(*components)).norm(dim=0)
    return length, [component / length.clamp(min=1) for component in components]


def quadrupoles(direction: list[Tensor]) -> list[Tensor]:
    """The traceless products of two of a `direction`'s components: in 2-D, cos 2θ and sin 2θ."""
    differences = [first**2 - second**2 for first, second in itertools.pairwise(direction)]
    return differences + [2 * first * second for first, second in itertools.combinations(direction, 2)]

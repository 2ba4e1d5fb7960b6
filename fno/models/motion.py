"""The network inside one carrying step: from a field's large scales to a displacement and two additive terms."""

import torch
from torch import Tensor, nn

from fno.models.gated import GatedLayer, Matrices, polar, quadrupoles
from fno.models.quick import to_physical, to_spectral
from fno.models.scaling import root_or_one
from fno.settings import ModelConfig
from torch_cfd.grid import Grid


class Motion(nn.Module):
    """Lifting, gated Fourier layers and a projection, on the latent grid. Its output starts at zero.

    It sees each channel, the gradient of its inverse Laplacian, that potential's strain, and its own gradient.
    For a vorticity the second is the velocity, turned by a right angle.

    Args:
        config: The sizes, and the data that the model is made for.
        conditions: The number of further input channels.
    """

    symbols: Tensor
    feature_sizes: Tensor

    def __init__(self, config: ModelConfig, conditions: int) -> None:
        super().__init__()
        self.grid = Grid(config.latent_shape, config.length)
        length, direction = polar(self.grid, list(self.grid.modes()))
        groups = [
            [torch.ones_like(length)],
            [1j * component / length.clamp(min=1) for component in direction],
            quadrupoles(direction),
            [1j * component * length for component in direction],
        ]
        self.group_sizes = [len(group) for group in groups]
        symbols = torch.stack([symbol.to(torch.complex64) for group in groups for symbol in group])
        self.register_buffer("symbols", torch.view_as_real(symbols).to(torch.get_default_dtype()), persistent=False)
        self.register_buffer("feature_sizes", torch.ones(config.channels, len(symbols), *[1] * config.ndim))

        inputs = config.channels * len(symbols) + conditions
        outputs = config.ndim + 2 * config.channels
        self.lift = nn.Linear(inputs, config.width)
        self.layers = nn.ModuleList(GatedLayer(config.width, self.grid, config.modes) for _ in range(config.layers))
        self.project = nn.Linear(config.width, outputs)
        self.skip = nn.Linear(inputs, outputs, bias=False)
        for weight in (*self.project.parameters(), self.skip.weight):
            nn.init.zeros_(weight)

    def calibrate(self, spectra: Tensor) -> None:
        """Scale each kind of feature to unit size, on the `spectra` (frame, channel, *modes) of training data."""
        features = self.grid.retain(spectra)[:, :, None] * torch.view_as_complex(self.symbols)
        squares = self.grid.mean_square(features).mean(0)
        shared = [group.mean(1, keepdim=True).expand_as(group) for group in squares.split(self.group_sizes, 1)]
        self.feature_sizes.copy_(root_or_one(torch.cat(shared, 1)).view_as(self.feature_sizes))

    def prepared(self) -> tuple[Tensor, list[Matrices]]:
        """What all steps of a forecast share: the features' symbols, and the layers' matrices."""
        symbols = torch.view_as_complex(self.symbols) / self.feature_sizes
        return symbols, [layer.matrices() for layer in self.layers]  # type: ignore[operator]

    def forward(self, state: Tensor, conditions: Tensor, prepared: tuple[Tensor, list[Matrices]]) -> Tensor:
        """The spectra (batch, axis + 2 × channel, *latent modes) of the displacement and of the two terms.

        Args:
            state: Spectra (batch, channel, *modes).
            conditions: Further input (*latent space, batch, channel).
            prepared: What `prepared` gave.
        """
        symbols, all_matrices = prepared
        spectra = self.grid.retain(state).to(symbols.dtype)[:, :, None] * symbols
        fields = to_physical(self.grid, spectra.flatten(1, 2))
        features = torch.cat([fields.movedim((0, 1), (-2, -1)), conditions], -1)
        latent = self.lift(features)
        for layer, matrices in zip(self.layers, all_matrices):
            latent = layer(latent, matrices)
        output = self.project(latent) + self.skip(features)
        return to_spectral(self.grid, output.movedim((-2, -1), (0, 1)).to(state.real.dtype))

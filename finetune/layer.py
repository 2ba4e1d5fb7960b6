"""A model's last linear spectral layer, widened to the grid on which its forecast is refined."""

import copy
from typing import Self

import torch
from torch import Tensor, nn

from finetune.history.gaps import filled
from finetune.history.sampling import Sampling
from fno.models import STFNO, Forecaster
from fno.models.output import SpectralOutput
from torch_cfd.grid import Grid


class TunedModel(nn.Module):
    """A frozen network with a last linear spectral layer, for histories that the network alone cannot serve.

    It fills the history's gaps, and samples its forecast as the history was sampled. An ST-FNO's own last layer is
    the one that is tuned. Any other network gets one, which adds a bias for each frame and mode to its output.

    Args:
        network: The frozen network.
        output: The last layer.
        grid: The finest grid on which the layer has a bias.
        points: Whether frames are point samples of the flow, and not truncations of it.
    """

    def __init__(self, network: Forecaster, output: SpectralOutput, grid: Grid, points: bool) -> None:
        super().__init__()
        self.network = network
        self.output = output
        self.grid = grid
        self.points = points

    @classmethod
    def untuned(cls, network: Forecaster, grid: Grid, points: bool) -> Self:
        """A model whose forecast is the network's."""
        if isinstance(network, STFNO):
            return cls(network, network.output, grid, points)
        one_mode = (1,) * grid.ndim
        weight = torch.zeros((1, 1, 1, *one_mode, 2), dtype=torch.float64, device=network.device)
        bias = weight.new_zeros((1, network.config.channels, *one_mode, 2))
        return cls(network, SpectralOutput(weight, bias), grid, points)

    def forward(self, history: Tensor, out_steps: int | None = None) -> Tensor:
        """The future (batch, out_steps, [channel,] *space) of `history` (batch, time, [channel,] *space)."""
        sampling = Sampling(self.network.grid_of(history), self.points)
        return sampling.observe(self.spectra(history, out_steps)[0]).squeeze(2)

    def fine(self, history: Tensor, out_steps: int | None = None) -> Tensor:
        """`forward` on the layer's own grid, with the scales that the history's grid cannot hold."""
        return self.grid.to_physical(self.spectra(history, out_steps)[0]).squeeze(2)

    def spectra(self, history: Tensor, out_steps: int | None) -> tuple[Tensor, Tensor | float]:
        """The forecast (batch, out_steps, channel, *modes) on `grid`, and its slope in the layer's output."""
        network = self.network
        frames = torch.stack([filled(sample) for sample in network.with_channels(history)])
        steps = network.checked_steps(out_steps)
        own = network.grid_of(frames)
        if not isinstance(network, STFNO):
            with network.inference():
                forecast = own.to_spectral(network(frames, steps))
            latent = forecast.new_zeros((1, 1, *self.output.weight.shape[2:-1]))
            return self.grid.retain(forecast) + self.output(latent, steps, self.grid), 1.0

        network = network.with_output(self.output)
        encoded = network.encode(frames, own)
        forecast = network.decode(encoded, own, steps)
        if own.spectral_shape == self.grid.spectral_shape:
            return forecast, encoded.scale
        # The history's own modes come from a pass on its own grid, so that the plain network gives them too.
        finer = network.encode(self.grid.resample(frames), self.grid)
        inside = self.grid.retain(torch.ones(own.spectral_shape, device=frames.device)).bool()
        merged = torch.where(inside, self.grid.retain(forecast), network.decode(finer, self.grid, steps))
        return merged, torch.where(inside, encoded.scale, finer.scale)

    @torch.no_grad()
    def changed_by(self, change: Tensor, slope: Tensor | float) -> "TunedModel":
        """A model whose `spectra` are larger by `change` (1, time, channel, *modes), given their `slope`."""
        output = self.output.widened((change / slope)[0], self.grid)
        return TunedModel(self.network, output, self.grid, self.points)

    def simplest(self, has_gaps: bool) -> nn.Module:
        """The plain ST-FNO with this layer, where that gives the same forecast; otherwise this model."""
        if isinstance(self.network, STFNO) and not (self.points or has_gaps or self.network.config.points):
            return self.network.with_output(self.output)
        return self


def frozen(network: Forecaster) -> Forecaster:
    """The network as refinement runs it. An ST-FNO is copied into float64, and any other keeps its precision."""
    if not isinstance(network, STFNO) or network.output.weight.dtype == torch.float64:
        return network
    return copy.deepcopy(network).double().requires_grad_(False).eval()

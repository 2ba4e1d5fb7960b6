"""The part of an equation's linear term that a model can take to any grid: a polynomial in |k|²."""

import torch
from torch import Tensor, nn

from torch_cfd.grid import Grid

TERMS = 9
"""Enough for a hyperviscosity of order 8."""
EXACT_FIT = 1e-9
"""Relative to the largest rate."""


class Damping(nn.Module):
    """The rate at which each mode decays, as a linear function of the viscosity. It starts as zero.

    Args:
        channels: Fields in a frame.
        grid: The training grid, whose largest |k|² is the polynomial's unit.
    """

    fixed: Tensor
    per_viscosity: Tensor

    def __init__(self, channels: int, grid: Grid) -> None:
        super().__init__()
        self.grid = grid
        self.unit = sum(wavenumber**2 for wavenumber in grid.max_wavenumbers)
        self.register_buffer("fixed", torch.zeros(channels, TERMS))
        self.register_buffer("per_viscosity", torch.zeros(channels, TERMS))

    def fit(self, fixed: Tensor, per_viscosity: Tensor) -> None:
        """Take the rates of an equation. One that is no polynomial in |k|² is left to the network.

        Args:
            fixed: The rates (channel or 1, *modes) on the training grid, in float64, at the viscosity 0.
            per_viscosity: What they gain with the viscosity.
        """
        for coefficients, rates in ((self.fixed, fixed), (self.per_viscosity, per_viscosity)):
            coefficients.copy_(torch.stack([self._polynomial(channel) for channel in rates]))

    def forward(self, grid: Grid, viscosity: Tensor | None = None) -> Tensor:
        """The rates (batch or 1, channel, *modes) on `grid`, for a `viscosity` (batch,) if the model takes one."""
        coefficients = self.fixed[None]
        if viscosity is not None:
            coefficients = coefficients + viscosity.view(-1, 1, 1) * self.per_viscosity
        squared = (grid.wavenumber_squared() / self.unit).to(coefficients)
        *lower, rates = coefficients.view(*coefficients.shape, *[1] * grid.ndim).unbind(2)
        for coefficient in reversed(lower):
            rates = torch.addcmul(coefficient, rates, squared)
        return rates

    def _polynomial(self, rates: Tensor) -> Tensor:
        """The coefficients of the lowest degree that fits. The mean is left out, since drag may spare it."""
        squared = (self.grid.wavenumber_squared() / self.unit).flatten()[1:]
        rates = rates.expand(self.grid.spectral_shape).flatten()[1:, None]
        coefficients = rates.new_zeros(TERMS)
        for terms in range(1, TERMS + 1):
            powers = squared[:, None] ** torch.arange(terms)
            solution = torch.linalg.lstsq(powers, rates, driver="gelsd").solution
            if (powers @ solution - rates).abs().max() <= EXACT_FIT * rates.abs().max():
                coefficients[:terms] = solution[:, 0]
                break
        return coefficients

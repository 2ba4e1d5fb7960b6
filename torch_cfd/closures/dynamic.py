"""Eddy viscosities that take their coefficient from the smallest resolved scales, by Germano's identity."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torch_cfd.closures.base import NamedClosure
from torch_cfd.closures.eddy_viscosity import EddyViscosity, Leith, Smagorinsky
from torch_cfd.closures.filters import FILTERS
from torch_cfd.closures.momentum import Momentum
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid

TEST_RATIO = 2.0
"""The test filter's width in cells, and so its ratio to the grid's own."""


@dataclass(frozen=True, eq=False)
class Dynamic(NamedClosure):
    """An `EddyViscosity` whose coefficient is fitted anew at each evaluation, for each sample.

    The fit is Lilly's: least squares over the whole box. A negative result counts as 0.

    Args:
        test_filter: "sharp", "gaussian" or "box". It is two cells wide.
        prandtl: Scalars get the diffusivity ν / prandtl.
    """

    test_filter: str = "sharp"
    prandtl: float = 1.0

    fixed: ClassVar[type[EddyViscosity]]

    def require_fit(self, equation: Equation) -> None:
        if self.test_filter not in FILTERS:
            raise InputError(f"unknown test filter {self.test_filter!r}; choose from {', '.join(FILTERS)}")
        self.fixed(1.0, prandtl=self.prandtl).require_fit(equation)

    def coefficient(self, equation: Equation, field: Tensor) -> Tensor:
        """The coefficient (...) that the fixed model would need for `field` (..., *equation.field_shape)."""
        self.require_fit(equation)
        strength = self._evaluated(equation, equation.to_state(field)).strength
        return strength ** (1 / self.fixed.power) / self.fixed(1.0).length(equation.grid)

    def spectrum(self, equation: Any, time: float, state: Tensor) -> Tensor:
        grid = equation.grid
        axis = -grid.ndim - 1
        momentum, symbols, strength, magnitude, stress = self._evaluated(equation, state)
        fields = list(torch.zeros_like(state).unbind(axis))
        for index, source in zip(momentum.fields, _combined(symbols.divergence, stress, grid).unbind(axis)):
            fields[index] = source
        for index in momentum.scalars:
            gradient = grid.padded.to_physical(symbols.derivatives * state.narrow(axis, index, 1))
            flux = grid.retain(grid.padded.to_spectral(magnitude * gradient))
            fields[index] = (symbols.derivatives * flux).sum(axis) / self.prandtl
        return strength.view(*strength.shape, *[1] * (grid.ndim + 1)) * torch.stack(fields, axis)

    def _evaluated(self, equation: Equation, state: Tensor) -> "_Evaluation":
        grid = equation.grid
        padded = grid.padded
        axis = -grid.ndim - 1
        momentum = Momentum.of(equation, self)
        symbols = _symbols(self.fixed, momentum, self.test_filter, state.dtype, state.device)
        flow = state.narrow(axis, momentum.fields.start, len(momentum.fields))

        # The first axis runs over the grid's own scale and the test filter's.
        values = padded.to_physical(_combined(symbols.factors, torch.stack([flow, symbols.test * flow]), grid))
        components = symbols.divergence.shape[1]
        gradients, velocity, vorticity = values.tensor_split([components, components + grid.ndim], axis)
        magnitude = gradients.square().sum(axis, keepdim=True).clamp(min=torch.finfo(values.dtype).tiny).sqrt()
        fluxes = self.fixed.fluxes(velocity.split(1, axis), vorticity if grid.ndim == 2 else None)
        products = grid.retain(padded.to_spectral(torch.cat([magnitude * gradients, *fluxes], axis)))
        stress, flux = products.chunk(2, axis)

        resolved = symbols.test * flux[0] - flux[1]
        modelled = symbols.test * stress[0] - TEST_RATIO**self.fixed.power * stress[1]
        return _Evaluation(momentum, symbols, _fitted(resolved, modelled, grid), magnitude[0], stress[0])


class DynamicSmagorinsky(Dynamic):
    """`Smagorinsky` with a fitted coefficient, in 2-D and 3-D. The arguments are those of `Dynamic`."""

    fixed = Smagorinsky


class DynamicLeith(Dynamic):
    """`Leith` with a fitted coefficient, in 2-D. The arguments are those of `Dynamic`."""

    fixed = Leith


class _Symbols(NamedTuple):
    factors: Tensor  # (factor, field, *modes): the model's gradients, the velocity and, in 2-D, the vorticity
    divergence: Tensor  # (field, component, *modes)
    derivatives: Tensor  # (axis, *modes)
    test: Tensor  # (*modes)


class _Evaluation(NamedTuple):
    momentum: Momentum
    symbols: _Symbols
    strength: Tensor  # (coefficient · Δ)^power, as (...)
    magnitude: Tensor  # |g| on the padded grid, (..., 1, *points)
    stress: Tensor  # the spectra of |g| g, (..., component, *modes)


@lru_cache(2)
@torch.inference_mode(False)  # a later run may need them in a graph
def _symbols(
    model: type[EddyViscosity], momentum: Momentum, test_filter: str, dtype: torch.dtype, device: torch.device
) -> _Symbols:
    factors = [model.gradients(momentum), momentum.velocity()]
    if momentum.grid.ndim == 2:
        factors.append(momentum.vorticity()[None])
    test = FILTERS[test_filter](TEST_RATIO).symbol(momentum.grid)
    symbols = (torch.cat(factors), model.divergence(momentum).transpose(0, 1), momentum.derivatives(), test)
    return _Symbols(*(symbol.to(device, dtype) for symbol in symbols))


def _combined(symbols: Tensor, spectra: Tensor, grid: Grid) -> Tensor:
    """Apply `symbols` (target, source, *modes) to `spectra` (..., source, *modes)."""
    axis = -grid.ndim - 1
    terms = [column * source for column, source in zip(symbols.unbind(1), spectra.split(1, axis))]
    return sum(terms[1:], terms[0])


def _fitted(resolved: Tensor, modelled: Tensor, grid: Grid) -> Tensor:
    """The factor (...) of 0 or more that brings the spectra `modelled` nearest to `resolved`."""
    axes = (-grid.ndim - 1, *grid.axes)
    # In units of the largest amplitude, no square leaves the range of float32.
    unit = modelled.detach().abs().amax(axes, keepdim=True)
    weighted = (modelled / torch.where(unit > 0, unit, 1.0)).conj() * grid.multiplicity().to(unit)
    size = (weighted * modelled).real.sum(axes)
    return ((weighted * resolved).real.sum(axes) / torch.where(size > 0, size, 1.0)).clamp(min=0)

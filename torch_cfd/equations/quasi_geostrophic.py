"""Layered quasi-geostrophic flow. Its streamfunction has the oceanographers' sign: (u, v) = (−∂y φ, ∂x φ)."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from torch_cfd.derivatives import is_tracked
from torch_cfd.devices import on_host
from torch_cfd.equations.base import Parameter
from torch_cfd.equations.diffusive import Diffusive
from torch_cfd.equations.linear import Coupled, Linear
from torch_cfd.equations.symmetries import Symmetry
from torch_cfd.equations.terms import PolynomialTerm, Symbols
from torch_cfd.equations.variables import Quantity, Variable, Weights
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import ForcingLike
from torch_cfd.grid import Grid
from torch_cfd.operators import curl_spectrum
from torch_cfd.parameters import is_set


class Layered(Diffusive):
    """Dq + U ∂x q + (β − SU) ∂x φ = νΔq + f in each layer, with q = Δφ + Sφ. The last layer also gains −r Δφ.

    Arrays hold q as (..., layer, nx, ny) from the top down, or as (..., nx, ny) for one layer. The mean of q in a layer
    moves nothing and has no energy. A body force acts on the top layer, as the wind does.

    Here a matrix over the layers is a tensor (*batch, 1, *modes, layer, layer), whose modes may have the size 1.
    """

    beta: Parameter
    shear: Sequence[Parameter] | None
    bottom_drag: Parameter
    viscosity: Parameter

    dimensions = (2,)

    def __post_init__(self) -> None:
        largest = torch.linalg.eigvals(self._stretching().detach()).real.max().item()
        if largest >= (2 * math.pi / max(self.grid.length)) ** 2:  # Δ + S would be singular, or change its sign
            raise InputError(
                f"stretching has the positive eigenvalue {largest:.3g}. Check its sign: q = Δφ + Sφ, so one layer has "
                "S = −1/L_d²."
            )
        super().__post_init__()

    @property
    def layers(self) -> int:
        """The number of layers."""
        raise NotImplementedError

    @property
    def unknowns(self) -> tuple[Variable]:
        return (Variable("potential_vorticity", "pseudoscalar", self.layers if self.layers > 1 else 0),)

    def streamfunction(self, field: Tensor) -> Tensor:
        """φ of the potential vorticity `field`, without a mean. Both are (..., *field_shape)."""
        return self.to_field(self._streamfunction(self.to_state(field)))

    def dissipative_part(self) -> Linear:
        return _as_linear(self._damping(self._inversion(self.grid.wavenumber_squared())))

    def linear(self) -> Linear:
        inversion = self._inversion(self.grid.wavenumber_squared())
        shear = [0.0] * self.layers if self.shear is None else self.shear
        speeds = _vector(self.each_coefficient(shear, "shear", self.layers, signed=True))
        beta = self.coefficient(self.beta, "beta", signed=True)
        background_gradient = beta[..., None, None] - self._stretching() @ speeds[..., None]
        ddx = 1j * self.grid.wavenumbers()[0][..., None, None]
        waves = -ddx * (speeds.diag_embed() + background_gradient * inversion)
        return _as_linear(waves + self._damping(inversion))

    def polynomial(self) -> PolynomialTerm:
        ddx, ddy = (1j * k for k in self.grid.wavenumbers())
        inversion = self._inversion(self.grid.wavenumber_squared())
        layers = range(self.layers)
        velocities: list[Symbols] = [
            {source: derivative * inversion[..., layer, source] for source in layers}
            for layer in layers
            for derivative in (-ddy, ddx)
        ]

        def fluxes(*factors: Any) -> list[Any]:
            """From u₁, v₁, u₂, v₂, … and then q₁, q₂, …"""
            carried = factors[len(velocities) :]
            return [factors[2 * layer + axis] * carried[layer] for layer in layers for axis in (0, 1)]

        return PolynomialTerm.of(
            self.grid,
            factors=velocities + [{layer: 1} for layer in layers],
            products=fluxes,
            tendencies=[{2 * layer: -ddx, 2 * layer + 1: -ddy} for layer in layers],
            alike=[layers],
        )

    def advecting_velocity(self, state: Tensor) -> Tensor | None:
        """Each layer's (u, v), without U. It is None where samples differ in their stretching."""
        if self._stretching().numel() > self.layers**2:
            return None
        ddx, ddy = ((1j * k).to(state) for k in self.grid.wavenumbers())
        streamfunction = self._streamfunction(state)
        return torch.stack([-ddy * streamfunction, ddx * streamfunction], -3).flatten(-4, -3)

    def source_of_force(self, force: Tensor) -> Tensor:
        return curl_spectrum(self.grid, force).unsqueeze(-3)

    def quantities(self) -> dict[str, Quantity]:
        """Means over the depth of −φq/2, |u|²/2 and q²/2."""
        shares = self._depth_shares()[..., None]

        def energy(squared: Tensor) -> Weights:
            return _as_weights(-shares * self._inversion(squared))

        def kinetic_energy(squared: Tensor) -> Weights:
            inversion = self._inversion(squared)
            return _as_weights(squared[..., None, None] * (inversion.mT @ (shares * inversion)))

        def enstrophy(squared: Tensor) -> Weights:
            return {layer: shares[..., layer, 0] for layer in range(self.layers)}

        weighted = (shares * self._stretching()).detach()
        conserved = not self._is_sheared and torch.allclose(weighted, weighted.mT, atol=0)
        return {
            "energy": Quantity(energy, conserved=conserved),
            "kinetic_energy": Quantity(kinetic_energy),
            "enstrophy": Quantity(enstrophy, conserved=conserved),
        }

    def symmetries(self) -> list[Symmetry]:
        if self._is_sheared or is_set(self.beta):
            return [self.mirror(1)]
        return [self.mirror(0), self.swap(0, 1)]

    @property
    def _is_sheared(self) -> bool:
        return self.shear is not None and any(map(is_set, self.shear))

    def _stretching(self) -> Tensor:
        """The matrix S."""
        raise NotImplementedError

    def _depth_shares(self) -> Tensor:
        """Each layer's share H of the depth, (*batch, 1, 1, 1, layer), from Hᵢ Sᵢⱼ = Hⱼ Sⱼᵢ for neighbours."""
        stretching = self._stretching()
        downward = stretching.diagonal(1, -2, -1)
        upward = stretching.diagonal(-1, -2, -1)
        touch = downward * upward > 0
        ratios = torch.where(touch, downward, 1.0) / torch.where(touch, upward, 1.0)
        depths = torch.nn.functional.pad(ratios, (1, 0), value=1.0).cumprod(-1)
        return depths / depths.sum(-1, keepdim=True)

    @on_host
    def _inversion(self, squared: Tensor) -> Tensor:
        """The matrix (S − |k|²)⁻¹ that turns q into φ, for |k|² = `squared`. It is 0 for the mean."""
        squared = squared[..., None, None]
        identity = torch.eye(self.layers, dtype=torch.float64)
        is_wave = squared > 0
        operator = torch.where(is_wave, self._stretching() - squared * identity, identity)
        return torch.where(is_wave, torch.linalg.inv(operator), 0.0)

    def _streamfunction(self, state: Tensor) -> Tensor:
        inversion = self._inversion(self.grid.wavenumber_squared()).to(state.real)
        by_layer = inversion.squeeze(-5).movedim((-2, -1), (-4, -3))
        return (by_layer * state.unsqueeze(-4)).sum(-3)

    def _damping(self, inversion: Tensor) -> Tensor:
        identity = torch.eye(self.layers, dtype=torch.float64)
        last_row = identity[-1, :, None]
        diffusion = self._diffusion(self.viscosity, "viscosity")
        drag = self.coefficient(self.bottom_drag, "bottom_drag") * self.grid.wavenumber_squared()
        return diffusion[..., None, None] * identity + drag[..., None, None] * last_row * inversion

    def _term_inputs(self) -> Any:
        """Advection depends on the stretching alone, so one term serves while other parameters change."""
        stretching = self._stretching()
        if is_tracked(stretching) or type(self).polynomial is not Layered.polynomial:
            return super()._term_inputs()
        return stretching.tolist()


@dataclass(eq=False)
class QuasiGeostrophic(Layered):
    """`Layered` flow with any number of layers, from its stretching matrix. The keywords are those of `Diffusive`.

    Args:
        grid: The box and its resolution.
        stretching: S, (layer, layer). One layer with the deformation radius L_d has [[−1/L_d²]], or just that number.
        beta: β, the planetary vorticity gradient along y.
        shear: U, each layer's uniform velocity along x.
        bottom_drag: r.
        viscosity: ν.
        forcing: f.
    """

    grid: Grid
    stretching: Sequence[Sequence[Parameter]] | Parameter
    beta: Parameter = 0.0
    shear: Sequence[Parameter] | None = None
    bottom_drag: Parameter = 0.0
    viscosity: Parameter = 0.0
    forcing: ForcingLike = None

    parameter_axes: ClassVar[Mapping[str, int]] = {"stretching": 2, "shear": 1}

    @property
    def layers(self) -> int:
        return len(self._rows)

    @property
    def _rows(self) -> Any:
        is_number = not isinstance(self.stretching, Sequence) and np.ndim(self.stretching) == 0
        return [[self.stretching]] if is_number else self.stretching

    def _stretching(self) -> Tensor:
        if not self.layers:
            raise InputError("stretching needs a row for each layer, and has none")
        rows = [self.each_coefficient(row, "each row of stretching", self.layers, signed=True) for row in self._rows]
        return _vector([entry for row in rows for entry in row]).unflatten(-1, (self.layers, self.layers))


@dataclass(eq=False)
class QuasiGeostrophicLayers(Layered):
    """`Layered` flow from each layer's depth, in any consistent units. The rest is as in `QuasiGeostrophic`.

    Args:
        grid: The box and its resolution.
        depths: H, from the top down.
        reduced_gravities: g′ = g Δρ/ρ at the interface below each layer but the last, which lies on a rigid floor.
            With one more, the last layer floats on a deep one at rest.
        coriolis: f₀.
    """

    grid: Grid
    depths: Sequence[Parameter]
    reduced_gravities: Sequence[Parameter]
    coriolis: Parameter
    beta: Parameter = 0.0
    shear: Sequence[Parameter] | None = None
    bottom_drag: Parameter = 0.0
    viscosity: Parameter = 0.0
    forcing: ForcingLike = None

    parameter_axes: ClassVar[Mapping[str, int]] = {"depths": 1, "reduced_gravities": 1, "shear": 1}

    @property
    def layers(self) -> int:
        return len(self._depths())

    @property
    def stretching(self) -> Tensor:
        """S, as `QuasiGeostrophic` takes it: (layer, layer, *batch)."""
        return self._stretching().squeeze((-5, -4, -3)).movedim((-2, -1), (0, 1))

    def _depths(self) -> list[Tensor]:
        return self.each_coefficient(self.depths, "depths")

    def _stretching(self) -> Tensor:
        depths = self._depths()
        gravities = self.each_coefficient(self.reduced_gravities, "reduced_gravities")
        layers = len(depths)
        if not layers or len(gravities) not in (layers - 1, layers):
            raise InputError(
                f"there are {layers} depths and {len(gravities)} reduced_gravities; give one for each interface "
                "between layers, and one more if the last layer floats"
            )
        if not all(value.all() for value in depths + gravities):
            raise InputError("depths and reduced_gravities must be above 0")
        coriolis = self.coefficient(self.coriolis, "coriolis", signed=True)
        unit_vectors = torch.eye(layers + 1, layers, dtype=torch.float64)  # the last is zero: a deep layer at rest
        stiffness = torch.zeros((layers, layers), dtype=torch.float64)
        for gravity, jump in zip(gravities, unit_vectors.diff(dim=0)):
            stiffness = stiffness + (coriolis**2 / gravity)[..., None, None] * torch.outer(jump, jump)
        return -stiffness / _vector(depths)[..., None]

    def _depth_shares(self) -> Tensor:
        depths = _vector(self._depths())
        return depths / depths.sum(-1, keepdim=True)


def _vector(entries: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*entries), -1)


def _as_linear(matrix: Tensor) -> Linear:
    return matrix[..., 0, 0] if matrix.shape[-1] == 1 else Coupled(matrix.movedim((-2, -1), (0, 1)))


def _as_weights(matrix: Tensor) -> Weights:
    return {(i, j): matrix[..., i, j] for i, j in itertools.product(range(matrix.shape[-1]), repeat=2)}

"""A flow's velocity, strain and stresses as Fourier symbols, alike for the vorticity form and the velocity form."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.operators import curl_spectrum, solenoidal, velocity_symbols, wavevector


class Momentum(NamedTuple):
    """Where an equation keeps its flow. Make one with `of`.

    Attributes:
        grid: The equation's.
        is_vorticity: Whether the flow is stored as a 2-D vorticity.
        fields: The indices of the flow's fields.
        scalars: Those of the scalars that it carries.
    """

    grid: Grid
    is_vorticity: bool
    fields: range
    scalars: tuple[int, ...]

    @classmethod
    def of(cls, equation: Equation, model: Any) -> "Momentum":
        """The flow of `equation`. The closure `model` is named if there is none."""
        variable = equation.momentum
        is_layered = variable is not None and equation.holds_vorticity and variable.size > 1
        if variable is None or is_layered or equation.grid.ndim == 1:
            raise InputError(f"{type(model).__name__} needs one incompressible flow in two or three dimensions")
        indices = {name: range(equation.fields)[part] for name, part in equation.channels.items()}
        scalars = [index for name, kind in equation.kinds.items() if kind == "scalar" for index in indices[name]]
        return cls(equation.grid, equation.holds_vorticity, indices[variable.name], tuple(scalars))

    def derivatives(self) -> Tensor:
        """The symbols of ∂ⱼ, (axis, *modes)."""
        return 1j * wavevector(self.grid)

    def velocity(self) -> Tensor:
        """What turns the flow's fields into uᵢ, (axis, field, *modes)."""
        if self.is_vorticity:
            return velocity_symbols(self.grid)[:, None]
        ndim = self.grid.ndim
        identity = torch.eye(ndim, dtype=torch.complex128).view(ndim, ndim, *[1] * ndim)
        return identity.expand(ndim, ndim, *self.grid.spectral_shape)

    def vorticity(self) -> Tensor:
        """What turns the fields of a 2-D flow into ω, (field, *modes)."""
        if self.is_vorticity:
            return torch.ones((1, *self.grid.spectral_shape), dtype=torch.complex128)
        return curl_spectrum(self.grid, self.velocity().transpose(0, 1))

    def strain(self) -> Tensor:
        """What turns the flow's fields into the components sₐ = 2 Eₐ : S of the strain, (component, field, *modes).

        Eₐ is the `stress_basis`, so that Σ sₐ² = 2 S : S = |S|².
        """
        return 2 * torch.einsum("ai...,if...->af...", self._basis_derivatives(), self.velocity())

    def stress_divergence(self) -> Tensor:
        """What the force ∇·τ adds to the flow's fields for each component Eₐ : τ, (component, field, *modes)."""
        force = 2 * self._basis_derivatives()
        return curl_spectrum(self.grid, force)[:, None] if self.is_vorticity else solenoidal(self.grid, force)

    def row(self, symbols: Tensor, scale: Tensor | float = 1.0) -> dict[int, Tensor]:
        """`scale` times `symbols` (field, *modes) of the flow's fields, as a `PolynomialTerm` takes a factor."""
        return {index: scale * symbol for index, symbol in zip(self.fields, symbols) if symbol.any()}

    def tendencies(self, sources: Tensor, fields: int) -> list[dict[int, Tensor]]:
        """The tendencies of a `PolynomialTerm` whose products are the flow's, and then each scalar's flux.

        Args:
            sources: What each of the flow's products adds to its fields, (product, field, *modes).
            fields: How many the equation has.
        """
        rows: list[dict[int, Tensor]] = [{} for _ in range(fields)]
        for index, symbols in zip(self.fields, sources.unbind(1)):
            rows[index] = dict(enumerate(symbols))
        for number, index in enumerate(self.scalars):
            rows[index] = dict(enumerate(self.derivatives(), len(sources) + number * self.grid.ndim))
        return rows

    def _basis_derivatives(self) -> Tensor:
        """Σⱼ Eₐᵢⱼ ∂ⱼ, as (component, axis, *modes)."""
        return torch.einsum("aij,j...->ai...", stress_basis(self.grid.ndim).to(torch.complex128), self.derivatives())


def stress_basis(ndim: int) -> Tensor:
    """Symmetric matrices Eₐ without a trace, (component, ndim, ndim), with Eₐ : E_b = δₐ_b / 2.

    The pressure absorbs a stress's trace, and the rest of it is τ = 2 Σₐ (Eₐ : τ) Eₐ.
    """
    matrices = []
    for count in range(1, ndim):
        diagonal = [1.0] * count + [-float(count)] + [0.0] * (ndim - count - 1)
        matrices.append(torch.diag(torch.tensor(diagonal, dtype=torch.float64)))
    for i, j in itertools.combinations(range(ndim), 2):
        matrix = torch.zeros((ndim, ndim), dtype=torch.float64)
        matrix[i, j] = matrix[j, i] = 1.0
        matrices.append(matrix)
    return torch.stack([matrix / (math.sqrt(2) * matrix.norm()) for matrix in matrices])


def stress_components(vector: Sequence[Any]) -> list[Any]:
    """Each Eₐ : (v ⊗ v), for the components of a `vector` v, which are tensors or the factors of a term."""
    pairs = list(itertools.product(range(len(vector)), repeat=2))
    matrices = stress_basis(len(vector)).tolist()
    return [sum(matrix[i][j] * vector[i] * vector[j] for i, j in pairs if matrix[i][j]) for matrix in matrices]

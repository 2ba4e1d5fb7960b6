"""The exponential and the φ functions of z = L·dt, for a diagonal L and for a small matrix in each mode.

φ_k(z) = Σ_j z^j/(j + k)!, so φ₁ = (e^z − 1)/z and φ_{k+1} = (φ_k − 1/k!)/z.
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

SERIES_RADIUS = 0.25
"""Within it the closed forms cancel, and the series is used."""
SERIES_END = 13
"""The last factorial of the series. Within the radius, the next term is below double precision."""


class ModeMatrix:
    """A matrix for each mode, with the arithmetic of numbers. A number stands for that multiple of the identity.

    All are functions of one L and so commute, which lets a stepper's formulas serve both kinds of L.

    Args:
        entries: (sample, row, column, *modes).
    """

    def __init__(self, entries: Tensor) -> None:
        self.entries = entries

    def __add__(self, other: ModeMatrix | float) -> ModeMatrix:
        return ModeMatrix(self.entries + self._entries_of(other))

    def __sub__(self, other: ModeMatrix | float) -> ModeMatrix:
        return ModeMatrix(self.entries - self._entries_of(other))

    def __rsub__(self, other: float) -> ModeMatrix:
        return ModeMatrix(self._entries_of(other) - self.entries)

    def __mul__(self, other: ModeMatrix | float) -> ModeMatrix:
        if not isinstance(other, ModeMatrix):
            return ModeMatrix(self.entries * other)
        columns = self.entries.split(1, 2)
        rows = other.entries.split(1, 1)
        total = columns[0] * rows[0]
        for column, row in zip(columns[1:], rows[1:]):
            total = torch.addcmul(total, column, row)
        return ModeMatrix(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: ModeMatrix | float) -> ModeMatrix:
        if not isinstance(other, ModeMatrix):
            return ModeMatrix(self.entries / other)
        inverse = torch.linalg.inv(other.entries.movedim((1, 2), (-2, -1)))
        return self * ModeMatrix(inverse.movedim((-2, -1), (1, 2)))

    def __rtruediv__(self, other: float) -> ModeMatrix:
        return (self * 0 + other) / self

    def _entries_of(self, other: ModeMatrix | float) -> Tensor:
        if isinstance(other, ModeMatrix):
            return other.entries
        size = self.entries.shape[1]
        identity = torch.eye(size, dtype=self.entries.dtype, device=self.entries.device)
        return other * identity.view(size, size, *[1] * (self.entries.ndim - 3))


Weight = TypeVar("Weight", Tensor, ModeMatrix)


class Exponentials(NamedTuple, Generic[Weight]):
    """e^(z/2), φ₁(z/2), φ₁(z), φ₂(z) and φ₃(z)."""

    half: Weight
    half_phi1: Weight
    phi1: Weight
    phi2: Weight
    phi3: Weight


def exponentials(z: Weight) -> Exponentials[Weight]:
    """The `Exponentials` of `z`, differentiable and accurate for every z."""
    return _of_matrices(z) if isinstance(z, ModeMatrix) else _of_numbers(z)


def _of_numbers(z: Tensor) -> Exponentials[Tensor]:
    small = z.abs() < SERIES_RADIUS
    series = _series(torch.where(small, z, 0.0))
    far = torch.where(small, 1.0, z)
    closed1 = torch.expm1(far) / far
    closed2 = (closed1 - 1) / far
    closed3 = (closed2 - 0.5) / far
    phi1, phi2, phi3 = (torch.where(small, *forms) for forms in zip(series, (closed1, closed2, closed3)))
    half = torch.exp(z / 2)
    if not z.is_complex():
        return Exponentials(half, 2 * phi1 / (half + 1), phi1, phi2, phi3)
    # Where a wave turns once in a step, φ₁(z)/(e^(z/2) + 1) is 0/0.
    turned = half.real < 0
    half_phi1 = 2 * torch.where(turned, half - 1, phi1) / torch.where(turned, z, half + 1)
    return Exponentials(half, half_phi1, phi1, phi2, phi3)


def _of_matrices(z: ModeMatrix) -> Exponentials[ModeMatrix]:
    """Halve each mode's matrix until the series serves, and then double its functions back.

    The doubling carries e^z − 1, and not e^z, so that a slow field keeps its digits beside a fast one.
    """
    norm = z.entries.detach().abs().sum(2, keepdim=True).amax(1, keepdim=True)
    halvings = torch.log2(norm / SERIES_RADIUS).ceil().nan_to_num(posinf=1.0).clamp(min=1)
    near = ModeMatrix(z.entries * torch.exp2(-halvings))
    phi1, phi2, phi3 = _series(near)
    functions = (near * phi1, phi1, phi2, phi3)
    for done in range(1, int(halvings.max())):
        pairs = zip(_doubled(*functions), functions)
        functions = tuple(ModeMatrix(torch.where(halvings > done, new.entries, old.entries)) for new, old in pairs)  # type: ignore[assignment]
    half_change, half_phi1, _, _ = functions
    _, phi1, phi2, phi3 = _doubled(*functions)
    return Exponentials(half_change + 1, half_phi1, phi1, phi2, phi3)


def _doubled(change: ModeMatrix, phi1: ModeMatrix, phi2: ModeMatrix, phi3: ModeMatrix) -> tuple[ModeMatrix, ...]:
    """e^z − 1 and the φ functions at 2z, from those at z."""
    gain = change + 2
    return gain * change, gain * phi1 / 2, (gain * phi2 + phi1) / 4, (gain * phi3 + phi2 + phi1 / 2) / 8


def _series(z: Weight) -> tuple[Weight, Weight, Weight]:
    """φ₁, φ₂ and φ₃ by Horner's rule."""
    phi3 = z * (1 / math.factorial(SERIES_END)) + 1 / math.factorial(SERIES_END - 1)
    for order in range(SERIES_END - 2, 2, -1):
        phi3 = phi3 * z + 1 / math.factorial(order)
    phi2 = phi3 * z + 0.5
    return phi2 * z + 1, phi2, phi3

"""Mirrorings and exchanges of axes that map solutions to solutions."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_cfd.equations.variables import VECTOR_KINDS, Variable
from torch_cfd.errors import InputError

SignedPermutation = tuple[tuple[int, int], ...]
"""For each place of the result, the place that it comes from and a sign."""


@dataclass(frozen=True)
class Symmetry:
    """A map of the box onto itself that keeps the origin, with what it does to the fields.

    Attributes:
        axes: Where each axis comes from, and −1 if it is reversed.
        channels: Where each field comes from, and −1 if it changes sign.
    """

    axes: SignedPermutation
    channels: SignedPermutation

    @classmethod
    def of(cls, axes: SignedPermutation, variables: Sequence[Variable], odd: Collection[str] = ()) -> "Symmetry":
        """The map of the axes, with each variable transformed as its kind demands.

        Args:
            axes: As the attribute.
            variables: The equation's.
            odd: The names of those that also change sign.
        """
        unknown = set(odd) - {variable.name for variable in variables}
        if unknown:
            raise InputError(f"the equation has no variable {', '.join(sorted(unknown))}")
        channels: list[tuple[int, int]] = []
        for variable in variables:
            sign = -1 if variable.name in odd else 1
            if variable.kind in VECTOR_KINDS:
                own = axes
            else:
                handedness = 1 if variable.kind == "scalar" else _determinant(axes)
                own = tuple((place, handedness) for place in range(variable.size))
            first = len(channels)
            channels += [(first + place, sign * own_sign) for place, own_sign in own]
        return cls(axes, tuple(channels))

    def __call__(self, fields: Tensor) -> Tensor:
        """The image of fields or sources (..., channel, *shape), which keep a channel axis even for one field."""
        ndim = len(self.axes)
        fields = fields.movedim([source - ndim for source, _ in self.axes], list(range(-ndim, 0)))
        for axis, (_, sign) in enumerate(self.axes, -ndim):
            if sign < 0:
                fields = fields.flip(axis).roll(1, axis)
        sources, signs = zip(*self.channels)
        reordered = fields.index_select(-ndim - 1, torch.tensor(sources, device=fields.device))
        return reordered * fields.new_tensor(signs).view(-1, *[1] * ndim)

    def after(self, first: "Symmetry") -> "Symmetry":
        """The symmetry that applies `first` and then this one."""
        return Symmetry(_composed(self.axes, first.axes), _composed(self.channels, first.channels))


def unchanged(count: int) -> SignedPermutation:
    """The identity on `count` places."""
    return tuple((place, 1) for place in range(count))


def generated_group(identity: Symmetry, generators: Iterable[Symmetry]) -> list[Symmetry]:
    """Every product of the generators, the identity first."""
    generators = list(generators)
    group = [identity]
    for member in group:  # the list grows until nothing new appears
        for generator in generators:
            product = generator.after(member)
            if product not in group:
                group.append(product)
    return sorted(group, key=_place_in_group)


def _place_in_group(symmetry: Symmetry) -> tuple[list[bool], list[int]]:
    """By which axes are reversed, and then by their new order. Seeded augmentation picks members by this place."""
    return [sign < 0 for _, sign in sorted(symmetry.axes)], [source for source, _ in symmetry.axes]


def _composed(second: SignedPermutation, first: SignedPermutation) -> SignedPermutation:
    return tuple((first[middle][0], sign * first[middle][1]) for middle, sign in second)


def _determinant(axes: SignedPermutation) -> int:
    sources, signs = zip(*axes)
    inversions = sum(earlier > later for place, earlier in enumerate(sources) for later in sources[place + 1 :])
    return (-1) ** inversions * math.prod(signs)

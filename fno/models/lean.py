"""A Fourier layer's passes over the whole latent field, with five new arrays where autograd makes eleven.

A large field's time on the CPU goes mostly into fresh memory. The layer's spectral part, which is small, lies between
the two functions here.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from torch_cfd.derivatives import is_first_order, is_transformed, plain_gradients

LEAST_BYTES = 2**20
"""Of a latent field. A smaller one's arrays come from memory that the allocator has kept."""


def serves(latent: Tensor) -> bool:
    """Whether a plain backward pass through this `latent` field would gain."""
    is_plain = not (is_transformed() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
    return is_plain and latent.requires_grad and latent.is_cpu and latent.nbytes >= LEAST_BYTES


def along_y(matrix: Tensor, field: Tensor) -> Tensor:
    """Apply a `matrix` to the second axis of a `field`, which gives (x, row, rest)."""
    return torch.bmm(matrix.expand(len(field), -1, -1), field.flatten(2))


def updated(points: Tensor, planes: Tensor, waves: Tensor, skip: Tensor, mix: Tensor) -> Tensor:
    """v + B GELU(Kv + Av).

    Args:
        points: v, as (point, channel).
        planes: Kv, as the amplitudes (x, wave, rest) of the `waves`.
        waves: (wave, y).
        skip: A, (out, in).
        mix: B, (out, in).
    """
    if torch.is_grad_enabled() or torch.is_autocast_enabled(points.device.type):
        hidden = points @ skip.T + along_y(waves.T, planes).view_as(points)
    else:
        hidden = _hidden(points, planes, waves, skip)
    return torch.addmm(points, gelu(hidden), mix.T)


def _hidden(points: Tensor, planes: Tensor, waves: Tensor, skip: Tensor) -> Tensor:
    return _add_waves(_times(points, skip.T, len(planes)), planes, waves)


def _times(points: Tensor, matrix: Tensor, parts: int) -> Tensor:
    """`points @ matrix`, which is faster in `parts` when the matrix is small."""
    return torch.bmm(points.unflatten(0, (parts, -1)), matrix.expand(parts, -1, -1)).view_as(points)


def _outer_sum(left: Tensor, right: Tensor, parts: int) -> Tensor:
    """`left.T @ right` for (point, channel), which is faster in `parts` when there are few channels."""
    return torch.bmm(left.unflatten(0, (parts, -1)).mT, right.unflatten(0, (parts, -1))).sum(0)


def _add_waves(points: Tensor, planes: Tensor, waves: Tensor) -> Tensor:
    """Add to the contiguous `points` in place."""
    points.view(len(planes), waves.shape[1], -1).baddbmm_(waves.T.expand(len(planes), -1, -1), planes)
    return points


class Opened(torch.autograd.Function):
    """From a `latent` field to its points, for `Updated` alone, and to its amplitudes of the `waves`."""

    @staticmethod
    def forward(ctx: Any, latent: Tensor, waves: Tensor) -> tuple[Tensor, Tensor]:
        ctx.waves = waves
        ctx.shape = latent.shape
        return latent.flatten(0, -2), along_y(waves, latent)

    @staticmethod
    def backward(ctx: Any, of_points: Tensor, of_planes: Tensor) -> tuple[Tensor, None]:
        if not is_first_order(of_points):
            return of_points.view(ctx.shape) + along_y(ctx.waves.T, of_planes).view(ctx.shape), None
        # `Updated` made this gradient and no one else holds it, so it may change in place.
        return _add_waves(of_points, of_planes, ctx.waves).view(ctx.shape), None


class Updated(torch.autograd.Function):
    """`updated`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        points, *_, mix = inputs
        hidden = _hidden(*inputs[:-1])
        active = gelu(hidden)
        ctx.save_for_backward(hidden, active, *inputs)
        return torch.addmm(points, active, mix.T)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        hidden, active, *inputs = ctx.saved_tensors
        if not is_first_order(cotangent):
            return tuple(plain_gradients(updated, inputs, ctx.needs_input_grad, cotangent))
        points, planes, waves, skip, mix = inputs
        of_hidden = _times(cotangent, mix, len(planes))
        torch.ops.aten.gelu_backward.grad_input(of_hidden, hidden, grad_input=of_hidden)
        of_planes = along_y(waves, of_hidden.view(len(planes), waves.shape[1], -1))
        of_points = torch.addmm(cotangent, of_hidden, skip).contiguous()
        of_skip = _outer_sum(of_hidden, points, len(planes))
        return of_points, of_planes, None, of_skip, _outer_sum(cotangent, active, len(planes))

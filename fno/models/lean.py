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


def updated(points: Tensor, lines: Tensor, back: Tensor, skip: Tensor, mix: Tensor) -> Tensor:
    """v + B GELU(Kv + Av).

    Args:
        points: v, as (point, channel).
        lines: Kv before its last transform, (row, rest).
        back: That transform, (first axis, row).
        skip: A, (out, in).
        mix: B, (out, in).
    """
    return torch.addmm(points, gelu(_hidden(points, lines, back, skip)), mix.T)


def _hidden(points: Tensor, lines: Tensor, back: Tensor, skip: Tensor) -> Tensor:
    hidden = points @ skip.T
    if torch.is_grad_enabled() or torch.is_autocast_enabled(points.device.type):
        return hidden + (back @ lines).view_as(hidden)
    hidden.view(len(back), -1).addmm_(back, lines)
    return hidden


class Opened(torch.autograd.Function):
    """From `points` and the first transform to `points` again, for `Updated` alone, and to their transform."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, along: Tensor) -> tuple[Tensor, Tensor]:
        ctx.along = along
        return points.view_as(points), along @ points.view(along.shape[1], -1)

    @staticmethod
    def backward(ctx: Any, of_points: Tensor, of_lines: Tensor) -> tuple[Tensor, None]:
        if not is_first_order(of_points):
            return of_points + (ctx.along.T @ of_lines).view_as(of_points), None
        # `Updated` made this gradient and no one else holds it, so it may change in place.
        of_points.view(ctx.along.shape[1], -1).addmm_(ctx.along.T, of_lines)
        return of_points, None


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
        points, _, back, skip, mix = inputs
        of_hidden = cotangent @ mix
        torch.ops.aten.gelu_backward.grad_input(of_hidden, hidden, grad_input=of_hidden)
        of_lines = back.T @ of_hidden.view(len(back), -1)
        of_points = torch.addmm(cotangent, of_hidden, skip).contiguous()
        return of_points, of_lines, None, of_hidden.T @ points, cotangent.T @ active

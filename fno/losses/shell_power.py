"""A field's power in shells of mode numbers, at little more than the cost of its transform."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_cfd.grid import Grid, squared_magnitude
from torch_cfd.shells import Shells


@lru_cache(8)
def mode_shells(grid: Grid, count: int | None = None, logarithmic: bool = False) -> tuple[Shells, Tensor]:
    """Shells from mode 1 up to the shortest axis's Nyquist, and the number of modes in each, (shell,).

    Args:
        grid: On a box of 2π, so that wavenumbers are mode numbers.
        count: How many shells. By default one for each integer.
        logarithmic: Space them evenly in log |k|.
    """
    with torch.inference_mode(False):
        impulse = torch.zeros(grid.shape, dtype=torch.float64)
        impulse[(0,) * grid.ndim] = impulse.numel()
        ones, modes = grid.power(impulse)
        top = min(grid.max_modes)
        span = (0.5, top + 0.5, (count or top) + 1)
        edges = np.geomspace(*span) if logarithmic else np.linspace(*span)
        shells = Shells(torch.as_tensor(sum(m**2 for m in modes)).sqrt(), torch.from_numpy(edges))
        return shells, shells.sum(ones)


def shell_power(fields: Tensor, shells: Shells) -> Tensor:
    """Σ ½|û|² in each shell, with the modes below and beyond the shells first and last. û is normalised by 1/N.

    Args:
        fields: (batch, channel, *space).
        shells: From `mode_shells`. The result is (batch, channel, shell + 2).
    """
    function = _ShellPower.apply if fields.requires_grad else _ShellPower.forward  # a plain call has less overhead
    power: Tensor = function(fields, shells)[0]
    return power


class _ShellPower(torch.autograd.Function):
    """The gradient is one real inverse transform. Autograd's own takes a complex one, and several more passes."""

    generate_vmap_rule = True

    @staticmethod
    def forward(fields: Tensor, shells: Shells) -> tuple[Tensor, Tensor]:
        spectrum = _transform(fields)
        return _summed(squared_magnitude(spectrum), shells, fields.shape[-1]), spectrum

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Shells], output: tuple[Tensor, Tensor]) -> None:
        ctx.shells = inputs[1]
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs[0], output[1])
        ctx.save_for_forward(inputs[0], output[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, None]:
        fields, spectrum = ctx.saved_tensors
        if gradient is None:
            return None, None
        spectrum = _transform(fields) if torch.is_grad_enabled() else spectrum  # for second derivatives
        return torch.fft.irfftn(spectrum * ctx.shells.spread(gradient), fields.shape[2:]), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> tuple[Tensor, None]:
        fields, spectrum = ctx.saved_tensors
        return _summed(2 * (spectrum.conj() * _transform(tangent)).real, ctx.shells, fields.shape[-1]), None


def _transform(fields: Tensor) -> Tensor:
    spectrum: Tensor = torch.fft.rfftn(fields, dim=tuple(range(2, fields.ndim)), norm="forward")
    return spectrum


def _summed(power: Tensor, shells: Shells, points: int) -> Tensor:
    """Each stored mode stands for two, except at 0 and Nyquist of the last axis."""
    to_nyquist = points if points % 2 else points // 2  # an odd axis has none, and the stride then passes its end
    power[..., ::to_nyquist] *= 0.5
    return shells.sum_with_rest(power)

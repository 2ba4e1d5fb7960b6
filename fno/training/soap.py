"""SOAP, from Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam"."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

REFRESH_STEPS = 10
LONGEST_AXIS = 128
"""A longer axis of a weight keeps its own basis, since an eigenbasis would cost more than it gains."""
EPSILON = 1e-12


class Soap(torch.optim.Optimizer):
    """AdamW, with each axis of a weight turned into the eigenbasis of its gradients' covariance.

    Args:
        weights: Real or complex.
        lr: The learning rate.
        betas: How slowly the gradient's mean, and its squares and covariances, forget.
        weight_decay: Decoupled from the gradient.
    """

    def __init__(
        self, weights: Iterable[Tensor], lr: float, betas: tuple[float, float], weight_decay: float = 0.0
    ) -> None:
        super().__init__(weights, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update each weight that has a gradient."""
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    direction = _direction(self.state[weight], _real(weight.grad), *group["betas"])
                    if group["weight_decay"]:
                        weight.mul_(1 - group["lr"] * group["weight_decay"])
                    _real(weight).sub_(direction, alpha=group["lr"])


def _direction(state: dict[str, Any], gradient: Tensor, first_beta: float, second_beta: float) -> Tensor:
    """Add a gradient to a weight's `state`, and return its step for a learning rate of 1."""
    axes = [axis for axis, size in enumerate(gradient.shape) if 1 < size <= LONGEST_AXIS]
    if not state:
        state.update(step=torch.zeros(()), mean=torch.zeros_like(gradient), squares=torch.zeros_like(gradient))
        for axis in axes:
            state[f"basis_{axis}"] = torch.eye(gradient.shape[axis]).to(gradient)
            state[f"covariance_{axis}"] = torch.zeros_like(state[f"basis_{axis}"])
    step = int(state["step"].add_(1))
    for axis in axes:
        rows = gradient.movedim(axis, 0).reshape(gradient.shape[axis], -1)
        state[f"covariance_{axis}"].addmm_(rows, rows.T, beta=second_beta, alpha=1 - second_beta)
    # The first gradients are large. In a poor basis their squares would long hold back every direction.
    if (step < REFRESH_STEPS or step % REFRESH_STEPS == 0) and gradient.isfinite().all():
        for axis in axes:
            _refresh(state, axis)

    turned = torch.stack([gradient, state["mean"].lerp_(gradient, 1 - first_beta)])
    for axis in axes:
        turned = _along(state[f"basis_{axis}"].T, turned, axis + 1)
    squares = state["squares"].lerp_(turned[0].square(), 1 - second_beta)
    direction: Tensor = turned[1] / (squares.sqrt() + EPSILON)
    for axis in axes:
        direction = _along(state[f"basis_{axis}"], direction, axis)
    return direction * (math.sqrt(1 - second_beta**step) / (1 - first_beta**step))


def _refresh(state: dict[str, Any], axis: int) -> None:
    """Go over to the present eigenbasis of one axis, and take the mean squares along."""
    old = state[f"basis_{axis}"]
    new = torch.linalg.eigh(state[f"covariance_{axis}"].double()).eigenvectors.to(old).contiguous()
    state["squares"] = _along((new.T @ old).square(), state["squares"], axis).contiguous()
    state[f"basis_{axis}"] = new


def _along(matrix: Tensor, array: Tensor, axis: int) -> Tensor:
    return (array.movedim(axis, -1) @ matrix.T).movedim(-1, axis)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor

"""SOAP, from Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam"."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

REFRESH_STEPS = 10
LONGEST_AXIS = 128
"""A longer axis of a weight keeps its own basis, since an eigenbasis would cost more than it gains."""
EPSILON = 1e-12

State = dict[str, Tensor]


class Soap(torch.optim.Optimizer):
    """AdamW, with each axis of a weight turned into the eigenbasis of its gradients' covariance.

    Weights of one shape are updated together. Each one's state is a view of their common stack.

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
        self._stacks: dict[tuple[int, ...], State] = {}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update each weight that has a gradient."""
        earlier = self._stacks
        self._stacks = {}
        for group in self.param_groups:
            for weights in self._alike(group["params"]):
                key = tuple(map(id, weights))
                state = self._stacks[key] = earlier.get(key) or self._stacked(weights)
                gradients = torch.stack([_real(weight.grad) for weight in weights])  # type: ignore[arg-type]
                for weight, direction in zip(weights, _directions(state, gradients, *group["betas"])):
                    if group["weight_decay"]:
                        weight.mul_(1 - group["lr"] * group["weight_decay"])
                    _real(weight).sub_(direction, alpha=group["lr"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take each weight's state from a `state_dict`."""
        super().load_state_dict(state_dict)
        self._stacks = {}

    def _alike(self, weights: Iterable[Tensor]) -> Iterable[list[Tensor]]:
        """Those with a gradient, grouped by their shape, their type and the steps that they have taken."""
        groups = defaultdict(list)
        for weight in weights:
            if weight.grad is not None:
                groups[weight.shape, weight.dtype, int(self.state[weight].get("step", 0))].append(weight)
        return groups.values()

    def _stacked(self, weights: list[Tensor]) -> State:
        states = [self.state[weight] or _first_state(_real(weight)) for weight in weights]
        stack = {name: torch.stack([state[name] for state in states]) for name in states[0]}
        for index, weight in enumerate(weights):
            self.state[weight] = {name: values[index] for name, values in stack.items()}
        return stack


def _first_state(weight: Tensor) -> State:
    state = {"step": torch.zeros(()), "mean": torch.zeros_like(weight), "squares": torch.zeros_like(weight)}
    for axis in _turned_axes(weight.shape):
        state[f"basis_{axis}"] = torch.eye(weight.shape[axis]).to(weight)
        state[f"covariance_{axis}"] = torch.zeros_like(state[f"basis_{axis}"])
    return state


def _turned_axes(shape: torch.Size) -> list[int]:
    return [axis for axis, size in enumerate(shape) if 1 < size <= LONGEST_AXIS]


def _directions(state: State, gradients: Tensor, first_beta: float, second_beta: float) -> Tensor:
    """Add `gradients` (weight, ...) to their stacked `state`, and return their steps for a learning rate of 1."""
    axes = _turned_axes(gradients.shape[1:])
    step = int(state["step"].add_(1)[0])
    for axis in axes:
        rows = gradients.movedim(axis + 1, 1).reshape(len(gradients), gradients.shape[axis + 1], -1)
        state[f"covariance_{axis}"].baddbmm_(rows, rows.mT, beta=second_beta, alpha=1 - second_beta)
    # The first gradients are large. In a poor basis their squares would long hold back every direction.
    if (step < REFRESH_STEPS or step % REFRESH_STEPS == 0) and gradients.isfinite().all():
        for axis in axes:
            _refresh(state, axis)

    turned = torch.stack([gradients, state["mean"].lerp_(gradients, 1 - first_beta)], 1)
    for axis in axes:
        turned = _along(state[f"basis_{axis}"].mT, turned, axis + 2)
    squares = state["squares"].lerp_(turned[:, 0].square(), 1 - second_beta)
    directions: Tensor = turned[:, 1] / (squares.sqrt() + EPSILON)
    for axis in axes:
        directions = _along(state[f"basis_{axis}"], directions, axis + 1)
    return directions * (math.sqrt(1 - second_beta**step) / (1 - first_beta**step))


def _refresh(state: State, axis: int) -> None:
    """Go over to the present eigenbasis of one axis, and take the mean squares along."""
    basis = state[f"basis_{axis}"]
    covariance = state[f"covariance_{axis}"].cpu().double()  # a GPU is slower on such small matrices
    new = torch.linalg.eigh(covariance).eigenvectors.to(basis)
    state["squares"].copy_(_along((new.mT @ basis).square(), state["squares"], axis + 1))
    basis.copy_(new)


def _along(matrices: Tensor, arrays: Tensor, axis: int) -> Tensor:
    """Apply `matrices` (weight, size, size) along one axis of `arrays` (weight, ...)."""
    moved = arrays.movedim(axis, -1)
    products = torch.bmm(moved.reshape(len(moved), -1, moved.shape[-1]), matrices.mT)
    return products.view(moved.shape).movedim(-1, axis)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor

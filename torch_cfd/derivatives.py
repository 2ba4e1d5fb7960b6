"""Which derivatives are being taken, which decides the path that a computation may use."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def under_torch_func() -> bool:
    """Whether a `torch.func` transform is under way in this thread."""
    return torch._C._are_functorch_transforms_active()


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return under_torch_func() or forward_ad._current_level >= 0


def has_tangent(tensor: Tensor) -> bool:
    """Whether `tensor` carries a forward-mode derivative."""
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_tracked(tensor: Tensor) -> bool:
    """Whether a derivative of any kind may pass through `tensor`, now or later."""
    return tensor.requires_grad or torch._C._functorch.is_functorch_wrapped_tensor(tensor) or has_tangent(tensor)


def records_graph(*tensors: Tensor | None) -> bool:
    """Whether operations on any of `tensors` are recorded for a backward pass."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def is_first_order(cotangent: Tensor) -> bool:
    """Whether a backward pass with this `cotangent` asks for values only, which need not be differentiable."""
    return not torch.is_grad_enabled() and torch._C._has_storage(cotangent) and not has_tangent(cotangent)


def plain_gradients(
    function: Callable[..., Any], inputs: Sequence[Tensor | None], wanted: Sequence[bool], cotangent: Any
) -> list[Tensor | None]:
    """In a backward pass, the gradients of the `wanted` `inputs`, by running `function` again.

    It returns a tensor or several, and the `cotangent` is of the same form.
    """
    keep_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep a gradient from also flowing through the history that the inputs share.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        result = function(*aliases)
    varied = [alias for alias, needed in zip(aliases, wanted) if needed and alias is not None]
    if isinstance(result, tuple):  # some may depend on nothing that is varied
        result, cotangent = zip(*(pair for pair in zip(result, cotangent) if pair[0].requires_grad))
    gradients = iter(torch.autograd.grad(result, varied, cotangent, create_graph=keep_graph, allow_unused=True))
    return [next(gradients) if needed else None for needed in wanted]

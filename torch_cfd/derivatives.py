"""Which derivatives are being taken, which decides the path that a computation may use."""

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
    return forward_ad.unpack_dual(tensor).tangent is not None


def is_tracked(tensor: Tensor) -> bool:
    """Whether a derivative of any kind may pass through `tensor`, now or later."""
    return tensor.requires_grad or torch._C._functorch.is_functorch_wrapped_tensor(tensor) or has_tangent(tensor)


def records_graph(*tensors: Tensor | None) -> bool:
    """Whether operations on any of `tensors` are recorded for a backward pass."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)

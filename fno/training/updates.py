"""The optimiser, its schedule, and one step of it."""

import torch
from torch import Tensor, nn

from fno.settings import Training
from fno.training.soap import Soap
from torch_cfd.errors import InputError

WARM_UP = 0.15
"""The share of the steps over which the learning rate rises."""
BETAS = (0.9, 0.99)
"""Adam's second moment forgets faster than by default, since trainings here are short."""


def new_optimizer(model: nn.Module, settings: Training) -> torch.optim.Optimizer:
    """The optimiser of a model's trainable weights.

    Args:
        model: Any module.
        settings: Gives its kind, the peak learning rate and the decay.
    """
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise InputError("the model has no weights to train")
    if settings.optimizer == "soap":
        return Soap(weights, settings.learning_rate, BETAS, settings.weight_decay)
    is_real = all(weight.is_floating_point() for weight in weights)  # the fused kernel takes no complex ones
    return torch.optim.AdamW(weights, settings.learning_rate, BETAS, weight_decay=settings.weight_decay, fused=is_real)


def find_gradients(optimizer: torch.optim.Optimizer, loss: Tensor, clip: float | None = None) -> None:
    """Give the weights the gradients of a loss.

    Args:
        optimizer: With one group of weights.
        loss: One number.
        clip: The largest norm of the gradient.
    """
    optimizer.zero_grad()
    loss.backward()
    (group,) = optimizer.param_groups
    if clip is not None:
        gradients = [weight.grad for weight in group["params"] if weight.grad is not None]
        norms = torch.stack([_norm(gradient) for gradient in gradients])
        nn.utils.clip_grads_with_norm_(group["params"], clip, norms.norm())


def descend(optimizer: torch.optim.Optimizer, rate: float = 1.0) -> None:
    """Take one step against the gradients.

    Args:
        optimizer: With one group of weights.
        rate: The share of the peak learning rate.
    """
    (group,) = optimizer.param_groups
    group["lr"] = rate * optimizer.defaults["lr"]
    optimizer.step()


def one_cycle(position: float) -> float:
    """The share of the peak learning rate: a linear rise, and a linear fall to zero.

    Args:
        position: The share of the training that is done.
    """
    return min(position / WARM_UP, (1 - position) / (1 - WARM_UP))


def _norm(gradient: Tensor) -> Tensor:
    """In double precision, since a relative loss can have gradients whose squares overflow float32."""
    dtype = torch.promote_types(gradient.dtype, torch.float64)
    norm: Tensor = torch.linalg.vector_norm(gradient, dtype=dtype)
    return norm

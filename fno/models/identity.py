"""How a rerun tells whether a user's model is still the same.

Code has no settings to compare, and a file must not hold it. So a job records what the code does to fixed numbers.
"""

import hashlib
import math
import re

import torch
from torch import Tensor, nn

from fno.models import Wrapped, seeded
from fno.settings import ModelConfig

DIGITS = 4
"""Of a recorded result: few enough that another number of threads gives the same."""
EXAMPLE_BATCH = 2


def example_frames(config: ModelConfig, steps: int, device: torch.device | str = "cpu", seed: int = 0) -> Tensor:
    """Fixed random frames (batch, steps, channel, *space) between 0 and 1.

    Args:
        config: Gives the channels and the grid.
        steps: The number of frames.
        device: Where to put them.
        seed: Which ones.
    """
    shape = (EXAMPLE_BATCH, steps, config.channels, *config.shape)
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def module_identity(model: Wrapped) -> str:
    """A name that changes when the module's build or code does, but not with its weights.

    Args:
        model: The wrapped module.
    """
    layout = re.sub(r" at 0x\w+", "", repr(model.module))
    shapes = [tuple(weight.shape) for weight in model.parameters()]
    digest = hashlib.sha256(f"{layout} {shapes} {_response(model)}".encode()).hexdigest()
    return f"{type(model.module).__name__} {digest[:8]}"


def _response(model: Wrapped) -> str:
    """What the module gives for a fixed input under fixed weights. Its own are put back."""
    tensors = [*model.module.parameters(), *model.module.buffers()]
    tensors = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    originals = [tensor.detach().clone() for tensor in tensors]
    with model.inference(), seeded(0, model.device):
        try:
            for tensor in tensors:
                if isinstance(tensor, nn.Parameter):  # of the size that keeps a layer's output near its input's
                    inputs = max(1, math.prod(tensor.shape[1:]))
                    tensor.copy_(torch.randn(tensor.shape) / math.sqrt(inputs))
                else:  # a buffer may be a variance
                    tensor.copy_(torch.rand(tensor.shape) + 0.5)
            future = model(example_frames(model.config, model.config.in_steps, model.device))
        finally:
            for tensor, original in zip(tensors, originals):
                tensor.copy_(original)
    return f"{future.double().square().mean().sqrt().item():.{DIGITS}g}"

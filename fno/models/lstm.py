"""An LSTM on whole frames."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from fno.models.stepwise import Stepwise
from fno.settings import ModelConfig


class LSTM(Stepwise):
    """Reads the input frames as flat vectors, and maps its last hidden state to the change.

    Args:
        config: The sizes, and the data that the model is made for.
        encoding: Not used, since every point has weights of its own.
    """

    def __init__(self, config: ModelConfig, encoding: Tensor | None = None) -> None:
        super().__init__(config, encoding)
        size = config.channels * math.prod(config.shape)
        self.memory = nn.LSTM(size, config.width, config.layers, batch_first=True)
        self.project = nn.Linear(config.width, config.out_steps * size)
        if config.residual:
            nn.init.zeros_(self.project.weight)
            nn.init.zeros_(self.project.bias)

    def change(self, frames: Tensor, out_steps: int) -> Tensor:
        """See `Stepwise.change`."""
        # cuDNN keeps nothing for a gradient outside training.
        needs_plain = frames.is_cuda and torch.is_grad_enabled() and not self.training
        with torch.backends.cudnn.flags(enabled=False) if needs_plain else nullcontext():
            hidden, _ = self.memory(frames.flatten(2))
        result: Tensor = self.project(hidden[:, -1])
        return result.unflatten(1, (out_steps, *frames.shape[2:]))

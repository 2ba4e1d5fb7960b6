"""The networks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fno.models.base import Forecaster
from fno.models.carrying import CarryingSTFNO
from fno.models.convolutional import DilatedCNN, NeuralODE, UNet
from fno.models.cvit import CViT
from fno.models.fno3d import FNO3d
from fno.models.lstm import LSTM
from fno.models.stfno import STFNO
from fno.models.wrapped import Wrapped, as_forecaster, known_forecaster, wrap
from fno.settings import ModelConfig

__all__ = [
    "LSTM",
    "STFNO",
    "CViT",
    "CarryingSTFNO",
    "DilatedCNN",
    "FNO3d",
    "Forecaster",
    "NeuralODE",
    "UNet",
    "Wrapped",
    "as_forecaster",
    "build",
    "known_forecaster",
    "seeded",
    "wrap",
]

MODELS: dict[str, Callable[[ModelConfig, Tensor | None], Forecaster]] = {
    "st-fno": lambda config, encoding: (CarryingSTFNO if config.carry else STFNO)(config, encoding),
    "fno3d": lambda config, _: FNO3d(config),
    "dcnn": DilatedCNN,
    "unet": UNet,
    "cvit": CViT,
    "lstm": LSTM,
    "node": NeuralODE,
    "mp-node": NeuralODE,
}


def build(config: ModelConfig, seed: int = 0, encoding: Tensor | None = None) -> Forecaster:
    """Make one of our models, untrained. It leaves torch's random state alone.

    Args:
        config: Which model, and its sizes.
        seed: For the initial weights.
        encoding: Fixed fields (channel, *space) that tell the network where it is. By default zeros.
    """
    with seeded(seed):
        return MODELS[config.model](config, encoding)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Draw torch's random numbers from a seed, and restore its state afterwards.

    Args:
        seed: The seed.
        device: A GPU whose generator is seeded along with the CPU's.
    """
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield

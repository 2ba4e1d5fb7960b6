"""The networks."""

from collections.abc import Callable

import torch
from torch import Tensor

from fno.models.base import Forecaster
from fno.models.convolutional import DilatedCNN, NeuralODE, UNet
from fno.models.fno3d import FNO3d
from fno.models.lstm import LSTM
from fno.models.stfno import STFNO
from fno.settings import ModelConfig

MODELS: dict[str, Callable[[ModelConfig, Tensor | None], Forecaster]] = {
    "st-fno": STFNO,
    "fno3d": lambda config, _: FNO3d(config),
    "dcnn": DilatedCNN,
    "unet": UNet,
    "lstm": LSTM,
    "node": NeuralODE,
    "mp-node": NeuralODE,
}


def build(config: ModelConfig, seed: int = 0, encoding: Tensor | None = None) -> Forecaster:
    """A new model. It leaves torch's random state alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return MODELS[config.model](config, encoding)

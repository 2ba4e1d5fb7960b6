"""The networks."""

import torch
from torch import Tensor

from fno.models.base import Forecaster
from fno.models.fno3d import FNO3d
from fno.models.stfno import STFNO
from fno.settings import ModelConfig


def build(config: ModelConfig, seed: int = 0, encoding: Tensor | None = None) -> Forecaster:
    """A new model. It leaves torch's random state alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return STFNO(config, encoding) if config.model == "st-fno" else FNO3d(config)

"""How much memory a model will take, known before it is built."""

import math

from fno.models.convolutional import DILATIONS
from fno.models.cvit import patch_count
from fno.settings import FOURIER_MODELS, ModelConfig

FIELDS_PER_FOURIER_LAYER = 6
FIELDS_PER_CARRY = 5
"""For each of the linear interpolations of one step."""
MATRICES_PER_BLOCK = 8
FIELDS_PER_BLOCK = 16
FIELDS_PER_UNET = 12
"""In units of the top level's field. The lower levels add little."""
MOST_LEVELS = 64
"""Far beyond any memory. It only keeps the count from taking long itself."""


def rough_sizes(config: ModelConfig, frames: int | None = None) -> tuple[float, float]:
    """Rough counts of the weights, and of the numbers that one window's gradient keeps.

    Args:
        config: One of our models.
        frames: Those that a carrying model gives in training, if not all.
    """
    width = config.width
    layers = config.layers
    points = math.prod(config.shape)
    stencil = 3**config.ndim
    if config.carry:
        matrices = 2 * layers * (config.modes + 1) * (2 * config.modes + 1) ** (config.ndim - 1) * width**2
        latent = FIELDS_PER_FOURIER_LAYER * layers * math.prod(config.latent_shape) * width
        carried = FIELDS_PER_CARRY * 2**config.ndim * config.channels * points * config.oversampling**config.ndim
        return matrices, (latent + carried) * math.ceil((frames or config.out_steps) / config.carry_step)
    if config.model in FOURIER_MODELS:
        steps = config.latent_steps if config.model == "st-fno" else config.out_steps
        modes = 2 * config.modes**2 * 2 * config.time_modes
        latent = math.prod(config.latent_shape) * steps * width
        return 2 * layers * modes * width**2, FIELDS_PER_FOURIER_LAYER * layers * latent
    if config.model == "lstm":
        gates = 4
        return (gates + config.out_steps) * config.channels * points * width + 2 * gates * layers * width**2, 0
    if config.model == "cvit":
        tokens = points + layers * patch_count(config)
        return MATRICES_PER_BLOCK * (layers + 1) * width**2 + points * width, FIELDS_PER_BLOCK * tokens * width
    if config.model == "unet":
        widest = width * 2 ** min(layers - 1, MOST_LEVELS)
        return 3 * stencil * widest**2, FIELDS_PER_UNET * points * width
    convolutions = 3 + len(DILATIONS) * layers
    calls = 1 if config.model == "dcnn" else 2 * config.out_steps
    return convolutions * stencil * width**2, 2 * calls * convolutions * points * width

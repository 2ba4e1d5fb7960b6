"""The default settings and the untrained model for a dataset."""

import math
from typing import Any

import torch
from torch import Tensor

from fno.data.windows import split
from fno.models import Forecaster, build
from fno.settings import FOURIER_MODELS, MODEL_RECIPES, PRESET_RECIPES, Architecture, ModelConfig, Training
from torch_cfd._support.memory import require_memory
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.storage import Dataset

DEFAULT_MODELS = {1: "lstm", 2: "st-fno", 3: "unet"}
STEPWISE_BATCHES = 256
"""An epoch of a model that sees a frame or two at a time."""


def settings_for(data: Dataset, settings: dict[str, Any]) -> Training:
    """The given settings, over the defaults of the model and the preset, with a window that fits the trajectories."""
    name, frames = settings.get("model", DEFAULT_MODELS[len(data.shape)]), len(data.times)
    if name in FOURIER_MODELS and len(data.shape) != 2:
        raise InputError(f"{name} takes 2-D fields, and {data.path} is {len(data.shape)}-D. Choose another --model.")
    recipe = MODEL_RECIPES.get(name) or PRESET_RECIPES.get(data.attributes.get("preset", ""), {})
    if "modes" in settings:  # the recipe's grid was made for its own modes
        recipe = recipe | {"latent_grid": None}
    training = Training(**recipe | {"model": name} | settings)
    if "in_steps" not in settings:
        room = frames - training.rollout * training.out_steps if "out_steps" in settings else frames // 2
        training = training.but(in_steps=max(1, min(training.in_steps, room, frames - training.rollout)))
    if "out_steps" not in settings:
        room = (frames - training.in_steps) // training.rollout
        training = training.but(out_steps=max(1, min(training.out_steps, room)))
    if training.window_frames > frames:
        raise InputError(
            f"{training.in_steps} frames in and {training.rollout * training.out_steps} out do not fit the {frames} "
            f"of {data.path}"
        )
    if training.windows is None and name not in FOURIER_MODELS:
        rows = len(split(data, training.validation, training.held_out).training)
        wanted = math.ceil(STEPWISE_BATCHES * training.batch_size / rows)
        training = training.but(windows=min(wanted, frames - training.window_frames + 1))
    require_memory(16 * (training.windows or 1) * data.samples, "an epoch of that many windows")
    return training


def model_for(data: Dataset, training: Training) -> Forecaster:
    encoding = None if training.model == "lstm" else _encoding(data)
    config = ModelConfig(
        **dict(Architecture.part_of(training)),
        channels=data.channels,
        spacing=data.spacing,
        length=data.length,
        shape=data.shape,
        periodic=data.physics is not None,
        divergence_free=training.model != "fno3d" and data.physics is not None and "velocity" in data.fields,
        encoding_channels=0 if encoding is None else len(encoding),
    )
    weights, activations = _sizes(config)
    activations += training.window_frames * config.channels * math.prod(config.shape)
    require_memory(
        4 * (5 * weights + training.batch_size * training.rollout * activations), "training a model of this size"
    )
    return build(config, training.seed, encoding)


def _encoding(data: Dataset) -> Tensor | None:
    """The positional encoding: the forcing, or waves across the box where no equation is known."""
    if data.physics is None:
        angles = torch.broadcast_tensors(*Grid(data.shape).coordinates())
        return torch.stack([wave(angle) for angle in angles for wave in (torch.cos, torch.sin)])
    source = data.source
    return (
        source.reshape(-1, *data.shape) / source.square().mean().sqrt() if source is not None and source.any() else None
    )


def _sizes(config: ModelConfig) -> tuple[float, float]:
    """Rough counts of the weights, and of the numbers that one window's gradient keeps."""
    width, layers, points, stencil = config.width, config.layers, math.prod(config.shape), 3**config.ndim
    if config.model in FOURIER_MODELS:
        steps = config.latent_steps if config.model == "st-fno" else config.out_steps
        weights = 8 * layers * config.modes**2 * config.time_modes * width**2
        return weights, 6 * layers * math.prod(config.latent_shape) * steps * width
    if config.model == "lstm":
        return (4 + config.out_steps) * config.channels * points * width + 8 * layers * width**2, 0
    if config.model == "unet":
        return 3 * stencil * (width * 2 ** min(layers - 1, 64)) ** 2, 12 * points * width
    convolutions = 3 + 7 * layers
    calls = 1 if config.model == "dcnn" else 2 * config.out_steps
    return convolutions * stencil * width**2, 2 * calls * convolutions * points * width

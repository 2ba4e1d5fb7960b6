"""From a dataset and the settings that the user gave, to all settings and the untrained model."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fno.data.compatibility import positional_encoding
from fno.data.splits import Samples, Span, Split
from fno.data.symmetries import knows_equation
from fno.data.windows import read_whole, require_room
from fno.models import CarryingSTFNO, Forecaster, Wrapped, build, known_forecaster, seeded
from fno.models.identity import example_frames
from fno.models.scaling import channel_moments, is_well_scaled, root_or_one
from fno.models.sizes import rough_sizes
from fno.models.wrapped import ModuleLike, frames_given, made_by
from fno.settings import (
    BSP_BALANCE,
    CUSTOM,
    FINER_NETWORKS,
    FOURIER_MODELS,
    MODEL_RECIPES,
    MODEL_SETTINGS,
    PRESET_RECIPES,
    Architecture,
    ModelConfig,
    Training,
)
from fno.training import carrying
from torch_cfd._support.flags import flag_for
from torch_cfd._support.memory import require_memory
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.storage import Dataset

REVISION = 2
"""Of the defaults. A training that release 0.1 began goes on under its own, which did not look at the data."""
DEFAULT_MODELS = {1: "lstm", 2: "st-fno", 3: "unet"}
FULL_EPOCH_BATCHES = 256
"""An epoch where one window from each trajectory would be too few: for short windows, or for one long run."""
SURVEYED_WINDOWS = 16
SURVEYED_POINTS = 2**22
"""Of large frames fewer are read, since each of them is already a good sample."""
LARGEST_CUT = 0.015
"""The error that a default latent grid may cause by itself, through the modes that it cannot change."""
COPIES_OF_THE_WEIGHTS = 5
"""The weights, their gradient, Adam's two moments, and a checkpoint in the making."""
BYTES_PER_WINDOW = 16
"""For its place in an epoch's order, before and after shuffling."""


class Plan(NamedTuple):
    """A training's complete `settings`, the `parts` of its data, and its untrained `model`."""

    settings: Training
    parts: Split
    model: Forecaster


def plan(data: Dataset, given: dict[str, Any], module: ModuleLike | None = None, revision: int = REVISION) -> Plan:
    """Complete the settings from the defaults of the model and the preset, and from the data themselves.

    Args:
        data: The dataset.
        given: The fields of `Training` that the user set.
        module: The user's own model, in any form that `made_by` takes.
        revision: Of the defaults.
    """
    known = known_forecaster(module) if isinstance(module, nn.Module) else None
    if known is not None:  # a trained model goes on with its own numbers of frames
        given = {"in_steps": known.config.in_steps, "out_steps": known.config.out_steps} | given
        module = known.module if isinstance(known, Wrapped) else known
    settings = _over_the_recipe(data, given, module is not None, revision)
    if settings.augment and data.physics and not knows_equation(data, required="augment" in given):
        settings = settings.but(augment=False)
    samples = Samples(data)
    settings = _fitted(settings, given, samples.longest_window(settings.validation, settings.held_out))
    if module is not None:
        with seeded(settings.seed):
            config = _config(data, settings)
            module = made_by(module, config)
            steps = frames_given(module, example_frames(config, config.in_steps).squeeze(2))
        settings = settings if "out_steps" in given else settings.but(out_steps=steps)
    require_room(data, settings.in_steps, settings.labels_needed)
    window = settings.frames_read(len(data.times))
    # A run that is split in time holds out a whole forecast, even if training reads no labels.
    parts = samples.split(settings.validation, settings.held_out, min(settings.window_frames, len(data.times)))
    if settings.carry:
        neighbours = _survey(data, parts.training, settings.but(in_steps=1, out_steps=1))
        settings = carrying.with_steps(settings, given, data, neighbours)
        window = settings.in_steps + (settings.unrolled(0) or window - settings.in_steps)
    settings = _with_windows(settings, parts, window)

    standardised = False
    if revision > 1:
        frames = _survey(data, parts.training, settings)
        standardised = not (data.attributes.get("preset") and is_well_scaled(frames))
        if settings.model in FOURIER_MODELS and not settings.carry and not given.keys() & {"modes", "latent_grid"}:
            settings = _sized_for(frames, settings, given)
    if isinstance(module, nn.Module):
        wrapped = Wrapped(_config(data, settings).but(standardised=standardised), module)
        wrapped.provenance = {} if known is None else known.provenance
        return Plan(settings, parts, wrapped)
    return Plan(settings, parts, _untrained(data, settings, standardised))


def _over_the_recipe(data: Dataset, given: dict[str, Any], is_custom: bool, revision: int) -> Training:
    name = CUSTOM if is_custom else given.get("model", DEFAULT_MODELS[len(data.shape)])
    if not is_custom and (name == CUSTOM or name not in MODEL_SETTINGS):
        ours = ", ".join(other for other in MODEL_SETTINGS if other != CUSTOM)
        raise InputError(f"unknown model {name!r}; choose from {ours}, or give your own as package.module:factory")
    carries = name == "st-fno" and carrying.is_wanted(data, given, by_default=revision > 1)
    if name in FOURIER_MODELS and not carries and len(data.shape) != 2:
        raise InputError(
            f"{name} takes 2-D fields unless it is an st-fno with --carry, and {data.path} is {len(data.shape)}-D"
        )
    sizes = {setting for own in MODEL_SETTINGS.values() for setting in own}
    for setting in given:
        if setting in sizes and setting not in MODEL_SETTINGS[name]:
            owner = "your own model" if is_custom else name
            raise InputError(f"{owner} has no setting {setting}, so {flag_for(setting)} would do nothing")
    recipe = MODEL_RECIPES.get(name) or PRESET_RECIPES.get(data.attributes.get("preset", ""), {})
    if carries:
        recipe = carrying.recipe(data, given)
    if "modes" in given:  # the recipe's grid was made for its own modes
        recipe = recipe | {"latent_grid": None}
    settings = Training.model_validate(recipe | given | {"model": name})
    if "bsp" not in settings.terms and settings.bsp_balance is not None:
        raise InputError(f"the loss {settings.loss} has no bsp, so --bsp-balance would do nothing")
    if "bsp" in settings.terms and revision > 1 and not given.keys() & {"mu", "bsp_balance"}:
        return settings.but(bsp_balance=BSP_BALANCE)
    return settings


def _fitted(settings: Training, given: dict[str, Any], frames: int) -> Training:
    """Shorten the default numbers of frames until a window has at most `frames`."""
    if "in_steps" not in given:
        room = frames - settings.labels_needed if "out_steps" in given else frames // 2
        settings = settings.but(in_steps=max(1, min(settings.in_steps, room, frames - settings.rollout)))
    if "out_steps" not in given:
        room = (frames - settings.in_steps) // settings.rollout
        settings = settings.but(out_steps=max(1, min(settings.out_steps, room)))
    return settings


def _with_windows(settings: Training, parts: Split, window: int) -> Training:
    """Set how many windows an epoch takes from each trajectory."""
    if settings.windows is None and (parts.in_time or settings.unroll or settings.model not in FOURIER_MODELS):
        wanted = math.ceil(FULL_EPOCH_BATCHES * settings.batch_size / len(parts.training))
        distinct = max(span.stop - span.start for span in parts.training) - window + 1
        is_long = settings.model == CUSTOM and not parts.in_time
        # A user's model may take long windows, of which an epoch shows about as many as fit side by side.
        most = math.ceil(distinct / settings.out_steps) if is_long else distinct
        settings = settings.but(windows=min(wanted, most))
    require_memory(BYTES_PER_WINDOW * (settings.windows or 1) * len(parts.training), "an epoch of that many windows")
    return settings


def _survey(data: Dataset, spans: Sequence[Span], settings: Training) -> Tensor:
    """The last input and the last output of some training windows: (window, 2, channel, *space), in float64."""
    points = data.channels * math.prod(data.shape)
    count = max(1, min(SURVEYED_WINDOWS, SURVEYED_POINTS // points))
    pairs = []
    for number in range(count):
        span = spans[number * len(spans) // count]
        length = min(settings.in_steps + settings.out_steps, span.stop - span.start)
        start = span.start + number * (span.stop - span.start - length) // count
        ends = (start + settings.in_steps - 1, start + length - 1)
        pairs.append(torch.cat([read_whole(data, span.row, frame, frame + 1) for frame in ends]))
    return torch.stack(pairs).double().reshape(count, 2, data.channels, *data.shape)


def _sized_for(frames: Tensor, settings: Training, given: dict[str, Any]) -> Training:
    """Go on to finer networks while the change over the horizon has too much beyond the latent grid."""
    mean, variance = channel_moments([frames])
    frames = (frames - mean[:, None, None]) / root_or_one(variance)[:, None, None]
    grid = Grid(frames.shape[-2:])
    change = grid.to_spectral(frames[:, 1] - frames[:, 0])
    size = root_or_one(frames[:, 1].square().mean((-2, -1)).sum(1))
    for network in FINER_NETWORKS:
        beyond = change - grid.retain(Grid([settings.latent_points] * 2).retain(change))
        if (grid.mean_square(beyond).sum(1).sqrt() / size).mean() <= LARGEST_CUT:
            break
        if network["latent_grid"] > settings.latent_points:
            settings = settings.but(**{name: value for name, value in network.items() if name not in given})
    return settings


def _config(data: Dataset, settings: Training) -> ModelConfig:
    return ModelConfig(
        **dict(Architecture.part_of(settings)),
        channels=data.channels,
        spacing=data.spacing,
        length=data.length,
        shape=data.shape,
        periodic=data.physics is not None,
    )


def _untrained(data: Dataset, settings: Training, standardised: bool) -> Forecaster:
    encoding = None if settings.model == "lstm" else positional_encoding(data)
    incompressible = data.physics is not None and data.physics.equation.startswith("navier-stokes")
    config = _config(data, settings).but(
        divergence_free=incompressible and "velocity" in data.fields and settings.model != "fno3d",
        encoding_channels=0 if encoding is None else len(encoding),
        standardised=standardised,
    )
    if config.carry:
        config = carrying.described(config, data)
    weights, activations = rough_sizes(config, settings.unroll)
    activations += settings.window_frames * config.channels * math.prod(config.shape)
    numbers = COPIES_OF_THE_WEIGHTS * weights + settings.batch_size * settings.rollout * activations
    require_memory(torch.float32.itemsize * numbers, "training a model of this size")
    model = build(config, settings.seed, encoding)
    if isinstance(model, CarryingSTFNO):
        carrying.set_damping(model, data)
    return model

"""The defaults of an ST-FNO that carries the field, and what it takes from a dataset's equation."""

import logging
from typing import Any

import torch
from torch import Tensor

from fno.data.compatibility import holds_points
from fno.models import CarryingSTFNO
from fno.models.scaling import root_or_one
from fno.settings import (
    CARRIED_PRESETS,
    CARRIED_STEPS,
    CARRYING_RECIPE,
    CARRYING_SETTINGS,
    CARRYING_SIZES,
    DIRECT_SETTINGS,
    ModelConfig,
    Training,
)
from torch_cfd._support.flags import flag_for
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.storage import Dataset

logger = logging.getLogger(__name__)

CHANGE_PER_STEP = 0.07
"""The share of a field by which one step should change it. Three times as much made long rollouts unstable."""
MOST_DEFAULT_SUBSTEPS = 4
FEWEST_KNOTS = 8
"""A step spans several frames only if the spline between the steps has this many to go by."""
UNROLLED_STRIDES = 4


def is_wanted(data: Dataset, given: dict[str, Any], by_default: bool) -> bool:
    """Whether an ST-FNO is to carry the field. Refuses the settings of the other kind.

    Args:
        data: The dataset.
        given: The fields of `Training` that the user set.
        by_default: Whether a preset may choose it.
    """
    if "carry" in given:
        carries = bool(given["carry"])
    elif given.keys() & set(DIRECT_SETTINGS):
        carries = False
    else:
        is_preferred = by_default and data.attributes.get("preset") in CARRIED_PRESETS and data.physics is not None
        carries = is_preferred or len(data.shape) != 2 or bool(given.keys() & set(CARRYING_SETTINGS))
    for setting in DIRECT_SETTINGS if carries else CARRYING_SETTINGS:
        if setting in given:
            kind = "carries" if carries else "does not carry"
            raise InputError(f"this st-fno {kind} the field, so {flag_for(setting)} would do nothing")
    if carries and data.physics is None:
        raise InputError(
            f"an st-fno carries the field around a periodic box, and {data.path} states no equation. "
            "Choose another --model."
        )
    return carries


def recipe(data: Dataset, given: dict[str, Any]) -> dict[str, Any]:
    """The defaults for `data` that do not depend on its values, beside the settings that the user has `given`."""
    defaults = CARRYING_RECIPE | CARRYING_SIZES[len(data.shape)]
    defaults |= CARRIED_PRESETS.get(data.attributes.get("preset", ""), {})
    if given.get("latent_grid"):
        defaults["modes"] = max(1, min(defaults["modes"], (int(given["latent_grid"]) - 1) // 2))
    return defaults


def with_steps(settings: Training, given: dict[str, Any], data: Dataset, neighbours: Tensor) -> Training:
    """Set the length of a step and of the training windows, unless the user did.

    Args:
        settings: With their final numbers of frames.
        given: The fields of `Training` that the user set.
        data: The dataset.
        neighbours: Pairs of its successive frames (pair, 2, channel, *space).
    """
    duration, strides = CARRIED_STEPS.get(data.attributes.get("preset", ""), (None, UNROLLED_STRIDES))
    if "carry_step" not in given:
        steps_per_frame = _change(neighbours) / CHANGE_PER_STEP if duration is None else data.spacing / duration
        if steps_per_frame > 1:
            step = 1 / min(round(steps_per_frame), MOST_DEFAULT_SUBSTEPS)
        else:
            longest = max(1, settings.out_steps // FEWEST_KNOTS)
            step = round(1 / max(steps_per_frame, 1 / longest))
        settings = settings.but(carry_step=step)
    if settings.stride > settings.out_steps:
        raise InputError(f"a carry_step of {settings.stride} is longer than the {settings.out_steps} output frames")
    if "unroll" not in given and settings.rollout == 1 and "residual" not in settings.terms:
        settings = settings.but(unroll=min(strides * settings.stride, settings.out_steps))
    return settings


def described(config: ModelConfig, data: Dataset) -> ModelConfig:
    """`config`, with how `data` were sampled and the range of their viscosities."""
    config = config.but(points=holds_points(data))
    viscosities = data.viscosities(range(data.samples))
    if viscosities is None or not 0 < viscosities.min() < viscosities.max():
        return config
    return config.but(viscosities=(viscosities.min().item(), viscosities.max().item()))


def set_damping(model: CarryingSTFNO, data: Dataset) -> None:
    """Give `model` the decay rates of the equation of `data`."""
    try:
        flow = data.equation(dealias="3/2").with_forcing(None)
    except InputError as error:
        logger.warning("the model goes without the equation's damping, because %s", error)
        return
    if model.config.viscosities is None:
        rates = _decay_rates(flow)
        model.damping.fit(rates, torch.zeros_like(rates))
        return
    least, most = model.config.viscosities
    low, high = (_decay_rates(flow.with_parameters(viscosity=value)) for value in (least, most))
    slope = (high - low) / (most - least)
    model.damping.fit(low - least * slope, slope)


def _decay_rates(flow: Equation) -> Tensor:
    """(field or 1, *modes)."""
    state = torch.zeros((1, flow.fields, *flow.grid.spectral_shape), dtype=torch.complex128)
    return Integrator(flow, state, compiled=False).decay_rates[0]


def _change(neighbours: Tensor) -> float:
    """The largest share by which any channel changes from one frame to the next."""
    fields = neighbours.flatten(3)
    sizes = root_or_one(fields[:, 0].var(2).mean(0))
    return ((fields[:, 1] - fields[:, 0]).var(2).mean(0).sqrt() / sizes).max().item()

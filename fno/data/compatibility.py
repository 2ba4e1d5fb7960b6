"""Whether a model can run on a dataset, and whether that holds the flow that it was trained on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fno.models import Forecaster
from fno.settings import CUSTOM, FOURIER_MODELS
from torch_cfd._support.flags import shown
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.runs.presets import PRESETS
from torch_cfd.storage import Dataset

TOLERANCE = 1e-4
"""Relative. It passes a number that was stored in float32, or typed with five digits."""
SOURCE_TOLERANCE = 1e-2
"""Relative. It passes a source that another resolution has truncated."""
SOURCE_POINTS = 32
"""Per axis, of the copy of the source that a model keeps, unless the source has finer scales."""
NOT_OF_THE_FLOW = ("seed", "dealias", "form", "dimensions", "length")
"""Settings that leave the equation as it is, or that are compared by other means."""
FORCING_SETTINGS = ("forcing", "forcing_wavenumber", "forcing_amplitude", "injection_rate", "correlation_time")
ANOTHER_FIELD = "the forcing is another field"


def require_fit(model: Forecaster, data: Dataset) -> None:
    """Refuse data on which the model cannot run at all.

    Args:
        model: The model.
        data: The dataset.
    """
    config = model.config
    if len(data.shape) != config.ndim or data.channels != config.channels:
        raise InputError(
            f"the model takes {config.channels} field(s) in {config.ndim}-D, and {data.path} has {data.channels} in "
            f"{len(data.shape)}-D"
        )
    if config.model not in (*FOURIER_MODELS, CUSTOM) and data.shape != config.shape:
        raise InputError(f"this {config.model} runs on the grid {config.shape}, and {data.path} has {data.shape}")
    if len(data.times) < config.in_steps:
        raise InputError(f"the model takes {config.in_steps} frames, and {data.path} has {len(data.times)}")
    if len(data.times) > 1 and not _agree(data.spacing, config.spacing):
        raise InputError(
            f"the model was trained on a frame spacing of {config.spacing:g}, and {data.path} declares {data.spacing:g}"
        )
    stretch = np.divide(data.length, config.length)
    if config.divergence_free and not _agree(stretch.min(), stretch.max()):
        raise InputError(f"the model was trained on a box of {config.length}, and {data.path} has {data.length}")


def physics_of(data: Dataset) -> dict[str, Any] | None:
    """What a model records of its data's equation, as JSON. None for plain arrays.

    Args:
        data: The dataset.
    """
    if data.physics is None:
        return None
    values = data.physics.normalised().model_dump(mode="json", exclude=set(NOT_OF_THE_FLOW))
    values |= values.pop("parameters", {})
    record: dict[str, Any] = {"forcing": {name: values.pop(name) for name in FORCING_SETTINGS}, "values": values}
    viscosities = data.viscosities(range(data.samples))
    if viscosities is not None:
        record["viscosities"] = [viscosities.min().item(), viscosities.max().item()]
    return record


def source_of(data: Dataset) -> Tensor | None:
    """What a model records of its data's steady forcing: (channel, *space), or None without one.

    Args:
        data: The dataset.
    """
    source = data.source
    if source is None or not source.any():
        return None
    coarse = Grid([min(points, SOURCE_POINTS) for points in data.shape])
    source = source.reshape(-1, *data.shape)
    large_scales = coarse.resample(source)
    is_enough = large_scales.square().mean() >= (1 - SOURCE_TOLERANCE**2) * source.square().mean()
    return large_scales if is_enough else source


def physics_differences(model: Forecaster, data: Dataset) -> list[str]:
    """How the data's box, equation and forcing differ from those that the model was trained on, in words.

    Args:
        model: The model.
        data: A dataset that passes `require_fit`.
    """
    differences = []
    then = model.provenance.get("physics")
    now = physics_of(data)
    if model.config.periodic == (now is not None) and not _agree(model.config.length, data.length):
        differences.append(_change("the box", model.config.length, data.length))
    if now is None:
        return differences
    if then is None:
        return differences + _encoding_differences(model, data)
    return differences + _parameter_differences(then, now) + _forcing_differences(model, data, now)


def holds_points(data: Dataset) -> bool:
    """Whether the frames of `data` are point samples of a finer flow, as it says or as its preset's are."""
    preset = PRESETS.get(data.attributes.get("preset", ""))
    return bool(data.attributes.get("sampling", preset and preset.settings.sampling) == "points")


def positional_encoding(data: Dataset) -> Tensor | None:
    """Fields (channel, *space) that tell a network where it is: the forcing, or without an equation waves across the
    box. None for a flow that is alike everywhere.

    Args:
        data: The dataset.
    """
    if data.physics is None:
        angles = torch.broadcast_tensors(*Grid(data.shape).coordinates())
        return torch.stack([wave(angle) for angle in angles for wave in (torch.cos, torch.sin)])
    source = data.source
    if source is None or not source.any():
        return None
    return source.reshape(-1, *data.shape) / source.square().mean().sqrt()


def _parameter_differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    old = dict(then["values"])
    new = dict(now["values"])
    if _class_name(old.pop("equation")) != _class_name(new.pop("equation")):
        return [_change("the equation", then["values"]["equation"], now["values"]["equation"])]
    if "viscosities" in then or "viscosities" in now:  # ranges of random draws agree if they overlap
        old["viscosity"] = then.get("viscosities", [old.get("viscosity", 0)])
        new["viscosity"] = now.get("viscosities", [new.get("viscosity", 0)])
        if min(old["viscosity"]) <= max(new["viscosity"]) and min(new["viscosity"]) <= max(old["viscosity"]):
            del old["viscosity"]
    return [_change(name, old[name], new[name]) for name in old if name in new and not _agree(old[name], new[name])]


def _forcing_differences(model: Forecaster, data: Dataset, now: dict[str, Any]) -> list[str]:
    old = model.provenance["physics"]["forcing"]
    new = now["forcing"]
    names = ["forcing"] if old["forcing"] != new["forcing"] else FORCING_SETTINGS
    stated = [_change(name, old[name], new[name]) for name in names if not _agree(old[name], new[name])]
    source = source_of(data)
    if not _is_same_field(model.source, source):
        return stated or [ANOTHER_FIELD]
    return stated if source is None else []  # where a file has the field, that counts and not its name


def _encoding_differences(model: Forecaster, data: Dataset) -> list[str]:
    """A model from release 0.1 has no record of its physics, but most hold the forcing as their encoding."""
    config = model.config
    if "job" not in model.provenance or not config.periodic or config.model in ("lstm", "fno3d", CUSTOM):
        return []
    encoding = model.get_buffer("encoding") if config.encoding_channels else None
    return [] if _is_same_field(encoding, positional_encoding(data)) else [ANOTHER_FIELD]


def _is_same_field(first: Tensor | None, second: Tensor | None) -> bool:
    """Whether two fields (channel, *space) agree on the coarser of their grids."""
    if first is None or second is None:
        return first is second
    grid = Grid(np.minimum(first.shape[1:], second.shape[1:]).tolist())
    ours = grid.resample(first.cpu().double())
    theirs = grid.resample(second.double())
    return bool((ours - theirs).norm() <= SOURCE_TOLERANCE * ours.norm())


def _class_name(equation: str) -> str:
    """A user's class is the same under any module's name, such as __main__."""
    return equation.rpartition(":")[2]


def _agree(first: Any, second: Any) -> bool:
    if first == second:
        return True
    try:
        return np.shape(first) == np.shape(second) and np.allclose(first, second, rtol=TOLERANCE, atol=0)
    except (TypeError, ValueError):  # not numbers
        return False


def _change(name: str, then: Any, now: Any) -> str:
    return f"{name} was {shown(then)} and is now {shown(now)}"

"""A user's own model and losses in a training."""

from collections.abc import Mapping
from typing import Any

import torch

from fno.losses.objective import Loss, call_loss
from fno.models import Forecaster, Wrapped, seeded
from fno.models.identity import DIGITS, example_frames, module_identity
from fno.settings import CUSTOM, Training
from torch_cfd._support import plugins
from torch_cfd.errors import InputError


def loss_functions(settings: Training, function: Loss | None) -> dict[str, Loss]:
    """The user's own terms of the loss, by name.

    Args:
        settings: Its `loss` may name terms as "package.module:function".
        function: The term "custom", if the user passed a function.
    """
    functions = {name: plugins.load(name) for name in settings.terms if plugins.is_reference(name)}
    if CUSTOM in settings.terms:
        functions[CUSTOM] = function
    for name, candidate in functions.items():
        if not callable(candidate):
            raise InputError(f"the loss {name} must be a function of (prediction, target); got {candidate!r}")
    return functions


def code_identity(model: Forecaster, functions: Mapping[str, Loss], device: torch.device) -> dict[str, Any]:
    """Entries for a job that change when the user's model or losses do, but not with the model's weights.

    Args:
        model: The model, ours or wrapped.
        functions: The user's losses.
        device: Where the losses run.
    """
    identity = {}
    config = model.config
    if isinstance(model, Wrapped):
        identity["module"] = module_identity(model)
    if functions:
        prediction = example_frames(config, config.out_steps, device, seed=1).requires_grad_()
        target = example_frames(config, config.out_steps, device, seed=2)
        with seeded(0, device):
            values = [call_loss(function, prediction, target).item() for function in functions.values()]
        identity["loss_on_fixed_frames"] = " ".join(f"{value:.{DIGITS}g}" for value in values)
    return identity

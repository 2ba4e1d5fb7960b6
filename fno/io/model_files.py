"""The model folder."""

import hashlib
from pathlib import Path
from typing import Any, overload

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from fno.io.tensor_files import read_tensors, weights_of, write_tensors
from fno.models import Forecaster, Wrapped, build, known_forecaster
from fno.models.output import SpectralOutput
from fno.models.wrapped import ModuleLike, made_by
from fno.settings import CUSTOM, ModelConfig
from torch_cfd.errors import InputError

MODEL_FILE = "model.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
SOURCE = "provenance/source"


def save(model: nn.Module, folder: Path | str, overwrite: bool = False) -> None:
    """Store the weights, the configuration and the provenance in one file.

    Args:
        model: Any module. Of one that `train`, `load` or `wrap` has not described, there are only the weights.
        folder: Where to write model.safetensors.
        overwrite: Replace a model that is there.
    """
    path = Path(folder) / MODEL_FILE
    if path.exists() and not overwrite:
        raise InputError(f"{folder} already holds a model; pass overwrite=True to replace it")
    forecaster = known_forecaster(model)
    tensors, extra_state = weights_of(model if forecaster is None else forecaster)
    description: dict[str, Any] = {"config": None, "provenance": {}}
    if forecaster is not None:
        description = {"config": forecaster.config.model_dump(), "provenance": forecaster.provenance}
        if forecaster.source is not None:
            tensors[SOURCE] = forecaster.source
    if forecaster is None or isinstance(forecaster, Wrapped):
        module = model if forecaster is None else forecaster.module
        description["module"] = {"name": type(module).__name__, "extra_state": extra_state}
    write_tensors(path, "model", tensors, description, locked=True)


@overload
def load(folder: Path | str, device: torch.device | str = "cpu", model: None = None) -> Forecaster: ...
@overload
def load(folder: Path | str, device: torch.device | str = "cpu", model: ModuleLike = ...) -> nn.Module: ...
def load(folder: Path | str, device: torch.device | str = "cpu", model: ModuleLike | None = None) -> nn.Module:
    """Read a model, ready for inference. Nothing that the file names is imported or run.

    Args:
        folder: A model folder, or the file in it.
        device: Where to put the model.
        model: For a user's own network only: a module of the same build, which takes the stored weights;
            or a function that makes one; or such a function's name, as "package.module:factory".

    Returns:
        A `Forecaster`, or the bare module if it was saved with no description.
    """
    path = model_path(Path(folder))
    tensors, description = read_tensors(path, "model")
    source = tensors.pop(SOURCE, None)
    try:
        config = None if description["config"] is None else ModelConfig.model_validate(description["config"])
        provenance = dict(description["provenance"])
    except (ValidationError, KeyError, TypeError) as error:
        raise InputError(f"the description in {path} is not valid: {error}") from None
    module = description.get("module", {})
    if config is not None and config.model != CUSTOM:
        if model is not None:
            raise InputError(f"{path} holds our {config.model}, which needs no module or factory")
        result: nn.Module = build(config)
    elif model is None:
        raise InputError(
            f"{path} holds the weights of a {module.get('name', 'module')}, but not its code. Name a function that "
            "makes one with --model package.module:factory, or pass model=module to fno.load."
        )
    else:
        result = made_by(model, config)
        if config is not None:
            result = Wrapped(config, result)
    try:
        _set_weights(result, tensors, module.get("extra_state", {}))
    except (RuntimeError, KeyError, StopIteration) as error:
        raise InputError(f"the weights in {path} do not fit the model: {error}") from None
    if isinstance(result, Forecaster):
        result.provenance = provenance
        result.source = source
    if isinstance(result, Wrapped):
        result.remember()
    return result.to(device).eval()


def fingerprint(folder: Path) -> str:
    """A hash of a stored model.

    Args:
        folder: A model folder, or the file in it.
    """
    with model_path(folder).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def model_path(folder: Path) -> Path:
    """The file of a finished model.

    Args:
        folder: A model folder, or that file itself.
    """
    path = folder if folder.is_file() else folder / MODEL_FILE
    if path.exists():
        return path
    if (folder / CHECKPOINT_FILE).exists():
        raise InputError(f"the training in {folder} is unfinished; run it again")
    raise InputError(f"there is no model in {folder}; `fno train` makes one")


def _set_weights(model: nn.Module, tensors: dict[str, Tensor], extra_state: dict[str, Any]) -> None:
    if isinstance(model, Forecaster) and not isinstance(model, Wrapped):
        if "output.bias" in tensors:  # fine-tuning widens it
            model.output = SpectralOutput(tensors["output.weight"], tensors["output.bias"])
        model.to(next(iter(tensors.values())).dtype)
    model.load_state_dict(tensors | extra_state)

"""Models, layers and checkpoints are safetensors files with a JSON description. Loading one runs no code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from torch_cfd._support.files import replacing
from torch_cfd.errors import InputError

FORMAT_VERSION = 1
METADATA_KEY = "spectral_refiner"
EXTRA_STATE = "_extra_state"
"""How torch's state dicts end the name of what a module's `get_extra_state` returns."""


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], description: dict[str, Any], locked: bool = False
) -> None:
    """Write a whole file, or none.

    Args:
        path: The file.
        kind: "model", "checkpoint" or "layer".
        tensors: By name. They may be complex, and may share memory.
        description: Anything that JSON holds.
        locked: Whether the caller is the only writer of `path`.
    """
    complex_names = [name for name, tensor in tensors.items() if tensor.is_complex()]
    header = {"format_version": FORMAT_VERSION, "kind": kind, "complex": complex_names, **description}
    stored = {name: _storable(tensor) for name, tensor in tensors.items()}
    with replacing(path, locked) as temporary:
        temporary.write_bytes(safetensors.torch.save(stored, {METADATA_KEY: json.dumps(header)}))


def read_tensors(path: Path, kind: str, values: bool = True) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read the tensors and the description that `write_tensors` stored.

    Args:
        path: The file.
        kind: What it must hold.
        values: False reads only the description.
    """
    if not path.is_file():
        raise InputError(f"there is no {kind} at {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads(file.metadata()[METADATA_KEY])
            if description["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {description['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade spectral-refiner."
                )
            if description["kind"] != kind:
                raise InputError(f"{path} holds a {description['kind']}, not a {kind}")
            if not values:
                return {}, description
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
            for name in description.get("complex", []):
                tensors[name] = torch.view_as_complex(tensors[name])
            return tensors, description
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"{path} is empty, truncated or not a Spectral-Refiner {kind} ({error})") from None


def weights_of(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A module's state, as its tensors and any extra state that JSON holds.

    Args:
        model: Any module. What else it puts in its state dict, such as its constructor's arguments, is left out.
    """
    state = model.state_dict()
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    extra = {name: value for name, value in state.items() if name.endswith(EXTRA_STATE) and name not in tensors}
    try:
        json.dumps(extra)
    except TypeError as error:
        raise InputError(f"the model's extra state cannot be saved without pickling it: {error}") from None
    return tensors, extra


def _storable(tensor: Tensor) -> Tensor:
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return torch.view_as_real(copy) if copy.is_complex() else copy

"""Models, layers and checkpoints are safetensors files with a JSON description. Loading one runs no code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from torch_cfd._support.files import replacing
from torch_cfd.errors import InputError

FORMAT_VERSION = 1


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], description: dict[str, Any], locked: bool = False
) -> None:
    metadata = {"spectral_refiner": json.dumps({"format_version": FORMAT_VERSION, "kind": kind, **description})}
    content = safetensors.torch.save(
        {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, metadata
    )
    with replacing(path, locked) as temporary:
        temporary.write_bytes(content)


def read_tensors(path: Path, kind: str, values: bool = True) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, or none of them without `values`, and the description."""
    if not path.is_file():
        raise InputError(f"there is no {kind} at {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads(file.metadata()["spectral_refiner"])
            if description["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {description['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade spectral-refiner."
                )
            if description["kind"] != kind:
                raise InputError(f"{path} holds a {description['kind']}, not a {kind}")
            names = file.keys() if values else []
            return {name: file.get_tensor(name).clone() for name in names}, description
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is empty, truncated or not a Spectral-Refiner {kind} ({error})") from None

"""The model folder."""

import hashlib
from pathlib import Path

import torch
from pydantic import ValidationError

from fno.io.tensor_files import read_tensors, write_tensors
from fno.models import Forecaster, build
from fno.models.output import SpectralOutput
from fno.settings import ModelConfig
from torch_cfd.errors import InputError

MODEL_FILE, CHECKPOINT_FILE = "model.safetensors", "checkpoint.safetensors"


def save(model: Forecaster, folder: Path | str, overwrite: bool = False) -> None:
    """Store the weights, the constructor's arguments and the provenance in one file."""
    path = Path(folder) / MODEL_FILE
    if path.exists() and not overwrite:
        raise InputError(f"{folder} already holds a model; pass overwrite=True to replace it")
    write_tensors(
        path,
        "model",
        model.state_dict(),
        {"config": model.config.model_dump(), "provenance": model.provenance},
        locked=True,
    )


def load(folder: Path | str, device: torch.device | str = "cpu") -> Forecaster:
    """The model in a folder, ready for inference."""
    path = _model_path(Path(folder))
    tensors, description = read_tensors(path, "model")
    try:
        model = build(ModelConfig.model_validate(description["config"]))
        if "output.bias" in tensors:  # fine-tuning widens it
            model.output = SpectralOutput(tensors["output.weight"], tensors["output.bias"])
        model.to(next(iter(tensors.values())).dtype).load_state_dict(tensors)
    except (ValidationError, RuntimeError, KeyError, StopIteration) as error:
        raise InputError(f"the weights in {path} do not fit its description: {error}") from None
    model.provenance = description["provenance"]
    return model.to(device).eval()


def fingerprint(folder: Path) -> str:
    with _model_path(folder).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _model_path(folder: Path) -> Path:
    path = folder if folder.is_file() else folder / MODEL_FILE
    if not path.exists():
        unfinished = (folder / CHECKPOINT_FILE).exists()
        raise InputError(
            f"the training in {folder} is unfinished; run it again"
            if unfinished
            else f"there is no model in {folder}; `fno train` makes one"
        )
    return path

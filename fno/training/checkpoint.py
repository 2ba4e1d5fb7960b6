"""The state of an unfinished training."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fno.io.tensor_files import read_tensors, write_tensors


@dataclass
class Progress:
    step: int = 0
    epoch_loss: float = 0.0  # summed over the windows of the current epoch
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)


def save_checkpoint(
    path: Path, job: dict[str, Any], model: nn.Module, optimizer: torch.optim.Optimizer, progress: Progress
) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": tensor for name, tensor in state.items()}
    write_tensors(path, "checkpoint", tensors, {"provenance": {"job": job}, "progress": asdict(progress)}, locked=True)


def restore(
    tensors: dict[str, torch.Tensor], description: dict[str, Any], model: nn.Module, optimizer: torch.optim.Optimizer
) -> Progress:
    parts: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        owner, name = key.split("/")
        parts.setdefault(owner, {})[name] = tensor
    model.load_state_dict(parts.pop("model"))
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {int(index): state for index, state in parts.items()}})
    return Progress(**description["progress"])


def stored_job(path: Path, kind: str) -> dict[str, Any] | None:
    """The settings behind a model or checkpoint: None if there is no file, and empty if training did not make it."""
    return read_tensors(path, kind, values=False)[1]["provenance"].get("job", {}) if path.exists() else None

"""The processes of a `torchrun` job. Without `torchrun` there is one, and every function here still works."""

import atexit
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torch_cfd.errors import InputError, ReportedError

T = TypeVar("T")


def start(device_name: str = "auto") -> torch.device:
    """Join the job if there is one, and return this process's device."""
    try:
        device = torch.device(
            ("cuda" if torch.cuda.is_available() else "cpu") if device_name == "auto" else device_name
        )
    except RuntimeError:
        raise InputError(f"unknown device {device_name!r}; use auto, cpu, cuda or cuda:N") from None
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if device.type != "cpu" and (device.type != "cuda" or device.index >= torch.cuda.device_count()):
        raise InputError(f"the device {device} is not available; torch sees {torch.cuda.device_count()} CUDA devices")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    return device


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_leader() -> bool:
    """The leader alone writes files and prints."""
    return rank() == 0


def say(message: str) -> None:
    if is_leader():
        print(message, flush=True)


def on_leader(work: Callable[[], T]) -> T:
    """Run `work` on the leader. Every process gets its result, or its error."""
    if size() == 1:
        return work()
    outcome = [_outcome(work) if is_leader() else None]
    dist.broadcast_object_list(outcome)
    return _unwrapped(outcome[0])


def gather(work: Callable[[], T]) -> list[T]:
    """Run `work` on every process. The leader gets the results, or the first error, and the others nothing."""
    if size() == 1:
        return [work()]
    outcomes: list[Any] = [None] * size()
    dist.gather_object(_outcome(work), outcomes if is_leader() else None)
    return [_unwrapped(outcome) for outcome in outcomes] if is_leader() else []


def _outcome(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except (ReportedError, OSError) as error:
        return error


def _unwrapped(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome

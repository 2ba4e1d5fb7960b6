"""The processes of a `torchrun` job. Without `torchrun` there is one, and every function here still works."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torch_cfd.errors import InputError, ReportedError

T = TypeVar("T")

PATIENCE = timedelta(days=20)
"""How long a process waits for a slower one; torch's default is 30 minutes. A dead process is noticed at once, by its
closed connection. Some of torch's timers count milliseconds in 32 bits, which ends at 24 days.
"""
SHARED_ERRORS = (ReportedError, OSError, MemoryError, torch.OutOfMemoryError)
"""The failures that one process passes on to the others, so that all stop with the same message."""


def start(device_name: str = "auto") -> torch.device:
    """Join the job if there is one, and return this process's device.

    Args:
        device_name: auto, cpu, cuda or cuda:N. With no N, each process on a node takes a GPU of its own.
    """
    device = _device_named(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
        atexit.register(dist.destroy_process_group)
    return device


def size() -> int:
    """The number of processes."""
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    """This process's number, from 0."""
    return dist.get_rank() if dist.is_initialized() else 0


def is_leader() -> bool:
    """Whether this is the one process that writes files and prints."""
    return rank() == 0


def on_leader(work: Callable[[], T]) -> T:
    """Run `work` on the leader. Every process must call this, and gets its result or its error."""
    if size() == 1:
        return work()
    outcome: list[Any] = [None]
    if is_leader():
        try:
            outcome[0] = work()
        except SHARED_ERRORS as error:
            outcome[0] = error
    with in_contact():
        dist.broadcast_object_list(outcome)
    (result,) = outcome
    if isinstance(result, Exception):
        raise result
    return result


@contextmanager
def in_contact() -> Iterator[None]:
    """Around an exchange with other processes: report it in one line if one of them has died."""
    try:
        yield
    except RuntimeError as error:  # how gloo reports a closed connection
        raise ReportedError("another process of this job has stopped. Run the same command again.") from error


def _device_named(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return device
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if device.type != "cuda" or device.index >= torch.cuda.device_count():
        raise InputError(f"the device {device} is not available; torch sees {torch.cuda.device_count()} CUDA devices")
    return device

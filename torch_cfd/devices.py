"""Symbols and initial fields are computed on the CPU in double precision, whatever torch's default device."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

import torch
from cachetools import LRUCache
from torch import Tensor

from torch_cfd.derivatives import under_torch_func

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Owner = TypeVar("Owner", bound=Hashable)

KEPT_BYTES = 512 * 1024**2
"""Of the symbols that stay on GPUs."""

_kept: LRUCache[Hashable, Tensor] = LRUCache(KEPT_BYTES, lambda symbol: min(symbol.nbytes, KEPT_BYTES))
"""A symbol beyond the limit stays alone, since a graph may be about to read it."""
_keeping = threading.Lock()


def on_host(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, with the CPU as the default device for the tensors that it creates."""

    @functools.wraps(function)
    def wrapped(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if torch.get_default_device().type == "cpu":  # the context would slow down every operation
            return function(*arguments, **keywords)
        with torch.device("cpu"):
            return function(*arguments, **keywords)

    return wrapped


def symbol_like(make: Callable[[Owner], Tensor], owner: Owner, like: Tensor) -> Tensor:
    """`make(owner).to(like)`, which must not be changed. A GPU keeps it, as making it takes longer than using it."""
    if not like.is_cuda or torch.compiler.is_compiling() or under_torch_func():
        return make(owner).to(like)
    key = (make, owner, like.dtype, like.device)
    with _keeping, torch.inference_mode(False):
        if key not in _kept:
            _kept[key] = make(owner).to(like)
        return _kept[key]


def kept_symbols() -> list[Tensor]:
    """Those that `symbol_like` keeps now."""
    with _keeping:
        return list(_kept.values())

"""Symbols, tables and initial fields are computed on the CPU in double precision, whatever torch's default device."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def on_host(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, with the CPU as the default device for the tensors that it creates."""

    @functools.wraps(function)
    def wrapped(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if torch.get_default_device().type == "cpu":  # the context would slow down every operation
            return function(*arguments, **keywords)
        with torch.device("cpu"):
            return function(*arguments, **keywords)

    return wrapped

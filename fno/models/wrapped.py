"""A user's own module as a `Forecaster`."""

import copy
import inspect
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fno.models.base import Forecaster, inference
from fno.settings import ModelConfig
from torch_cfd._support import plugins
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid

ModuleLike = nn.Module | Callable[..., nn.Module] | str
"""A module, a function or class that makes one, or that function's name as "package.module:factory"."""
FACTORY_ARGUMENTS = ("in_steps", "out_steps", "channels", "shape", "length", "spacing")
"""A factory is given those of these that it has a parameter for."""

_RECORDS: weakref.WeakKeyDictionary[nn.Module, tuple[Any, ...]] = weakref.WeakKeyDictionary()
"""What each trained or loaded module was wrapped with, so that its user can go on passing the bare module."""


class Wrapped(Forecaster):
    """Any module from history to future. It runs in its own precision, on the data as they are.

    Args:
        config: The numbers of frames, and the data that the module is made for.
        module: Maps (batch, in_steps, [channel,] *space) to (batch, out_steps, [channel,] *space).
            There is a channel axis only for several channels.
    """

    def __init__(self, config: ModelConfig, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"a model must be a torch.nn.Module; got {type(module).__name__}")
        super().__init__(config)
        self.module = module
        self.training = module.training

    def forecast(self, history: Tensor, grid: Grid, out_steps: int) -> Tensor:
        """See `Forecaster.forecast`."""
        in_steps = self.config.in_steps
        if history.shape[1] < in_steps:
            raise InputError(f"this model takes {in_steps} frames; got {history.shape[1]}")
        frames = history[:, -in_steps:].squeeze(2)
        future = call_module(self.module, frames)
        expected = (frames.shape[0], out_steps, *frames.shape[2:])
        if future.shape != expected:
            raise InputError(
                f"{type(self.module).__name__} maps a history of shape {tuple(frames.shape)} to "
                f"{tuple(future.shape)}; with out_steps = {out_steps} that must be {expected}"
            )
        return self.with_channels(future)

    def checked_steps(self, out_steps: int | None) -> int:
        """See `Forecaster.checked_steps`."""
        return self._trained_steps(out_steps)

    def given(self, viscosity: Tensor | float | None) -> Self:
        """See `Forecaster.given`. It reaches one of our own models that is trained further."""
        if not isinstance(self.module, Forecaster):
            return self
        twin = copy.copy(self)
        twin._modules = {**self._modules, "module": self.module.given(viscosity)}
        return twin

    def remember(self) -> None:
        """Let `known_forecaster` find this description from the bare module."""
        _RECORDS[self.module] = (self.config, self.provenance, self.source, self.units)


def call_module(module: nn.Module, history: Tensor) -> Tensor:
    """Run a user's module in its own precision, and return the result in that of the history.

    Args:
        module: The module.
        history: (batch, in_steps, [channel,] *space).
    """
    dtypes = (p.dtype.to_real() for p in module.parameters() if p.is_floating_point() or p.is_complex())
    name = type(module).__name__
    try:
        future = module(history.to(next(dtypes, history.dtype), copy=True))  # it may write into its input
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(f"{name} failed on a history of shape {tuple(history.shape)}: {error}") from error
    if not isinstance(future, Tensor) or future.ndim != history.ndim:
        got = f"the shape {tuple(future.shape)}" if isinstance(future, Tensor) else f"a {type(future).__name__}"
        raise InputError(f"{name} must return frames with the axes of its input {tuple(history.shape)}; got {got}")
    return future.to(history.dtype)


def frames_given(module: nn.Module, history: Tensor) -> int:
    """The number of frames that a module gives, from one trial call. That also builds any lazy layers.

    Args:
        module: The module.
        history: (batch, in_steps, [channel,] *space), on any device.
    """
    device = next(module.parameters(), history).device
    with inference(module):
        return call_module(module, history.to(device)).shape[1]


def made_by(model: ModuleLike, config: ModelConfig | None) -> nn.Module:
    """A user's module, from any of the ways to give one.

    Args:
        model: The module, or its factory.
        config: Supplies the `FACTORY_ARGUMENTS`, if they are known.
    """
    factory = plugins.load(model) if isinstance(model, str) else model
    if isinstance(factory, Wrapped):
        return factory.module
    if isinstance(factory, nn.Module):
        return factory
    if not callable(factory):
        raise InputError(f"a model must be a torch.nn.Module, or a function that makes one; got {model!r}")
    signature = inspect.signature(factory)
    arguments = {name: getattr(config, name) for name in FACTORY_ARGUMENTS if config and name in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"a model's factory can only be given {', '.join(FACTORY_ARGUMENTS)}: {error}") from None
    module = factory(**arguments)
    if not isinstance(module, nn.Module):
        raise InputError(f"a model's factory must return a torch.nn.Module; got {type(module).__name__}")
    return module


def wrap(module: nn.Module, in_steps: int, out_steps: int, spacing: float, grid: Grid, channels: int = 1) -> Wrapped:
    """Describe a module that was trained elsewhere, so that it can be saved, evaluated and refined.

    Args:
        module: Maps (batch, in_steps, [channel,] *space) to (batch, out_steps, [channel,] *space).
        in_steps: The frames that it reads.
        out_steps: The frames that it gives.
        spacing: The time between frames, in and out.
        grid: Its box, and the resolution at which it was trained.
        channels: Fields in a frame. With one there is no channel axis.
    """
    config = ModelConfig(
        model="custom",
        in_steps=in_steps,
        out_steps=out_steps,
        spacing=spacing,
        length=grid.length,
        shape=grid.shape,
        channels=channels,
    )
    return Wrapped(config, module)


def known_forecaster(model: nn.Module) -> Forecaster | None:
    """A `Forecaster` itself, the wrapper of a module that we trained or loaded, or else None.

    Args:
        model: Any module.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"a model must be a torch.nn.Module; got {type(model).__name__}")
    if isinstance(model, Forecaster):
        return model
    if model not in _RECORDS:
        return None
    config, provenance, source, units = _RECORDS[model]
    wrapped = Wrapped(config, model)
    wrapped.provenance = provenance
    wrapped.source = source
    wrapped.units = units
    return wrapped


def as_forecaster(model: nn.Module, **description: Any) -> Forecaster:
    """`known_forecaster`, or else `wrap`.

    Args:
        model: Any module.
        description: The arguments of `wrap`, for a module that we know nothing of.
    """
    known = known_forecaster(model)
    if known is not None:
        return known
    if not description:
        raise InputError(
            f"nothing says which frames this {type(model).__name__} takes and gives. Describe it with "
            "fno.wrap(module, in_steps, out_steps, spacing, grid), or train it with fno.train."
        )
    return wrap(model, **description)

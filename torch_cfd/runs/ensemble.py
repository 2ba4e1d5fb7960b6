"""The samples of a run: for each index, an equation and an initial field."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from torch_cfd._support import plugins
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.runs import describing, fields, flows
from torch_cfd.runs.settings import Physics, RunSettings
from torch_cfd.storage.blueprint import digest

InitialFunction = Callable[[Grid, tuple[int, int]], Any]
"""From a grid and the key (seed, sample index) to a tensor or array shaped like the fields."""


@dataclass(frozen=True)
class Ensemble:
    """What `generate` and `simulate` run. Make one with `of`.

    Args:
        settings: As the file will state them.
        shape: The computing grid.
        draw: From the equation and a sample's index to its initial field.
        flow: A user's own object, in place of the one that the settings describe.
        source: A steady source on any grid, in place of the named forcing.
        t0: The time of the initial fields.
        is_drawn: Whether the initial fields come from the settings alone, and not from a user's file or function.
    """

    settings: RunSettings
    shape: tuple[int, ...]
    draw: Callable[[Equation, int], Tensor]
    flow: Equation | None = None
    source: Tensor | None = None
    t0: float = 0.0
    is_drawn: bool = True

    @classmethod
    def of(cls, what: RunSettings | Equation, initial: InitialFunction | str | None = None, **changes: Any) -> Self:
        """The ensemble of some settings, or of an equation on its own grid.

        Args:
            what: The settings or the equation.
            initial: A function for the initial fields, or the name of a kind.
            **changes: Other values for the settings. An equation takes none that would change it.
        """
        if initial is not None:
            changes["initial"] = initial if isinstance(initial, str) else describing.name_of_function(initial)
        flow = None
        source = None
        if isinstance(what, Equation):
            flow = what
            settings, source = _settings_around(flow, changes)
        else:
            settings = flows.configured(what, changes)
        if not callable(initial) and plugins.is_reference(settings.initial):
            initial = plugins.load(settings.initial)
        draw = (
            partial(_called, initial, settings.seed) if callable(initial) else partial(fields.initial_field, settings)
        )
        return cls(settings, settings.computing_shape, draw, flow, source, is_drawn=not callable(initial))

    def on(self, shape: Sequence[int]) -> Self:
        """The same samples, computed on the grid `shape`."""
        return dataclasses.replace(self, shape=tuple(shape))

    @cached_property
    def example(self) -> Equation:
        """The equation with the settings' own viscosity, for all that does not depend on the sample."""
        if self.flow is not None:
            return self.flow
        return flows.build_equation(self.settings, self.shape, source=self.source)

    def equation(self, indices: Sequence[int]) -> Equation:
        """The equation of a batch of the samples with these `indices`."""
        viscosities = flows.viscosities(self.settings, indices)
        if self.flow is None:
            return flows.build_equation(self.settings, self.shape, indices, viscosities, self.source)
        return self.flow if viscosities is None else self.flow.with_parameters(viscosity=viscosities)

    def initial_field(self, index: int) -> Tensor:
        """The sample `index` at `t0`, in float64 on the computing grid, shaped like the equation's fields."""
        with one_thread():
            return self.draw(self.example, index)

    def initial_state(self, index: int, device: torch.device | str = "cpu") -> Tensor:
        """The spectrum (field, *modes) of the sample `index`, in the settings' precision on `device`."""
        field = self.initial_field(index).to(device, getattr(torch, self.settings.dtype))
        with one_thread():
            return self.example.to_state(field)


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums and transforms round differently when threads share them, and a chaotic flow amplifies that."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _settings_around(flow: Equation, changes: dict[str, Any]) -> tuple[RunSettings, Tensor | None]:
    for name in changes:
        if name not in RunSettings.model_fields or name in {*Physics.model_fields, "grid", "min_grid"} - {"seed"}:
            raise InputError(f"{name} is not a setting of the run; the equation states its own parameters and grid")
    describing.require_one_sample(flow)
    physics, source = describing.physics_of(flow)
    grids = {"grid": flow.grid.shape, "resolution": flow.grid.shape}
    settings = RunSettings.model_validate(dict(physics) | grids | changes)
    settings.refuse_unused(changes)
    return settings, source


def _called(function: InitialFunction, seed: int, flow: Equation, index: int) -> Tensor:
    """A user's initial field. torch's generator is seeded for the call, so plain `torch.randn` is reproducible too."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(digest(seed, index))
        field = torch.as_tensor(function(flow.grid, (seed, index))).detach()
    if field.is_complex() or field.squeeze(0).shape != flow.field_shape:
        raise InputError(
            f"the initial field of sample {index} must be real with the shape {flow.field_shape}; "
            f"got {field.dtype} with {tuple(field.shape)}"
        )
    if not field.isfinite().all():
        raise InputError(f"the initial field of sample {index} holds NaN or infinite values")
    return field.squeeze(0).to("cpu", torch.float64)

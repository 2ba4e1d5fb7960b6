"""Parameters of equations and forcings, which may hold one value for each sample of a batch."""

import inspect
import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from torch_cfd.errors import InputError

Parameter = float | Tensor
"""A physical constant: a number, or a tensor that may require gradients and hold one value per sample."""
Selection = int | Sequence[int]
"""One sample of a flattened batch, or a list of them, which becomes the new batch."""
Samples = Sequence[int] | None
"""Which samples of a flattened batch the rows of a state are. None means all, or that it does not matter."""
Array = TypeVar("Array", Tensor, np.ndarray)


class Parametrised:
    """An object that keeps each argument of its constructor under the same name, as a dataclass does.

    Attributes:
        parameter_axes: For a parameter that is an array for one sample already, how many leading axes that array
            has: 1 for a vector, 2 for a matrix. All other axes of a tensor belong to the batch.
    """

    parameter_axes: ClassVar[Mapping[str, int]] = {}
    _not_parameters: ClassVar[tuple[str, ...]] = ()

    @property
    def rebuildable(self) -> bool:
        """Whether a copy with other arguments can be made."""
        return all(hasattr(self, name) for name in self._arguments)

    @property
    def parameters(self) -> dict[str, Any]:
        """The parameters' values by name."""
        names = [name for name in self._arguments if name not in self._not_parameters]
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def with_parameters(self, **values: Any) -> Self:
        """A copy with other values for some `parameters`.

        Args:
            **values: The new values by name. Tensors keep their gradients.
        """
        known = self.parameters
        for name in values:
            if name not in known:
                names = ", ".join(known) or "none"
                raise InputError(f"{type(self).__name__} has no parameter {name!r}; it has {names}")
        return self._rebuilt(**values)

    @property
    def _arguments(self) -> tuple[str, ...]:
        kind: type = type(self)
        return _argument_names(kind)

    def _rebuilt(self, **changes: Any) -> Self:
        refusal = f"{type(self).__name__} cannot be copied with changes: its constructor must keep each argument"
        if not self.rebuildable:
            raise InputError(f"{refusal} under the same name, as a dataclass does")
        kept = {name: getattr(self, name) for name in self._arguments if name not in changes}
        result = type(self)(**kept, **changes)
        for name, value in kept.items():
            if _is_altered(value, getattr(result, name)):
                raise InputError(f"{refusal} unchanged, but it alters {name!r}")
        return result

    def _selected_parameters(self, sample: Selection, batch_shape: Sequence[int]) -> dict[str, Any]:
        """The values for `sample` of those parameters that differ by sample."""
        own_axes = self.parameter_axes
        return {
            name: _selected(value, own_axes.get(name, 0), sample, batch_shape, name)
            for name, value in self.parameters.items()
            if _differs_by_sample(value, own_axes.get(name, 0))
        }


def per_sample(array: Tensor, trailing: int, batch_shape: Sequence[int], name: str) -> Tensor:
    """Flatten the batch dimensions of an array to one row for each sample, or to one row that all share.

    Args:
        array: (*batch, ...), whose batch dimensions broadcast to `batch_shape`.
        trailing: How many dimensions follow them.
        batch_shape: The whole batch.
        name: What to call the array in an error.
    """
    split = array.ndim - trailing
    leading = array.shape[:split]
    own_shape = array.shape[split:]
    if math.prod(leading) == 1:
        return array.reshape(1, *own_shape)
    if not broadcasts_to(leading, batch_shape):
        raise InputError(f"{name} has values for a batch of {tuple(leading)}, but the batch is {tuple(batch_shape)}")
    return array.expand(*batch_shape, *own_shape).reshape(-1, *own_shape)


def rows(array: Array, samples: Samples) -> Array:
    """The rows of an array from `per_sample` that belong to `samples`. A shared array keeps its one row."""
    return array if samples is None or len(array) == 1 else array[list(samples)]


def selected(array: Tensor, trailing: int, sample: Selection, batch_shape: Sequence[int], name: str) -> Tensor:
    """The part of an array (*batch, ...) that belongs to `sample`. The other arguments are those of `per_sample`."""
    flat = per_sample(array, trailing, batch_shape, name)
    if len(flat) == 1:
        return flat[0]
    return flat[list(sample)] if isinstance(sample, Sequence) else flat[sample]


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether an array of `shape` can be expanded to `target`."""
    return len(shape) <= len(target) and all(size in (1, full) for size, full in zip(shape[::-1], target[::-1]))


def is_set(parameter: Parameter) -> bool:
    """Whether a term with this `parameter` is needed. A tensor of zeros may still have a gradient."""
    return isinstance(parameter, Tensor) or bool(np.any(parameter))


def frozen(value: Any) -> Any:
    """A comparable record of plain numbers, texts and lists of them.

    Anything else may change unseen or carry a gradient, and gives a record that equals no other.
    """
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    return value if value is None or isinstance(value, int | float | complex | str) else object()


@cache
def _argument_names(kind: type) -> tuple[str, ...]:
    return tuple(inspect.signature(kind).parameters)


def _is_altered(given: Any, kept: Any) -> bool:
    if given is kept or not isinstance(given, int | float | Tensor):
        return False
    return not torch.equal(torch.as_tensor(given), torch.as_tensor(kept))


def _differs_by_sample(value: Any, own_axes: int) -> bool:
    if isinstance(value, list | tuple):
        return any(_differs_by_sample(item, max(own_axes - 1, 0)) for item in value)
    return isinstance(value, Tensor | np.ndarray) and value.ndim > own_axes


def _selected(value: Any, own_axes: int, sample: Selection, batch_shape: Sequence[int], name: str) -> Any:
    if not _differs_by_sample(value, own_axes):
        return value
    if isinstance(value, list | tuple):
        return [_selected(item, max(own_axes - 1, 0), sample, batch_shape, name) for item in value]
    if own_axes:
        return torch.stack([_selected(item, own_axes - 1, sample, batch_shape, name) for item in value])
    return selected(torch.as_tensor(value), 0, sample, batch_shape, f"{name}, which `parameter_axes` does not list,")

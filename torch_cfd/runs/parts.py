"""An equation's arguments as plain data, for settings and files, and back."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from torch_cfd._support.plugins import reference_to
from torch_cfd.errors import InputError
from torch_cfd.runs.catalogue import PARTS

CODE = "code"
"""The one key of what stands for a function or a module, which data can name but not hold."""


def part_class(kind: str) -> Any:
    """The class of one of the `catalogue.PARTS`."""
    if kind not in PARTS:
        raise InputError(f"unknown kind {kind!r}; choose from {', '.join(PARTS)}")
    return pkgutil.resolve_name(PARTS[kind])


def to_data(value: Any) -> Any:
    """`value` as JSON can hold it: arrays as lists, a part as its kind and arguments, and other objects by name."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and not torch.as_tensor(value).is_complex():
        return value.tolist()
    if isinstance(value, Sequence):
        return [to_data(item) for item in value]
    for kind in PARTS:
        if type(value) is part_class(kind):
            names = [field.name for field in dataclasses.fields(value) if field.init]
            return {"kind": kind} | {name: to_data(getattr(value, name)) for name in names}
    return {CODE: reference_to(value if inspect.isfunction(value) else type(value))}


def names_code(data: Any) -> bool:
    """Whether any part of `data` only names its value."""
    if isinstance(data, Mapping):
        return CODE in data or names_code(list(data.values()))
    return isinstance(data, list | tuple) and any(map(names_code, data))


def arguments_for(target: Any, values: Mapping[str, Any], label: str) -> dict[str, Any]:
    """The keywords with which to call a class.

    Args:
        target: The class.
        values: Its arguments as data. Anything that is not data passes unchanged.
        label: What errors call the class.
    """
    declared = keywords_of(target)
    types = {name: keyword.annotation for name, keyword in declared.items()}
    arguments = {name: from_data(value, name, types.get(name, Any)) for name, value in values.items()}
    for name in values:
        if name not in declared:
            raise InputError(f"{label} has no setting {name!r}; its parameters are {', '.join(declared) or 'none'}")
    for name, keyword in declared.items():
        if keyword.default is keyword.empty and name not in values:
            raise InputError(f"{label} needs a value for {name}")
    return arguments


def keywords_of(target: Any) -> dict[str, inspect.Parameter]:
    """The named arguments of the class `target`, but for an equation's grid and forcing."""
    try:
        signature = inspect.signature(target, eval_str=True)
    except NameError:  # an annotation that exists only for type checkers
        signature = inspect.signature(target)
    return {
        name: keyword
        for name, keyword in signature.parameters.items()
        if name not in ("grid", "forcing") and keyword.kind not in (keyword.VAR_POSITIONAL, keyword.VAR_KEYWORD)
    }


def from_data(value: Any, name: str, annotation: Any = Any) -> Any:
    """Undo `to_data`. Anything that is not data passes unchanged.

    Args:
        value: The data.
        name: The argument that it is for.
        annotation: That argument's type, which checks the value and tells a tuple from a tensor.
    """
    if isinstance(value, Mapping):
        return _part(value, name)
    if name == "closure" and isinstance(value, str):  # a model with its defaults
        return _part({"kind": value}, name)
    if not isinstance(value, list | str | int | float):
        return value
    checker = _checker(annotation)
    problems = []
    for reading in _readings(value, name):
        try:
            return checker.validate_python(reading, strict=isinstance(reading, torch.Tensor))
        except ValidationError as error:
            problems.append(error.errors()[0])
    nearest = min(problems, key=lambda problem: problem["type"].endswith(("_type", "_of")))  # of the right type
    raise InputError(f"{name}: {nearest['msg'].lower()}; got {value!r}")


def _readings(value: list[Any] | str | float, name: str) -> list[Any]:
    """What the data may stand for, the likeliest first."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, list) and not _is_numeric(value):
        return [tuple(from_data(item, name) for item in value)]
    try:
        tensor = torch.tensor(value, dtype=torch.float64)
    except (ValueError, TypeError):
        raise InputError(f"the rows of {name} must have equal lengths; got {value}") from None
    if not tensor.isfinite().all():
        raise InputError(f"{name} must be finite; got {value}")
    if isinstance(value, list):
        return [tensor, tuple(value), tensor.numpy()]
    return [value, (value,), tensor]  # a flag with one number may be for a sequence


@cache
def _checker(annotation: Any) -> TypeAdapter[Any]:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        annotation = Any
    if annotation is float:  # every number of an equation may be a tensor too
        annotation = float | torch.Tensor
    try:
        checker: TypeAdapter[Any] = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
    except PydanticUserError:  # a type that data cannot be checked against
        return TypeAdapter(Any)
    return checker


def _part(value: Mapping[str, Any], name: str) -> Any:
    if CODE in value:
        raise InputError(
            f"the equation's {name} is the code {value[CODE]}, which a file cannot hold. In Python, pass it again: "
            f"Dataset.equation(parameters={{{name!r}: ...}})"
        )
    arguments = dict(value)
    kind = str(arguments.pop("kind", None))
    return part_class(kind)(**arguments_for(part_class(kind), arguments, kind))


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_numeric, value))
    return isinstance(value, int | float)

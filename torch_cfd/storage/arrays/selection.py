"""Which of a file's arrays hold the flow."""

from collections.abc import Mapping
from typing import NamedTuple

from torch_cfd.errors import InputError
from torch_cfd.storage.arrays import names
from torch_cfd.storage.arrays.axes import loose_coordinates
from torch_cfd.storage.arrays.file import ArrayFile

FLOW_VARIABLES = {"vorticity", "velocity", "u"}
"""An equation of one of these alone takes its flow under any usual name, and in either form."""


class Selection(NamedTuple):
    """The arrays to read.

    Attributes:
        arrays: Their names, each with the length of its component axis: 0 for none, and None if unknown.
        kind: "vorticity" or "velocity", if their names say so.
        ndim: The number of space axes, if known.
    """

    arrays: dict[str, int | None]
    kind: str | None
    ndim: int | None


def select(
    file: ArrayFile, variable: str | None, fields: Mapping[str, int], ndim: int | None, plain: bool
) -> Selection:
    """Choose by the user's word, else by the equation's variables, else by the usual names, else the only one.

    Args:
        file: An open file.
        variable: The array that the user named, or several with commas between.
        fields: The stated equation's variables, each with its number of components.
        ndim: The stated equation's number of space axes.
        plain: Whether the arrays need not be a flow.
    """
    candidates = _candidates(file)
    velocity = _velocity_components(file, candidates, ndim) if fields.keys() <= {*FLOW_VARIABLES, "scalars"} else []
    if variable is not None:
        chosen = [file.only(name.strip(), range(0)) for name in variable.split(",")]
        if len(chosen) == 1 and chosen[0] in velocity and not plain:
            chosen = velocity  # one component is no vorticity
    elif fields.keys() - FLOW_VARIABLES and all(_named(candidates, name) for name in fields):
        return Selection({_named(candidates, name)[0]: count for name, count in fields.items()}, None, ndim)
    else:
        chosen = velocity or [_single_array(file, candidates, plain or ndim == 1)]
    if chosen == velocity:
        return Selection(dict.fromkeys(chosen, 0), "velocity", ndim or len(chosen))
    if len(chosen) > 1:
        return Selection(dict.fromkeys(chosen), None, ndim)
    (name,) = chosen
    if names.key(name) in names.VELOCITY:
        return Selection(
            {name: ndim or (3 if 3 in file.shape(name)[-4:] and file.rank(name) > 4 else 2)}, "velocity", ndim
        )
    if names.key(name) in names.VORTICITY and not fields.keys() - FLOW_VARIABLES:
        return Selection({name: 0}, "vorticity", ndim)
    channels = sum(max(count, 1) for count in fields.values())
    return Selection({name: channels if fields.keys() - FLOW_VARIABLES and channels > 1 else None}, None, ndim)


def component_order(file: ArrayFile, name: str, axes: str) -> list[int]:
    """Where x, y and z lie along an array's component axis, if the file labels it. Else an empty list.

    Args:
        file: An open file.
        name: The array.
        axes: A letter for each of its axes.
    """
    scale = file.arrays[name].scales.get(axes.find("c"), "")
    labels = [str(label).lower() for label in file.labels.get(scale, [])]
    for usual in (names.SPACE, *names.VELOCITY_COMPONENTS):
        if sorted(labels) == sorted(usual[: len(labels)]):
            return [labels.index(label) for label in usual[: len(labels)]]
    return []


def _candidates(file: ArrayFile) -> list[str]:
    """The arrays that are not coordinates. Vectors count only where there is nothing larger."""
    coordinates = {one.name for found in loose_coordinates(file).values() for one in found}
    coordinates |= {scale for array in file.arrays.values() for scale in array.scales.values()}
    others = [name for name in file.arrays if name not in coordinates]
    return [name for name in others if file.rank(name) > 1] or [name for name in others if file.rank(name) == 1]


def _named(candidates: list[str], *keys: str) -> list[str]:
    return [name for name in candidates if names.key(name) in keys]


def _velocity_components(file: ArrayFile, candidates: list[str], ndim: int | None) -> list[str]:
    if ndim == 1:
        return []
    for keys in names.VELOCITY_COMPONENTS:
        first, second, third = (_named(candidates, key) for key in keys)
        components = first + second + third
        if len(first) != 1 or len(components) < 2 or len(second) > 1 or len(third) > 1:
            continue
        if len(components) == 3 and (ndim or _space_axes(file, first[0])) == 2:
            return components[:2]  # beside u and v in a plane, w is the vorticity
        if second or (keys[2] != "w" or "z" in loose_coordinates(file)):
            return components
    return []


def _space_axes(file: ArrayFile, name: str) -> int:
    letters = {names.dimension_letter(dim) for dim in file.arrays[name].dims} | loose_coordinates(file).keys()
    return len(letters & set(names.SPACE)) or min(file.rank(name), 3)


def _single_array(file: ArrayFile, candidates: list[str], any_quantity: bool) -> str:
    if len(candidates) > 1:
        candidates = _named(candidates, *names.VELOCITY) or _named(candidates, *names.VORTICITY) or candidates
    if len(candidates) > 1:
        candidates = _named(candidates, "u") if any_quantity and _named(candidates, "u") else candidates
    if len(candidates) != 1:
        advice = "Choose with --variable" if candidates else "None is a field"
        raise InputError(f"{file.path} has {file.contents}. {advice}.")
    (name,) = candidates
    if names.key(name) in names.NOT_A_FLOW and not any_quantity:
        raise InputError(
            f"by its name, {name} in {file.path} is neither a vorticity nor a whole velocity. Pass --variable "
            f"{name} if it is, or --plain to keep it for training alone."
        )
    return name

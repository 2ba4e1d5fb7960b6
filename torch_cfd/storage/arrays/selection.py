"""Which of a file's arrays hold the flow."""

from collections.abc import Mapping
from typing import NamedTuple

from torch_cfd.errors import InputError
from torch_cfd.storage.arrays import names
from torch_cfd.storage.arrays.axes import loose_coordinates
from torch_cfd.storage.arrays.file import ArrayFile

FLOW_VARIABLES = {"vorticity", "velocity", "scalars"}
"""An equation with no others takes its flow under any usual name, and in either form."""
FIRST_COMPONENTS = {key for keys in names.VELOCITY_COMPONENTS for key in keys[:2]}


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
    is_flow = fields.keys() <= FLOW_VARIABLES and ndim != 1
    if variable is not None:
        chosen = [file.only(name.strip(), range(0)) for name in variable.split(",")]
        if is_flow and not plain and len(chosen) == 1 and names.key(chosen[0]) in FIRST_COMPONENTS:
            velocity = _velocity_components(file, candidates, ndim)
            chosen = velocity if chosen[0] in velocity else chosen  # one component is no vorticity
    elif fields and not is_flow and all(_named(candidates, name) for name in fields):
        return Selection({_named(candidates, name)[0]: count for name, count in fields.items()}, None, ndim)
    else:
        chosen = _velocity_components(file, candidates, ndim) if is_flow else []
        chosen = chosen or [_single_array(file, candidates, any_quantity=plain or not is_flow)]
        chosen += _named(candidates, "scalars") if "scalars" in fields else []
    if is_flow:
        return _as_flow(file, chosen, ndim)
    channels = sum(max(count, 1) for count in fields.values())
    components = channels if len(chosen) == 1 and channels > 1 else None
    return Selection(dict.fromkeys(chosen, components), None, ndim)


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


def _as_flow(file: ArrayFile, chosen: list[str], ndim: int | None) -> Selection:
    """What the names of a flow's arrays say of their kind and their components."""
    keys = tuple(names.key(name) for name in chosen)
    arrays: dict[str, int | None] = dict.fromkeys(chosen)
    if len(keys) > 1 and any(keys == usual[: len(keys)] for usual in names.VELOCITY_COMPONENTS):
        return Selection(dict.fromkeys(chosen, 0), "velocity", ndim or len(chosen))
    if keys[0] in names.VELOCITY:
        shape = file.shape(chosen[0])
        has_three = shape[-1] == 3 or (shape[-4:-3] == (3,) and shape[-3] > 3)
        ndim = ndim or (3 if has_three else 2)
        return Selection(arrays | {chosen[0]: ndim}, "velocity", ndim)
    if keys[0] in names.VORTICITY:
        return Selection(arrays | {chosen[0]: 0}, "vorticity", ndim)
    return Selection(arrays, None, ndim)


def _velocity_components(file: ArrayFile, candidates: list[str], ndim: int | None) -> list[str]:
    for keys in names.VELOCITY_COMPONENTS:
        found = [_named(candidates, key) for key in keys]
        components = [matches[0] for matches in found if len(matches) == 1]
        if len(found[0]) != 1 or len(components) < 2:
            continue
        has_w = keys[2] == "w" and bool(found[2])  # in a plane, that is a usual name of the vorticity
        if len(components) == 3:
            return components[: ndim or _space_axes(file, components[0], has_w)]
        if not has_w or "z" in loose_coordinates(file):
            return components
    return []


def _space_axes(file: ArrayFile, name: str, has_w: bool) -> int:
    """How many space axes the first of three components has."""
    letters = {names.dimension_letter(dim) for dim in file.arrays[name].dims} | loose_coordinates(file).keys()
    if count := len(letters & set(names.SPACE)):
        return max(count, 2)
    unknown = file.rank(name) - int("t" in letters)
    if unknown > 2 and has_w:
        raise InputError(
            f"w in {file.path} may be a third component or a vorticity. Pass --equation navier-stokes-3d or "
            "--equation navier-stokes-2d."
        )
    return 3 if unknown > 2 else 2


def _single_array(file: ArrayFile, candidates: list[str], any_quantity: bool) -> str:
    if len(candidates) > 1:
        candidates = _named(candidates, *names.VELOCITY) or _named(candidates, *names.VORTICITY) or candidates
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

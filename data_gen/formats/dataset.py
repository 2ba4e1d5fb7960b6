"""This project's own datasets, which are imported to state other physics for them."""

from collections.abc import Mapping
from typing import Any

from torch_cfd.runs.settings import Physics
from torch_cfd.storage import Dataset
from torch_cfd.storage.arrays import ArrayFile, Request, Trajectories, View, find_trajectories


def recognises(file: ArrayFile) -> bool:
    """Whether `file` states a format version."""
    return file.attribute("", "format_version") is not None


def read(file: ArrayFile, request: Request) -> Trajectories:
    """The trajectories in `file`, with its equation and the numbers by which a model knows them."""
    with Dataset(file.path) as data:
        if request.axes or request.variable not in (None, ",".join(data.fields)):
            return find_trajectories(file, request)
        space = "xyz"[: len(data.shape)]
        views = [View(file, name, f"ntc{space}" if count else f"nt{space}") for name, count in data.fields.items()]
        found = Trajectories(views, times=data.times)
        restore(found, data.attributes, group="")
        found.per_sample["trajectory"] = data.trajectories
    return found


def restore(found: Trajectories, attributes: Mapping[str, Any], group: str) -> None:
    """Take over what a dataset said of its trajectories.

    Args:
        found: The trajectories, which are changed in place.
        attributes: The dataset's attributes.
        group: The prefix of its small variables in the file.
    """
    file = found.file
    found.stated = {"length": attributes["length"], "consecutive": bool(attributes.get("consecutive"))}
    if "viscosity" in attributes:
        found.stated |= dict(Physics.part_of(attributes))
    for name in ("sample", "trajectory", "viscosity"):
        if group + name in file.arrays:
            found.per_sample[name] = file.arrays[group + name][(slice(None),)]
    if f"{group}source" in file.arrays:
        axes = "c" + "xyz"[: len(found.shape)]
        found.source = View(file, f"{group}source", axes[-len(file.shape(f"{group}source")) :])

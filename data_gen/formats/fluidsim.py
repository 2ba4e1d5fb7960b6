"""fluidsim's `state_phys` files: one frame of `ux`, `uy` and `rot`, with y before x, and the run's parameters."""

import dataclasses

from torch_cfd.storage.arrays import ArrayFile, Request, Trajectories, find_trajectories

PARAMETERS = "info_simul/params"
HYPERVISCOSITY_ORDERS = {"nu_4": 2, "nu_8": 4}


def recognises(file: ArrayFile) -> bool:
    """Whether `file` has fluidsim's group of fields."""
    return any(name.startswith("state_phys/") for name in file.arrays)


def read(file: ArrayFile, request: Request) -> Trajectories:
    """The velocity in `file`, with its box and its dissipation."""
    name, array = next((name, array) for name, array in file.arrays.items() if name.startswith("state_phys/"))
    if not request.axes and not any(array.dims) and file.attribute("", "axes") is None:
        request = dataclasses.replace(request, axes="zyx"[-len(file.shape(name)) :])
    found = find_trajectories(file, request)
    if (viscosity := file.attribute(PARAMETERS, "nu_2")) is not None:
        found.stated["viscosity"] = viscosity
    for parameter, order in HYPERVISCOSITY_ORDERS.items():
        if hyperviscosity := file.attribute(PARAMETERS, parameter):
            found.stated |= {"hyperviscosity": hyperviscosity, "hyperviscosity_order": order}
    return found

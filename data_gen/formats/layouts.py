"""The layouts that `data-gen import` knows. docs/importing.md lists what each states."""

from types import ModuleType

from data_gen.formats import (
    apebench,
    dataset,
    dedalus,
    fluidsim,
    fno_paper,
    jax_cfd,
    neuraloperator,
    pdebench,
    pino,
    torch_cfd_package,
    well,
)
from torch_cfd.errors import InputError
from torch_cfd.storage.arrays import ArrayFile, Request, Trajectories, find_trajectories

LAYOUTS: dict[str, ModuleType] = {
    "dataset": dataset,
    "well": well,
    "jax-cfd": jax_cfd,
    "dedalus": dedalus,
    "fluidsim": fluidsim,
    "pdebench": pdebench,
    "fno": fno_paper,
    "torch-cfd": torch_cfd_package,
    "neuraloperator": neuraloperator,
    "pino": pino,
    "apebench": apebench,
    "exponax": apebench,
}
FIXED_ARRAYS = ("well", "fno", "neuraloperator")
"""These layouts say which arrays to read and how, so they yield to a user who says so."""


def read_layout(file: ArrayFile, layout: str, request: Request) -> tuple[str, Trajectories]:
    """Find a file's trajectories.

    Args:
        file: An open file.
        layout: A key of `LAYOUTS`, "array" for no particular one, or "auto".
        request: What the user has said of the file.

    Returns:
        The layout's name, and the trajectories.
    """
    if layout == "auto":
        layout = next((name for name, module in LAYOUTS.items() if module.recognises(file)), "array")
        if layout in FIXED_ARRAYS and (request.variable or request.axes):
            layout = "array"
    if layout == "array":
        return layout, find_trajectories(file, request)
    try:
        return layout, LAYOUTS[layout].read(file, request)
    except KeyError as error:
        raise InputError(
            f"{file.path} lacks {error}, which the {layout} layout needs; it has {file.contents}"
        ) from None

"""The options of an import. They load no torch."""

from typing import Annotated, Literal

from pydantic import PositiveFloat

from torch_cfd.runs.settings import Listed, Settings

Layout = Literal[
    "auto",
    "array",
    "apebench",
    "dedalus",
    "exponax",
    "fluidsim",
    "fno",
    "jax-cfd",
    "pdebench",
    "pino",
    "torch-cfd",
    "well",
]


class Import(Settings):
    """How to read another program's file."""

    layout: Layout = "auto"
    """Whose file it is. Only PINO's, exponax's and APEBench's cannot be told from their contents."""
    preset: str | None = None
    """A preset that supplies the equation and the times that the file does not state."""
    plain: bool = False
    """Keep the arrays as they are, with no equation, for training alone. They need not be periodic."""
    variable: str | None = None
    """The array to take, or several with commas between, such as u,v."""
    axes: str | None = None
    """Its axes, as letters from n (sample), t (time), c (component), x, y and z, where the file does not name them."""
    spacing: PositiveFloat | None = None
    """The time between frames."""
    start_time: float | None = None
    """The time of the first frame."""
    offset: Annotated[tuple[float, ...], Listed] | None = None
    """Where the file's first point lies, in cells from the origin: one number, or one per axis."""
    swap_axes: bool = False
    """Exchange x and y of a 2-D file."""
    flip_sign: bool = False
    """Change the sign of the field, for a vorticity that is defined as du/dy - dv/dx."""

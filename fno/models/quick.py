"""The many small transforms of a carrying step, in the solver's compiled code where that serves the grid."""

from torch import Tensor

from torch_cfd.grid import Grid
from torch_cfd.transforms import is_compiled


def to_spectral(grid: Grid, field: Tensor) -> Tensor:
    """`Grid.to_spectral` of a `field` (..., *shape)."""
    return grid.to_spectral(field, repeatable=is_compiled(field, grid.shape, grid.spectral_shape))


def to_physical(grid: Grid, spectrum: Tensor) -> Tensor:
    """`Grid.to_physical` of a `spectrum` (..., *modes)."""
    return grid.to_physical(spectrum, repeatable=is_compiled(spectrum, grid.shape, spectrum.shape[-grid.ndim :]))

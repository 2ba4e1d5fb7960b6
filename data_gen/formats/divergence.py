"""An incompressible velocity shows whether its box and its axes were read rightly."""

import logging

import torch
from torch import Tensor

from data_gen.formats.physics import Description
from torch_cfd import operators
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid

logger = logging.getLogger(__name__)

SOLENOIDAL_BELOW = 0.02
"""The divergence, as a share of its terms, that finite differences and coarse grids leave."""
SHEAR_BELOW = 1e-2
"""In a parallel shear flow the terms themselves are only noise: below this share of speed over length."""
UNRELATED_ABOVE = 0.5
"""Two fields that have nothing to do with each other give about 1."""
EXPLAINED = 1 / 3
"""A cause is named if correcting it leaves less than this share of the divergence."""
WRONG_SIDE_ABOVE = 0.05
"""Finite differences can imitate a smaller relative error of a side."""


def require_solenoidal(grid: Grid, velocity: Tensor, description: Description, takes_curl: bool) -> None:
    """Stop if another box or order of axes explains the divergence of a velocity. Else only warn of it.

    Args:
        grid: The box as read.
        velocity: Some frames (frame, axis, *shape).
        description: The import's settings.
        takes_curl: Whether the dataset will hold only the vorticity.
    """
    terms = _terms(grid, velocity)
    share = _share(terms)
    if share <= SOLENOIDAL_BELOW or _is_shear(grid, velocity, terms):
        return
    problem = f"the velocity is not incompressible: its divergence is {share:.0%} of its terms"
    if _share(_terms(grid, velocity.flip(1))) < EXPLAINED * share:
        raise InputError(
            f"{problem}, and vanishes with the space axes in the opposite order. Name them with --axes, or in 2-D "
            "pass --swap-axes."
        )
    factors = torch.ones(grid.ndim, dtype=terms.dtype)
    factors[1:] = torch.linalg.lstsq(terms[1:].T, -terms[:1].T).solution[:, 0]
    is_other_box = (factors > 0).all() and (factors - 1).abs().max() > WRONG_SIDE_ABOVE
    if is_other_box and _share(factors[:, None] * terms) < EXPLAINED * share:
        sides = " ".join(f"{side / factor:.4g}" for side, factor in zip(grid.length, factors.tolist()))
        stated = " × ".join(f"{side:.4g}" for side in grid.length)
        raise InputError(
            f"{problem}, so the box is not {stated}. Pass --length {sides}, or those sides times one factor."
        )
    if takes_curl and share > UNRELATED_ABOVE and "c" in description.found.by_place:
        raise InputError(
            f"{problem}, so the axis of length 2 may not hold its components. Name the axes with --axes, as letters "
            "from n (sample), t (time), c (component), x and y."
        )
    logger.warning("%s. The solver sees only the incompressible part.", problem)


def is_solenoidal(grid: Grid, fields: Tensor) -> bool:
    """Whether fields (frame, axis, *shape) on `grid` are plainly the components of an incompressible velocity."""
    terms = _terms(grid, fields)
    return _share(terms) <= SOLENOIDAL_BELOW and not _is_shear(grid, fields, terms)


def _is_shear(grid: Grid, velocity: Tensor, terms: Tensor) -> bool:
    return bool(terms.norm() <= SHEAR_BELOW * velocity.norm() / max(grid.length))


def _terms(grid: Grid, velocity: Tensor) -> Tensor:
    """∂x u, ∂y v, … as (axis, value)."""
    derivatives = grid.to_physical(1j * operators.wavevector(grid) * grid.to_spectral(velocity))
    return derivatives.movedim(1, 0).flatten(1)


def _share(terms: Tensor) -> float:
    return float(terms.sum(0).norm() / terms.norm().clamp(min=torch.finfo(terms.dtype).tiny))

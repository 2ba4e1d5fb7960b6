"""The exact term that the scales beyond a filter add to the equation of those within it."""

from torch import Tensor

from torch_cfd import diagnostics
from torch_cfd.closures.filters import Filter, SharpFilter
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import total_source
from torch_cfd.grid import Grid
from torch_cfd.stepping.integrator import quadratic_tendency

TRUNCATION = SharpFilter()


def subgrid_term(flow: Equation, field: Tensor, coarse: Grid, filter: Filter = TRUNCATION) -> Tensor:
    """Π = F N(u) − N(F u), with which the filtered field obeys ∂t F u = L F u + N(F u) + F f + Π exactly.

    Args:
        flow: Any equation, on the grid that resolves `field`.
        field: u, as (..., *flow.field_shape).
        coarse: The same box at a lower resolution.
        filter: F, which ends with truncation to `coarse`. `filter(coarse, field)` is F u.

    Returns:
        (..., [field,] *coarse.shape).
    """
    coarse_flow = coarsened(flow, coarse)
    return coarse_flow.to_field(subgrid_spectrum(flow, coarse_flow, filter, flow.to_state(field)))


def coarsened(flow: Equation, coarse: Grid) -> Equation:
    """`flow` without its closure on the grid `coarse`, which must have no mode that its own lacks."""
    if coarse.length != flow.grid.length or any(a > b for a, b in zip(coarse.max_modes, flow.grid.max_modes)):
        raise InputError(f"a filter needs the box of {flow.grid} with no more modes; got {coarse}")
    return flow.unclosed().on(coarse)


def subgrid_spectrum(flow: Equation, coarse_flow: Equation, filter: Filter, state: Tensor) -> Tensor:
    """Π of `filter` for a `state` (..., field, *modes) of `flow`, in the modes of the same `coarse_flow`."""
    coarse = coarse_flow.grid
    exact = filter.on_spectrum(coarse, quadratic_tendency(flow, state))
    return exact - quadratic_tendency(coarse_flow, filter.on_spectrum(coarse, state))


def subgrid_transfer(flow: Equation, filtered: Tensor, term: Tensor, quantity: str = "energy") -> tuple[Tensor, Tensor]:
    """The rate at which a subgrid term adds a quantity to each shell. Where it is positive, there is backscatter.

    Args:
        flow: The equation on the coarse grid.
        filtered: The filtered field, (..., *flow.field_shape).
        term: Its exact subgrid term or a model's, in the same shape.
        quantity: One of `flow.spectral_quantities`, such as "energy" or "enstrophy".

    Returns:
        The shells' wavenumbers (shell,), and the rates (..., shell), whose sum is the rate for the whole field.
    """
    return diagnostics.shell_rates(flow, flow.to_state(filtered), flow.to_state(term, "the term"), quantity)


def modelled_term(flow: Equation, field: Tensor, time: float = 0.0) -> Tensor:
    """What the closures of `flow` add to ∂t `field` (..., *flow.field_shape) at `time`, to compare with Π."""
    return flow.to_field(total_source(flow.closures, flow, time, flow.to_state(field)))

"""Statistics of fields. Every function is differentiable, and keeps the leading batch and time dimensions."""

import math

import torch
from torch import Tensor

from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.operators import gradient
from torch_cfd.shells import Shells
from torch_cfd.stepping.integrator import quadratic_tendency

QUANTITIES = ("energy", "enstrophy")


def relative_error(value: Tensor, truth: Tensor, dims: int = 2) -> Tensor:
    """‖value − truth‖₂ / ‖truth‖₂ over the last `dims` dimensions."""
    axes = tuple(range(-dims, 0))
    size = torch.linalg.vector_norm(truth, dim=axes)
    return torch.linalg.vector_norm(value - truth, dim=axes) / size.clamp(min=torch.finfo(size.dtype).tiny)


def energy(equation: Equation, field: Tensor) -> Tensor:
    """mean |u|² / 2."""
    return _density(equation, field, "energy")[0].sum(equation.grid.axes)


def enstrophy(equation: Equation, field: Tensor) -> Tensor:
    """mean |ω|² / 2. In 1-D, ω is ∂x u."""
    return _density(equation, field, "enstrophy")[0].sum(equation.grid.axes)


def spectrum(equation: Equation, field: Tensor, quantity: str = "energy") -> tuple[Tensor, Tensor]:
    """The shells' wavenumbers, from 0, and the energy or enstrophy in each. They sum to the total."""
    density, squared = _density(equation, field, quantity)
    shells = Shells.uniform(squared.sqrt(), _shell_width(equation.grid))
    return shells.centres.to(field), shells.sum(density)


def budget(equation: Equation, field: Tensor, time: float = 0.0, quantity: str = "energy") -> dict[str, Tensor]:
    """The terms of d(quantity)/dt = injection − dissipation + transfer, at one time."""
    state = equation.to_state(field)
    tendencies = {
        "injection": equation.source(time, state),
        "dissipation": -equation.linear().to(state) * state,
        "transfer": quadratic_tendency(equation, state),
    }
    return {name: _rate(equation, state, term, quantity).sum(equation.grid.axes) for name, term in tendencies.items()}


def dissipation(equation: Equation, field: Tensor, quantity: str = "energy") -> Tensor:
    """The rate at which the linear terms (viscosity, hyperviscosity and drag) remove the quantity."""
    state = equation.to_state(field)
    return -_rate(equation, state, equation.linear().to(state) * state, quantity).sum(equation.grid.axes)


def flux(equation: Equation, field: Tensor, quantity: str = "energy") -> tuple[Tensor, Tensor]:
    """The shells' wavenumbers, and the rate at which advection carries the quantity past each, to small scales."""
    grid, state = equation.grid, equation.to_state(field)
    shells = Shells.uniform(grid.wavenumber_squared().sqrt(), _shell_width(grid))
    transfer = shells.sum(_rate(equation, state, quadratic_tendency(equation, state), quantity))
    return shells.centres.to(field), -transfer.cumsum(-1)


def pdf(values: Tensor, points: Tensor, dims: int = 2) -> Tensor:
    """The probability density of the values in the last `dims` dimensions, at the evenly spaced `points`.

    Each value is shared between its two nearest points, which makes the histogram differentiable.
    """
    values, count = values.flatten(-dims), len(points)
    spacing = float(points[1] - points[0]) if count > 1 else 0.0
    if spacing <= 0 or not torch.allclose(points.diff(), points.new_tensor(spacing), rtol=1e-3):
        raise InputError("a PDF needs two or more increasing, evenly spaced points")
    position = ((values - float(points[0])) / spacing + 1).clamp(0, count + 1)
    lower = position.detach().floor()
    bins = values.new_zeros((*values.shape[:-1], count + 3))
    bins = bins.scatter_add(-1, lower.long(), 1 - position + lower).scatter_add(-1, lower.long() + 1, position - lower)
    return bins[..., 1 : count + 1] / (values.shape[-1] * spacing)


def qr_invariants(grid: Grid, velocity: Tensor, scale: float = 0.0) -> tuple[Tensor, Tensor]:
    """Q = −tr(A²)/2 and R = −tr(A³)/3 of A = ∇u at each point, after a Gaussian filter of width `scale`."""
    a = gradient(grid, velocity, scale)
    return -(a * a.mT).sum((-2, -1)) / 2, -(a @ a * a.mT).sum((-2, -1)) / 3


def _weight(equation: Equation, squared: Tensor, quantity: str) -> Tensor:
    """What turns the flow fields' |mode|² into twice the quantity."""
    if quantity not in QUANTITIES:
        raise InputError(f"quantity must be 'energy' or 'enstrophy'; got {quantity!r}")
    return (squared ** (QUANTITIES.index(quantity) - equation.holds_vorticity)).nan_to_num(posinf=0.0)


def _density(equation: Equation, field: Tensor, quantity: str) -> tuple[Tensor, Tensor]:
    """The quantity in every mode, Nyquist included, and the modes' |k|²."""
    grid = equation.grid
    power, wavenumbers = grid.power(field)
    if equation.fields > 1:
        power = power.narrow(-grid.ndim - 1, 0, equation.flow_fields).sum(-grid.ndim - 1)
    squared = torch.as_tensor(sum(k**2 for k in wavenumbers))
    return power * _weight(equation, squared, quantity).to(power) / 2, squared


def _rate(equation: Equation, state: Tensor, tendency: Tensor, quantity: str) -> Tensor:
    """What a tendency adds to the quantity, mode by mode."""
    grid = equation.grid
    product = (state.conj() * tendency).real.narrow(-grid.ndim - 1, 0, equation.flow_fields).sum(-grid.ndim - 1)
    return product * (_weight(equation, grid.wavenumber_squared(), quantity) * grid.multiplicity()).to(product)


def _shell_width(grid: Grid) -> float:
    return 2 * math.pi / max(grid.length)

"""Statistics of fields. Every function is differentiable, and keeps the leading batch and time dimensions.

`field` is (..., *equation.field_shape) throughout, and `quantity` is a name from the equation's `quantities`.
"""

import math

import torch
from torch import Tensor

from torch_cfd.devices import on_host
from torch_cfd.equations.base import Equation
from torch_cfd.equations.linear import LinearTerm, applied
from torch_cfd.equations.variables import Quantity
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import summed, total_source
from torch_cfd.grid import Grid
from torch_cfd.operators import gradient
from torch_cfd.shells import Shells
from torch_cfd.stepping.integrator import quadratic_tendency

QUANTITIES = ("energy", "enstrophy")
"""What every equation with a velocity or a vorticity reports, unless it says otherwise."""


def relative_error(value: Tensor, truth: Tensor, dims: int = 2) -> Tensor:
    """‖value − truth‖₂ / ‖truth‖₂.

    Args:
        value: What is judged.
        truth: What it should be.
        dims: The norms run over this many last dimensions.
    """
    axes = tuple(range(-dims, 0))
    # In units of the truth's largest value, no square leaves the range of float32.
    unit = truth.detach().abs().amax(axes, keepdim=True)
    unit = torch.where(unit > 0, unit, 1.0)
    size = torch.linalg.vector_norm(truth / unit, dim=axes)
    return torch.linalg.vector_norm((value - truth) / unit, dim=axes) / size.clamp(min=torch.finfo(size.dtype).tiny)


@on_host
def amount(equation: Equation, field: Tensor, quantity: str) -> Tensor:
    """The value (...) of one `quantity` of `equation` for `field`."""
    function = _declared(equation, quantity).function
    if function is not None:
        return function(field)
    density, _ = _density(equation, field, quantity)
    return density.sum(equation.grid.axes)


@on_host
def report(equation: Equation, field: Tensor) -> dict[str, Tensor]:
    """The value (...) of each quantity of `equation` for `field` by name, and the total force on any obstacles."""
    values = {name: amount(equation, field, name) for name in equation.quantities()}
    for part in equation.forcings:
        for name, value in part.report(equation, field).items():
            values[name] = values.get(name, 0.0) + value
    return values


@on_host
def energy(equation: Equation, field: Tensor) -> Tensor:
    """The energy (...) that `equation` declares for `field`. For a flow it is mean |u|² / 2."""
    return amount(equation, field, "energy")


@on_host
def enstrophy(equation: Equation, field: Tensor) -> Tensor:
    """The enstrophy (...) that `equation` declares for `field`: for a flow mean |ω|² / 2, with ω = ∂x u in 1-D."""
    return amount(equation, field, "enstrophy")


@on_host
def spectrum(equation: Equation, field: Tensor, quantity: str = "energy") -> tuple[Tensor, Tensor]:
    """A quadratic `quantity` of `equation` in each shell of wavenumbers.

    Returns:
        The shells' wavenumbers (shell,) from 0, and the amounts (..., shell), which sum to the total for `field`.
    """
    density, squared = _density(equation, field, quantity)
    shells = _shells(equation.grid, squared)
    return shells.centres.to(field), shells.sum(density)


@on_host
def field_spectra(equation: Equation, field: Tensor) -> tuple[Tensor, Tensor]:
    """`spectrum` of mean(u²)/2 for each field u of any `equation`: (shell,) and (..., field, shell)."""
    power, wavenumbers = equation.grid.power(_with_field_axis(equation, field))
    shells = _shells(equation.grid, torch.as_tensor(sum(k**2 for k in wavenumbers)))
    return shells.centres.to(field), shells.sum(power / 2)


@on_host
def budget(equation: Equation, field: Tensor, time: float = 0.0, quantity: str = "energy") -> dict[str, Tensor]:
    """The terms (...) of d(`quantity`)/dt for `field` at one `time`.

    Returns:
        The terms of "injection" − "dissipation" + "transfer". They come from all that drives `equation` (the
        forcing, its `constant_part`, and a background state in L), from its `dissipative_part`, and from N.
        Closures add their own term, "closure".
    """
    state = equation.to_state(field)
    closures = equation.closures
    drivers = [part for part in equation.forcings if not part.is_closure]
    damping = _damping(equation, state)
    background = _linear_tendency(equation, equation.unclosed().linear_term(), state) - damping
    tendencies = {
        "injection": total_source(drivers, equation, time, state) + _constant(equation, state) + background,
        "dissipation": -damping,
        "transfer": _transfer(equation, state),
    }
    if closures:
        tendencies["closure"] = total_source(closures, equation, time, state)
    return {name: _rate(equation, state, tendency, quantity) for name, tendency in tendencies.items()}


@on_host
def dissipation(equation: Equation, field: Tensor, quantity: str = "energy") -> Tensor:
    """The rate (...) at which the `dissipative_part` of `equation` removes `quantity` from `field`."""
    state = equation.to_state(field)
    return -_rate(equation, state, _damping(equation, state), quantity)


@on_host
def flux(equation: Equation, field: Tensor, quantity: str = "energy") -> tuple[Tensor, Tensor]:
    """The rate at which N of `equation` carries a quadratic `quantity` past each shell, towards small scales.

    Returns:
        The shells' wavenumbers (shell,), and the fluxes (..., shell) for `field`.
    """
    state = equation.to_state(field)
    wavenumbers, transfer = shell_rates(equation, state, _transfer(equation, state), quantity)
    return wavenumbers, -transfer.cumsum(-1)


@on_host
def shell_rates(equation: Equation, state: Tensor, tendency: Tensor, quantity: str) -> tuple[Tensor, Tensor]:
    """The rate at which a `tendency` of `state`, both spectra, adds a quadratic `quantity` of `equation` to each shell.

    Returns:
        The shells' wavenumbers (shell,), and the rates (..., shell).
    """
    shells = _shells(equation.grid, equation.grid.wavenumber_squared())
    rates = shells.sum(_rate_by_mode(equation, state, tendency, quantity))
    return shells.centres.to(rates), rates


def pdf(values: Tensor, points: Tensor, dims: int = 2) -> Tensor:
    """A probability density. Each value is shared between its two nearest points, which makes it differentiable.

    Args:
        values: The samples.
        points: (point,), evenly spaced.
        dims: The density is that of the values in this many last dimensions.

    Returns:
        (..., point).
    """
    values = values.flatten(-dims)
    count = len(points)
    spacing = float(points[1] - points[0]) if count > 1 else 0.0
    if spacing <= 0 or not torch.allclose(points.diff(), points.new_tensor(spacing), rtol=1e-3):
        raise InputError("a PDF needs two or more increasing, evenly spaced points")
    # Spare bins at both ends take the values outside.
    position = ((values - float(points[0])) / spacing + 1).clamp(0, count + 1)
    lower = position.detach().floor()
    upper_share = position - lower
    bins = values.new_zeros((*values.shape[:-1], count + 3))
    bins = bins.scatter_add(-1, lower.long(), 1 - upper_share)
    bins = bins.scatter_add(-1, lower.long() + 1, upper_share)
    return bins[..., 1 : count + 1] / (values.shape[-1] * spacing)


@on_host
def qr_invariants(grid: Grid, velocity: Tensor, scale: float = 0.0) -> tuple[Tensor, Tensor]:
    """Q = −tr(A²)/2 and R = −tr(A³)/3 of A = ∇u at each point, both (..., *grid.shape).

    Args:
        grid: The box.
        velocity: (..., axis, *grid.shape).
        scale: The width of a Gaussian filter that is applied first.
    """
    a = gradient(grid, velocity, scale)
    q = -(a * a.mT).sum((-2, -1)) / 2
    r = -(a @ a * a.mT).sum((-2, -1)) / 3
    return q, r


def _declared(equation: Equation, quantity: str) -> Quantity:
    declared = equation.quantities()
    if quantity not in declared:
        raise InputError(
            f"{type(equation).__name__} declares no quantity {quantity!r}; it has {', '.join(declared) or 'none'}. "
            "An equation states them in `quantities`, or has a velocity or vorticity among its `unknowns`."
        )
    return declared[quantity]


def _with_field_axis(equation: Equation, field: Tensor) -> Tensor:
    shape = equation.field_shape
    if field.shape[-len(shape) :] != shape:
        raise InputError(f"the field has shape {tuple(field.shape)}, which must end in {shape}")
    return field.unsqueeze(-equation.grid.ndim - 1) if equation.fields == 1 else field


def _form(equation: Equation, quantity: str, squared: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The quantity's symmetric form Σᵢⱼ wᵢⱼ Re(leftᵢ* rightⱼ), in each mode, whose |k|² is `squared`."""
    weights = _declared(equation, quantity).weights
    if weights is None:
        raise InputError(f"{quantity!r} is not declared by quadratic weights, so it has no spectrum or flux")
    axis = -equation.grid.ndim - 1
    lefts = left.split(1, axis)
    rights = right.split(1, axis)
    terms = []
    for key, value in weights(squared).items():
        i, j = (key, key) if isinstance(key, int) else key
        product = (lefts[i].conj() * rights[j]).real
        if i != j:
            product = (product + (lefts[j].conj() * rights[i]).real) / 2
        weight = torch.as_tensor(value, dtype=torch.float64).nan_to_num(posinf=0.0, neginf=0.0)
        terms.append(product * weight.to(product))
    return sum(terms[1:], terms[0]).squeeze(axis)


def _density(equation: Equation, field: Tensor, quantity: str) -> tuple[Tensor, Tensor]:
    """The quantity in every mode, Nyquist included, and the modes' |k|²."""
    modes, multiplicity, wavenumbers = equation.grid.all_modes(_with_field_axis(equation, field))
    squared = torch.as_tensor(sum(k**2 for k in wavenumbers))
    return _form(equation, quantity, squared, modes, modes) * multiplicity / 2, squared


def _rate_by_mode(equation: Equation, state: Tensor, tendency: Tensor, quantity: str) -> Tensor:
    rate = _form(equation, quantity, equation.grid.wavenumber_squared(), state, tendency)
    return rate * equation.grid.multiplicity().to(rate)


def _rate(equation: Equation, state: Tensor, tendency: Tensor, quantity: str) -> Tensor:
    """What a tendency adds to the quantity."""
    function = _declared(equation, quantity).function
    if function is None:
        return _rate_by_mode(equation, state, tendency, quantity).sum(equation.grid.axes)
    field, change = torch.broadcast_tensors(equation.to_field(state), equation.to_field(tendency))
    value, pull_back = torch.func.vjp(function, field)  # type: ignore[misc]
    (sensitivity,) = pull_back(torch.ones_like(value))
    return (sensitivity * change).flatten(-len(equation.field_shape)).sum(-1)


def _linear_tendency(equation: Equation, term: LinearTerm, state: Tensor) -> Tensor:
    return applied(term.symbols.to(state), term.coupled, state, equation.grid.ndim)


def _damping(equation: Equation, state: Tensor) -> Tensor:
    return _linear_tendency(equation, LinearTerm.of(equation.grid, equation.unclosed().dissipative_part()), state)


def _constant(equation: Equation, state: Tensor) -> Tensor:
    constant = equation.constant_part()
    return summed([] if constant is None else [constant], equation, state)


def _transfer(equation: Equation, state: Tensor) -> Tensor:
    return quadratic_tendency(equation, state) - _constant(equation, state)


def _shells(grid: Grid, squared: Tensor) -> Shells:
    return Shells.uniform(squared.sqrt(), width=2 * math.pi / max(grid.length))

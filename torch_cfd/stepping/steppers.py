"""Time steppers for ∂t u = L u + N(u, t), each written as the rows of a `Tableau`.

The weights are functions of z = L·dt. One formula serves a diagonal L, as a tensor, and a `ModeMatrix`.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

import torch
from torch import Tensor

from torch_cfd.derivatives import is_tracked
from torch_cfd.devices import on_host
from torch_cfd.errors import InputError
from torch_cfd.stepping.exponentials import ModeMatrix, exponentials
from torch_cfd.stepping.tableau import ONE, Pattern, Tableau

Rows = list[list[Any]]
"""The weights of each row after the first, with None for a column that it does not use.

A tuple stands for a sum. Each distinct weight takes memory, so sums of others should be written so.
"""

SERIAL_ELEMENTS = 2**15
"""torch's grain size: an operation on no more elements than this is never split between threads."""
WHOLE_ELEMENTS = 2**18
"""A larger table is computed in pieces."""


@dataclass(frozen=True)
class Stepper:
    """A scheme.

    Attributes:
        order: Its order of accuracy.
        nodes: Its stage times as fractions of the step.
        stability: A mode is stable while dt × advection rate ≤ stability[0] + stability[1] × dt × damping rate.
        rows: Its `Rows`, from z and dt.
    """

    order: int
    nodes: tuple[float, ...]
    stability: tuple[float, float]
    rows: Callable[[Any, float], Rows]

    @on_host
    def tableau(self, linear: Tensor, dt: float, like: Tensor, coupled: bool = False) -> Tableau:
        """The table for one equation and step.

        Args:
            linear: L in double precision, as (sample or 1, entry, *modes).
            dt: The step.
            like: A spectrum with the precision and device that the weights get.
            coupled: Whether the entries are a matrix.
        """
        dtype = like.dtype if linear.is_complex() else like.dtype.to_real()
        is_sent = like.is_cuda and linear.numel() > SERIAL_ELEMENTS  # the host would take as long as many steps
        if is_sent:
            linear = linear.to(like.device)
        is_plain = not (linear.is_complex() or coupled)
        if is_sent or (is_plain and (linear.numel() <= WHOLE_ELEMENTS or is_tracked(linear))):
            pattern, weights = self._weights(linear, dt, coupled)
            return Tableau(pattern, torch.stack([weight.to(dtype) for weight in weights]).to(like.device), coupled)
        # torch rounds complex products differently at the end of a thread's share. Fixed pieces of single samples
        # give the same bits for any batch and thread count. They also keep a large table's temporaries small.
        piece_size = max(1, (WHOLE_ELEMENTS if is_plain else SERIAL_ELEMENTS) // linear.shape[1])
        flat = linear.flatten(2)
        table = None
        for sample, start in itertools.product(range(len(flat)), range(0, flat.shape[2], piece_size)):
            place = (slice(sample, sample + 1), slice(None), slice(start, start + piece_size))
            pattern, weights = self._weights(flat[place], dt, coupled)
            piece = torch.stack(weights)
            table = piece.new_empty((len(weights), *flat.shape), dtype=dtype) if table is None else table
            table[:, *place] = piece
        assert table is not None
        return Tableau(pattern, table.unflatten(3, linear.shape[2:]).to(like.device), coupled)

    def _weights(self, linear: Tensor, dt: float, coupled: bool) -> tuple[Pattern, list[Tensor]]:
        """The pattern, and each distinct weight in the shape of `linear`."""
        rows = self.rows(as_weight(linear * dt, coupled), dt)
        # Storing the change of u, and adding u last, keeps the rounding of a weight near 1 from piling up.
        decay = rows[-1][0]
        weights = [decay - 1]
        known: dict[int, tuple[int, ...]] = {id(None): (), id(decay): (0, ONE)}

        def entry(summed: Any) -> tuple[int, ...]:
            indices: list[int] = []
            for weight in summed if isinstance(summed, tuple) else [summed]:
                if id(weight) not in known:
                    known[id(weight)] = (len(weights),)
                    weights.append(weight)
                indices += known[id(weight)]
            return tuple(indices)

        first = ((ONE,),)
        pattern = (first, *(tuple(map(entry, row)) for row in rows))
        return pattern, [as_symbols(weight) for weight in weights]


def as_weight(symbols: Tensor, coupled: bool) -> Any:
    """`symbols` (sample, entry, *modes) as something to do arithmetic with: a `ModeMatrix` if they are `coupled`."""
    size = math.isqrt(symbols.shape[1])
    return ModeMatrix(symbols.unflatten(1, (size, size))) if coupled else symbols


def as_symbols(weight: Tensor | ModeMatrix) -> Tensor:
    """The inverse of `as_weight`."""
    return weight.entries.flatten(1, 2) if isinstance(weight, ModeMatrix) else weight


def _etdrk4(z: Any, dt: float) -> Rows:
    """Cox and Matthews' exponential Runge–Kutta scheme, exact for the linear part."""
    half, half_phi1, phi1, phi2, phi3 = exponentials(z)
    whole = half * half
    kick = dt / 2 * half_phi1
    middle = 2 * dt * (phi2 - 2 * phi3)
    return [
        [half, kick],
        [half, None, kick],
        [whole, (half - 1) * kick, None, (kick, kick)],
        [whole, dt * (phi1 - 3 * phi2 + 4 * phi3), middle, middle, dt * (4 * phi3 - phi2)],
    ]


def _rk2_cn(z: Any, dt: float) -> Rows:
    """Heun's scheme for the nonlinear part and Crank–Nicolson for the linear one."""
    implicit = 1 - z / 2
    decay = (1 + z / 2) / implicit
    kick = dt / implicit
    half_kick = kick / 2
    return [[decay, kick], [decay, half_kick, half_kick]]


def _euler_cn(z: Any, dt: float) -> Rows:
    """Explicit Euler for the nonlinear part and Crank–Nicolson for the linear one, as in Li et al.'s FNO data."""
    return _rk2_cn(z, dt)[:1]


_RK4_NODES = (
    0.0,
    1432997174477 / 9575080441755,
    2526269341429 / 6820363962896,
    2006345519317 / 3224310063776,
    2802321613138 / 2924317926251,
)
_RK4_MEMORY = (
    0.0,
    -567301805773 / 1357537059087,
    -2404267990393 / 2016746695238,
    -3550918686646 / 2091501179385,
    -1275806237668 / 842570457699,
)
_RK4_GAIN = (
    1432997174477 / 9575080441755,
    5161836677717 / 13612068292357,
    1720146321549 / 2090206949498,
    3134564353537 / 4481467310338,
    2277821191437 / 14882151754819,
)


def _rk4_cn(z: Any, dt: float) -> Rows:
    """Carpenter and Kennedy's low-storage RK4, with Crank–Nicolson from stage to stage: order 2 in L, 4 in N."""
    zero = z * 0
    rows: Rows = []
    row = [zero + 1]
    register: list[float] = []  # each stage's share in the scheme's second register
    for start, end, memory, gain in zip(_RK4_NODES, (*_RK4_NODES[1:], 1.0), _RK4_MEMORY, _RK4_GAIN):
        register = [memory * share for share in register] + [1.0]
        half = z * (end - start) / 2
        carried = [weight * (1 + half) for weight in row] + [zero]
        row = [(weight + gain * dt * share) / (1 - half) for weight, share in zip(carried, [0.0, *register])]
        rows.append(list(row))
    return rows


STEPPERS: Final = {
    "etdrk4": Stepper(order=4, nodes=(0.0, 0.5, 0.5, 1.0), stability=(2.8, 0.35), rows=_etdrk4),
    "rk2-cn": Stepper(order=2, nodes=(0.0, 1.0), stability=(0.6, 0.2), rows=_rk2_cn),
    "rk4-cn": Stepper(order=2, nodes=_RK4_NODES, stability=(3.3, 0.0), rows=_rk4_cn),
    "euler-cn": Stepper(order=1, nodes=(0.0,), stability=(0.15, 0.2), rows=_euler_cn),
}


def stepper_named(name: str) -> Stepper:
    """The entry `name` of `STEPPERS`."""
    if name not in STEPPERS:
        raise InputError(f"unknown stepper {name!r}; choose from {', '.join(STEPPERS)}")
    return STEPPERS[name]

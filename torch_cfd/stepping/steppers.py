"""Time steppers for ∂t u = L u + N(u, t) with diagonal L, each written as a table of weights.

Row i of a table gives the input of stage i, and the last row the new state, as a combination of
(u, N₀, N₁, …), where N_j is the nonlinear term of stage j. Weights depend on z = L·dt, mode by mode.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final, cast

import torch
from torch import Tensor

from torch_cfd.errors import InputError

Rows = list[list[Tensor | None]]
Pattern = tuple[tuple[tuple[int, ...], ...], ...]
"""For each row and column, what to add up: indices into the weights, and `ONE`."""
ONE: Final = -1


@dataclass(eq=False)
class Tableau:
    """A stepper's weights for one equation and step: (weight, batch or 1, field or 1, *modes)."""

    pattern: Pattern
    weights: Tensor
    packed: Tensor | None = field(default=None, repr=False)  # the CPU kernel's copy

    @property
    def stages(self) -> int:
        return len(self.pattern) - 1

    def march(
        self,
        nonlinear: Callable[[Tensor, int, int], Tensor],
        state: Tensor,
        forcing: Tensor | None,
        steps: int,
        every: int,
    ) -> Tensor:
        """What `cpu.march` does, in plain torch. `nonlinear` takes a stage's input, the step and the stage."""
        # Real weights act on pairs of reals, which `torch.compile` can fuse; it cannot fuse complex arithmetic.
        real = not self.weights.is_complex()
        weights, frames = (torch.stack([self.weights] * 2, -1) if real else self.weights).unbind(), []
        sources = [] if forcing is None else forcing.flatten(1, 2).unbind(1)
        for step in range(steps):
            columns = [state]
            for stage, row in enumerate(self.pattern[1:]):
                term = nonlinear(state, step, stage)
                columns.append(term + sources[(step * self.stages + stage) % len(sources)] if sources else term)
                state = _combine(row, weights, [torch.view_as_real(column) for column in columns] if real else columns)
                state = torch.view_as_complex(state) if real else state
            if (step + 1) % every == 0:
                frames.append(state)
        return torch.stack(frames, 1)


def summands(row: Sequence[tuple[int, ...]]) -> list[tuple[int, int]]:
    """The pairs (weight, column) of a row, with the unweighted ones last."""
    return sorted(((index, column) for column, entry in enumerate(row) for index in entry), reverse=True)


def _combine(row: Sequence[tuple[int, ...]], weights: Sequence[Tensor], columns: Sequence[Tensor]) -> Tensor:
    (index, column), *others = summands(row)
    total = columns[column] if index == ONE else weights[index] * columns[column]
    for index, column in others:
        total = total + columns[column] if index == ONE else torch.addcmul(total, weights[index], columns[column])
    return total


@dataclass(frozen=True)
class Stepper:
    """A scheme: its order, its stage times as fractions of the step, and its rows after the first.

    A mode is stable while dt × advection rate ≤ stability[0] + stability[1] × dt × damping rate.
    """

    order: int
    nodes: tuple[float, ...]
    stability: tuple[float, float]
    rows: Callable[[Tensor, float], Rows]

    def tableau(self, linear: Tensor, dt: float, like: Tensor) -> Tableau:
        """Weights computed from a double-precision `linear`, in the precision of the spectrum `like`."""
        rows = self.rows(linear * dt, dt)
        # Storing the change of u, and adding u last, keeps the rounding of a weight near 1 from piling up.
        rows[-1][0] = cast(Tensor, rows[-1][0]) - 1
        distinct = {id(weight): weight for row in rows for weight in row if weight is not None}
        index = {key: position for position, key in enumerate(distinct)}
        *inner, last = (tuple(() if weight is None else (index[id(weight)],) for weight in row) for row in rows)
        pattern = (((ONE,),), *inner, ((*last[0], ONE), *last[1:]))
        dtype = like.dtype if linear.is_complex() else like.dtype.to_real()
        return Tableau(pattern, torch.stack([w.to(like.device, dtype) for w in distinct.values()]))


def _phi_functions(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """φ_k(z) = Σ_j z^j/(j + k)! for k = 1, 2, 3: by the series near 0, where the closed form cancels."""
    small = z.abs() < 0.25
    near = torch.where(small, z, 0.0)
    series3 = z.new_tensor(1 / math.factorial(13))
    for k in range(12, 2, -1):
        series3 = torch.addcmul(z.new_tensor(1 / math.factorial(k)), series3, near)
    series2 = torch.addcmul(z.new_tensor(0.5), series3, near)
    series1 = torch.addcmul(z.new_tensor(1.0), series2, near)
    far = torch.where(small, 1.0, z)
    closed1 = torch.expm1(far) / far
    closed2 = (closed1 - 1) / far
    closed3 = (closed2 - 0.5) / far
    return (
        torch.where(small, series1, closed1),
        torch.where(small, series2, closed2),
        torch.where(small, series3, closed3),
    )


def _etdrk4(z: Tensor, dt: float) -> Rows:
    """Cox and Matthews' exponential Runge–Kutta scheme, exact for the linear part."""
    half = torch.exp(z / 2)
    whole = half.square()
    phi1, phi2, phi3 = _phi_functions(z)
    kick = dt * phi1 / (half + 1)  # (dt/2) φ₁(z/2)
    middle = 2 * dt * (phi2 - 2 * phi3)
    return [
        [half, kick],
        [half, None, kick],
        [whole, (half - 1) * kick, None, 2 * kick],
        [whole, dt * (phi1 - 3 * phi2 + 4 * phi3), middle, middle, dt * (4 * phi3 - phi2)],
    ]


def _rk2_cn(z: Tensor, dt: float) -> Rows:
    """Heun's scheme for the nonlinear part and Crank–Nicolson for the linear one."""
    decay, kick = (1 + z / 2) / (1 - z / 2), dt / (1 - z / 2)
    half_kick = kick / 2
    return [[decay, kick], [decay, half_kick, half_kick]]


def _euler_cn(z: Tensor, dt: float) -> Rows:
    """The FNO paper's scheme: explicit Euler for the nonlinear part and Crank–Nicolson for the linear one."""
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


def _rk4_cn(z: Tensor, dt: float) -> Rows:
    """Carpenter and Kennedy's low-storage RK4, with Crank–Nicolson from stage to stage: order 2 in L, 4 in N."""
    rows: Rows = []
    row = [torch.ones_like(z)]
    register: list[float] = []
    for start, end, memory, gain in zip(_RK4_NODES, (*_RK4_NODES[1:], 1.0), _RK4_MEMORY, _RK4_GAIN):
        register = [memory * share for share in register] + [1.0]
        half = z * (end - start) / 2
        carried = [weight * (1 + half) for weight in row] + [torch.zeros_like(z)]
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
    if name not in STEPPERS:
        raise InputError(f"unknown stepper {name!r}; choose from {', '.join(STEPPERS)}")
    return STEPPERS[name]

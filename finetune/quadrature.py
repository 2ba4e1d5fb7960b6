"""A cheap Φ, for frames that resolve time: L exactly, and N as the polynomial through its values at nearby frames.

Φ(ω_{i−1}) = e^z ω_{i−1} + Δt ∫₀¹ e^{z(1−s)} N(s) ds with z = L Δt, which takes one evaluation of N for each frame.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from finetune.bridge import intervals_between
from finetune.smaller import frames_per_piece
from torch_cfd.equations.linear import applied
from torch_cfd.parameters import rows
from torch_cfd.stepping.integrator import Integrator

NODES = 8
"""The frames that each polynomial passes through, or all if there are fewer."""
GAUSS_POINTS = 20
GAUSS_RADIUS = 12.0
"""Up to this |z|, so many Gauss points give the integrals to rounding. Beyond it their recurrence is stable."""

Stencil = tuple[float, tuple[float, ...]]
"""An interval's length, and the nodes in that unit from its start."""


class _Piece(NamedTuple):
    """So many successive `intervals`. They share one stencil, or else their nodes and have a stencil each."""

    stencils: tuple[Stencil, ...]
    first_interval: int
    first_node: int
    intervals: int


_weights: WeakKeyDictionary[Integrator, dict[tuple, Tensor]] = WeakKeyDictionary()
"""Those of each integrator's latest call."""


def propagate(integrator: Integrator, states: Tensor, times: np.ndarray, sample: int) -> Iterator[Tensor]:
    """Φ(ω_{i−1}) for every interval, in successive pieces (time, field, *modes).

    Args:
        integrator: The equation.
        states: (time, field, *modes).
        times: (time,).
        sample: Which of the integrator's samples the trajectory is.
    """
    longest = frames_per_piece(states)
    linear = rows(integrator.linear, [sample])
    terms = _nonlinear(integrator, states, times, sample)
    if integrator.coupled:  # only the diagonal is integrated exactly, and the rest joins N
        diagonal = linear[:, :: states.shape[1] + 1]
        terms = terms + applied(linear.to(states), True, states, states.ndim - 2) - diagonal.to(states) * states
        linear = diagonal
    is_real = not linear.is_complex()
    if is_real:  # such weights act on pairs of reals, which is several times faster
        states = torch.view_as_real(states)
        terms = torch.view_as_real(terms)
    earlier = _weights.get(integrator, {})
    used = {}
    for piece in _pieces(tuple(intervals_between(times)), longest):
        key = (sample if len(integrator.linear) > 1 else 0, piece.stencils)
        if key in earlier:
            used[key] = earlier[key]
        elif key not in used:
            used[key] = _like(torch.stack([_stencil_weights(linear[0], own) for own in piece.stencils]), states)
        ends = _ends(piece, used[key], states, terms)
        yield torch.view_as_complex(ends) if is_real else ends
    if not linear.requires_grad:
        _weights[integrator] = used


def _ends(piece: _Piece, weights: Tensor, states: Tensor, terms: Tensor) -> Tensor:
    """Φ over a `piece`, from the `_stencil_weights` of each of its stencils, and from all `states` and their N."""
    stencils, first_interval, first_node, count = piece
    of_terms = weights[:, 1:]
    ends = weights[:, 0] * states[first_interval : first_interval + count]
    if len(stencils) == count:
        return ends.add_((of_terms * terms[first_node : first_node + of_terms.shape[1]]).sum(1))
    for node, weight in enumerate(of_terms.unbind(1), first_node):
        ends.addcmul_(weight, terms[node : node + count])
    return ends


def _nonlinear(integrator: Integrator, states: Tensor, times: np.ndarray, sample: int) -> Tensor:
    if integrator.autonomous:
        return integrator.nonlinear(states, float(times[0]), [sample] * len(states))
    return torch.cat(
        [integrator.nonlinear(state, time, [sample]) for state, time in zip(states.split(1), times.tolist())]
    )


@lru_cache(4)
def _pieces(intervals: tuple[float, ...], longest: int) -> list[_Piece]:
    """All `intervals`, in pieces of at most `longest`."""
    frames = len(intervals) + 1
    nodes = min(NODES, frames)
    pieces: list[_Piece] = []
    for index, interval in enumerate(intervals):
        first = min(max(index + 1 - nodes // 2, 0), frames - nodes)
        before = [-sum(intervals[node:index]) / interval for node in range(first, index)]
        after = [sum(intervals[index:node]) / interval for node in range(index, first + nodes)]
        stencil = (interval, (*before, *after))
        last = pieces[-1] if pieces else None
        if last and last.stencils == (stencil,) and last.intervals < longest:
            pieces[-1] = last._replace(intervals=last.intervals + 1)
        elif last and last.first_node == first and len(last.stencils) == last.intervals < longest // nodes:
            pieces[-1] = last._replace(stencils=(*last.stencils, stencil), intervals=last.intervals + 1)
        else:
            pieces.append(_Piece((stencil,), index, first, 1))
    return pieces


def _stencil_weights(linear: Tensor, stencil: Stencil) -> Tensor:
    """e^z, and then the weight of N at each node, (1 + node, field or 1, *modes)."""
    interval, nodes = stencil
    z = linear * interval
    coefficients = torch.from_numpy(np.linalg.inv(np.vander(nodes, increasing=True)).T.copy()).to(z)
    return torch.cat([z.exp()[None], interval * torch.tensordot(coefficients, _moments(z, len(nodes)), 1)])


def _moments(z: Tensor, count: int) -> Tensor:
    """∫₀¹ e^{z(1−s)} s^k ds for each k below `count`, (k, *z.shape)."""
    is_near = z.abs() <= GAUSS_RADIUS
    places, shares = (torch.from_numpy(values).to(z) for values in _gauss_rule(count))
    near = torch.exp(torch.where(is_near, z, 0.0)[..., None] * (1 - places)) @ shares
    far = torch.where(is_near, 1.0, z)
    by_parts = [torch.expm1(far) / far]
    for power in range(1, count):
        by_parts.append((power * by_parts[-1] - 1) / far)
    return torch.where(is_near, near.movedim(-1, 0), torch.stack(by_parts))


@lru_cache(NODES)
def _gauss_rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The points (point,) in [0, 1], and their weights times each power of them, (point, count)."""
    points, weights = np.polynomial.legendre.leggauss(GAUSS_POINTS)
    places = (points + 1) / 2
    return places, weights[:, None] / 2 * np.vander(places, count, increasing=True)


def _like(weights: Tensor, states: Tensor) -> Tensor:
    """Real `weights` come twice, for `states` that are pairs of reals."""
    weights = weights.to(states)
    return weights if states.is_complex() else torch.stack([weights] * 2, -1)

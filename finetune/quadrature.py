"""A cheap Φ, for frames that resolve time: L exactly, and N as the polynomial through its values at nearby frames.

Φ(ω_{i−1}) = e^z ω_{i−1} + Δt ∫₀¹ e^{z(1−s)} N(s) ds with z = L Δt, which takes one evaluation of N for each frame.
"""

from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from finetune.bridge import intervals_between
from torch_cfd.equations.linear import applied
from torch_cfd.parameters import rows
from torch_cfd.stepping.integrator import Integrator

NODES = 8
"""The frames that each polynomial passes through, or all if there are fewer."""
GAUSS_POINTS = 20
GAUSS_RADIUS = 12.0
"""Up to this |z|, so many Gauss points give the integrals to rounding. Beyond it their recurrence is stable."""
PIECE_MODES = 2**16
"""Frames are combined in pieces of this size, which stay in the cache."""

Stencil = tuple[float, tuple[float, ...]]
"""An interval's length, and the nodes in that unit from its start."""

_weights: WeakKeyDictionary[Integrator, dict[tuple[int, Stencil], Tensor]] = WeakKeyDictionary()
"""Those of each integrator's latest call."""


def propagate(integrator: Integrator, states: Tensor, times: np.ndarray, sample: int) -> Tensor:
    """Φ(ω_{i−1}) for every interval, (time − 1, field, *modes).

    Args:
        integrator: The equation.
        states: (time, field, *modes).
        times: (time,).
        sample: Which of the integrator's samples the trajectory is.
    """
    linear = rows(integrator.linear, [sample])
    terms = _nonlinear(integrator, states, times, sample)
    if integrator.coupled:  # only the diagonal is integrated exactly, and the rest joins N
        diagonal = linear[:, :: states.shape[1] + 1]
        terms = terms + applied(linear.to(states), True, states, states.ndim - 2) - diagonal.to(states) * states
        linear = diagonal
    earlier = _weights.get(integrator, {})
    used = {}
    ends = []
    for stencil, first_interval, first_node, count in _pieces(times, max(1, PIECE_MODES // states[0].numel())):
        key = (sample if len(integrator.linear) > 1 else 0, stencil)
        if key not in used:
            used[key] = earlier[key] if key in earlier else _for_states(_stencil_weights(linear[0], stencil), states)
        decay, *weights = used[key].unbind()
        numbers = torch.view_as_real if not decay.is_complex() else torch.as_tensor
        end = decay * numbers(states[first_interval : first_interval + count])
        for node, weight in enumerate(weights, first_node):
            end.addcmul_(weight, numbers(terms[node : node + count]))
        ends.append(end if end.is_complex() else torch.view_as_complex(end))
    if not linear.requires_grad:
        _weights[integrator] = used
    return torch.cat(ends)


def _nonlinear(integrator: Integrator, states: Tensor, times: np.ndarray, sample: int) -> Tensor:
    if integrator.autonomous:
        return integrator.nonlinear(states, float(times[0]), [sample] * len(states))
    return torch.cat(
        [integrator.nonlinear(state, time, [sample]) for state, time in zip(states.split(1), times.tolist())]
    )


def _pieces(times: np.ndarray, longest: int) -> list[tuple[Stencil, int, int, int]]:
    """Runs of at most `longest` intervals with one stencil: it, their first interval and node, and their number."""
    intervals = intervals_between(times)
    nodes = min(NODES, len(times))
    pieces: list[tuple[Stencil, int, int, int]] = []
    for index, interval in enumerate(intervals):
        first = min(max(index + 1 - nodes // 2, 0), len(times) - nodes)
        before = [-sum(intervals[node:index]) / interval for node in range(first, index)]
        after = [sum(intervals[index:node]) / interval for node in range(index, first + nodes)]
        stencil = (interval, (*before, *after))
        if pieces and pieces[-1][0] == stencil and pieces[-1][3] < longest:
            pieces[-1] = (*pieces[-1][:3], pieces[-1][3] + 1)
        else:
            pieces.append((stencil, index, first, 1))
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


def _for_states(weights: Tensor, like: Tensor) -> Tensor:
    """Real weights act on pairs of reals, which is several times faster."""
    return weights.to(like) if weights.is_complex() else torch.stack([weights.to(like.real)] * 2, -1)

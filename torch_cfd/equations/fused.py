"""Penalties as part of the polynomial term, so that they run in the compiled kernel.

Their rate becomes one more field, which never changes. The penalty is then a product of two fields, and the
gradient for a shape is that for an initial state.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_cfd.equations.base import Equation
from torch_cfd.equations.linear import Coupled, LinearTerm
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.equations.variables import Variable
from torch_cfd.forcings.base import Forced, Forcing, Resampled
from torch_cfd.forcings.obstacles.penalties import Penalty, source_of, total_rate
from torch_cfd.kinematics import velocity_factors


class Fused(Equation):
    """An equation whose penalties are polynomial, with their rate as its last field. Make one with `of`.

    Args:
        origin: The equation with the penalties among its forcings.
        rate: Their total rate (*modes), in the precision and on the device of the states.
    """

    def __init__(self, origin: Equation, rate: Tensor) -> None:
        self.grid = origin.grid
        self.origin = origin
        self.rate = rate
        steady = [_Pull(part) if isinstance(part, Penalty) else part for part in origin.forcings]
        self.forcing = [Resampled(part, origin) for part in steady]

    @classmethod
    def of(cls, equation: Equation, like: Tensor) -> "Fused | None":
        """`equation` for states `like` this one. None if it has no penalty, or terms that a penalty cannot join."""
        rate = total_rate(equation.forcings, equation.grid)
        if rate is None or equation.has_nonlinear or equation.stepped_closures:
            return None
        others = [part for part in equation.forcings if not isinstance(part, Penalty)]
        if any(part.depends_on_state for part in others) or not equation.polynomial_term().padded:
            return None
        return cls(equation, rate.to(like))

    @property
    def unknowns(self) -> tuple[Variable, ...]:
        return (*self.origin.unknowns, Variable("penalty_rate"))

    def extended(self, state: Tensor, is_direction: bool = False) -> Tensor:
        """A `state` (..., field, *modes) of the origin with the last field, which is zero if it `is_direction`."""
        axis = -self.grid.ndim - 1
        last = torch.zeros_like(self.rate) if is_direction else self.rate
        return torch.cat([state, last.to(state).expand(*state.shape[:axis], 1, *last.shape)], axis)

    def linear_term(self) -> LinearTerm:
        symbols, coupled = self.origin.linear_term()
        entries: list[Tensor | complex] = list(symbols.split(1, -self.grid.ndim - 1))
        fields = self.origin.fields
        if not coupled:
            return LinearTerm.of(self.grid, [*entries * (fields // len(entries)), 0.0])
        rows = [[*entries[start : start + fields], 0.0] for start in range(0, len(entries), fields)]
        return LinearTerm.of(self.grid, Coupled([*rows, [0.0] * (fields + 1)]))

    def polynomial(self) -> PolynomialTerm:
        origin = self.origin
        grid = self.grid
        # A unit force along each axis shows what the curl or the projection does to each mode.
        units = torch.eye(grid.ndim, dtype=torch.complex128).view(grid.ndim, grid.ndim, *[1] * grid.ndim)
        responses = source_of(origin, units.expand(-1, -1, *grid.spectral_shape))
        penalty = PolynomialTerm.of(
            grid,
            factors=[{origin.fields: 1.0}, *velocity_factors(origin)],
            products=lambda rate, *velocity: [-rate * component for component in velocity],
            tendencies=[*(dict(enumerate(response)) for response in responses.unbind(1)), {}],
            alike=[range(group.start, group.stop) for group in origin.field_groups],
        )
        return _without_twins(penalty + origin.polynomial_term())


@dataclass(eq=False)
class _Pull(Forcing):
    """The steady part of a penalty."""

    penalty: Penalty

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        return source_of(equation, self.penalty.pull(equation))


def _without_twins(term: PolynomialTerm) -> PolynomialTerm:
    """The same term, with each factor transformed only once."""
    wiring = term.wiring
    factors = range(wiring.factors)
    firsts = [next((other for other in range(factor) if _is_same(term, factor, other)), factor) for factor in factors]
    kept = sorted(set(firsts))

    def moved(indices: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(kept.index(firsts[index]) for index in indices)

    monomials = [replace(old, factors=moved(old.factors), magnitude=moved(old.magnitude)) for old in wiring.monomials]
    shared = replace(
        wiring,
        gather=tuple(link._replace(target=kept.index(link.target)) for link in wiring.gather if link.target in kept),
        monomials=tuple(monomials),
        factor_kinds=tuple(kept.index(firsts[wiring.factor_kinds[factor]]) for factor in kept),
    )
    return replace(term, wiring=shared)


def _is_same(term: PolynomialTerm, first: int, second: int) -> bool:
    """Whether two factors are the same constant combination of the fields."""
    links, others = ([link for link in term.wiring.gather if link.target == factor] for factor in (first, second))
    if term.tracked or [(link.source, link.unit) for link in links] != [(link.source, link.unit) for link in others]:
        return False
    return all(torch.equal(term.symbols[link.symbol], term.symbols[other.symbol]) for link, other in zip(links, others))

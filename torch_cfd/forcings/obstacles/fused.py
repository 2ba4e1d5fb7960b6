"""Penalties as part of the polynomial term, so that they run in the compiled kernel.

Their rate becomes one more field, which never changes. The penalty is then a product of two fields, and the
gradient for a shape is that for an initial state.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_cfd.equations.base import Equation
from torch_cfd.equations.linear import Coupled, Linear
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.equations.variables import Variable
from torch_cfd.equations.wiring import Link, Monomial, Wiring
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
        """`equation` for states `like` this one. None if it has no penalty, or other terms that need plain torch."""
        forcings = equation.forcings
        if equation.has_nonlinear or any(part.depends_on_state and not isinstance(part, Penalty) for part in forcings):
            return None
        rate = total_rate(forcings, equation.grid)
        return None if rate is None else cls(equation, rate.to(like))

    @property
    def unknowns(self) -> tuple[Variable, ...]:
        return (*self.origin.unknowns, Variable("penalty_rate"))

    def extended(self, state: Tensor, is_direction: bool = False) -> Tensor:
        """A `state` (..., field, *modes) of the origin with the last field, which is zero if it `is_direction`."""
        axis = -self.grid.ndim - 1
        last = torch.zeros_like(self.rate) if is_direction else self.rate
        return torch.cat([state, last.to(state).expand(*state.shape[:axis], 1, *last.shape)], axis)

    def linear(self) -> Linear:
        symbols, coupled = self.origin.linear_term()
        entries: list[Tensor | complex] = list(symbols.split(1, -self.grid.ndim - 1))
        fields = self.origin.fields
        if not coupled:
            return [*entries * (fields // len(entries)), 0.0]
        rows = [[*entries[start : start + fields], 0.0] for start in range(0, len(entries), fields)]
        return Coupled([*rows, [0.0] * (fields + 1)])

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
        return _added(origin.polynomial_term(), penalty)


@dataclass(eq=False)
class _Pull(Forcing):
    """The steady part of a penalty."""

    penalty: Penalty

    def spectrum(self, equation: Forced, time: float, state: Tensor) -> Tensor:
        return source_of(equation, self.penalty.pull(equation))


def _added(first: PolynomialTerm, second: PolynomialTerm) -> PolynomialTerm:
    """The sum of two terms, on the fields of the second. A factor that both have is transformed once."""
    old = first.wiring
    new = second.wiring
    symbols = len(first.symbols)
    gather = list(old.gather)
    kinds = list(old.factor_kinds)
    places = []
    for factor, kind in enumerate(new.factor_kinds):
        twin = next((other for other in range(old.factors) if _is_same(first, other, second, factor)), None)
        places.append(len(kinds) if twin is None else twin)
        if twin is None:
            gather += [link._replace(target=len(kinds), symbol=link.symbol + symbols) for link in _links(new, factor)]
            kinds.append(kind + old.factors)
    monomials = [
        Monomial(product + old.products, coefficient, tuple(places[factor] for factor in factors))
        for product, coefficient, factors in new.monomials
    ]
    scatter = [link._replace(source=link.source + old.products, symbol=link.symbol + symbols) for link in new.scatter]
    wiring = replace(
        new,
        gather=tuple(gather),
        monomials=(*old.monomials, *monomials),
        scatter=(*old.scatter, *scatter),
        factor_kinds=tuple(kinds),
        cotangent_kinds=(*old.cotangent_kinds, *(kind + old.products for kind in new.cotangent_kinds)),
    )
    return PolynomialTerm(first.grid, wiring, first.symbols + second.symbols)


def _links(wiring: Wiring, factor: int) -> list[Link]:
    return [link for link in wiring.gather if link.target == factor]


def _is_same(term: PolynomialTerm, factor: int, other_term: PolynomialTerm, other_factor: int) -> bool:
    """Whether two terms' factors are the same constant combination of the fields."""
    links = _links(term.wiring, factor)
    others = _links(other_term.wiring, other_factor)
    if term.tracked or [(link.source, link.unit) for link in links] != [(link.source, link.unit) for link in others]:
        return False
    pairs = zip(links, others)
    return all(torch.equal(term.symbols[link.symbol], other_term.symbols[other.symbol]) for link, other in pairs)

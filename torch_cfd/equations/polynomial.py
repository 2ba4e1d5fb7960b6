"""Read a Python function as the polynomials that it computes, by calling it on symbols."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NoReturn

from torch import Tensor

from torch_cfd.errors import InputError

Coefficients = dict[tuple[int, ...], float | Tensor]
"""Each monomial's coefficient, by the sorted indices of its factors."""


class Polynomial:
    """A polynomial in numbered factors. Any operation that would leave the polynomials raises `TypeError`."""

    def __init__(self, coefficients: Coefficients) -> None:
        self.coefficients = coefficients

    def __add__(self, other: Any) -> Polynomial:
        return _collected([*self.coefficients.items(), *_as_polynomial(other).coefficients.items()])

    def __mul__(self, other: Any) -> Polynomial:
        terms = [
            (tuple(sorted(left + right)), a * b)
            for left, a in self.coefficients.items()
            for right, b in _as_polynomial(other).coefficients.items()
        ]
        return _collected(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Polynomial:
        return self * -1

    def __pos__(self) -> Polynomial:
        return self

    def __sub__(self, other: Any) -> Polynomial:
        return self + -_as_polynomial(other)

    def __rsub__(self, other: Any) -> Polynomial:
        return -self + other

    def __truediv__(self, other: Any) -> Polynomial:
        return self * (1 / other)

    def __pow__(self, exponent: Any) -> Polynomial:
        if isinstance(exponent, Tensor) or exponent < 0 or exponent != int(exponent):
            raise TypeError(f"a power of {exponent}")
        result = _as_polynomial(1)
        for _ in range(int(exponent)):
            result = result * self
        return result

    def __bool__(self) -> NoReturn:
        raise TypeError("a test of a factor's value")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("a comparison of a factor")


def traced(products: Callable[..., Sequence[Any]], factors: int) -> list[Coefficients]:
    """The coefficients of each polynomial that `products` returns for `factors` arguments."""
    symbols = [Polynomial({(index,): 1.0}) for index in range(factors)]
    try:
        return [_as_polynomial(product).coefficients for product in products(*symbols)]
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"`products` must take the {factors} factors and return a list of polynomials of them, quadratic or of "
            f"any degree, made with + − * and whole powers ({error}). Put other terms in the equation's `nonlinear`."
        ) from error


def _as_polynomial(value: Any) -> Polynomial:
    if isinstance(value, Polynomial):
        return value
    if isinstance(value, Tensor) and not value.is_complex():
        return Polynomial({(): value.double().cpu()})
    if isinstance(value, Real):
        return _collected([((), float(value))])
    raise TypeError(f"a coefficient must be a real number or tensor; got {type(value).__name__}")


def _collected(terms: list[tuple[tuple[int, ...], float | Tensor]]) -> Polynomial:
    totals: Coefficients = {}
    for factors, coefficient in terms:
        totals[factors] = totals.get(factors, 0.0) + coefficient
    return Polynomial({factors: total for factors, total in totals.items() if isinstance(total, Tensor) or total})

"""Whether a run's numbers fit the range of float32, whose products vanish below 1e-38."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.stability import group_norms

SAFE_DECADES = 26
"""Sizes from 1e-26 to 1e26 leave room for seven digits below and for a transform's sums above."""
SOURCE_PROBES = 5
"""The times at which a varying source is read for its size."""


def fits_single_precision(integrator: Integrator, state: Tensor, start: float, end: float) -> bool:
    """Whether the fields, their products and their rates of change are of sizes that float32 holds.

    Args:
        integrator: Has the equation's terms.
        state: (sample, field, *modes) at the start.
        start: The first time of the run.
        end: The last.
    """
    duration = end - start
    groups = integrator.equation.field_groups
    sizes = group_norms(state, groups)
    if not sizes.all():  # a field at rest gets its size from its source
        sizes = np.where(sizes > 0, sizes, duration * _source_sizes(integrator, start, end))
    for extreme in (np.min, np.max):
        fields: dict[int, float] = {}
        for group, column in zip(groups, sizes.T):
            if column.any():
                fields |= dict.fromkeys(range(group.start, group.stop), math.log10(extreme(column[column != 0])))
        if not _fits(integrator.term, fields, duration):
            return False
    return True


def fits_at_sizes(integrator: Integrator, sizes: Sequence[float], durations: Sequence[float]) -> bool:
    """Whether `fits_single_precision` holds for the `integrator` at all `sizes` and `durations` between these."""
    indices = range(integrator.equation.fields)
    pairs = itertools.product(sizes, durations)
    return all(_fits(integrator.term, dict.fromkeys(indices, math.log10(size)), time) for size, time in pairs)


def _fits(term: PolynomialTerm, fields: dict[int, float], duration: float) -> bool:
    """`fields` has the decimal exponents of those that are not zero."""
    decades = [2 * size for size in fields.values()]
    decades += [size - math.log10(duration) for size in fields.values()]
    return all(abs(size) <= SAFE_DECADES for size in decades + _term_decades(term, fields))


@torch.no_grad()
def _source_sizes(integrator: Integrator, start: float, end: float) -> np.ndarray:
    """The forcing's largest norm in each group of fields, as (sample or 1, group)."""
    sources = integrator.sources
    spectra = [] if sources.steady is None else [sources.steady]
    if sources.timed:
        spectra += sources.at(np.linspace(start, end, SOURCE_PROBES), sources.timed).unbind(1)
    largest = np.zeros((1, 1))
    for spectrum in spectra:
        largest = np.maximum(largest, group_norms(spectrum, integrator.equation.field_groups))
    return largest


def _term_decades(term: PolynomialTerm, fields: dict[int, float]) -> list[float]:
    """The decimal exponents of the symbols, factors and monomials, from those of the `fields` that are not zero."""
    symbols = {index: math.log10(size) for index, size in enumerate(term.symbol_sizes) if size}
    factors: dict[int, float] = {}
    for link in term.wiring.gather:
        if link.source in fields and link.symbol in symbols:
            size = fields[link.source] + symbols[link.symbol]
            factors[link.target] = max(size, factors.get(link.target, size))
    monomials = [
        math.log10(abs(monomial.coefficient)) + sum(factors[index] for index in monomial.factors)
        for monomial in term.wiring.monomials
        if all(index in factors for index in monomial.factors)
    ]
    return [*symbols.values(), *factors.values(), *monomials]

"""The periodic box, as a file's coordinates and values show it."""

import math
from typing import NamedTuple

import numpy as np

UNEVEN = 0.02
"""Points are not evenly spaced if one lies further than this share of a cell from its place. Printed ones pass."""
SAME_POINT = 1e-4
"""Two slices are one point if they differ by less than this share of the change from one point to the next."""
FLAT = 1e-7
"""Changes below this share of a field's size are lost in single precision."""
MOST_DIGITS = 3
"""A side with more significant digits than this is not round."""


class Side(NamedTuple):
    """One axis of the box.

    Attributes:
        length: Its period if the coordinates are right.
        labelled_length: The distance between its end labels, where that is rounder than `length` though the last
            point is not the first again. People often label periodic points so, from 0 to L inclusive.
        repeats: Whether the last point is the first again.
        offset: Where the first point lies, in cells from the origin.
    """

    length: float | None
    labelled_length: float | None
    repeats: bool
    offset: float


def is_even(points: np.ndarray) -> bool:
    """Whether coordinates (n,) are evenly spaced."""
    even, cell = np.linspace(float(points[0]), float(points[-1]), len(points), retstep=True)
    return bool(cell and np.abs(points - even).max() <= UNEVEN * abs(cell))


def side_of(points: np.ndarray | None, values: np.ndarray) -> Side:
    """Read one axis.

    Args:
        points: Its rising, even coordinates (n,), if the file has any.
        values: Some frames (n, ...), with this axis first.
    """
    repeats = _repeats(values)
    if points is None:
        return Side(None, None, bool(repeats), 0.0)
    span = float(points[-1]) - float(points[0])
    cell = span / (len(points) - 1)
    span_digits, round_span = simplicity(span)
    period_digits, period = simplicity(span + cell)
    ends_are_round = span_digits < period_digits
    if repeats or (repeats is None and ends_are_round):
        return Side(round_span, None, True, points[0] / cell)
    return Side(period, round_span if ends_are_round else None, False, points[0] / cell)


def simplicity(length: float) -> tuple[int, float]:
    """The fewest digits that give a length as a multiple of π or of 1, and that length without its rounding.

    Args:
        length: A side, as computed from coordinates that may be in single precision.

    Returns:
        `MOST_DIGITS + 1` and the length itself if it is not round.
    """
    for digits in range(1, MOST_DIGITS + 1):
        for unit in (math.pi, 1.0):
            simple = float(f"{length / unit:.{digits}g}") * unit
            if math.isclose(length, simple, rel_tol=1e-6):
                return digits, simple
    return MOST_DIGITS + 1, length


def _repeats(values: np.ndarray) -> bool | None:
    """Whether the last slice is the first again, or None if the field is too flat there to tell."""
    if len(values) < 4:
        return False
    step = _largest(values[1] - values[0])
    if max(step, _largest(values[-1] - values[0])) <= FLAT * _largest(values):
        return None
    if _largest(values[-1] - values[0]) > max(SAME_POINT * step, FLAT * _largest(values)):
        return False
    if _largest(values[-2] - values[1]) > SAME_POINT * step:
        return True
    # A mirror-symmetric field on cell centres also ends as it starts. The wrong reading has a kink.
    return _roughness(values[:-1]) < _roughness(values)


def _largest(values: np.ndarray) -> float:
    return float(np.nan_to_num(np.abs(values)).max())


def _roughness(values: np.ndarray) -> float:
    amplitudes = np.abs(np.fft.rfft(np.nan_to_num(values), axis=0))
    return float(amplitudes[-2:].sum())

"""Cross an interval in pieces of equal steps, whose size follows the error that step doubling measures."""

import math
import warnings
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from torch_cfd.errors import InputError, ResolutionWarning
from torch_cfd.stepping.resolution import TailWatch, resolution_warning
from torch_cfd.stepping.schedule import steps_within

AIM = 0.8
REJECT_ABOVE = 3.0
"""The errors, as multiples of the tolerance, that steps are sized for, and at which a piece is repeated."""
MOST_CHANGE = 4.0
"""The error's power law is trusted for changes of the step up to this factor."""


class Piece(NamedTuple):
    """An even number of `steps` of `dt`, from `time` on."""

    time: float
    dt: float
    steps: int


class Pacer:
    """Keeps the step from one interval to the next. Steps are halvings of the interval, so that tables are reused.

    Args:
        dt: The first step to try.
        order: That of the scheme.
        most_steps: In one piece.
    """

    def __init__(self, dt: float, order: int, most_steps: int) -> None:
        self.dt = dt
        self.order = order
        self.most_steps = most_steps
        self._is_accepted = False

    def pieces(self, start: float, end: float) -> Iterator[Piece]:
        """The pieces from `start` to `end`. Each comes again, with other steps, until `accepts` has passed it."""
        done = Fraction(0)
        while done < 1:
            count = max(2, 2 ** (steps_within(end - start, self.dt) - 1).bit_length())
            parts = max(done.denominator, count // 2 ** (self.most_steps.bit_length() - 1))
            steps = max(2, count // parts)
            self._is_accepted = False
            yield Piece(start + float(done) * (end - start), (end - start) / (parts * steps), steps)
            if self._is_accepted:
                done += Fraction(1, parts)

    def accepts(self, piece: Piece, difference: float) -> bool:
        """Judge a `piece` by its `difference` from steps twice as long, over what is allowed, and size the next."""
        error = difference / (2**self.order - 1) if math.isfinite(difference) else math.inf
        factor = (AIM / error) ** (1 / self.order) if error else MOST_CHANGE
        proposed = piece.dt * min(MOST_CHANGE, max(1 / MOST_CHANGE, factor))
        self.dt = max(self.dt, proposed) if factor >= MOST_CHANGE else proposed
        self._is_accepted = error <= REJECT_ABOVE
        return self._is_accepted


def require_tolerance(tolerance: float) -> None:
    """Refuse a `tolerance` that is no small relative error."""
    if not 0 < tolerance < 1:
        raise InputError(f"tolerance must lie between 0 and 1; got {tolerance}")


def warn_of_tail(watch: TailWatch) -> None:
    """Warn the user of a public function, as `solve` does, if `watch` has seen an unresolved flow."""
    message = resolution_warning(watch.largest())
    if message:
        warnings.warn(message, ResolutionWarning, stacklevel=3)

"""Keep a stepper's tables, since computing one costs as much as several steps."""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from cachetools import LRUCache
from torch import Tensor

from torch_cfd.derivatives import is_tracked
from torch_cfd.parameters import Samples, rows
from torch_cfd.stepping.steppers import Stepper
from torch_cfd.stepping.tableau import Tableau

RUN_BYTES = 256 * 1024**2
"""The tables that one run keeps."""
MOST_TABLES = 1024
"""However small they are. A loop of runs with ever new steps would otherwise fill `RUN_BYTES`."""
BETWEEN_RUNS_BYTES = 64 * 1024**2
"""The most that stays with an equation for its next run."""


class _Kept(NamedTuple):
    linear: Tensor
    setting: tuple
    tableau: Tableau


_first_tables: WeakKeyDictionary[object, _Kept] = WeakKeyDictionary()


class Tables:
    """The most recently used tables of one run, by step.

    A loop of short runs, as in training, asks for the same first table again and again. So that one stays with its
    `owner`, and serves again while L has the same values.

    Args:
        owner: The equation.
        stepper: The scheme.
        linear: L, as (sample or 1, entry, *modes).
        coupled: Whether its entries are a matrix.
        like: A spectrum with the precision and device of the weights.
    """

    def __init__(self, owner: object, stepper: Stepper, linear: Tensor, coupled: bool, like: Tensor) -> None:
        self._owner = owner
        self._stepper = stepper
        self._linear = linear
        self._coupled = coupled
        self._like = like
        self._recent: LRUCache[tuple[float, Samples, bool], Tableau] = LRUCache(math.inf, _bytes)
        self._lock = threading.Lock()

    def get(self, dt: float, samples: Samples, slimmed: Callable[[Tableau], Tableau] | None = None) -> Tableau:
        """The table for the step `dt` and these `samples`. If it is to be `slimmed`, only that form is kept."""
        samples = tuple(samples) if samples is not None and len(self._linear) > 1 else None
        key = (dt, samples, slimmed is not None)
        with self._lock:
            tableau = self._recent.get(key)
            if tableau is None:
                is_first = not self._recent
                self._make_room()
                tableau = self._first(dt, samples) if is_first else self._computed(dt, samples)
                if slimmed is not None:
                    tableau = slimmed(tableau)
                self._recent[key] = tableau
        return tableau

    def release(self) -> None:
        """Drop the least recently used tables, until the rest may wait for another run."""
        with self._lock:
            while self._recent.currsize > BETWEEN_RUNS_BYTES:
                self._recent.popitem()

    def _make_room(self) -> None:
        """For one more table. Step doubling alternates between two, which are both kept unless each is huge."""
        if not self._recent:
            return
        size = self._recent.currsize / len(self._recent)
        room = 1 if size > RUN_BYTES else min(MOST_TABLES, max(2, RUN_BYTES // size))
        if len(self._recent) >= room:
            self._recent.popitem()

    def _first(self, dt: float, samples: Samples) -> Tableau:
        if is_tracked(self._linear) or type(self._owner).__hash__ is not object.__hash__:
            return self._computed(dt, samples)
        like = self._like
        setting = (
            self._stepper,
            dt,
            samples,
            self._coupled,
            like.dtype,
            like.device,
            torch.is_inference_mode_enabled(),
        )
        kept = _first_tables.get(self._owner)
        if kept is not None and kept.setting == setting and torch.equal(kept.linear, self._linear):
            return kept.tableau
        tableau = self._computed(dt, samples)
        if _bytes(tableau) <= BETWEEN_RUNS_BYTES and not is_tracked(tableau.weights):
            _first_tables[self._owner] = _Kept(self._linear.clone(), setting, tableau)
        return tableau

    def _computed(self, dt: float, samples: Samples) -> Tableau:
        # A table first needed by a trial step under no_grad must still carry the parameters' gradients.
        with torch.set_grad_enabled(self._linear.requires_grad):
            return self._stepper.tableau(rows(self._linear, samples), dt, self._like, self._coupled)


def _bytes(tableau: Tableau) -> int:
    """With the kernel's packed copy."""
    return 2 * tableau.weights.nbytes

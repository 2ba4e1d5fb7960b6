"""Divide a dataset into training, validation and held-out frames, with no frame on two sides."""

from typing import NamedTuple

import numpy as np

from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset

PART_DIVISOR = 10
"""Validation and the held-out part are each a tenth by default."""
MOST_HELD_OUT = 16
GAP_DIVISOR = 20
"""A twentieth of a run is left out between its parts in time, since neighbouring frames are nearly equal."""
WINDOWS_IN_A_RUN = 4
"""A default window takes at most a quarter of a run that is split in time, so that most of it is left to train on."""


class Span(NamedTuple):
    """The frames `start` ≤ i < `stop` of the sample `row`."""

    row: int
    start: int
    stop: int


class Split(NamedTuple):
    """The three parts of a dataset, and whether they divide one run `in_time` and not by trajectory."""

    training: list[Span]
    validation: list[Span]
    held_out: list[Span]
    in_time: bool = False


class Samples:
    """A dataset's distinct samples, and which of them are pieces of one run.

    Args:
        data: The dataset.

    Attributes:
        rows: The distinct samples in the file's order, but with the pieces of a run together and in order of time.
        run: For each row, the number of its run.
        offset: For each row, the position of its first frame in that run.
    """

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self.frames = len(data.times)
        self.run, self.offset = data.content.placement
        rows = first_of_each(data.trajectories)
        rows = rows[first_of_each(np.stack([self.run[rows], self.offset[rows]], 1))]
        self.rows: list[int] = rows[np.lexsort((self.offset[rows], self.run[rows]))].tolist()

    def split(self, validation: int | None, held_out: int | None, window: int) -> Split:
        """See the function `split`."""
        parts = self._by_trajectory(validation, held_out)
        return self._in_time(validation != 0, window) if parts is None else parts

    def longest_window(self, validation: int | None, held_out: int | None) -> int:
        """The most frames that a window should have by default.

        Args:
            validation: As in `split`.
            held_out: As in `split`.
        """
        if self._by_trajectory(validation, held_out) is not None:
            return self.frames
        return min(self.frames, max(2, self._run_frames() // WINDOWS_IN_A_RUN))

    def _by_trajectory(self, validation: int | None, held_out: int | None) -> Split | None:
        """None if the samples are one run that only a split in time can divide."""
        total = len(self.rows)
        if held_out is None:
            held_out = min(MOST_HELD_OUT, max(1, total // PART_DIVISOR))
        if validation is None:
            validation = max(0, total - held_out) // PART_DIVISOR
        gap = int(self.data.attributes.get("consecutive", 0))
        validation_end = total - held_out - (gap if held_out else 0)
        training_end = validation_end - validation - (gap if validation else 0)
        if training_end >= 1:
            last = self.rows[total - held_out :]
            middle = self._apart(self.rows[validation_end - validation : validation_end], last)
            first = self._apart(self.rows[:training_end], middle + last)
            if first:
                return Split(self._whole(first), self._whole(middle), self._whole(last))
        is_one_run = len(set(self.run[self.rows])) == 1
        if is_one_run and held_out and (training_end >= 1 or max(held_out, validation) == 1):
            return None
        raise InputError(
            f"{self.data.path} has {total} distinct trajectories, too few to train on after {validation} for "
            f"validation and {held_out} held out"
        )

    def _in_time(self, validate: bool, window: int) -> Split:
        """The run's start for training and its end held out. Positions count from the start of its last piece."""
        last_row = self.rows[-1]
        tenth = self._run_frames() // PART_DIVISOR
        gap = max(1, self._run_frames() // GAP_DIVISOR)
        start = self.frames - max(window, min(tenth, self.frames))
        held_out = [Span(last_row, start, self.frames)]
        end = start - gap
        validation = []
        if validate and tenth >= window and end - tenth - gap >= window:
            validation = [Span(last_row, end - tenth, end)]
            end -= tenth + gap
        leads = {row: int(self.offset[last_row] - self.offset[row]) for row in self.rows}
        training = [Span(row, 0, min(self.frames, end + lead)) for row, lead in leads.items() if end + lead >= window]
        if not training or start < 0:
            raise InputError(
                f"{self.data.path} holds one run of {self._run_frames()} frames, too few for a window of {window} to "
                f"train on, a gap of {gap} and another to hold out. Lower --in-steps or --out-steps, or pass "
                "--held-out 0."
            )
        return Split(training, validation, held_out, in_time=True)

    def _run_frames(self) -> int:
        return int(np.ptp(self.offset[self.rows])) + self.frames

    def _apart(self, rows: list[int], others: list[int]) -> list[int]:
        """Those of `rows` that share no frame with `others`."""
        # The others come later in the order of `rows`, so in each run only the first of them can be reached.
        limits = {self.run[row]: self.offset[row] for row in reversed(others)}
        return [row for row in rows if self.offset[row] + self.frames <= limits.get(self.run[row], np.inf)]

    def _whole(self, rows: list[int]) -> list[Span]:
        return [Span(row, 0, self.frames) for row in rows]


def split(data: Dataset, validation: int | None = None, held_out: int | None = None, window: int = 2) -> Split:
    """Divide the distinct trajectories in order, leaving out any that shares a frame with a later part.

    One run that cannot be divided so is split in time, with gaps between the parts.

    Args:
        data: The dataset.
        validation: Trajectories for validation. By default a tenth of those not held out.
        held_out: Trajectories at the end. By default a tenth, from 1 to 16.
        window: The frames that each part of a split in time must hold.
    """
    return Samples(data).split(validation, held_out, window)


def first_of_each(values: np.ndarray) -> np.ndarray:
    """The position of each distinct entry's first occurrence, in order.

    Args:
        values: (entry, ...).
    """
    return np.sort(np.unique(values, axis=0, return_index=True)[1])

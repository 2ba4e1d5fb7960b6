"""What a model has seen in training, and which frames of any dataset are therefore new to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fno.data.compatibility import require_fit
from fno.data.splits import Split, first_of_each
from fno.models import Forecaster
from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset
from torch_cfd.storage.seen import record_seen, was_seen


class Unseen(list[int]):
    """Rows of a dataset that are new to a model.

    Args:
        rows: The rows.
        start: The first frame that is new. It is 0, except in a run that was split in time.
    """

    def __init__(self, rows: Sequence[int], start: int = 0) -> None:
        super().__init__(rows)
        self.start = start


def record_of(data: Dataset, parts: Split, before: dict[str, Any]) -> dict[str, Any]:
    """The entries of a model's `provenance` that `unseen` needs.

    Args:
        data: The dataset that it was trained on.
        parts: Its split. Everything but the held-out part counts as seen, the gap before that included.
        before: The model's provenance so far. What it saw in earlier trainings stays seen.
    """
    numbers = data.trajectories.tolist()
    record = record_seen(data, sorted({span.row for span in parts.training + parts.validation}))
    whole = {numbers[span.row] for span in parts.held_out if span.start == 0}
    held_out = [
        {"trajectory": numbers[row], "opening": _opening(data, row), "frame": start, "time": float(data.times[start])}
        for row, start, _ in parts.held_out
    ]
    record |= {"seen": sorted(set(numbers) - whole), "held_out": held_out}
    earlier = [{name: old[name] for name in record if name in old} for old in _records(before)]
    return record | {"earlier": [old for old in earlier if old and old != record]}


def unseen(model: Forecaster, data: Dataset, most: int | None = None) -> Unseen:
    """The distinct samples that played no part in the model's training, after checking that it can run on the data.

    If there are none, they are the samples that go on beyond the frames that it has seen.

    Args:
        model: The model.
        data: Any dataset. It may have gaps.
        most: At most this many rows.
    """
    require_fit(model, data)
    if most is not None and most < 1:
        raise InputError(f"samples must be at least 1; got {most}")
    starts = np.max([_first_new_frames(record, data) for record in _records(model.provenance)], axis=0)
    start = int(starts.min())
    if start + model.config.in_steps > len(data.times):
        raise InputError(
            f"the model was trained on every trajectory of {data.path}. Generate others with another --seed."
        )
    rows = np.flatnonzero(starts == start)
    rows = rows[first_of_each(data.trajectories[rows])]
    return Unseen(rows[:most].tolist(), start)


def _records(provenance: dict[str, Any]) -> list[dict[str, Any]]:
    return [provenance, *provenance.get("earlier", [])]


def _first_new_frames(record: dict[str, Any], data: Dataset) -> np.ndarray:
    """For each row, the frame after the last one that one training has seen."""
    starts = np.where(was_seen(data, record), len(data.times), 0)
    for part in record.get("held_out", []):
        is_same = data.trajectories == part["trajectory"]
        if part["frame"] and len(data.times) > 1:  # the same run at another resolution, or from another start
            starts[is_same] = np.searchsorted(data.times, part["time"] - data.spacing / 2)
        # The very frames that were held out. A copy of one long run may have lost its number and its times.
        for row in np.flatnonzero(starts if part["frame"] else is_same).tolist():
            if _opening(data, row) == part["opening"]:
                starts[row] = part["frame"]
    return starts


def _opening(data: Dataset, row: int) -> list[int]:
    """A hash of a sample's first telling frame, and the position of that frame."""
    return [data.content.number(row), data.content.opening(row)]

"""What the `finetune` command prints."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from tabulate import tabulate

from finetune.measurement import TRUTH_REFINEMENT
from finetune.results import TRUSTED_ERROR
from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset

COLUMNS = {
    "residual_before": ("residual\nbefore", ".1e"),
    "residual_after": ("residual\nafter", ".1e"),
    "estimate_before": ("estimate\nbefore", ".1e"),
    "estimate_after": ("estimate\nafter", ".1e"),
    "error_before": ("error\nbefore", ".1e"),
    "error_after": ("error\nafter", ".1e"),
    "iterations": ("\nupdates", ".3g"),
    "seconds": ("\nseconds", ".2f"),
    "solver_error": ("solver\nerror", ".1e"),
    "solver_seconds": ("solver\nseconds", ".2f"),
}
"""The heading and the format of each number in the table."""
METRICS = (*COLUMNS, "persistence_error", "dt", "converged", "floor", "trusted_until", "truth_is_solved")
"""The numbers that the output holds for each sample."""
NOTES = ("findings", "failure")
"""The lines of text that it holds for each."""


class Estimate(NamedTuple):
    """One untuned prediction: its residual, its estimated and its measured final error, and what its history is."""

    sample: int
    residual: float
    estimate: float
    error: float
    findings: str


@dataclass(frozen=True)
class Summary:
    """The figures of a refined dataset. `str` gives the table and its notes.

    Attributes:
        samples: The samples' indices.
        metrics: Each of `METRICS`, (sample,). One that the file lacks is NaN.
        notes: Each of `NOTES`, a line for each sample.
        settings: The job's.
        times: Those of the last known frame and of the final one.
    """

    samples: np.ndarray
    metrics: dict[str, np.ndarray]
    notes: dict[str, list[str]]
    settings: dict[str, Any]
    times: tuple[float, float]

    @classmethod
    def read(cls, path: Path) -> Self:
        """The summary of a file that `finetune` wrote."""
        with Dataset(path) as refined:
            file = refined.file
            metrics = {name: file[name][:] if name in file else np.full(refined.samples, math.nan) for name in METRICS}
            notes = {name: [line.decode(errors="replace") for line in file.get(name, [])] for name in NOTES}
            times = (refined.attributes["initial_time"], float(refined.times[-1]))
            return cls(refined.indices, metrics, notes, json.loads(refined.attributes["settings"]), times)

    @classmethod
    def settings_of(cls, path: Path) -> dict[str, Any]:
        """The settings of a file that `finetune` wrote, or none if `path` is no such file."""
        with suppress(InputError, KeyError):
            return cls.read(path).settings
        return {}

    @property
    def converged(self) -> bool:
        """Whether every trajectory did."""
        return bool(self.metrics["converged"].all())

    def __str__(self) -> str:
        lines = [*_by_sample(self.samples, self.notes["findings"]), self._table(), self._legend(), *self._limits()]
        if not self.converged:
            failed = int((self.metrics["converged"] == 0).sum())
            tolerance = self.settings["tolerance"]
            lines.append(
                f"{failed} of {len(self.samples)} trajectories did not converge to the tolerance {tolerance:g}."
            )
            lines += _by_sample(self.samples, self.notes["failure"])
        return "\n".join(lines)

    def _table(self) -> str:
        values = np.stack([self.metrics[name] for name in COLUMNS], 1)
        rows = zip([*self.samples, "mean", "worst"], [*values, values.mean(0), values.max(0)])
        table = [[label, *map(_shown, row)] for label, row in rows]
        headings, formats = zip(*COLUMNS.values())
        return str(tabulate(table, ["\nsample", *headings], floatfmt=["", *formats], missingval="-"))

    def _legend(self) -> str:
        stored = "the dataset's frame, which has an error of its own"
        truth = f"a float64 solve with {TRUTH_REFINEMENT} times finer steps"
        unsolved = self.metrics["truth_is_solved"] == 0
        if not self.settings["solve_truth"] or unsolved.all():
            truth = stored
        elif unsolved.any():
            truth += f" where the last known frame is the whole state, and otherwise {stored}"
        return (
            f"Residuals are in the {self.settings['norm']} norm. Estimates and errors are relative L2 at the final "
            f"frame; the truth is {truth}. The solver starts from the last known frame, on its grid."
        )

    def _limits(self) -> list[str]:
        lines = []
        floors = self.metrics["floor"]
        limited = floors > self.settings["tolerance"]
        if limited.any():
            lines.append(
                f"The known frames and the grid allow no better than about {floors[limited].mean():.0e} at the final "
                f"frame, for {limited.sum()} of {len(floors)} trajectories."
            )
        trusted = self.metrics["trusted_until"].min()
        start, end = self.times
        if math.isclose(trusted, end):
            lines.append(f"Every forecast can be trusted to {TRUSTED_ERROR:.0%} up to its end, t = {end:g}.")
        elif not math.isnan(trusted):
            ends = [f"trusted to {TRUSTED_ERROR:.0%} up to t = {time:g}" for time in self.metrics["trusted_until"]]
            lines += [f"The forecasts run from t = {start:g} to {end:g}.", *_by_sample(self.samples, ends)]
        return lines


def estimates_text(estimates: Sequence[Estimate], norm: str) -> str:
    """The table of `--estimate-only`, whose residuals are in `norm`."""
    findings = _by_sample([row.sample for row in estimates], [row.findings for row in estimates])
    rows = [[row.sample, row.residual, row.estimate, _shown(row.error)] for row in estimates]
    table = tabulate(rows, ["sample", f"{norm} residual", "estimated error", "error"], floatfmt=".2e", missingval="-")
    return "\n".join([*findings, table, "Errors are relative L2 at the final frame."])


def _by_sample(samples: Iterable[int], lines: Iterable[str]) -> list[str]:
    """Each distinct line once, after the samples that it is true of."""
    owners = defaultdict(list)
    for sample, line in zip(samples, lines):
        if line:
            owners[line].append(str(sample))
    return [
        f"{'Samples' if len(names) > 1 else 'Sample'} {', '.join(names)}: {line}." for line, names in owners.items()
    ]


def _shown(value: float) -> float | None:
    return None if math.isnan(value) else value

"""Describe a dataset, and check it."""

import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from torch_cfd.consistency import FAIL_ABOVE, FrameCheck
from torch_cfd.errors import InputError
from torch_cfd.runs.settings import Physics
from torch_cfd.stepping.solver import UNRESOLVED_TAIL
from torch_cfd.storage import Dataset
from torch_cfd.storage.blueprint import digest
from torch_cfd.storage.writer import progress

BLOCK_POINTS = 2**22


class Finding(NamedTuple):
    topic: str
    passed: bool
    text: str


def describe(path: Path | str) -> str:
    with Dataset(path, allow_unfinished=True) as data:
        whole, times = int((data.frames_written == len(data.times)).sum()), data.times
        steps = np.diff(times)
        spacing = (
            ""
            if not steps.size
            else f", {steps.mean():g} apart"
            if np.allclose(steps, steps.mean(), rtol=1e-3)
            else ", unevenly spaced"
        )
        rows = {
            "file": f"{data.path}, {data.path.stat().st_size / 1e6:,.1f} MB, format version "
            f"{data.attributes['format_version']}",
            "samples": f"{data.samples}" + f", of which {whole} are finished" * (whole < data.samples),
            "frames": f"{len(times)} from t = {times[0]:g} to {times[-1]:g}{spacing}",
            "grid": f"{' × '.join(map(str, data.shape))} on a box of {' × '.join(f'{side:g}' for side in data.length)}",
            "fields": ", ".join(name + f" ({count})" * bool(count) for name, count in data.fields.items())
            + f" in {data.dtype}",
            "equation": "none stated: for training alone",
        }
        if data.physics is not None:
            always, default = ("equation", "viscosity", "drag", "forcing"), dict(Physics())
            rows |= {
                name: str(value)
                for name, value in data.physics
                if name in always or (value != default[name] and name != "length")
            }
            if "viscosity" in data.file:
                rows["viscosity"] = (
                    f"per sample, from {min(data.file['viscosity']):g} to {max(data.file['viscosity']):g}"
                )
        rows |= {
            name: str(data.attributes[name])
            for name in ("preset", "imported_from", "stepper", "dt", "tolerance", "created_by")
            if data.attributes.get(name)
        }
        return str(tabulate(rows.items(), tablefmt="plain", disable_numparse=True))


def check(path: Path | str, samples: int = 4) -> list[Finding]:
    """Read every frame, and test `samples` trajectories, evenly spread, with the solver."""
    if samples < 1:
        raise InputError(f"samples must be at least 1; got {samples}")
    with Dataset(path) as data:
        findings = [_duplicates(data), Finding("values", True, "all are finite")]
        if data.physics is None:
            return [*findings, Finding("equation", True, "none is stated, so none is tested")]
        rows = np.unique(np.linspace(0, data.samples - 1, samples).round().astype(int)).tolist()
        return [*findings, _resolution(data), *(_equation(data, rows) if len(data.times) > 1 else [])]


def _duplicates(data: Dataset) -> Finding:
    """Samples that share a frame. Consecutive pieces of one run may share their ends."""
    owners: dict[int, int] = {}
    shared: Counter[tuple[int, int]] = Counter()
    step = max(1, BLOCK_POINTS // (data.channels * math.prod(data.shape)))
    with progress("check", data.samples, unit="sample") as bar:
        for sample in range(data.samples):
            for first in range(0, len(data.times), step):
                for frame in data.read(sample, first, first + step).numpy():
                    if frame.any() and (owner := owners.setdefault(digest(frame), sample)) != sample:
                        shared[owner, sample] += 1
            bar.update()
    consecutive = data.attributes.get("consecutive", 0)
    pairs = [pair for pair, count in shared.items() if not (consecutive and pair[1] == pair[0] + 1 and count == 1)]
    listed = ", ".join(f"{a} and {b}" for a, b in pairs[:5]) + f", and {len(pairs) - 5} more pairs" * (len(pairs) > 5)
    return Finding("duplicates", not pairs, f"samples {listed} share frames" if pairs else "none")


def _resolution(data: Dataset) -> Finding:
    grid, middle = data.equation().grid, len(data.times) // 2
    tail = max(
        grid.tail(grid.to_spectral(data.read(sample, middle, middle + 1))).max().item()
        for sample in range(data.samples)
    )
    return Finding(
        "resolution",
        tail <= UNRESOLVED_TAIL,
        f"the outer eighth of the modes holds at most {tail:.1e} of a sample's middle frame",
    )


def _equation(data: Dataset, rows: list[int]) -> list[Finding]:
    start = max(0, len(data.times) // 2 - 1)
    checks = [
        FrameCheck(data.equation(row), data.read(row, start, start + 3), data.times[start : start + 3]) for row in rows
    ]
    mismatches = [check.mismatch() for check in checks]
    worst = checks[int(np.argmax(mismatches))]
    mismatch, cause = worst.verdict()
    text = f"in {len(rows)} samples, the solver misses the next frame by at most {mismatch:.1e} of the change"
    findings = [Finding("equation", cause is None, text + (f". Likely cause: {cause}" if cause else ""))]
    if len(data.shape) == 2:
        swapped = worst.mismatch_if_swapped()
        findings.append(
            Finding("axes", swapped > mismatch / 3 or cause is None, f"with x and y swapped it misses by {swapped:.1e}")
        )
    fit = worst.fit("frame spacing", "viscosity", "drag")
    fitted = ", ".join(f"{name} {value:.4g} (stated {worst.stated[name]:.4g})" for name, value in fit.values.items())
    return [
        *findings,
        Finding(
            "fit",
            True,
            fitted if fit.mismatch < FAIL_ABOVE else "no frame spacing, viscosity and drag explain these frames",
        ),
    ]

"""Describe a dataset, and check it."""

import itertools
import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor

from data_gen.gaps import filled, filling_error
from torch_cfd._support.progress import progress
from torch_cfd.consistency import EXPLAINED, FAIL_ABOVE, FrameCheck
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.runs.settings import Physics
from torch_cfd.stated import FORCING
from torch_cfd.stepping.solver import UNRESOLVED_TAIL
from torch_cfd.storage import Dataset

TESTED_FRAMES = 3
SEARCHED_FRAMES = 16
"""Whole frames are looked for among this many around the middle of a trajectory."""
FILLING_MARGIN = 3
"""A mismatch within this multiple of the estimated error of filling the gaps is put down to them."""
LISTED_PAIRS = 5
ALWAYS_SHOWN = ("equation", "viscosity", "drag", "forcing")
PROVENANCE = ("preset", "imported_from", "stepper", "dt", "tolerance", "created_by")


class Finding(NamedTuple):
    """One result of `check`.

    Attributes:
        topic: duplicates, values, resolution, equation, axes or fit.
        passed: Whether the dataset is sound in this respect.
        text: What was measured, and the likely cause of a failure.
    """

    topic: str
    passed: bool
    text: str


def describe(path: Path | str) -> str:
    """A table of a dataset's size, times, grid and equation.

    Args:
        path: A dataset, finished or not.
    """
    with Dataset(path, allow_unfinished=True) as data:
        finished = int((data.frames_written == len(data.times)).sum())
        megabytes = data.path.stat().st_size / 1e6
        fields = [f"{name} ({count})" if count else name for name, count in data.fields.items()]
        rows = {
            "file": f"{data.path}, {megabytes:,.1f} MB, format version {data.attributes['format_version']}",
            "samples": f"{data.samples}" + (f", of which {finished} are finished" if finished < data.samples else ""),
            "frames": _frames_text(data),
            "grid": f"{' × '.join(map(str, data.shape))} on a box of {' × '.join(f'{side:g}' for side in data.length)}",
            "fields": f"{', '.join(fields)} in {data.dtype}",
        }
        rows |= _equation_rows(data)
        rows |= {name: str(data.attributes[name]) for name in PROVENANCE if data.attributes.get(name)}
        return str(tabulate(rows.items(), tablefmt="plain", disable_numparse=True))


def check(path: Path | str, samples: int = 4) -> list[Finding]:
    """Read every frame of a dataset, and test some of its trajectories with the solver.

    Args:
        path: A dataset. It may have gaps and uneven times.
        samples: How many trajectories to test, evenly spread.
    """
    if samples < 1:
        raise InputError(f"samples must be at least 1; got {samples}")
    with Dataset(path) as data:
        findings = _scan(data)
        if data.physics is None:
            return [*findings, Finding("equation", True, "none is stated, so none is tested")]
        if not findings[-1].passed:
            return findings
        findings.append(_resolution(data))
        rows = np.unique(np.linspace(0, data.samples - 1, samples).round().astype(int)).tolist()
        return findings + (_equation(data, rows) if len(data.times) > 1 else [])


def _frames_text(data: Dataset) -> str:
    text = f"{len(data.times)} from t = {data.times[0]:g} to {data.times[-1]:g}"
    if len(data.times) == 1:
        return text
    return f"{text}, {data.spacing:g} apart" if data.evenly_spaced else f"{text}, unevenly spaced"


def _equation_rows(data: Dataset) -> dict[str, str]:
    if data.physics is None:
        return {"equation": "none stated: for training alone"}
    usual = dict(Physics()) | {"length": data.physics.length, "dimensions": data.physics.dimensions}
    values = {name: value for name, value in data.physics if name in ALWAYS_SHOWN or value != usual.get(name)}
    values |= values.pop("parameters", {})
    if (viscosities := data.viscosities(range(data.samples))) is not None:
        values["viscosity"] = f"per sample, from {viscosities.min():g} to {viscosities.max():g}"
    return {name: str(value) for name, value in values.items()}


def _scan(data: Dataset) -> list[Finding]:
    """Look at every value."""
    gaps = 0
    unusable = []
    with progress("check", data.samples, unit="sample") as bar:
        for sample in range(data.samples):
            odd = np.concatenate([block[~np.isfinite(block)] for block in data.blocks(sample)])
            gaps += len(odd)
            if np.isinf(odd).any() or len(odd) == len(data.times) * data.channels * math.prod(data.shape):
                unusable.append(sample)
            bar.update()
    text = f"{gaps:,} are gaps, and the rest are finite" if gaps else "all are finite"
    if unusable:
        text = f"sample {unusable[0]} holds infinite values, or only gaps"
    return [_duplicates(data), Finding("values", not unusable, text)]


def _duplicates(data: Dataset) -> Finding:
    """Samples that share a frame. Pieces of one run may share their ends, in whatever order they are stored."""
    owners: dict[int, int] = {}
    shared: Counter[tuple[int, int]] = Counter()
    for sample in range(data.samples):
        for frame, key in enumerate(data.content.keys(sample).tolist()):
            owner = owners.setdefault(key, sample)
            if owner != sample and np.nan_to_num(data.values(sample, frame, frame + 1)).any():
                shared[owner, sample] += 1
    pairs = [pair for pair, count in shared.items() if count > 1 or not _join_end_to_start(data, pair)]
    listed = [f"{first} and {second}" for first, second in pairs[:LISTED_PAIRS]]
    if len(pairs) > LISTED_PAIRS:
        listed.append(f"and {len(pairs) - LISTED_PAIRS} more pairs")
    return Finding("duplicates", not pairs, f"samples {', '.join(listed)} share frames" if pairs else "none")


def _join_end_to_start(data: Dataset, pair: tuple[int, int]) -> bool:
    keys = [data.content.keys(sample) for sample in pair]
    return len(data.times) > 1 and any(before[-1] == after[0] for before, after in itertools.permutations(keys))


def _middle_frames(data: Dataset, sample: int, count: int) -> tuple[Tensor, np.ndarray]:
    """Up to `count` frames near the middle, with their times: whole ones if there are enough."""
    start = max(0, len(data.times) // 2 - count // 2)
    frames = data.read(sample, start, start + count, gaps=True)
    if not frames.isnan().any():
        return frames, data.times[start : start + count]
    start = max(0, len(data.times) // 2 - SEARCHED_FRAMES // 2)
    frames = data.read(sample, start, start + SEARCHED_FRAMES, gaps=True)
    gaps = frames.isnan().flatten(1)
    usable = ~gaps.any(1) if (~gaps.any(1)).sum() >= min(count, 2) else ~gaps.all(1)
    chosen = np.flatnonzero(usable.numpy())[:count]
    return frames[chosen.tolist()], data.times[start + chosen]


def _resolution(data: Dataset) -> Finding:
    assert data.physics is not None
    grid = Grid(data.shape, data.length, data.physics.dealias)
    tail = 0.0
    for sample in range(data.samples):
        frames, _ = _middle_frames(data, sample, 1)
        if len(frames):
            tail = max(tail, grid.tail(grid.to_spectral(filled(frames, grid.ndim))).max().item())
    text = f"the outer eighth of the modes holds at most {tail:.1e} of a sample's middle frame"
    return Finding("resolution", tail <= UNRESOLVED_TAIL, text)


def _equation(data: Dataset, rows: list[int]) -> list[Finding]:
    ndim = len(data.shape)
    checks: dict[FrameCheck, Tensor] = {}
    for row in rows:
        frames, times = _middle_frames(data, row, TESTED_FRAMES)
        if len(frames) > 1:
            checks[FrameCheck(data.equation(row), filled(frames, ndim), times)] = frames
    if not checks:
        return [Finding("equation", False, "the middles of these samples hold no two frames to test")]
    worst = max(checks, key=FrameCheck.mismatch)
    mismatch = worst.mismatch()
    text = f"in {len(checks)} samples, the solver misses the next frame by at most {mismatch:.1e} of the change"
    if math.isinf(mismatch):
        return [
            Finding("equation", False, f"the solver cannot follow the frames. Likely cause: {worst.verdict().cause}")
        ]
    if mismatch * worst.change <= FILLING_MARGIN * _error_of_gaps(checks[worst], ndim):
        return [Finding("equation", True, text + (", which filling the gaps explains" if mismatch else ""))]
    cause = worst.verdict().cause
    findings = [Finding("equation", cause is None, f"{text}. Likely cause: {cause}" if cause else text)]
    if ndim == 2:
        swapped = worst.mismatch_if_swapped()
        is_sound = cause is None or swapped > EXPLAINED * mismatch
        findings.append(Finding("axes", is_sound, f"with x and y swapped it misses by {swapped:.1e}"))
    return [*findings, _fit(worst)]


def _error_of_gaps(frames: Tensor, ndim: int) -> float:
    """The error of filling, in the norm of `FrameCheck.change`, which sums over frames and fields."""
    if not torch.isnan(frames).any():
        return 0.0
    return filling_error(frames, ndim) * math.sqrt(frames.shape[:-ndim].numel())


def _fit(frames: FrameCheck) -> Finding:
    names = [name for name in frames.stated if name != FORCING]
    fit = frames.fit(*names)
    if fit.mismatch >= FAIL_ABOVE:
        return Finding("fit", True, f"no values of the {', '.join(names)} explain these frames")
    fitted = [f"{name} {value:.4g} (stated {frames.stated[name]:.4g})" for name, value in fit.values.items()]
    return Finding("fit", True, ", ".join(fitted))

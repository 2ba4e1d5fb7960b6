"""Convert another program's file into a dataset."""

import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from data_gen.formats.conversion import Conversion
from data_gen.formats.layouts import read_layout
from data_gen.formats.physics import Description, Setting, request_of
from data_gen.settings import Import
from torch_cfd._support.files import require_distinct
from torch_cfd._support.fingerprints import file_fingerprint
from torch_cfd._support.jobs import Job
from torch_cfd.errors import InputError
from torch_cfd.storage import Blueprint, Dataset, Piece, fill
from torch_cfd.storage.arrays import Trajectories, open_arrays

logger = logging.getLogger(__name__)

BLOCK_POINTS = 2**22
"""Values in hand at a time: enough to hide the cost of a read, and 32 MB in double precision."""
SAME_VALUES = 1e-5
"""The share of a frame's peak by which two single-precision conversions of it may differ."""
READING = "by names and coordinates"
"""Part of the job, so that a file which release 0.1 read in another way does not count as imported."""


def import_file(path: Path | str, out: Path | str, overwrite: bool = False, **settings: Any) -> dict[str, Setting]:
    """Write the trajectories in another program's file as a dataset. A stopped import continues.

    Args:
        path: A .mat, .pt, .npy, .npz, .nc, .h5, .csv or .txt file.
        out: The dataset to write.
        overwrite: Replace `out` if it exists.
        **settings: The flags of `data-gen import`, such as `viscosity`, `preset`, `axes` and `plain`.

    Returns:
        Each setting that something gave, with its value and its origin.

    Raises:
        InputError: The file is damaged or ambiguous, or a setting is missing. The message names the flag.
    """
    path = Path(path)
    out = Path(out)
    options = Import.part_of(settings)
    flags = {name: value for name, value in settings.items() if name not in Import.model_fields}
    if options.plain and (flags.keys() - {"length"} or options.offset):
        raise InputError("--plain takes no equation and no --offset")
    require_distinct(out, path)
    with open_arrays(path) as file:
        layout, found = read_layout(file, options.layout, request_of(file, options, flags))
        if layout == "dataset" and not settings:
            raise InputError(f"{path} is already a dataset. To state other physics for it, pass those flags.")
        _require_values(found)
        description = Description(found, layout, options, flags)
        conversion = Conversion(description)
        blueprint = _blueprint(_job(conversion, out), conversion, layout)
        grid = " × ".join(map(str, conversion.shape))
        logger.info(
            "%s: %s layout, %d trajectories of %d frames on %s", path, layout, found.samples, found.frames, grid
        )
        logger.info("%s", "\n".join([description.table(), *(f"Note: {note}." for note in found.notes)]))
        copier = _Copier(conversion, blueprint)
        if fill(out, blueprint, copier.pieces, copier.batch, "import", overwrite):
            gaps = f" {copier.gaps:,} missing values are stored as NaN." if copier.gaps else ""
            logger.info("Wrote %d trajectories of %d frames to %s.%s", found.samples, found.frames, out, gaps)
    return description.settings


class _Copier:
    """Reads the file in blocks that follow its order on the disk, and converts them."""

    def __init__(self, conversion: Conversion, blueprint: Blueprint) -> None:
        self.conversion = conversion
        self.blueprint = blueprint
        self.found = conversion.found
        self.gaps = 0
        frame_points = self.found.components * math.prod(self.found.shape)
        sample_points = frame_points if self._time_is_slower() else frame_points * self.found.frames
        self.batch = min(self.found.samples, max(1, BLOCK_POINTS // sample_points))
        self._frames_per_block = max(1, BLOCK_POINTS // (frame_points * self.batch))

    def pieces(self, rows: list[int]) -> Iterator[Piece]:
        for members in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1):
            samples = slice(members[0], members[-1] + 1)
            for first in range(0, self.found.frames, self._frames_per_block):
                frames = slice(first, min(first + self._frames_per_block, self.found.frames))
                values = self.found.read(samples, frames)
                self._count_gaps(values, members)
                yield Piece(members.tolist(), first, self.blueprint.split(self.conversion.convert(values)))

    def _time_is_slower(self) -> bool:
        """Whether a frame of all samples lies together, as in MATLAB's files, and not a sample's frames."""
        axes = self.found.views[0].axes
        if self.found.file.path.suffix.lower() == ".mat":
            axes = axes[::-1]
        return axes.find("t") < axes.find("n")

    def _count_gaps(self, values: np.ndarray, members: np.ndarray) -> None:
        if np.isfinite(values).all():
            return
        infinite = np.isinf(values).reshape(len(values), -1).any(1)
        if infinite.any():
            raise InputError(f"sample {members[infinite.argmax()]} of {self.found.file.path} holds infinite values")
        self.gaps += int(np.isnan(values).sum())


def _require_values(found: Trajectories) -> None:
    frames = itertools.product(range(found.samples), range(found.frames))
    if all(np.isnan(found.frame(sample, frame)).all() for sample, frame in frames):
        raise InputError(f"{found.views[0].name} in {found.file.path} holds only NaN or missing values")


def _job(conversion: Conversion, out: Path) -> Job:
    models = [conversion.options] if conversion.physics is None else [conversion.options, conversion.physics]
    job = Job.of(*models, command="import", file=file_fingerprint(conversion.found.file.path), reading=READING)
    job.defaults["reading"] = READING if _was_read_alike(conversion, out) else "by the rules of release 0.1"
    if conversion.physics is None:
        job.settings["length"] = list(conversion.description.length)
        job.defaults["length"] = job.settings["length"]
    return job


def _was_read_alike(conversion: Conversion, out: Path) -> bool:
    """Whether an existing output has the times and the latest frame that this import would give it."""
    with suppress(InputError, ValueError), Dataset(out, allow_unfinished=True) as data:
        row = int(np.flatnonzero(data.frames_written).max())
        frame = int(data.frames_written[row]) - 1
        expected = conversion.convert(conversion.found.frame(row, frame)[None, None])[0].numpy()
        tolerance = SAME_VALUES * np.abs(np.nan_to_num(expected)).max()
        same_frame = np.allclose(data.values(row, frame, frame + 1), expected, rtol=0, atol=tolerance)
        return same_frame and np.allclose(data.times, conversion.description.times)
    return False


def _blueprint(job: Job, conversion: Conversion, layout: str) -> Blueprint:
    description = conversion.description
    found = conversion.found
    samples = found.per_sample.get("sample", np.arange(found.samples)).tolist()
    times = description.times.tolist()
    blueprint = Blueprint(
        job, conversion.fields, samples, times, conversion.shape, description.length, str(conversion.dtype)
    )
    blueprint.attributes["imported_from"] = layout
    blueprint.attributes["preset"] = conversion.options.preset or ""
    consecutive = description.get("consecutive")
    blueprint.attributes["consecutive"] = int(_are_consecutive(found) if consecutive is None else consecutive)
    if "trajectory" in found.per_sample:
        blueprint.constants["trajectory"] = (("sample",), found.per_sample["trajectory"])
    if conversion.physics is not None:
        blueprint.describe(conversion.physics, conversion.source(), description.viscosities)
    return blueprint


def _are_consecutive(found: Trajectories) -> bool:
    """Whether each sample starts where the one before it ends. The test stops at the first that does not."""
    if found.samples < 2 or np.array_equal(found.frame(0, 0), found.frame(0, -1)):
        return False
    return all(np.array_equal(found.frame(row - 1, -1), found.frame(row, 0)) for row in range(1, found.samples))

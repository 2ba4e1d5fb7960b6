"""Convert another program's file into a dataset."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor

from data_gen.formats.layouts import open_source
from data_gen.formats.source import Source
from data_gen.settings import Import
from torch_cfd import operators
from torch_cfd._support import cluster
from torch_cfd._support.files import require_distinct
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.runs import flows
from torch_cfd.runs.presets import preset_named
from torch_cfd.runs.settings import EquationName, Physics
from torch_cfd.stepping.schedule import checked_times
from torch_cfd.storage import Blueprint, Piece, fill
from torch_cfd.storage.arrays import open_arrays

EQUATIONS: tuple[EquationName, ...] = ("burgers", "navier-stokes-2d", "navier-stokes-3d")
BLOCK_POINTS = 2**22
FINGERPRINT_BYTES = 2**20


def import_file(path: Path | str, out: Path | str, overwrite: bool = False, **settings: Any) -> None:
    """`settings` are the fields of `Import` and `Physics`. Where each physical value came from is printed."""
    path, out = Path(path), Path(out)
    options, flags = (
        Import.part_of(settings),
        {name: value for name, value in settings.items() if name not in Import.model_fields},
    )
    require_distinct(out, path)
    with open_arrays(path) as file:
        source = open_source(file, options)
        conversion = _Conversion(source, options, flags)
        job = (
            {"command": "import", "file": _fingerprint(path)}
            | options.model_dump()
            | (conversion.physics.model_dump() if conversion.physics else {})
        )
        blueprint = conversion.blueprint(job)
        cluster.say(conversion.summary(path))
        frame_points = source.components * math.prod(source.shape)
        # MATLAB's fastest axis is the sample, so there a block is many samples of few frames.
        by_frame = file.reversed_axes or path.suffix.lower() == ".mat"
        batch = min(source.samples, max(1, BLOCK_POINTS // (frame_points * (1 if by_frame else source.frames))))
        step = max(1, BLOCK_POINTS // (frame_points * batch))

        def compute(rows: list[int]) -> Iterator[Piece]:
            for members in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1):
                for first in range(0, source.frames, step):
                    values = source.read(
                        slice(members[0], members[-1] + 1), slice(first, min(first + step, source.frames))
                    )
                    if not (finite := np.isfinite(values).reshape(len(values), -1).all(1)).all():
                        raise InputError(f"sample {members[finite.argmin()]} of {path} holds NaN or infinite values")
                    yield Piece(members.tolist(), first, blueprint.split(conversion.convert(values)))

        if fill(out, blueprint, compute, batch, "import", overwrite):
            cluster.say(f"Wrote {source.samples} trajectories of {source.frames} frames to {out}.")


class _Conversion:
    """Settles the equation and the times, and brings frames into this project's conventions."""

    def __init__(self, source: Source, options: Import, flags: dict[str, Any]) -> None:
        self.source, self.options, self.ndim = source, options, len(source.shape)
        if options.swap_axes and self.ndim != 2:
            raise InputError("--swap-axes needs a 2-D file")
        if options.plain and (flags.keys() - {"length"} or options.offset):
            raise InputError("--plain takes no equation and no --offset")
        if source.not_periodic and not options.plain:
            raise InputError(f"the flow is not periodic: {source.not_periodic}. --plain imports it for training alone.")
        self.shape = source.shape[:: -1 if options.swap_axes else 1]
        self.first = source.read(slice(0, 1), slice(0, 1))
        self.values, self.origins = self._resolve(flags)
        self.physics = None if options.plain else self._physics()
        box = (
            Physics(equation=EQUATIONS[self.ndim - 1], length=self.values["length"])
            if self.physics is None and "length" in self.values
            else self.physics
        )
        self.length = box.length if box else (1.0,)

    def _resolve(self, flags: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        source, options, preset = self.source, self.options, {}
        if options.preset:
            flow = preset_named(options.preset).flow
            preset = dict(Physics.part_of(flow)) | {"spacing": flow.spacing, "start_time": flow.warmup}
        stated = dict(source.stated)
        if options.swap_axes and "length" in stated:
            stated["length"] = np.ravel(stated["length"])[::-1].tolist()
        if source.times is not None:
            stated |= {"start_time": float(checked_times(source.times)[0])}
            stated |= {"spacing": float(np.diff(source.times).mean())} if source.frames > 1 else {}
        assumed = {
            "equation": EQUATIONS[self.ndim - 1],
            "drag": 0.0,
            "forcing": "none",
            "start_time": 0.0,
        }
        layers = {
            "assumed": assumed | ({"spacing": 1.0} if options.plain or source.frames == 1 else {}),
            f"the {source.layout} layout": source.customary,
            f"the preset {options.preset}": preset,
            "the file": stated,
            "a flag": flags | options.model_dump(include={"spacing", "start_time"}, exclude_none=True),
        }
        values = {name: value for layer in layers.values() for name, value in layer.items()}
        return values, {name: origin for origin, layer in layers.items() for name in layer}

    def _physics(self) -> Physics:
        if missing := [f"--{name}" for name in ("length", "viscosity", "spacing") if name not in self.values]:
            hint = " If it is PINO's, pass --layout pino." * (
                self.source.layout == "array" and self.source.views[0].axes == "ntxy"
            )
            raise InputError(
                f"the file does not state {', '.join(missing)}. Give the flags, a --preset, or --plain for "
                f"training without an equation.{hint}"
            )
        physics = Physics(
            **{
                name: value
                for name, value in self.values.items()
                if name not in ("spacing", "start_time", "consecutive")
            }
        )
        flow = self.source.components - len(physics.diffusivities)
        if physics.ndim != self.ndim or flow not in ({1, 2} if self.ndim == 2 else {self.ndim}):
            raise InputError(
                f"{self.source.components} component(s) in {self.ndim}-D do not fit {physics.equation}. See "
                "--axes and --plain."
            )
        self.grid = Grid(self.shape, physics.length)
        if flow == 2 and "vorticity" in physics.fields and "mean_flow" not in self.values:
            velocity = self._aligned(self.first)[0, 0, :2].double()
            if (mean := velocity.mean((1, 2))).norm() > 1e-4 * velocity.square().mean().sqrt():
                self.origins["mean_flow"] = "the first frame"
                return physics.but(mean_flow=mean.tolist())
        return physics

    def blueprint(self, job: dict[str, Any]) -> Blueprint:
        source, physics = self.source, self.physics
        times = self.values["start_time"] + self.values["spacing"] * np.arange(source.frames)
        if (
            source.times is not None
            and self.options.spacing is None
            and np.ptp(source.times - times) > 1e-6 * np.abs(times).max()
        ):
            times = source.times - source.times[0] + times[0]  # uneven, and not by single-precision rounding
        fields = physics.fields if physics else {"field": source.components}
        blueprint = Blueprint(
            job, fields, range(source.samples), times.tolist(), self.shape, self.length, str(self.first.dtype)
        )
        blueprint.attributes |= {
            "imported_from": source.layout,
            "preset": self.options.preset or "",
            "consecutive": int(self._consecutive()),
        }
        if physics:
            blueprint.describe(physics, flows.steady_source(physics, self.shape))
        return blueprint

    def summary(self, path: Path) -> str:
        source, physics = self.source, self.physics
        shown = ["equation", "length", "viscosity", "drag", "forcing"] if physics else []
        shown += ["forcing_wavenumber", "forcing_amplitude"] * bool(physics and physics.forcing != "none") + [
            "mean_flow"
        ] * bool(physics and physics.mean_flow)
        values = self.values | (dict(physics) if physics else {})
        table = [[name, values[name], self.origins.get(name, "assumed")] for name in (*shown, "spacing", "start_time")]
        title = (
            f"{path}: {source.layout} layout, {source.samples} trajectories of {source.frames} frames on "
            f"{' × '.join(map(str, self.shape))}"
        )
        return "\n".join(
            [title, tabulate(table, ["setting", "value", "from"]), *(f"Note: {note}." for note in source.notes)]
        )

    def convert(self, values: np.ndarray) -> Tensor:
        frames, physics = self._aligned(values), self.physics
        if physics is None or self.ndim != 2:
            return frames
        flow, scalars = frames.tensor_split([frames.shape[2] - len(physics.diffusivities)], 2)
        if "vorticity" in physics.fields and flow.shape[2] == 2:
            drift = flow.mean((-2, -1)) - flow.new_tensor(physics.mean_flow or (0, 0))
            if (drift.norm(dim=-1) > 1e-3 * flow.square().mean((-3, -2, -1)).sqrt()).any():
                raise InputError(
                    "the mean velocity differs between frames or samples, and a vorticity would lose it. "
                    "Pass --form velocity."
                )
            flow = operators.vorticity(self.grid, flow)[:, :, None]
        elif "velocity" in physics.fields and flow.shape[2] == 1:
            flow = operators.velocity(self.grid, flow[:, :, 0])
        return torch.cat([flow, scalars], 2) if physics.diffusivities else flow

    def _aligned(self, values: np.ndarray) -> Tensor:
        """Frames on the points x_i = iL/n, with x before y."""
        frames = torch.from_numpy(np.ascontiguousarray(values, self.first.dtype))
        offsets = [self.options.offset] if self.options.offset else self.source.offsets
        if any(len(offset) not in (1, self.ndim) for offset in offsets):
            raise InputError(f"an offset needs one number, or one for each of the {self.ndim} axes")
        if not self.options.plain and np.any(offsets):
            cells, grid = np.broadcast_to(offsets, (frames.shape[2], self.ndim)), Grid(self.source.shape)
            frames = torch.stack(
                [grid.shifted(part, shift.tolist()) for part, shift in zip(frames.unbind(2), cells)], 2
            )
        return frames.mT if self.options.swap_axes else frames

    def _consecutive(self) -> bool:
        """Whether the samples are pieces of one run, which a split must keep apart."""
        source = self.source
        if self.values.get("consecutive") or source.samples < 2 or source.frames < 2:
            return bool(self.values.get("consecutive"))
        end = source.read(slice(0, 1), slice(source.frames - 1, source.frames))
        return bool(np.array_equal(end, source.read(slice(1, 2), slice(0, 1))) and not np.array_equal(end, self.first))


def _fingerprint(path: Path) -> str:
    """The file's size, and a hash of up to 64 evenly spread blocks of it."""
    size, total = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for start in np.linspace(0, max(0, size - FINGERPRINT_BYTES), min(64, size // FINGERPRINT_BYTES + 2)).astype(
            int
        ):
            file.seek(start)
            total.update(file.read(FINGERPRINT_BYTES))
    return f"{size} bytes, {total.hexdigest()[:16]}"

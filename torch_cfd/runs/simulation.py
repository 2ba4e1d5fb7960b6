"""One simulation, streamed to a file from which it can continue."""

import math
import tomllib
from pathlib import Path
from typing import Any, NamedTuple, get_args

import h5py
import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor

from torch_cfd import diagnostics
from torch_cfd.runs import flows
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd._support.files import require_distinct
from torch_cfd.grid import Grid
from torch_cfd.runs.presets import PRESETS, preset_named
from torch_cfd.runs.recording import Recorder, flow_blueprint, sample_bytes, warn_if_unresolved
from torch_cfd.runs.settings import Flow, InitialKind, Physics
from torch_cfd.storage import Dataset, Writer, writing
from torch_cfd.storage.arrays import open_arrays
from torch_cfd.storage.blueprint import digest
from torch_cfd.storage.reader import partial_path
from torch_cfd.storage.writer import progress

POINTS_PER_RESTART = 2**18
"""Small grids save their state for a restart every few frames, and large ones at each."""


class Start(NamedTuple):
    """A user's initial field (component, *shape), with what its file says of it."""

    path: Path
    field: Tensor
    time: float = 0.0
    source: Tensor | None = None
    sample: int = 0


def configure(
    source: str | None, settings: dict[str, Any], variable: str | None = None, sample: int = 0
) -> tuple[Flow, Start | None]:
    """Flags override a TOML file, which overrides what the initial field's file states, which overrides a preset."""
    if source is not None and source.lower().endswith(".toml"):
        settings = _read_toml(Path(source).expanduser()) | settings
    elif source is not None:
        settings = {"preset" if source in PRESETS or not Path(source).suffix else "initial": source} | settings
    settings = dict(settings)
    base = preset_named(str(settings.pop("preset"))).flow if "preset" in settings else Flow()
    if settings.get("initial", base.initial) in get_args(InitialKind):
        return base.but(**settings), None
    path = Path(str(settings.pop("initial"))).expanduser()
    if not path.suffix and not path.exists():
        raise InputError(f"initial must be a file or one of {', '.join(get_args(InitialKind))}; got {str(path)!r}")
    if _is_dataset(path):
        start, stated = _last_frame(path, sample)
        start = start._replace(source=None) if any(name.startswith("forcing") for name in settings) else start
    else:
        start = _single_field(path, variable, Physics(equation=settings.get("equation", base.equation)).ndim)
        stated = {"dtype": str(start.field.dtype).removeprefix("torch.")}
    flow = base.but(
        **{"resolution": start.field.shape[1:], "min_grid": 0, "warmup": start.time, "initial": "rest"}
        | stated
        | settings
    )
    if flow.warmup < start.time:
        raise InputError(f"warmup is the time of the first stored frame, and {path} has reached t = {start.time:g}")
    return flow, start


def simulate(
    flow: Flow,
    path: Path,
    start: Start | None = None,
    sample: int = 0,
    device: torch.device | str = "cpu",
    overwrite: bool = False,
    extend: bool = False,
) -> None:
    """Write one trajectory to `path`, or finish one that was stopped, and print its first and last statistics."""
    sample_bytes(flow)
    require_distinct(path, *([start.path] if start else []))
    sample, origin = (start.sample, f"{digest(start.field.numpy(), str(start.time)):016x}") if start else (sample, "")
    equation = flows.build_equation(
        flow, flow.computing_shape, [sample], flows.viscosities(flow, [sample]), start.source if start else None
    )
    field = flows.initial_field(flow, sample) if start is None else _adapted(flow, equation, start)
    t0, state = start.time if start else 0.0, equation.to_state(field[None].to(device, getattr(torch, flow.dtype)))
    blueprint = flow_blueprint(flow, [sample], origin, command="simulate", sample=sample, initial_field=origin)
    blueprint.extensible = "frames"
    if start and start.source is not None:
        blueprint.describe(flow, Grid(flow.stored_shape).resample(start.source))
    blueprint.add(
        "restart", ("sample", "restart_slot", "restart_value"), restart_slot=2, restart_value=2 * state.numel()
    )
    blueprint.add("restart_frames", ("sample", "restart_slot"), "int64")
    print(
        f"{flow.equation} on {' × '.join(map(str, flow.computing_shape))}, length "
        f"{' × '.join(f'{x:g}' for x in flow.length)}, viscosity {flow.viscosity:g}, drag {flow.drag:g}, "
        f"forcing {flow.forcing}"
    )
    statistics = [_statistics(equation, field, t0)]
    del field
    with writing(path, blueprint, overwrite, extend) as writer:
        if writer is not None:
            _record(Recorder(flow, blueprint, equation, state, [0]), writer, t0)
    with Dataset(path) as result:
        warn_if_unresolved(result.file["spectral_tail"][:])
        statistics.append(
            _statistics(
                equation, equation.to_field(_restored(result.file, flow.frames, state)[0])[0].double(), flow.times[-1]
            )
        )
    print(tabulate(statistics, ["time", "energy", "enstrophy"], disable_numparse=True))
    print(f"{path} is up to date." if writer is None else f"Wrote {path}.")


def _record(recorder: Recorder, writer: Writer, t0: float) -> None:
    """Each stretch starts from the saved state alone, so a continued run repeats an unbroken one bit for bit."""
    times, done, slot = writer.blueprint.times, int(writer.frames_written[0]), 0
    stretch = max(1, POINTS_PER_RESTART // math.prod(recorder.flow.computing_shape) // 4)
    if done:
        with h5py.File(writer.path, "r") as file:
            recorder.state, slot = _restored(file, done, recorder.state)
            recorder.tails = torch.from_numpy(file["spectral_tail"][:])
    with progress("simulate", len(times), done) as bar:
        while done < len(times):
            stop, slot = min(len(times), done + stretch if done else 1), 1 - slot
            for piece in recorder.pieces(times[done - 1] if done else t0, done, stop):
                writer.store(piece)
            writer.put("restart", (0, slot), torch.view_as_real(recorder.state).cpu().numpy())
            writer.put("restart_frames", (0, slot), stop)
            writer.frames_written[0] = stop
            writer.commit()
            bar.update(stop - done)
            done = stop


def _restored(file: h5py.File, frames: int, like: Tensor) -> tuple[Tensor, int]:
    """The state after so many frames, and which of the two slots holds it."""
    slot = file["restart_frames"][0].tolist().index(frames)
    return torch.view_as_complex(torch.from_numpy(file["restart"][0, slot]).view(*like.shape, 2)).to(like), slot


def _statistics(equation: Equation, field: Tensor, time: float) -> list[str]:
    values = (measure(equation, field).item() for measure in (diagnostics.energy, diagnostics.enstrophy))
    return [f"{time:g}", *(f"{value:.10f}" if 1e-3 < value < 1e6 else f"{value:.9e}" for value in values)]


def _adapted(flow: Flow, equation: Equation, start: Start) -> Tensor:
    field = equation.grid.resample(start.field.double())
    if field.squeeze(0).shape != equation.field_shape or (flow.ndim == 2 and not _is_dataset(start.path)):
        field = flows.completed(flow, equation.grid, field, start.sample)
    if field.squeeze(0).shape != equation.field_shape:
        raise InputError(f"{start.path} holds {len(start.field)} fields, and this equation has {equation.fields}")
    return field.squeeze(0)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from None
    if not settings:
        raise InputError(f"{path} holds no settings")
    if "initial" in settings and settings["initial"] not in get_args(InitialKind):
        settings["initial"] = str(path.parent / Path(str(settings["initial"])).expanduser())
    return {name.replace("-", "_"): value for name, value in settings.items()}


def _is_dataset(path: Path) -> bool:
    if not path.exists():
        return partial_path(path).exists()
    if path.suffix == ".partial":
        return True
    with open_arrays(path) as file:
        return "format_version" in file.attributes.get("", {})


def _last_frame(path: Path, sample: int) -> tuple[Start, dict[str, Any]]:
    with Dataset(path, allow_unfinished=True) as data:
        if not 0 <= sample < data.samples or not data.frames_written[sample] or data.physics is None:
            raise InputError(f"{path} has no equation, or no frame of sample {sample}, to continue from")
        last, viscosity = int(data.frames_written[sample]) - 1, data.viscosities([sample])
        stated = dict(data.physics) | {
            name: data.attributes[name] for name in ("spacing", "stepper", "tolerance") if name in data.attributes
        }
        stated |= {"dtype": data.dtype} | ({} if viscosity is None else {"viscosity": viscosity.item()})
        field = data.read(sample, last, last + 1).reshape(-1, *data.shape)
        if "restart" in data.file:  # the state on the computing grid, which may be finer than the frames
            equation = data.equation(sample, np.atleast_1d(data.attributes["grid"]).tolist())
            like = torch.zeros((equation.fields, *equation.grid.spectral_shape), dtype=field.dtype.to_complex())
            field = equation.grid.to_physical(_restored(data.file, last + 1, like)[0])
        return Start(data.path, field, float(data.times[last]), data.source, int(data.indices[sample])), stated


def _single_field(path: Path, variable: str | None, ndim: int) -> Start:
    """A field, or a velocity whose components are its first or last axis."""
    with open_arrays(path) as file:
        values = file.read(name := file.only(variable, range(ndim, ndim + 2))).squeeze()
    if values.ndim == ndim + 1 and values.shape[-1] == ndim:
        values = np.moveaxis(values, -1, 0)
    if values.ndim != ndim and values.shape[: values.ndim - ndim] != (ndim,):
        raise InputError(
            f"{name} in {path} has shape {values.shape}, which is neither a {ndim}-D field nor a {ndim}-D velocity"
        )
    if not np.isfinite(values).all():
        raise InputError(f"{name} in {path} holds NaN or infinite values")
    return Start(path, torch.from_numpy(np.ascontiguousarray(values)).view(-1, *values.shape[-ndim:]))

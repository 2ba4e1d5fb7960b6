"""Where a simulation starts: from a preset's random field, a user's field, or a dataset's last frame."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from torch_cfd._support.files import PARTIAL, partial_path
from torch_cfd._support.fingerprints import Fingerprint
from torch_cfd._support.flags import names_a_file, user_path
from torch_cfd.equations.base import Equation
from torch_cfd.equations.variables import MOMENTUM_KINDS
from torch_cfd.errors import InputError
from torch_cfd.runs import fields, flows
from torch_cfd.runs.catalogue import CLASSIC_PARAMETERS, FORCING_SETTINGS
from torch_cfd.runs.ensemble import Ensemble
from torch_cfd.runs.fields import Named
from torch_cfd.runs.presets import PRESETS, preset_named
from torch_cfd.runs.settings import Physics, RunSettings
from torch_cfd.runs.statistics import ROUNDING
from torch_cfd.storage import Dataset
from torch_cfd.storage.arrays import Snapshot, read_snapshot
from torch_cfd.storage.blueprint import digest

CONTINUED_SETTINGS = ("spacing", "stepper", "tolerance")


@dataclass(frozen=True)
class Start:
    """A user's initial field, with what its file says of it.

    Args:
        path: The file.
        variables: The field, by name.
        time: Its time.
        sample: Its index in its ensemble.
        source: A steady forcing by name, if the file has one that its settings do not describe.
        physics: The equation that a run of ours computed it with.
    """

    path: Path
    variables: dict[str, Named]
    time: float = 0.0
    sample: int = 0
    source: dict[str, Named] | None = None
    physics: Physics | None = None

    @property
    def origin(self) -> str:
        """A hash of the field and its time."""
        return f"{digest(_stacked(self.variables).numpy(), str(self.time)):016x}"

    @property
    def fingerprint(self) -> Fingerprint:
        """A hash of all that a run takes from the file, besides settings."""
        sources = [_stacked(self.source).numpy()] if self.source else []
        layout = json.dumps([(name, *variable.values.shape) for name, variable in self.variables.items()])
        return Fingerprint(f"{digest(self.origin, layout, *sources):016x}", lambda: self.origin)

    def continues(self, settings: RunSettings) -> bool:
        """Whether `settings` carry on the run that made the field, on the same grid or a finer one."""
        shape = _stacked(self.variables).shape[1:]
        is_as_fine = all(new >= old for new, old in zip(settings.computing_shape, shape))
        return (
            is_as_fine and self.physics is not None and self.physics.identity() == Physics.part_of(settings).identity()
        )


def configure(
    source: str | None,
    changes: Mapping[str, Any],
    variable: str | None = None,
    sample: int = 0,
    axes: str | None = None,
) -> tuple[RunSettings, Start | None]:
    """A simulation's settings. The user's override what the initial field's file states, which overrides a preset.

    Args:
        source: A preset's name, or a file with the initial field.
        changes: The user's settings. `preset` and `initial` among them override `source`.
        variable: The array to take from a file that has several.
        sample: The trajectory to take from a dataset.
        axes: The array's axes as letters, where its file does not tell them.
    """
    changes = dict(changes)
    if source is not None:
        changes.setdefault("initial" if source not in PRESETS and names_a_file(source) else "preset", source)
    preset = changes.pop("preset", None)
    defaults = RunSettings() if preset is None else preset_named(preset).settings
    if not names_a_file(changes.get("initial", "")):
        if variable or axes:
            raise InputError("--variable and --axes describe the initial field's file, and there is none")
        return flows.configured(defaults, changes, inherit=preset is not None), None

    path = user_path(changes.pop("initial"))
    defaults = defaults.but(initial="rest", min_grid=0)
    if _is_dataset(path):
        start, stated = _last_frame(path, sample)
        if changes.keys() & {"forcing", *FORCING_SETTINGS}:
            start = dataclasses.replace(start, source=None)
        settings = flows.configured(defaults.but(**stated), changes)
    else:
        settings = flows.configured(defaults, changes, inherit=preset is not None)
        request = {"axes": axes, "fields": settings.fields, "length_given": "length" in changes}
        snapshot = read_snapshot(path, settings.ndim, variable, settings.forcing != "none", **request)
        start, stated = _single_field(path, snapshot, settings)
        settings = settings.but(**{name: value for name, value in stated.items() if name not in changes})
    if settings.warmup < start.time:
        raise InputError(f"warmup is the time of the first stored frame, and {path} has reached t = {start.time:g}")
    return _with_mean_flow(settings, start), start


def starting_from(ensemble: Ensemble, start: Start) -> Ensemble:
    """The `ensemble` with the field, time and forcing of `start`, converted to its equation's variables."""
    settings = ensemble.settings

    def draw(flow: Equation, _: int) -> Tensor:
        fill = fields.random_channels(settings, flow.grid, start.sample)
        return fields.converted(start.variables, flow, fill, str(start.path))

    source = None
    if start.source is not None:
        flow = flows.build_equation(settings.but(forcing="none"), _stacked(start.source).shape[1:])
        if flow.holds_vorticity and _mean_velocity(start.source) is not None:
            raise InputError(
                f"the force in {start.path} has a mean, which a vorticity cannot feel; use --form velocity"
            )
        unforced = torch.zeros((1, *flow.grid.shape), dtype=torch.float64)
        source = fields.converted(start.source, flow, lambda _: unforced, f"the source in {start.path}")
    return dataclasses.replace(ensemble, draw=draw, source=source, t0=start.time, is_drawn=False)


def saved_state(file: h5py.File, frames: int, flow: Equation) -> tuple[Tensor, int]:
    """The state (field, *modes) of `flow` that `file` saved after so many `frames`, and which slot holds it."""
    slot = file["restart_frames"][0].tolist().index(frames)
    parts = torch.from_numpy(file["restart"][0, slot])
    return torch.view_as_complex(parts.view(flow.fields, *flow.grid.spectral_shape, 2)), slot


def _is_dataset(path: Path) -> bool:
    if not path.exists():
        return partial_path(path).exists()
    if path.suffix == PARTIAL:
        return True
    if not h5py.is_hdf5(path):
        return False
    try:
        with h5py.File(path, "r") as file:
            return "format_version" in file.attrs
    except OSError:
        return False  # the reader of single fields names the damage


def _last_frame(path: Path, sample: int) -> tuple[Start, dict[str, Any]]:
    """A dataset's last frame, and the settings that the file states."""
    with Dataset(path, allow_unfinished=True) as data:
        if not 0 <= sample < data.samples or not data.frames_written[sample] or data.physics is None:
            raise InputError(f"{path} has no equation, or no frame of sample {sample}, to continue from")
        physics = data.physics
        viscosity = data.viscosities([sample])
        if viscosity is not None:
            physics = physics.but(viscosity=viscosity.item())
        frames = int(data.frames_written[sample])
        time = float(data.times[frames - 1])
        has_state = "restart" in data.file  # on the computing grid, which may be finer than the frames
        shape = np.atleast_1d(data.attributes["grid"]).tolist() if has_state else data.shape
        flow = data.equation(sample, shape, forcing="none")
        if has_state:
            field = flow.to_field(saved_state(data.file, frames, flow)[0])
        else:
            field = data.read(sample, frames - 1, frames)[0]

        stored = data.source
        source = None if stored is None or _is_named(stored, physics, data.shape) else fields.by_name(flow, stored)
        index = int(data.indices[sample])
        start = Start(data.path, fields.by_name(flow, field), time, index, source, physics if has_state else None)
        stated = dict(physics) | {"resolution": shape, "warmup": time, "dtype": data.dtype}
        return start, stated | {name: data.attributes[name] for name in CONTINUED_SETTINGS if name in data.attributes}


def _is_named(source: Tensor, physics: Physics, shape: tuple[int, ...]) -> bool:
    """Whether a file's `source` says nothing beyond its settings. These then serve on any box and in any form."""
    named = flows.steady_source(physics, shape)
    return named is not None and bool((source - named).norm() <= ROUNDING * torch.finfo().eps * named.norm())


def _single_field(path: Path, snapshot: Snapshot, settings: RunSettings) -> tuple[Start, dict[str, Any]]:
    """A single field, and the settings that its file states."""
    field = snapshot.field
    flow = flows.build_equation(settings.but(forcing="none"), field.shape[1:])
    momentum = flow.momentum
    is_plane_flow = settings.ndim == 2 and momentum is not None and flow.flow_fields == momentum.size <= 2
    if snapshot.kind in MOMENTUM_KINDS and momentum is not None and len(field) <= settings.ndim:
        variables = {snapshot.kind: Named(snapshot.kind, field)}
    elif is_plane_flow and len(field) <= 2:
        kind = "vorticity" if len(field) == 1 else "velocity"
        variables = {kind: Named(kind, field)}
    elif len(field) in (flow.fields, flow.flow_fields):
        variables = {name: held for name, held in fields.by_name(flow, field).items() if len(held.values)}
    else:
        raise InputError(f"{path} holds {len(field)} fields, and this equation has {', '.join(flow.channel_names)}")
    stated = {"resolution": field.shape[1:], "warmup": 0.0, "dtype": str(field.dtype).removeprefix("torch.")}
    for name, value in snapshot.stated.items():
        if name in settings.arguments or name not in CLASSIC_PARAMETERS:
            stated[name] = value
    return Start(path, variables), stated


def _with_mean_flow(settings: RunSettings, start: Start) -> RunSettings:
    """A vorticity holds no mean velocity, so the equation carries it instead."""
    mean = _mean_velocity(start.variables)
    if mean is None or "velocity" in flows.kinds_of(settings).values():
        return settings
    size = _stacked(start.variables).square().mean().sqrt()
    is_negligible = mean.norm() <= settings.tolerance * size
    if "mean_flow" not in settings.arguments or (settings.drag and not is_negligible):
        if is_negligible:
            return settings
        cause = "drag slows it down" if "mean_flow" in settings.arguments else "this equation has no mean_flow"
        raise InputError(
            f"the velocity in {start.path} has the mean ({mean[0]:.3g}, {mean[1]:.3g}), which a vorticity cannot "
            f"follow, since {cause}. Use --form velocity, or remove the mean."
        )
    background = torch.tensor(settings.arguments["mean_flow"] or (0.0, 0.0), dtype=torch.float64)
    return settings.but(mean_flow=(background + mean).tolist())


def _mean_velocity(variables: Mapping[str, Named]) -> Tensor | None:
    """The mean (2,) of a 2-D velocity among the `variables`, if there is one beyond rounding."""
    for kind, values in variables.values():
        if kind == "velocity" and values.ndim == 3:
            mean = values.double().mean((1, 2))
            noise = ROUNDING * torch.finfo(values.dtype).eps * values.square().mean().sqrt()
            return mean if mean.norm() > noise else None
    return None


def _stacked(variables: Mapping[str, Named]) -> Tensor:
    return torch.cat([variable.values for variable in variables.values()])

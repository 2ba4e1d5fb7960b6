"""Settle an import's equation and times from the flags, the file, a preset and the layout's custom."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor

from data_gen.settings import Import
from torch_cfd.errors import InputError
from torch_cfd.runs import flows
from torch_cfd.runs.catalogue import CLASSIC_PARAMETERS, CLASSICS
from torch_cfd.runs.classes import class_of
from torch_cfd.runs.parts import keywords_of
from torch_cfd.runs.presets import preset_named
from torch_cfd.runs.settings import Physics
from torch_cfd.stepping.schedule import checked_times
from torch_cfd.storage.arrays import ArrayFile, Request, Trajectories
from torch_cfd.storage.arrays.discovery import as_written, stated_numbers

USUAL_EQUATIONS = {1: "burgers", 2: "navier-stokes-2d", 3: "navier-stokes-3d"}
NOT_PHYSICS = ("spacing", "start_time", "consecutive", "flip_sign")
ALWAYS_SHOWN = ("equation", "length", "viscosity", "drag", "forcing")
NESTED_PARAMETERS = ("forcing", "closure")
"""Any equation may have these among its `parameters`, where they are no settings of their own."""
TIME_ROUND_OFF = 4
"""Times are even if they lie within this many units in the last place of an even sequence."""


class Setting(NamedTuple):
    """A value, and who gave it."""

    value: Any
    origin: str


def request_of(file: ArrayFile, options: Import, flags: Mapping[str, Any]) -> Request:
    """What the user has said that helps to read the file.

    Args:
        file: The open file.
        options: The import's options.
        flags: The fields of `Physics` that the user gave.
    """
    request = Request(options.variable, options.axes, plain=options.plain, length_given="length" in flags)
    equation = flags.get("equation") or _preset_values(options).get("equation")
    if not equation or options.plain or _states_its_equation(file):
        return request
    said = _fitted_to(equation, _preset_values(options)) | _parameters_in(file, equation) | _flat(flags)
    said = {name: value for name, value in said.items() if name not in NOT_PHYSICS} | {"equation": equation}
    try:
        physics = flows.resolved(Physics(**said))
    except InputError:
        if "dimensions" in said or len(class_of(Physics(equation=equation)).dimensions) == 1:
            raise
        return dataclasses.replace(request, fields=_fields_in_any_dimension(said))
    return dataclasses.replace(request, ndim=physics.ndim, fields=physics.fields)


class Description:
    """The equation and the times of an import.

    A flag overrides the file, which overrides a preset, which overrides the layout's custom.

    Args:
        found: The file's trajectories.
        layout: The layout's name.
        options: The import's options.
        flags: The fields of `Physics` that the user gave.

    Attributes:
        settings: Each value that something gave, under its flag's name.
    """

    def __init__(self, found: Trajectories, layout: str, options: Import, flags: Mapping[str, Any]) -> None:
        self.found = found
        self.options = options
        given = options.model_dump(include={"spacing", "start_time", "flip_sign"}, exclude_defaults=True)
        layers = {
            "assumed": self._assumed(flags),
            f"the {layout} layout": found.customary,
            f"the preset {options.preset}": _preset_values(options),
            "the file": self._stated(),
            "a flag": _flat(flags) | given,
        }
        self.equation = next(layer["equation"] for layer in reversed(layers.values()) if "equation" in layer)
        layers["the file"] = _parameters_in(found.file, self.equation) | layers["the file"]
        self.settings: dict[str, Setting] = {}
        for origin, layer in layers.items():
            values = layer if origin == "a flag" else _fitted_to(self.equation, layer)
            self.settings |= {name: Setting(value, origin) for name, value in values.items()}
        if found.not_periodic and not options.plain:
            raise InputError(f"the flow is not periodic: {found.not_periodic}. --plain imports it for training alone.")
        self._require_complete(layout)

    def get(self, name: str, default: Any = None) -> Any:
        """The value of the setting `name`, or `default` if nothing gave one."""
        return self.settings[name].value if name in self.settings else default

    def origin(self, name: str) -> str:
        """Who gave the setting `name`."""
        return self.settings[name].origin if name in self.settings else "assumed"

    @property
    def physics(self) -> Physics | None:
        """The equation, or None for plain arrays."""
        if self.options.plain:
            return None
        values = {name: self.get(name) for name in self.settings if name not in NOT_PHYSICS}
        if self.equation not in CLASSICS:
            values.setdefault("dimensions", len(self.found.shape))
        physics = flows.resolved(Physics(**values))
        physics.refuse_unused(name for name in values if self.origin(name) == "a flag")
        return physics

    @property
    def length(self) -> tuple[float, ...]:
        """The box, which for plain arrays is 1 unless something gives it."""
        return Physics(equation=USUAL_EQUATIONS[len(self.found.shape)], length=self.get("length", 1.0)).length

    @property
    def times(self) -> np.ndarray:
        """The frames' times (frames,). The file's stay as they are, but for single-precision rounding."""
        even = self.get("start_time") + self.get("spacing") * np.arange(self.found.frames)
        stated = self.found.times
        if stated is None or self.origin("spacing") != "the file":
            return even
        moved = stated.astype(float) + (even[0] - float(stated[0]))
        is_rounded = np.abs(moved - even).max() <= TIME_ROUND_OFF * np.spacing(np.abs(stated).max())
        return even if is_rounded and stated.dtype == np.float32 else moved

    def table(self) -> str:
        """The values that matter, each with its origin."""
        physics = self.physics
        values = {}
        if physics is not None:
            usual = dict(Physics())
            values = {name: value for name, value in physics if name in ALWAYS_SHOWN or value != usual.get(name)}
            values |= values.pop("parameters", {})
        if self.viscosities is not None:
            values["viscosity"] = "one for each sample"
        values |= {name: self.get(name) for name in ("spacing", "start_time")}
        if not np.allclose(np.diff(self.times), values["spacing"], rtol=1e-3):
            values["spacing"] = f"uneven, {values['spacing']:g} on average"
        rows = [[name, _shown(value), self.origin(name)] for name, value in values.items()]
        return str(tabulate(rows, ["setting", "value", "from"], disable_numparse=True))

    @property
    def viscosities(self) -> Tensor | None:
        """Each sample's own (sample,), if the file gives them and no flag overrides them."""
        if "viscosity" not in self.found.per_sample or self.origin("viscosity") != "the file":
            return None
        return torch.from_numpy(self.found.per_sample["viscosity"])

    def _assumed(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        assumed: dict[str, Any] = {"equation": USUAL_EQUATIONS[len(self.found.shape)], "start_time": 0.0}
        if self.options.plain or self.found.frames == 1:
            assumed["spacing"] = 1.0
        if flags.get("equation") == "kuramoto-sivashinsky":
            assumed["viscosity"] = 1.0  # the usual scaling
        return assumed

    def _stated(self) -> dict[str, Any]:
        found = self.found
        stated = dict(found.stated)
        if "viscosity" in found.per_sample:
            stated.setdefault("viscosity", float(found.per_sample["viscosity"].min()))
        if self.options.swap_axes and "length" in stated:
            stated["length"] = np.ravel(stated["length"])[::-1].tolist()
        if found.times is not None:
            times = checked_times(as_written(found.times))
            stated["start_time"] = float(times[0])
            if found.frames > 1:
                stated["spacing"] = float(times[-1] - times[0]) / (found.frames - 1)
        return stated

    def _require_complete(self, layout: str) -> None:
        needed = ("length", "viscosity", "spacing") if self.equation in CLASSICS else ("length", "spacing")
        missing = [f"--{name}" for name in needed if name not in self.settings]
        if self.options.plain or not missing:
            return
        view = self.found.views[0]
        hints = [f"Note: {note}." for note in self.found.notes]
        if layout == "array" and view.axes in ("ntxy", "ntcxy"):
            hints.append("If it is PINO's, pass --layout pino, and if exponax's or APEBench's, --layout apebench.")
        raise InputError(
            f"the file does not state {', '.join(missing)}. Give the flags, a --preset, or --plain for training "
            f"without an equation. {' '.join(hints)}".rstrip()
        )


def _preset_values(options: Import) -> dict[str, Any]:
    if not options.preset:
        return {}
    settings = preset_named(options.preset).settings
    return dict(Physics.part_of(settings)) | {"spacing": settings.spacing, "start_time": settings.warmup}


def _fields_in_any_dimension(said: Mapping[str, Any]) -> dict[str, int]:
    """The variables of an equation that leaves its number of axes to the file."""
    failures = []
    for ndim in USUAL_EQUATIONS:
        try:
            return flows.resolved(Physics(**said, dimensions=ndim)).fields
        except ValueError as error:
            failures.append(error)
    raise failures[0]


def _states_its_equation(file: ArrayFile) -> bool:
    """Whether the file is one of this project's datasets or exports."""
    return any("format_version" in attributes for attributes in file.attributes.values())


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    """Settings with each of their `parameters` under its own name, but for the `NESTED_PARAMETERS`."""
    flat = {name: value for name, value in values.items() if name != "parameters"}
    for name, value in values.get("parameters", {}).items():
        owner = flat.setdefault("parameters", {}) if name in NESTED_PARAMETERS else flat
        owner[name] = value
    return flat


def _own_parameters(equation: str) -> list[str]:
    if equation in CLASSICS:
        return list(CLASSICS[equation].parameters)
    return list(keywords_of(class_of(Physics(equation=equation))))


def _fitted_to(equation: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Settings without the parameters that only another equation has."""
    if values.get("equation") == equation:
        return _flat(values)
    foreign = {*CLASSIC_PARAMETERS, *values.get("parameters", {}), "parameters", "dimensions"}
    foreign -= set(_own_parameters(equation))
    return {name: value for name, value in _flat(values).items() if name not in foreign}


def _parameters_in(file: ArrayFile, equation: str) -> dict[str, Any]:
    """The file's numbers that are named like parameters of an equation that is not a classic one."""
    if equation in CLASSICS or _states_its_equation(file):
        return {}
    numbers = {name: stated_numbers(file, (name.lower(),)) for name in _own_parameters(equation)}
    return {name: np.squeeze(values).tolist() for name, values in numbers.items() if values is not None}


def _shown(value: Any) -> str:
    if isinstance(value, tuple | list):
        return " ".join(map(_shown, value))
    return f"{value:.9g}" if isinstance(value, float) else str(value)

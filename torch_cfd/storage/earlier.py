"""The hashes by which release 0.1 knew a dataset. Its models and unfinished outputs record them, so none may change."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch_cfd.storage.blueprint import digest, recorded_settings

if TYPE_CHECKING:
    from torch_cfd.storage.reader import Dataset

PHYSICS = (
    *("equation", "form", "length", "viscosity", "drag", "hyperviscosity", "hyperviscosity_order", "beta"),
    *("mean_flow", "diffusivities", "reaction_rates", "forcing", "forcing_wavenumber", "forcing_amplitude"),
    *("injection_rate", "correlation_time", "dealias", "seed"),
)
TRAJECTORY = (
    *(name for name in PHYSICS if name not in ("form", "dealias")),
    *("initial", "initial_wavenumber", "initial_amplitude", "viscosity_max"),
)
DEFAULT_WAVENUMBER = 4
"""It stayed an int unless the settings were copied, and JSON tells that from 4.0."""


def earlier_fingerprint(data: "Dataset") -> str:
    """A hash of the description of `data`, and of each sample's last frame."""
    physics = {name: getattr(data.physics, name) for name in PHYSICS} if data.physics else {}
    if physics and "forcing_wavenumber" not in data.attributes:
        physics["forcing_wavenumber"] = DEFAULT_WAVENUMBER
    arrays = [data.file[name][:] for name in ("source", "viscosity") if name in data.file]
    last_frames = (digest(data.values(sample, -1)) for sample in range(data.samples))
    return f"{digest(physics, data.times, *arrays, *last_frames):016x}"


def earlier_numbers(data: "Dataset") -> Iterator[list[int]]:
    """The trajectory numbers that the job behind `data` could have given. They hung on how the settings were spelt."""
    job = recorded_settings(data.file)
    is_drawn = job.get("command") in ("generate", "simulate") and not job.get("code")
    if not is_drawn or job.get("parameters") or not job.keys() >= set(TRAJECTORY):
        return
    if job["initial"] == "taylor-green":
        del job["seed"]
    spellings = {name: _spellings(name, job[name], len(data.shape)) for name in TRAJECTORY if name in job}
    for values in itertools.product(*spellings.values()):
        family = digest(dict(zip(spellings, values)), job.get("initial_field", ""))
        yield [digest(family, index) for index in data.indices.tolist()]


def _spellings(name: str, value: Any, ndim: int) -> list[Any]:
    if name == "length" and len(set(value)) == 1:
        return [value[:1], value[:1] * ndim]
    if name.endswith("wavenumber") and value == DEFAULT_WAVENUMBER:
        return [DEFAULT_WAVENUMBER, float(DEFAULT_WAVENUMBER)]
    return [value]

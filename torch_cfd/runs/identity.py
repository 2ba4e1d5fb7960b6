"""What makes two runs the same job, and two samples the same trajectory."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_cfd import initial
from torch_cfd._support.fingerprints import Fingerprint
from torch_cfd._support.jobs import Job
from torch_cfd.runs.catalogue import CLASSIC_PARAMETERS, EQUATIONS, FORCING_SETTINGS
from torch_cfd.runs.ensemble import Ensemble
from torch_cfd.runs.parts import names_code
from torch_cfd.runs.settings import canonical
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.storage.blueprint import digest

TRAJECTORY_SETTINGS = {
    *("equation", "parameters", "dimensions", "length", *CLASSIC_PARAMETERS, "reaction_rates"),
    *("forcing", *FORCING_SETTINGS, "seed", "initial", "initial_wavenumber", "initial_amplitude", "viscosity_max"),
}
"""They decide a trajectory's number, which trained models remember. Adding one would change every number."""

PROBE_DIGITS = 9
"""Enough to show any edit that matters, and too few to show how a processor rounds."""
PROBE_TIMES = (0.0, (math.sqrt(5) - 1) / 2, 1.0)
"""As shares of the time up to the second frame. One is irrational, to miss the zeros of a periodic forcing."""


def job_of(ensemble: Ensemble, **more: Any) -> Job:
    """The job that runs `ensemble`, with `more` settings of its command."""
    settings = ensemble.settings.model_dump() | more
    if _depends_on_code(ensemble, more):
        settings["code"] = Fingerprint(f"{_probe(ensemble):016x}")
    return Job(settings, canonical=canonical)


def trajectory_numbers(ensemble: Ensemble, job: Job, indices: Sequence[int], origin: str = "") -> np.ndarray:
    """A number for each sample, (sample,). For a built-in flow it is the same on any grid, at any times, in any form.

    Args:
        ensemble: The samples.
        job: What `job_of` gave for them.
        indices: The samples' indices.
        origin: Identifies an initial field that came from a file.
    """
    settings = ensemble.settings
    start = settings.normalised().model_dump(include=TRAJECTORY_SETTINGS)
    if settings.initial == "taylor-green":
        del start["seed"]
    if settings.initial == "power-law":
        start["initial_slope"] = settings.initial_slope
    family = digest(start, origin + job.settings.get("code", ""))
    return np.array([digest(family, index) for index in indices])


def _depends_on_code(ensemble: Ensemble, more: dict[str, Any]) -> bool:
    """Whether the settings leave something unsaid. A file that a run starts from has a fingerprint of its own."""
    settings = ensemble.settings
    if settings.equation not in EQUATIONS or names_code(settings.parameters):
        return True
    return not more.get("initial_field") and (not ensemble.is_drawn or ensemble.source is not None)


@torch.no_grad()
def _probe(ensemble: Ensemble) -> int:
    """A hash of what a user's code does: of its first initial field, and of its terms on a fixed random state."""
    flow = ensemble.example
    noise = initial.white_spectrum(flow.grid, 0, flow.fields)[None]
    state = flow.constrained(noise / noise.norm())
    integrator = Integrator(flow, state, compiled=False)
    span = ensemble.settings.warmup + ensemble.settings.spacing
    results = [flow.to_state(ensemble.initial_field(0)), flow.linear_term().symbols]
    results += [integrator.nonlinear(state, share * span, None) for share in PROBE_TIMES]
    return digest(" ".join(map(_summary, results)))


def _summary(values: Tensor) -> str:
    """The size of a tensor, and a number that depends on its direction."""
    flat = torch.view_as_real(values.to("cpu", torch.complex128).resolve_conj()).flatten()
    pattern = torch.arange(1, len(flat) + 1, dtype=torch.float64).sin()
    size = flat.norm()
    turned = (flat + pattern * size / pattern.norm()).norm()
    return f"{size:.{PROBE_DIGITS}g} {turned:.{PROBE_DIGITS}g}"

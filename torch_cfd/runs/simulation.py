"""One simulation, streamed to a file from which it can continue."""

import logging
import math
from pathlib import Path
from typing import Any

import h5py
import torch

from torch_cfd._support.files import require_distinct
from torch_cfd._support.flags import shown
from torch_cfd._support.progress import progress
from torch_cfd.errors import InputError
from torch_cfd.runs import starts
from torch_cfd.runs.ensemble import Ensemble
from torch_cfd.runs.grids import shape_text, with_suitable_grid
from torch_cfd.runs.identity import job_of
from torch_cfd.runs.recording import Recorder, require_resources, run_blueprint, warn_if_unresolved
from torch_cfd.runs.settings import RunSettings
from torch_cfd.runs.starts import Start, saved_state
from torch_cfd.runs.statistics import reported
from torch_cfd.storage import Dataset, Writer, writing

logger = logging.getLogger(__name__)

POINTS_PER_RESTART = 2**16
"""Small grids save their state for a restart every few frames, and large ones at each."""
RESTART_SLOTS = 2
"""While one is written, the other still holds a whole state."""
SHOWN_PARAMETERS = ("viscosity", "drag")
"""The first line shows these even if they are 0."""


def simulate(
    settings: RunSettings,
    path: Path,
    start: Start | None = None,
    sample: int = 0,
    device: torch.device | str = "cpu",
    overwrite: bool = False,
    extend: bool = False,
) -> list[dict[str, float]]:
    """Write one trajectory, or finish one that was stopped.

    Args:
        settings: The flow and its frames, as `starts.configure` gives them.
        path: The file.
        start: A user's initial field, in place of the kind that the settings name.
        sample: Which random initial field.
        device: Where to compute.
        overwrite: Do the work again, and replace a file that was made with other settings.
        extend: Add frames to a file that has fewer.

    Returns:
        The time and the equation's reported quantities, for the initial field and for the last frame.
    """
    device = torch.device(device)
    if sample < 0:
        raise InputError(f"sample must be 0 or more; got {sample}")
    ensemble = Ensemble.of(settings)
    require_resources(ensemble, 1, path)
    require_distinct(path, *([start.path] if start else []))
    if start:
        ensemble = starts.starting_from(ensemble, start)
        sample = start.sample
    job = job_of(ensemble, command="simulate", sample=sample, initial_field=start.fingerprint if start else "")
    if not (start and start.continues(ensemble.settings)):
        ensemble = with_suitable_grid(ensemble, job, path, overwrite and not extend, device)
    logger.info("%s", _headline(ensemble))

    flow = ensemble.example
    blueprint = run_blueprint(ensemble, job, [sample], start.origin if start else "")
    blueprint.extensible = "frames"
    state_size = 2 * flow.fields * math.prod(flow.grid.spectral_shape)  # real and imaginary parts
    dims = ("sample", "restart_slot", "restart_value")
    blueprint.add("restart", dims, restart_slot=RESTART_SLOTS, restart_value=state_size)
    blueprint.add("restart_frames", dims[:2], "int64")

    first = {"time": ensemble.t0} | reported(flow, ensemble.initial_field(sample))
    with writing(path, blueprint, overwrite, extend) as writer:
        if writer is not None:
            _record(Recorder(ensemble, blueprint, [0], device), writer, ensemble.t0)
    logger.info("%s is up to date." if writer is None else "Wrote %s.", path)
    with Dataset(path) as result:
        warn_if_unresolved(ensemble, result.file["spectral_tail"][:])
        final, _ = saved_state(result.file, settings.frames, flow)
    last = {"time": blueprint.times[-1]} | reported(flow, flow.to_field(final).double())
    return [first, last]


def _record(recorder: Recorder, writer: Writer, t0: float) -> None:
    """Each stretch starts from the saved state alone, so a continued run repeats an unbroken one bit for bit."""
    flow = recorder.integrator.equation
    times = writer.blueprint.times
    stretch = max(1, POINTS_PER_RESTART // math.prod(flow.grid.shape))
    done = int(writer.frames_written[0])
    slot = 0
    if done:
        with h5py.File(writer.path, "r") as file:
            state, slot = saved_state(file, done, flow)
            recorder.state = state[None].to(recorder.state)
            recorder.tails = file["spectral_tail"][:]
    with progress("simulate", len(times), done) as bar:
        while done < len(times):
            stop = min(len(times), done + stretch) if done else 1  # the warm-up is saved as soon as it ends
            slot = (slot + 1) % RESTART_SLOTS
            for piece in recorder.pieces(times[done - 1] if done else t0, done, stop):
                writer.store(piece)
                del piece  # a large grid needs the room
            writer.put("restart", (0, slot), torch.view_as_real(recorder.state).cpu().numpy())
            writer.put("restart_frames", (0, slot), stop)
            writer.frames_written[0] = stop
            writer.commit()
            bar.update(stop - done)
            done = stop


def _headline(ensemble: Ensemble) -> str:
    settings = ensemble.settings
    words = [f"{settings.equation} on {shape_text(ensemble.shape)}"]
    words.append("length " + " × ".join(f"{side:g}" for side in settings.length))
    changed = {*SHOWN_PARAMETERS, *settings.identity(), *settings.parameters}
    arguments = settings.arguments
    forcings = [settings.forcing if ensemble.source is None else "from the file", _brief(arguments.pop("forcing", ""))]
    words += [f"{name} {_brief(value)}" for name, value in arguments.items() if name in changed]
    words.append("forcing " + (" + ".join(name for name in forcings if name not in ("", "none")) or "none"))
    return ", ".join(words)


def _brief(value: Any) -> str:
    """A parameter as it would be typed, but a closure or a forcing by its kind alone."""
    parts = value if isinstance(value, list) else [value]
    if parts and all(isinstance(part, dict) for part in parts):
        return " + ".join(str(part.get("kind", "of your own")) for part in parts)
    return shown(value)

"""Many samples of one flow."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from torch_cfd._support import cluster
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.runs.ensemble import Ensemble, InitialFunction
from torch_cfd.runs.grids import with_suitable_grid
from torch_cfd.runs.identity import job_of
from torch_cfd.runs.presets import preset_named
from torch_cfd.runs.recording import Recorder, frame_bytes, require_resources, run_blueprint, warn_if_unresolved
from torch_cfd.runs.settings import RunSettings
from torch_cfd.storage import Dataset, Piece, fill

logger = logging.getLogger(__name__)

MOST_SAMPLES = 10**7
BATCH_BYTES = {"cpu": 2**20, "cuda": 2**26}
"""Fields solved together: enough to share the cost of choosing steps, and few enough that a kill loses little."""
LARGEST_BATCH = 256


def generate(
    flow: Equation | RunSettings | str,
    samples: int,
    path: Path | str,
    first_sample: int = 0,
    device: torch.device | str = "cpu",
    overwrite: bool = False,
    extend: bool = False,
    preset: str = "",
    *,
    initial: InitialFunction | str | None = None,
    **settings: Any,
) -> Path:
    """Write a dataset of a flow's trajectories, or finish one that was stopped.

    A sample depends only on the flow, the settings and its index. Under `torchrun` the processes share the work.

    Args:
        flow: An equation, which is computed on its own grid; the name of a preset; or settings.
        samples: The number of trajectories.
        path: The file.
        first_sample: The index of the first one.
        device: Where to compute.
        overwrite: Do the work again, and replace a file that was made with other settings.
        extend: Add samples to a file that has fewer.
        preset: A name to record, which selects the defaults of `fno train`.
        initial: A function `initial(grid, key)` that returns one sample's fields, ([field,] *grid.shape), for the
            key (seed, index), as those of `torch_cfd.initial` do. Or the name of a kind, as for `--initial`.
        **settings: Values under the names of `data-gen`'s flags, such as `frames`, `spacing`, `warmup`,
            `resolution`, `dtype` and `seed`.

    Returns:
        The file's path.
    """
    if not 1 <= samples <= MOST_SAMPLES or first_sample < 0:
        raise InputError(f"samples must be from 1 to {MOST_SAMPLES:,}, and the first one's index 0 or more")
    if isinstance(flow, str):
        preset = preset or flow
        flow = preset_named(flow).settings
    path = Path(path)
    device = torch.device(device)
    indices = range(first_sample, first_sample + samples)

    ensemble = Ensemble.of(flow, initial, **settings)
    require_resources(ensemble, samples, path)
    ensemble.initial_field(indices[-1])  # refuses, before any file is made, a field that the grid cannot hold
    job = job_of(ensemble, command="generate", samples=samples, first_sample=first_sample)
    ensemble = with_suitable_grid(ensemble, job, path, overwrite and not extend, device)
    blueprint = run_blueprint(ensemble, job, indices)
    blueprint.extensible = "samples"
    blueprint.attributes["preset"] = preset
    frames = ensemble.settings.frames

    def compute(rows: list[int]) -> Iterator[Piece]:
        return Recorder(ensemble, blueprint, rows, device).pieces(0.0, 0, frames)

    if fill(path, blueprint, compute, _batch(ensemble, device), "generate", overwrite, extend) and cluster.is_leader():
        with Dataset(path) as data:
            warn_if_unresolved(ensemble, data.file["spectral_tail"][:])
        logger.info("Wrote %d trajectories of %d frames to %s.", samples, frames, path)
    return path


def _batch(ensemble: Ensemble, device: torch.device) -> int:
    """Below three dimensions each thread takes a sample of its own."""
    least = torch.get_num_threads() if len(ensemble.shape) < 3 else 1
    fitting = BATCH_BYTES[device.type] // frame_bytes(ensemble, ensemble.shape)
    return max(least, min(fitting, LARGEST_BATCH))

"""Many samples of one flow."""

from collections.abc import Iterator
from pathlib import Path

import torch

from torch_cfd._support import cluster
from torch_cfd.errors import InputError
from torch_cfd.runs import flows
from torch_cfd.runs.recording import Recorder, flow_blueprint, sample_bytes, warn_if_unresolved
from torch_cfd.runs.settings import Flow
from torch_cfd.storage import Dataset, Piece, fill

MOST_SAMPLES = 10**7
BATCH_BYTES = {"cpu": 2**20, "cuda": 2**26}
"""Fields solved together: enough to share the cost of choosing steps, and few enough that a kill loses little."""


def generate(
    flow: Flow,
    samples: int,
    path: Path | str,
    first_sample: int = 0,
    device: torch.device | str = "cpu",
    overwrite: bool = False,
    extend: bool = False,
    preset: str = "",
) -> None:
    """Write the samples `first_sample`, `first_sample` + 1, … of a flow, or finish doing so.

    A sample depends only on the flow's settings and its index. Under `torchrun` the processes share the work.
    The name `preset` is recorded, and selects the defaults of `fno train`.
    """
    if not 1 <= samples <= MOST_SAMPLES or first_sample < 0:
        raise InputError(f"samples must be from 1 to {MOST_SAMPLES:,}, and the first one's index 0 or more")
    path, device, indices = Path(path), torch.device(device), range(first_sample, first_sample + samples)
    batch = max(
        torch.get_num_threads() if flow.ndim < 3 else 1, min(BATCH_BYTES[device.type] // sample_bytes(flow), 256)
    )
    flows.initial_field(flow, indices[-1])  # refuses, before any file is made, a field that the grid cannot hold
    blueprint = flow_blueprint(flow, indices, command="generate", samples=samples, first_sample=first_sample)
    blueprint.extensible = "samples"
    blueprint.attributes["preset"] = preset

    def compute(rows: list[int]) -> Iterator[Piece]:
        members = [indices[row] for row in rows]
        equation = flows.build_equation(flow, flow.computing_shape, members, flows.viscosities(flow, members))
        fields = torch.stack([flows.initial_field(flow, index) for index in members])
        state = equation.to_state(fields.to(device, getattr(torch, flow.dtype)))
        return Recorder(flow, blueprint, equation, state, rows).pieces(0.0, 0, flow.frames)

    if fill(path, blueprint, compute, batch, "generate", overwrite, extend) and cluster.is_leader():
        with Dataset(path) as data:
            warn_if_unresolved(data.file["spectral_tail"][:])
        print(f"Wrote {samples} trajectories of {flow.frames} frames to {path}.")

import numpy as np
import pytest
import torch

from torch_cfd.storage import Blueprint, Piece, fill


@pytest.fixture(scope="session")
def write():
    """Store frames (sample, time, [field,] *shape) as a dataset with no equation, and return its path."""

    def write(path, frames, fields=None, ndim=2, length=1.0, times=None):
        frames = torch.as_tensor(frames)
        times = np.arange(frames.shape[1]) if times is None else times
        dtype = str(frames.dtype).removeprefix("torch.")
        shape = frames.shape[-ndim:]
        blueprint = Blueprint(
            {"by": "test"}, fields or {"vorticity": 0}, range(len(frames)), times, shape, length, dtype
        )
        fill(path, blueprint, lambda rows: [Piece(rows, 0, blueprint.split(frames[rows]))], 64, "", overwrite=True)
        return path

    return write

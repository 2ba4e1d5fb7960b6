"""Files in format version 1, which every release must open. Never write them again."""

from pathlib import Path

import numpy as np
import pytest
from helpers import error

import fno
import torch_cfd as cfd
from torch_cfd.storage import Dataset

FOLDER = Path(__file__).with_name("version1")


def test_the_dataset_opens_and_satisfies_its_equation():
    with Dataset(FOLDER / "data.h5") as data:
        assert (data.samples, data.shape, data.length, data.physics.viscosity) == (3, (12, 10), (1, 1), 1e-3)
        assert data.times == pytest.approx(5 + 0.2 * np.arange(6))
        for sample in range(3):
            frames = data.read(sample)
            assert error(cfd.solve(data.equation(sample), frames[0], data.times, 0.02, t0=5.0), frames) < 1e-8


@pytest.mark.parametrize("kind", ["st-fno", "fno3d", "dcnn", "unet", "lstm", "node"])
def test_each_model_gives_its_stored_forecast(kind):
    model = fno.load(FOLDER / f"{kind}.safetensors")
    with Dataset(FOLDER / "data.h5") as data, np.load(FOLDER / "forecasts.npz") as forecasts:
        assert error(model(data.read(2, 0, 3)[None]), forecasts[kind]) < 1e-5
        assert model.provenance["seen"] == sorted(data.trajectories[:2].tolist())

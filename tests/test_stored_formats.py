"""Files in format version 1, which every release must open. Never write them again."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import error

import fno
import torch_cfd as cfd
from fno.data.windows import unseen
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


# tests/version1/jobs holds what these commands wrote in release 0.1. The first has a flag that changes nothing.
GENERATE = (
    "data-gen forced-turbulence --grid 12 --resolution 8 --warmup 1 --frames 6 --length 1 1 --dt 0.05 "
    "--hyperviscosity-order 3"
)
SIMULATE = (
    "torch-cfd simulate kolmogorov --grid 12 --resolution 12 --viscosity 0.5 --warmup 0 --dt 0.02 --dtype float64"
)
TRAIN = "fno train generated.h5 --in-steps 2 --out-steps 2 --width 2 --modes 2 --layers 1 --latent-steps 2 --epochs 2"
IMPORT = "data-gen import foreign.npy --preset forced-turbulence --out imported.h5"
PREDICT = "fno predict generated.h5 --model trained --out predicted.h5"


@pytest.fixture
def old_jobs(tmp_path):
    shutil.copytree(FOLDER / "jobs", tmp_path, dirs_exist_ok=True)


def frames_of(path):
    with Dataset(path) as data:
        return torch.stack([data.read(sample) for sample in range(data.samples)])


def unseen_rows(model, path):
    with Dataset(path) as data:
        return list(unseen(fno.load(model), data))


@pytest.mark.parametrize(
    "line",
    [
        f"{GENERATE} --samples 12 --out generated.h5",
        GENERATE.replace("1 1", "1").replace("order 3", "order 2") + " --samples 12 --out generated.h5",
        f"{SIMULATE} --frames 3 --out simulated.h5",
        f"{TRAIN} --out trained",
        IMPORT,
        PREDICT,
    ],
)
def test_finished_outputs_are_up_to_date(run, old_jobs, line):
    assert "up to date" in run(line)


@pytest.mark.parametrize(
    ("line", "name"), [(f"{GENERATE} --samples 12 --out generated.h5", "generated.h5"), (IMPORT, "imported.h5")]
)
def test_an_unfinished_dataset_resumes(run, old_jobs, line, name):
    expected = frames_of(name)
    with h5py.File(Path(name).rename(f"{name}.partial"), "r+") as file:
        file["frames_written"][2:] = 0
        file["vorticity"][2:] = 0
        file["vorticity"][0] = expected[0] = 7  # it stays only if the finished samples are kept
    run(line)
    assert error(frames_of(name)[1:], expected[1:]) < 1e-5
    assert torch.equal(frames_of(name)[0], expected[0])


def test_an_extended_dataset_keeps_its_frames_and_its_held_out_split(run, old_jobs):
    before = frames_of("generated.h5")
    assert unseen_rows("trained", "generated.h5") == [11]
    run(GENERATE, "--samples", 14, "--out", "generated.h5", "--extend")
    assert torch.equal(frames_of("generated.h5")[:12], before)
    assert unseen_rows("trained", "generated.h5") == [11, 12, 13]


@pytest.mark.parametrize("change", ["", "--length 1 --warmup 2 --resolution 12"])
def test_the_same_flow_generated_again_counts_as_seen(run, old_jobs, change):
    run(f"{GENERATE} {change}", "--samples", 13, "--out", "again.h5")
    assert unseen_rows("trained", "again.h5") == [11, 12]


def test_a_simulation_extends_as_if_unbroken(run, old_jobs):
    run(SIMULATE, "--frames", 5, "--out", "simulated.h5", "--extend")
    run(SIMULATE, "--frames", 5, "--out", "unbroken.h5")
    assert error(frames_of("simulated.h5"), frames_of("unbroken.h5")) < 1e-12


def test_a_paused_training_ends_with_the_model_and_split_that_it_would_have_had(run, old_jobs):
    run(TRAIN, "--out", "paused")
    resumed, unbroken = fno.load("paused"), fno.load("trained")
    history = frames_of("generated.h5")[:, :2]
    assert error(resumed(history), unbroken(history)) < 1e-4
    assert unseen_rows("paused", "generated.h5") == [11]

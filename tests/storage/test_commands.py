"""The rules for reruns and files, through every command that follows them."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import TINY_MODEL, error, flags

from torch_cfd.storage import Dataset

TRAIN = " ".join(["fno train data.h5 --epochs 1", *flags(TINY_MODEL)])
PREDICT = "fno predict data.h5 --model model"
FINETUNE = "finetune --data data.h5 --model model"
IMPORT = "data-gen import frames.npy --preset forced-turbulence"
GENERATE = "data-gen forced-turbulence --grid 12 --resolution 12 --warmup 0 --frames 2"


@pytest.fixture(autouse=True)
def inputs(tmp_path, dataset, model_folder):
    shutil.copy(dataset, tmp_path / "data.h5")
    shutil.copytree(model_folder, tmp_path / "model")
    with Dataset(dataset) as data:
        np.save(tmp_path / "frames.npy", np.stack([data.read(row, 0, 3) for row in range(3)]))


def edit_inputs():
    """One value, in the middle of a held-out trajectory."""
    with h5py.File("data.h5", "r+") as file:
        file["vorticity"][-1, 2, 3, 4] += 1e-9
    np.load("frames.npy", mmap_mode="r+")[1, 1, 3, 4] += 1e-9


@pytest.mark.parametrize("line", [TRAIN, PREDICT, FINETUNE, IMPORT])
def test_an_edited_input_is_noticed_and_overwrite_forces_the_work(run, line):
    line += " --out result"
    run(line)
    assert "up to date" in run(line)
    assert "up to date" not in run(line, "--overwrite")
    edit_inputs()
    assert "has changed" in run(line, status=1)
    run(line, "--overwrite")
    assert "up to date" in run(line)


@pytest.mark.parametrize("model", ["model", "model/model.safetensors"])
@pytest.mark.parametrize("command", ["fno predict data.h5", "finetune --data data.h5", "fno export"])
def test_the_models_file_is_no_output(run, command, model):
    path = Path("model/model.safetensors")
    before = path.read_bytes()
    run(command, "--model", model, "--out", path, "--overwrite", status=1)
    assert path.read_bytes() == before


@pytest.mark.parametrize("out", ["data.h5", "data.h5.partial"])
@pytest.mark.parametrize("source", ["data.h5", "data.h5.partial"])
@pytest.mark.parametrize(
    "command", ["torch-cfd simulate --frames 2", "fno predict --model model", "finetune --model model --data"]
)
def test_an_inputs_partial_file_is_no_output(run, command, source, out):
    partial = Path("data.h5").rename("data.h5.partial")
    before = partial.read_bytes()
    name, first, *rest = command.split()
    arguments = [first, source, *rest] if name != "finetune" else [first, *rest, source]
    assert "is an input" in run(name, *arguments, "--out", out, "--overwrite", status=1)
    assert partial.read_bytes() == before


def test_no_old_layers_stay(run):
    run(FINETUNE, "--save-layers", "--samples", 2)
    run(FINETUNE, "--save-layers", "--samples", 1, "--overwrite")
    assert [path.name for path in Path("runs/refined-layers").iterdir()] == ["18.safetensors"]


@pytest.mark.parametrize("spelling", ["--length 1 1", "--mean-flow 0 0", "--hyperviscosity-order 3"])
def test_another_spelling_of_a_flow_is_the_same_job_with_the_same_numbers(run, spelling):
    run(GENERATE, "--samples", 2, "--out", "a.h5")
    assert "up to date" in run(f"{GENERATE} {spelling}", "--samples", 2, "--out", "a.h5")
    run(f"{GENERATE} {spelling}", "--samples", 2, "--out", "b.h5")
    with Dataset("a.h5") as first, Dataset("b.h5") as second:
        assert first.trajectories.tolist() == second.trajectories.tolist()
        assert first.physics.identity() == second.physics.identity()
        assert error(second.read(1), first.read(1)) < 1e-6


def test_numbers_survive_export_and_import(run):
    run("data-gen export data.h5 --out well.hdf5")
    run("data-gen import well.hdf5 --viscosity 0.002 --out back.h5")
    with Dataset("data.h5") as first, Dataset("back.h5") as second:
        assert first.trajectories.tolist() == second.trajectories.tolist()

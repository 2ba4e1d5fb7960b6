"""The split, what counts as seen, and defaults that follow the data."""

import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from helpers import TINY_MODEL, error, flags
from hypothesis import given, settings
from hypothesis import strategies as st

import fno
import torch_cfd as cfd
from fno.data.splits import split
from fno.training.recipes import plan
from torch_cfd.storage import Dataset

QUICK = "fno train --epochs 1 --windows 2 --width 4 --modes 3 --layers 1"
SMALL = "--grid 16 --resolution 16"


def waves(samples, frames, n=12):
    """(sample, time, x, y): two travelling waves of unrelated speeds, which never repeat."""
    phases = np.random.default_rng(0).uniform(0, 7, (2, samples, 1, 1, 1))
    x = 2 * np.pi * np.arange(n) / n
    t = np.arange(frames)[:, None, None]
    return np.sin(x[:, None] - 0.3 * t + phases[0]) + np.cos(2 * x - 0.17 * np.sqrt(2) * t + phases[1])


def imported(run, array, name="runs/data.h5", *more):
    np.save("frames.npy", array)
    run("data-gen import frames.npy --plain --overwrite --out", name, *more)
    return name


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 40)), min_size=1, max_size=30),
    st.integers(4, 30),
    st.none() | st.integers(0, 3),
    st.none() | st.integers(1, 3),
    st.booleans(),
)
def test_no_frame_lies_on_two_sides(places, frames, validation, held_out, consecutive):
    runs, offsets = np.array(places).T
    data = SimpleNamespace(
        path="data.h5",
        times=range(frames),
        trajectories=100 * runs + offsets,
        content=SimpleNamespace(placement=(runs, offsets)),
        attributes={"consecutive": consecutive},
    )
    try:
        *parts, _ = split(data, validation, held_out, window=3)
    except cfd.InputError as refusal:
        assert "too few" in str(refusal)
        return
    used = [{(runs[row], offsets[row] + i) for row, start, stop in part for i in range(start, stop)} for part in parts]
    assert used[0] and used[2]
    assert sum(map(len, used)) == len(set.union(*used))
    assert all(0 <= start <= stop - 3 and stop <= frames for part in parts for _, start, stop in part)


@pytest.mark.parametrize("starts", [[0] * 12, range(12), np.random.default_rng(0).permutation(30) * 4])
def test_pieces_of_one_run_are_kept_apart(run, starts):
    (whole,) = waves(1, 140)
    imported(run, np.stack([whole[start : start + 16] for start in starts]))
    parts = {}
    for part in ("training", "validation", "held_out"):
        windows = fno.Windows("runs/data.h5", 2, 2, part)
        parts[part] = {frame.numpy().tobytes() for pair in windows for frame in torch.cat(pair)}
    assert parts["training"] and parts["held_out"]
    assert sum(map(len, parts.values())) == len(set.union(*parts.values()))
    run(QUICK, "--in-steps", 2, "--out-steps", 2)
    rows = fno.evaluate("runs/model", "runs/data.h5").rows
    with Dataset("runs/data.h5") as data:
        scored = {frame.float().numpy().tobytes() for row in rows for frame in data.read(row, rows.start)}
    assert scored == parts["held_out"]


def test_one_long_run_is_split_in_time(run):
    frames = waves(1, 100)
    imported(run, frames)
    assert "split in time" in run(QUICK, "--in-steps", 3, "--out-steps", 2)
    with Dataset("runs/data.h5") as data:
        assert split(data, window=5) == ([(0, 0, 70)], [(0, 75, 85)], [(0, 90, 100)], True)
    assert "1 unseen trajectories, from frame 90" in run("fno evaluate")
    assert "from frame 90" in run("fno evaluate", imported(run, frames, "again.h5", "--start-time", 7))
    assert "every trajectory" in run("fno evaluate", imported(run, frames[:, 20:60], "part.h5"), status=1)
    run("fno evaluate --rollout 4")
    run("fno predict")
    with Dataset("runs/prediction.h5") as stored:
        assert error(stored.read(0), fno.load("runs/model")(torch.from_numpy(frames[:, 90:93]))[0]) < 1e-6
        assert stored.times.tolist() == [93, 94]


def test_training_data_stay_seen_after_an_export_and_under_other_physics(run, dataset, model_folder):
    with Dataset(dataset) as data:
        np.save("frames.npy", torch.stack([data.read(row) for row in range(20)]).float())
    run("data-gen import frames.npy --preset forced-turbulence --viscosity 0.002 --out other.h5")
    run("data-gen export", dataset, "--out", "well.hdf5")
    run("data-gen import well.hdf5 --out again.h5")
    for name in ("other.h5", "again.h5"):
        assert fno.evaluate(model_folder, name).rows == [18, 19]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--length 2", "the box was 1 1 and is now 2 2"),
        ("--forcing-amplitude 0.3", "forcing_amplitude was 0.1 and is now 0.3"),
        ("--forcing none", "forcing was diagonal-wave and is now none"),
        ("--viscosity 0.01", "viscosity was 0.001 and is now 0.01"),
        ("", None),
    ],
)
def test_other_physics_is_named(run, model_folder, change, named):
    run(f"data-gen forced-turbulence {SMALL} --warmup 0 --frames 10 --samples 1 --seed 5 {change}")
    evaluation = run("fno evaluate --model", model_folder)
    if named is None:
        assert "another flow" not in evaluation + run("fno predict --model", model_folder)
        return
    assert named in evaluation
    assert named in run("fno predict --model", model_folder, status=1)
    assert not Path("runs/prediction.h5").exists()
    run("fno predict --other-physics --model", model_folder)


def test_a_model_of_release_0_1_notices_another_forcing(run):
    model = Path(__file__).parents[1] / "version1/st-fno.safetensors"
    generate = f"data-gen forced-turbulence {SMALL} --warmup 0 --frames 4 --samples 1 --seed 5 --overwrite"
    run(generate)
    run("fno predict --model", model)
    run(generate, "--forcing-wavenumber", 2)
    assert "forcing" in run("fno predict --overwrite --model", model, status=1)


@pytest.mark.parametrize("model", ["st-fno", "fno3d", "unet"])
def test_errors_do_not_depend_on_a_channels_mean_or_units(run, model):
    frames = np.stack([waves(8, 6), waves(8, 6).swapaxes(2, 3)], 2)
    sizes = {"width": 6, "layers": 1} | ({} if model == "unet" else {"modes": 3})
    errors = []
    for mean, unit in (([0, 0], [1, 1]), ([0, 300], [1, 0.1]), ([1e5, 0], [1, 1e-7])):
        mean, unit = np.reshape([mean, unit], (2, 2, 1, 1))
        imported(run, mean + unit * frames, "data.h5", "--axes", "ntcxy")
        result = fno.train("data.h5", "model", model=model, epochs=8, overwrite=True, **sizes)
        steps = result.model.config.in_steps
        future = result.model(torch.from_numpy(mean + unit * frames[-1:, :steps])).detach().numpy()
        errors.append(error((future[0, 0] - mean) / unit, frames[-1, steps]))
    assert errors[1:] == pytest.approx([errors[0]] * 2, rel=0.05)
    assert fno.evaluate("model", "data.h5")["standardised_persistence_error"] > 0.1


def test_the_default_latent_grid_follows_the_spectrum(run):
    grids = []
    for viscosity in (1e-3, 1e-4):
        run(f"data-gen forced-turbulence --grid 48 --resolution 48 --samples 2 --warmup 15 --frames 50 --overwrite "
            f"--viscosity {viscosity}")  # fmt: skip
        with Dataset("runs/data.h5") as data:
            config = plan(data, {"width": 2, "carry": False}).model.config
        grids.append(config.latent_grid)
        assert (config.in_steps, config.out_steps, config.standardised) == (10, 40, False)
    assert grids == [20, 48]


def test_windows_are_equal_in_any_worker_and_change_with_the_epoch(dataset):
    windows = fno.Windows(dataset, in_steps=6, out_steps=5)
    assert len(windows) == 17 * 2
    alone = list(torch.utils.data.DataLoader(windows, 17))
    for (history, future), others in zip(alone, torch.utils.data.DataLoader(windows, 17, num_workers=2), strict=True):
        assert (history.shape, future.shape) == ((17, 6, 32, 32), (17, 5, 32, 32))
        assert torch.equal(history, others[0]) and torch.equal(future, others[1])
    assert torch.equal(pickle.loads(pickle.dumps(windows))[3][0], alone[0][0][3])
    windows.set_epoch(1)
    assert not torch.equal(windows[3][0], alone[0][0][3])
    with Dataset(dataset) as data:
        assert torch.equal(fno.Windows(dataset, 6, 5, "held_out")[-1][1], data.read(19, 7).float())


def test_gaps_are_named(run):
    with h5py.File(imported(run, waves(4, 6)), "r+") as file:
        file["field"][1, 4, ..., 2, 3] = np.nan
    assert "gaps (NaN), as in frame 4 of sample 1" in run(QUICK, status=1)


def test_an_edited_input_is_noticed_and_overwrite_forces_the_work(run, dataset):
    shutil.copy(dataset, "data.h5")
    commands = ["fno train data.h5 --epochs 1 " + " ".join(flags(TINY_MODEL)), "fno predict data.h5"]
    for command in commands:
        run(command)
        assert "up to date" in run(command)
        assert "Wrote" in run(command, "--overwrite")
        run(command, "--overwrite")
    commands.append("fno evaluate data.h5 --rollout 2")
    run(commands[-1])
    with h5py.File("data.h5", "r+") as file:
        file["vorticity"][19, 2, 5, 5] += 0.1
    for command in commands:
        assert "data has changed" in run(command, status=1)


def test_no_output_replaces_an_input(run, dataset, model_folder):
    shutil.copy(dataset, "data.h5.partial")
    shutil.copy(model_folder / "model.safetensors", "net.safetensors")
    for command in (
        "fno predict data.h5.partial --model net.safetensors --out data.h5",
        "fno predict data.h5 --model net.safetensors --out data.h5.partial",
        "fno predict data.h5 --model net.safetensors --out net.safetensors",
        "fno export --model net.safetensors --out net.safetensors",
    ):
        assert "is an input" in run(command, "--overwrite", status=1)
    assert "is a file" in run("fno train data.h5 --out net.safetensors --overwrite", status=1)
    Path("runs/model").mkdir(parents=True)
    Path("runs/model/metrics.csv").write_text("my notes")
    assert "exists" in run(QUICK, dataset, status=1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--resolution 1000000", "memory"), ("--out-steps 1000000000", "memory"), ("--resolution 8 8 8", "2 dimension")],
)
def test_an_impossible_export_is_refused(run, model_folder, arguments, cause):
    assert cause in run(f"fno export {arguments} --model", model_folder, status=1)

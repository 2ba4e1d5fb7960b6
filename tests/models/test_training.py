from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import TINY_MODEL, error, flags
from hypothesis import given
from hypothesis import strategies as st

import fno
import torch_cfd as cfd
from fno.data.seen import unseen
from fno.data.splits import Span
from fno.data.symmetries import Symmetries
from fno.data.windows import TrainingWindows
from fno.evaluation.scores import forecast_errors
from fno.settings import Training
from torch_cfd.storage import Dataset


def test_training_beats_repeating_the_input(dataset, model_folder):
    model = fno.load(model_folder)
    with Dataset(dataset) as data:
        assert unseen(model, data) == [18, 19]
        errors = forecast_errors(model, data, [18, 19])
    assert (errors["error"] < errors["persistence_error"]).all()


def test_a_paused_training_equals_an_unbroken_one(run, dataset):
    arguments = [dataset, "--epochs", 4, *flags(TINY_MODEL)]
    run("fno train --out straight", *arguments)
    assert "Paused" in run("fno train --stop-after 2", *arguments)
    assert "unfinished" in run("fno evaluate", dataset, status=1)
    assert "seed was 0 and is now 1" in run("fno train --seed 1", *arguments, status=1)
    run("fno train --seed 1 --overwrite --stop-after 1", *arguments)  # an unfinished replacement destroys nothing
    assert "epoch 2" not in run("fno train", *arguments)
    assert [path.name for path in Path("runs/model").glob("checkpoint*")] == []
    resumed, straight = (fno.load(folder).state_dict() for folder in ("runs/model", "straight"))
    assert all(torch.equal(resumed[name], straight[name]) for name in straight)
    assert "up to date" in run("fno train", *arguments)
    assert "--overwrite" in run("fno train --seed 1", *arguments, status=1)
    run("fno train --seed 1 --overwrite", *arguments)
    assert fno.load("runs/model").provenance["job"]["seed"] == 1


@given(st.integers(1, 30), st.integers(1, 9), st.integers(0, 5))
def test_an_epoch_shows_each_trajectory_once(count, batch_size, seed):
    data = SimpleNamespace(samples=count, times=range(50), channels=1, shape=(8, 8))
    spans = [Span(row, 0, 50) for row in range(count)]
    windows = TrainingWindows(data, spans, Training(batch_size=batch_size, seed=seed, augment=False))
    steps = range(windows.steps_per_epoch, 2 * windows.steps_per_epoch)
    assert sorted(window.row for step in steps for window in windows.batch(step)) == list(range(count))


def test_training_trajectories_are_recognised_in_another_file(run, model_folder):
    run("data-gen forced-turbulence --grid 16 --resolution 16 --warmup 0 --frames 4 --first-sample 16 --samples 5")
    with Dataset("runs/data.h5") as data:
        assert unseen(fno.load(model_folder), data) == [2, 3, 4]


@pytest.mark.parametrize(
    ("flow", "count"),
    [
        ("forced-turbulence", 4 * 16),
        ("forced-turbulence --form velocity", 4 * 16),
        ("kolmogorov --diffusivities 0.1", 4 * 16 * 4),
        ("decaying-turbulence --form velocity", 8 * 16 * 16),
        ("decaying-turbulence --beta 3 --length 6 5", 2 * 16 * 16),
        ("burgers --viscosity 0.3", 2 * 16),
        ("taylor-green-3d --spacing 0.02", 48 * 16**3),
    ],
)
def test_symmetries_turn_solutions_into_solutions(run, flow, count):
    run(f"data-gen {flow} --grid 16 --resolution 16 --samples 1 --warmup 0 --frames 2 --dtype float64 --dt 0.01")
    with Dataset("runs/data.h5") as data:
        symmetries, random = Symmetries(data), np.random.default_rng(0)
        assert sum(len(shifts) for _, shifts in symmetries.shifts) == count
        for _ in range(16):
            frames = symmetries.apply(data.read(0).reshape(2, -1, *data.shape), random.random()).squeeze(1)
            assert error(cfd.solve(data.equation(), frames[0], data.times, 0.01), frames) < 1e-12


def test_evaluate_and_predict(run, dataset, model_folder):
    assert "on 2 unseen trajectories" in run("fno evaluate --model", model_folder, dataset)
    run("fno predict --out-steps 12 --model", model_folder, dataset)
    with Dataset(dataset) as data, Dataset("runs/prediction.h5") as prediction:
        assert error(prediction.read(1), fno.load(model_folder)(data.read(19, 0, 4)[None], 12)[0]) < 1e-6
        assert prediction.times[1::2] == pytest.approx(data.times[4:10])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--in-steps 10 --out-steps 10", "do not fit"),
        ("--held-out 20", "too few"),
        ("--epochs 0", "epochs"),
        ("--device cuda:99", "not available"),
        ("--width 100000", "memory"),
        ("--model unet --layers 40", "memory"),
        ("--loss bsp", "mse+bsp"),
        ("--loss mse+bps", "unknown term 'bps'"),
        ("--model dcnn --rollout 12", "do not fit"),
        ("--model node --in-steps 2", "one frame"),
        ("--model unet --modes 8", "unet has no setting modes"),
        ("--no-residual", "st-fno has no setting residual"),
        ("--model resnet", "unknown model"),
        ("--model missing_module:make", "cannot load"),
        ("--loss custom", "must be a function"),
        ("--stop-after 0", "stop_after"),
    ],
)
def test_bad_settings_are_named(run, dataset, arguments, cause):
    assert cause in run("fno train " + arguments, dataset, status=1)
    assert not Path("runs/model/model.safetensors").exists()

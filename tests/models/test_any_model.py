"""Users' own modules and losses, through every function and command."""

import copy
import csv
import sys
from pathlib import Path

import pytest
import torch
from helpers import error, noise, smooth
from torch import nn

import fno
import torch_cfd as cfd
from fno.data.windows import Window
from fno.losses.residual import Defects
from torch_cfd.storage import Dataset

STEPS = {"in_steps": 3, "out_steps": 2}
SOURCE = """
import torch

class Mixer(torch.nn.Conv2d):
    def __init__(self, in_steps, out_steps):
        super().__init__(in_steps, out_steps, 1)

    def forward(self, history):
        return history[:, -1:] + 0.5 * super().forward(history)

def l1(prediction, target):
    return (prediction - target).abs().mean()
"""


class Awkward(nn.Module):
    """Has dropout, batch statistics, and weights that are complex, lazy, tied, frozen and unused."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LazyConv2d(2, 1), nn.BatchNorm2d(2), nn.Dropout(0.3), nn.Conv2d(2, 2, 1))
        self.tied = self.layers[-1]
        self.gain = nn.Parameter(torch.full((), 0.1, dtype=torch.complex64))
        self.frozen = nn.Parameter(torch.ones(()), requires_grad=False)
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, history):
        change = torch.fft.ifft2(self.gain * torch.fft.fft2(self.layers(history))).real
        return self.frozen * history[:, -1:] + change


def linear():
    torch.manual_seed(0)
    return nn.Conv2d(3, 2, 1)


@pytest.fixture
def my_code(run, monkeypatch):
    """A user's file in the current folder."""
    Path("my_networks.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("my_networks", None)


def test_a_module_and_a_function_go_through_every_step(dataset, tmp_path):
    module = linear()
    settings = {"epochs": 3, "learning_rate": 0.05, "loss": nn.functional.mse_loss, **STEPS}
    result = fno.train(dataset, tmp_path / "mine", model=module, **settings)
    assert result.model.module is module
    assert result.history[-1]["loss"] < result.history[0]["loss"] / 5
    with (tmp_path / "mine/metrics.csv").open() as file:
        assert [{name: float(text) for name, text in row.items()} for row in csv.DictReader(file)] == result.history

    with Dataset(dataset) as data:
        frames = data.read(19, 0, 5)[None].float()
    history = frames[:, :3]
    scores = fno.evaluate(module, dataset)
    assert scores.rows == [18, 19]
    assert scores.errors["error"][1].item() == pytest.approx(error(module(history)[:, -1], frames[:, -1]), rel=1e-3)
    with Dataset(fno.predict(module, dataset, tmp_path / "future.h5", rollout=5)) as stored:
        assert error(stored.read(1), fno.roll_out(copy.deepcopy(module), history, 5)[0]) < 1e-6

    fno.save(module, tmp_path / "copy")
    assert torch.equal(fno.load(tmp_path / "copy", model=nn.Conv2d(3, 2, 1))(history), module(history))
    assert torch.equal(
        fno.train(dataset, tmp_path / "mine", model=linear(), **settings).model(history), module(history)
    )
    assert error(fno.export(module, (32, 32)).module()(history), module(history)) < 1e-6
    with pytest.raises(cfd.InputError, match="do not fit"):
        fno.load(tmp_path / "copy", model=nn.Conv2d(4, 2, 1))
    with pytest.raises(cfd.InputError, match="loss_on_fixed_frames"):
        fno.train(dataset, tmp_path / "mine", model=linear(), **settings | {"loss": nn.functional.l1_loss})


def test_an_awkward_module_resumes_exactly(dataset, tmp_path):
    settings = {"model": Awkward, "epochs": 2, "windows": 1, "in_steps": 3}
    state = torch.get_rng_state()
    straight = fno.train(dataset, tmp_path / "straight", **settings).model
    assert not fno.train(dataset, tmp_path / "paused", stop_after=1, **settings).finished
    fno.train(dataset, tmp_path / "paused", **settings)
    assert torch.equal(state, torch.get_rng_state())
    resumed = fno.load(tmp_path / "paused", model=Awkward)
    history = noise(2, 3, 32, 32)
    assert torch.equal(resumed(history), straight(history))
    assert straight.module.gain.item() != pytest.approx(0.1)
    assert fno.evaluate(straight.train(), dataset) == fno.evaluate(resumed, dataset)


def test_the_commands_run_only_the_code_that_the_user_names(run, dataset, my_code):
    train = "fno train --model my_networks:Mixer --loss h1+my_networks:l1 --in-steps 3 --out-steps 2 --epochs 1"
    run(train, dataset)
    del sys.modules["my_networks"]
    assert "package.module:factory" in run("fno evaluate", dataset, status=1)
    assert "my_networks" not in sys.modules
    assert "on 2 unseen" in run("fno evaluate --model my_networks:Mixer", dataset)
    predict = "fno predict --model runs/model --model my_networks:Mixer"
    run(predict, dataset)
    assert "up to date" in run(train, dataset)

    del sys.modules["my_networks"]
    Path("my_networks.py").write_text(SOURCE.replace("0.5 *", "0.125 *"))
    assert "module was" in run(train, dataset, status=1)
    assert "module was" in run(predict, dataset, status=1)


def test_a_module_from_elsewhere_is_scored_on_the_held_out_part(dataset):
    with pytest.raises(cfd.InputError, match="in_steps"):
        fno.evaluate(linear(), dataset)
    scores = fno.evaluate(nn.Identity(), dataset, in_steps=1)
    assert scores.rows == [18, 19]
    assert scores["error"] == scores["persistence_error"] > 0


def test_a_bare_module_is_saved_and_loaded(tmp_path):
    module = linear()
    fno.save(module, tmp_path)
    assert torch.equal(fno.load(tmp_path, model=nn.Conv2d(3, 2, 1)).weight, module.weight)


def test_further_training_forgets_nothing_that_was_seen(run, dataset, model_folder):
    run("data-gen forced-turbulence --grid 16 --resolution 16 --warmup 0 --frames 10 --samples 3 --seed 7")
    further = fno.train("runs/data.h5", "further", model=fno.load(model_folder), epochs=1).model
    assert fno.evaluate(further, "runs/data.h5").rows == [2]
    assert fno.evaluate(further, dataset).rows == [18, 19]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": nn.Conv2d(5, 2, 1)}, "failed on a history"),
        ({"model": nn.Conv2d(3, 4, 1)}, "that must be"),
        ({"model": nn.Flatten()}, "axes of its input"),
        ({"model": linear, "width": 8}, "no setting width"),
        ({"model": linear, "loss": torch.sub}, "one number"),
        ({"model": linear, "loss": lambda prediction, target: target.sum()}, "no gradient"),
    ],
)
def test_faulty_code_is_named(dataset, tmp_path, settings, cause):
    with pytest.raises(cfd.InputError, match=cause):
        fno.train(dataset, tmp_path, **STEPS, **settings)


def test_neuraloperators_fno(dataset, tmp_path):
    models = pytest.importorskip("neuralop.models")

    def make(in_steps, out_steps):
        return models.FNO((8, 8), in_steps, out_steps, hidden_channels=8, n_layers=2)

    result = fno.train(dataset, tmp_path, model=make, epochs=3, windows=2, learning_rate=0.02, **STEPS)
    assert result.history[-1]["loss"] < result.history[0]["loss"] / 2
    assert fno.evaluate(fno.load(tmp_path, model=make), dataset) == fno.evaluate(result.model, dataset)


def test_tensorboard_gets_every_epoch(dataset, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = {"model": linear, "epochs": 2, "windows": 1, "tensorboard": True, **STEPS}
    fno.train(dataset, tmp_path, stop_after=1, **settings)
    history = fno.train(dataset, tmp_path, **settings).history
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [scalar.value for scalar in scalars] == pytest.approx([record["loss"] for record in history])


@pytest.mark.parametrize("shape", [(12,), (8, 12), (6, 8, 4)])
def test_the_last_layer_takes_a_bias_in_any_dimension(shape):
    coarse = cfd.Grid(shape)
    fine = cfd.Grid((2 * shape[0], *shape[1:]))
    layer = fno.SpectralOutput.untrained(3, 2, coarse).double()
    latent = coarse.to_spectral(smooth(coarse, 1, 3, 2))
    change = fine.to_spectral(noise(5, 2, *fine.shape))
    assert error(layer.widened(change, fine)(latent, 5, fine), layer(latent, 5, fine) + change) < 1e-14


@pytest.mark.parametrize("flags", ["", "--viscosity-max 0.1", "--forcing random-ring"])
def test_the_residual_vanishes_only_on_the_true_trajectory(run, flags):
    run(f"data-gen decaying-turbulence --grid 16 --resolution 16 --samples 2 --warmup 0 --frames 5 {flags}")
    with Dataset("runs/data.h5") as data:
        windows = [Window(0, 0, 0.0, 4), Window(1, 1, 0.0, 4)]
        frames = torch.stack([data.read(row, start + 1, start + 4) for row, start, *_ in windows])[:, :, None]
        defects = Defects(data)
        change = frames.diff(dim=1).norm()
        assert defects(frames, windows, 1).norm() < 2e-3 * change
        assert defects(frames.flip(1), windows, 1).norm() > change


@pytest.mark.parametrize(("loss", "frames"), [("residual", 2), ("h1+residual", 3)])
def test_the_residual_teaches_frames_that_have_no_labels(run, loss, frames):
    generate = "data-gen burgers --grid 16 --resolution 16 --viscosity 1 --initial-wavenumber 1 --samples 10"
    run(generate, "--frames", frames)
    run(generate, "--frames", 6, "--seed", 1, "--out", "test.h5")

    class Filter(nn.Conv1d):
        def forward(self, history):
            return history[:, -1:] + super().forward(history[:, -1:] - history[:, :1])

    module = Filter(1, 4, 1, bias=False)
    nn.init.zeros_(module.weight)
    fno.train("runs/data.h5", "mine", model=module, loss=loss, in_steps=2, out_steps=4, epochs=15, learning_rate=0.5)
    scores = fno.evaluate(module, "test.h5")
    assert scores["error"] < scores["persistence_error"] / 2

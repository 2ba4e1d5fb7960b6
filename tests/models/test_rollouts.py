import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY_MODEL, error, flags, noise

import fno
import torch_cfd as cfd
from fno.evaluation.long_rollouts import summary
from fno.evaluation.measurement import rollout_curves
from fno.experiments import sines, studies, wake
from fno.losses.objective import Objective
from fno.models import Forecaster
from fno.settings import Training
from torch_cfd.runs.presets import PRESETS
from torch_cfd.storage import Dataset

QUICK = "--width 4 --layers 1 --epochs 1 --windows 2 --loss mse+bsp --rollout 4"


class Rule(Forecaster):
    """The next frame is `gain` times a function of the last."""

    def __init__(self, gain, function=lambda frames: frames, **config):
        super().__init__(fno.ModelConfig(model="dcnn", in_steps=1, out_steps=1, **config))
        self.gain, self.function = torch.nn.Parameter(torch.tensor(gain, dtype=torch.float64)), function

    def forecast(self, history, grid, out_steps):
        return self.gain * self.function(history[:, -1:])


def loss_and_gradient(position=0.99, **settings):
    """Of a model that multiplies by 2, on a flow that stays at 1."""
    model, ones = Rule(2.0), torch.ones(1, 4, 1, 4, 4, dtype=torch.float64)
    objective = Objective(model, Training(loss="mse", in_steps=1, out_steps=1, rollout=3, **settings), [(ones, ones)])
    value = objective(ones[:, :1], ones[:, 1:], position)
    return value.item(), torch.autograd.grad(value, model.gain)[0].item()


def test_the_rollout_loss_discounts_grows_and_cuts_gradients():
    errors, weights = np.array([1, 3, 7]), 0.9 ** np.array([0, 2, 4]) / 3
    assert loss_and_gradient() == pytest.approx((weights @ errors**2, 2 * weights * errors @ [1, 2, 4]))
    assert loss_and_gradient(pushforward=False)[1] == pytest.approx(2 * weights * errors @ [1, 4, 12])
    assert loss_and_gradient(position=0.1) == (1, 2)


def test_the_penalty_restarts_between_the_truth_and_the_rollout():
    value, _ = loss_and_gradient(position=1.0, penalty=1.0, discount=1.0)
    restart = (1 + 4) / 2
    assert value == pytest.approx((1 + (restart - 1) ** 2 + (restart - 4) ** 2 + (2 * restart - 1) ** 2) / 3)


def test_the_solver_as_a_model_has_the_true_statistics(dataset):
    with Dataset(dataset) as data:
        model = Rule(1.0, lambda last: cfd.solve(data.equation(), last[:, 0], [0.2], 0.02))
        curves = rollout_curves(model, data, [0, 1], 11)
        energy = cfd.diagnostics.energy(data.equation(), data.read(1, 11))
    numbers = summary(curves)
    assert numbers["bounded_frames"] == numbers["correlated_frames"] == 11
    assert max(numbers[name] for name in ("rmse", "log_spectrum_error", "total_variation")) < 1e-3
    assert curves["spectrum"][1, -1].sum() == pytest.approx(energy.item())
    for name in ("velocity", "vorticity", "energy", "dissipation"):
        assert curves[f"pdf/{name}"].sum() * np.diff(curves[f"points/{name}"])[0] == pytest.approx(1, abs=1e-3)


def test_a_growing_rollout_is_caught_and_measured_until_then(dataset):
    with Dataset(dataset) as data:
        curves = rollout_curves(Rule(4.0), data, [0], 600)
    assert curves["bounded"].tolist() == [1]
    assert np.isnan(curves["spectrum"][0, 1:]).all()
    assert summary(curves)["log_spectrum_error"] == pytest.approx(np.log10(16), abs=0.1)


def test_st_fno_trains_on_rollouts_and_rolls_out(run, dataset):
    run("fno train --epochs 1 --loss h1+bsp --rollout 2", dataset, *flags(TINY_MODEL | {"out_steps": 3}))
    run("fno predict --rollout 8", dataset)
    with Dataset(dataset) as data, Dataset("runs/prediction.h5") as stored:
        model, history = fno.load("runs/model"), data.read(19, 0, 4)[None]
        second = model(torch.cat([history, model(history)], 1))
        assert error(fno.roll_out(model, history, 8)[:, 3:6], second) < 1e-6
        assert error(stored.read(1, 3, 6), second[0]) < 1e-5
        assert stored.times == pytest.approx(data.times[4:])


@pytest.mark.parametrize(
    ("flow", "model", "figure"),
    [
        ("kuramoto-sivashinsky", "", "pdfs.png"),
        ("burgers --grid 32 --resolution 32 --viscosity 0.3", "--model dcnn --precision bfloat16", "pdfs.png"),
        ("kolmogorov --form velocity --grid 16 --resolution 16", "--model mp-node --loss mse+mmd", "pdfs.png"),
        ("isotropic-turbulence --grid 8 --resolution 8", "--layers 2", "qr.png"),
    ],
)
def test_any_dataset_trains_and_is_evaluated(run, flow, model, figure):
    run(f"data-gen {flow} --samples 3 --frames 9 --warmup 0")
    run(f"fno train {QUICK} {model}")
    assert "log-spectrum error" in run("fno evaluate --rollout 12")
    assert Path("runs/rollout", figure).exists()
    assert json.loads(Path("runs/rollout/summary.json").read_text())["bounded_frames"] == 12


def test_a_non_periodic_wake_of_200_by_400(run):
    x, y, t = np.linspace(0, 1, 200)[:, None], np.linspace(0, 2, 400), np.arange(24).reshape(3, 8, 1, 1)
    np.save("wake.npy", (y + y * np.exp(-30 * (x - 0.5) ** 2) * np.sin(11 * y - 0.3 * t)).astype(np.float32))
    run("data-gen import wake.npy --plain")
    run("fno train --model unet --width 4 --epochs 8 --batch-size 1 --learning-rate 0.01 --loss mse+bsp --mu 0.1")
    run("fno evaluate --rollout 3")
    numbers = json.loads(Path("runs/rollout/summary.json").read_text())
    assert numbers["one_step_error"] < numbers["persistence_error"]
    assert not fno.load("runs/model").config.periodic


def test_an_evaluation_is_kept_and_never_replaced_unasked(run, dataset, model_folder):
    arguments = ["--model", model_folder, dataset]
    first, written = run("fno evaluate --rollout 5", *arguments), Path("runs/rollout/curves.npz").stat().st_mtime_ns
    assert run("fno evaluate --rollout 5", *arguments) in first
    assert "rollout was 5 and is now 6" in run("fno evaluate --rollout 6", *arguments, status=1)
    assert "from 1 to" in run("fno evaluate --rollout 0 --overwrite", *arguments, status=1)
    assert Path("runs/rollout/curves.npz").stat().st_mtime_ns == written


def test_the_amplitude_loss_of_the_sines():
    target = noise(1, 1, 200)
    assert sines.amplitude_loss(target.roll(7, -1), target) < 1e-20
    assert sines.amplitude_loss(2e6 * target, 1e6 * target).item() == pytest.approx(1, rel=1e-5)


def test_experiments_give_a_table_and_resume(run, monkeypatch):
    study = studies.STUDIES["kuramoto-sivashinsky"]["small"]
    variants = dict(list(study.variants.items())[:2])
    tiny = studies.Study(study.settings.but(frames=12), 4, {"epochs": 1, "width": 8}, variants, 5, ("rmse", "shared"))
    monkeypatch.setitem(studies.STUDIES, "kuramoto-sivashinsky", {"small": tiny})
    monkeypatch.setattr(sines, "STEPS", 20)
    for name, jobs in (("kuramoto-sivashinsky", 2), ("sines", 1)):
        run(f"fno experiment {name} --seeds 2 --jobs {jobs}")
        report = Path(f"runs/bsp-{name}/report.md").read_text("utf-8")
        assert "BSP" in report and "±" in report.splitlines()[2]
        assert report.strip() in run(f"fno experiment {name} --seeds 2 --jobs 1")


def test_the_airfoil_experiment_crops_the_velocity_and_compares_a_probe(run, monkeypatch):
    study = studies.STUDIES["airfoil"]["small"]
    flow = PRESETS["cylinder"].settings.but(grid=(64, 32), resolution=(64, 32), viscosity=0.1, warmup=0, frames=12)
    crop = studies.Crop(corner=(20, 8), shape=(24, 16), probe=(5, 7), pieces=3)
    training = {"epochs": 1, "windows": 2, "held_out": 1, "validation": 0}
    variants = {label: studies.Variant(variant.changes | {"width": 8}, 1) for label, variant in study.variants.items()}
    tiny = replace(study, settings=flow, crop=crop, training=training, variants=variants, frames=3)
    monkeypatch.setitem(studies.STUDIES, "airfoil", {"small": tiny})
    assert "probe's PDF" in run("fno experiment airfoil --jobs 1")
    with Dataset("runs/bsp-airfoil/data.h5") as whole, Dataset("runs/bsp-airfoil/wake.h5") as window:
        velocity = cfd.operators.velocity(cfd.Grid(whole.shape, whole.length), whole.read(0, 8, 12))
        velocity[:, 0] += 1
        assert window.physics is None
        assert torch.allclose(window.read(2), velocity[..., 20:44, 8:24], atol=1e-6)
    model = fno.load("runs/bsp-airfoil/runs/unet-mse-seed-0")
    torch.nn.init.zeros_(model.project.stencil.weight)
    torch.nn.init.zeros_(model.project.stencil.bias)
    first, *later = velocity[..., 25, 15]  # a model that repeats its input has all its mass at the first value
    true = torch.stack(later)
    expected = ((true - first).abs().mean(0) / true.std(0, correction=0)).mean()
    found = wake.probed(model, Path("runs/bsp-airfoil/wake.h5"), crop.probe, 3)["probe_distance"]
    assert found.item() == pytest.approx(expected.item(), rel=1e-3)

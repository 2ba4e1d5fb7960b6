import json
import math
from pathlib import Path

import pytest
import torch

import fno
import torch_cfd as cfd
from data_gen import generate
from fno.evaluation.baseline import Point
from fno.evaluation.verdict import describe
from fno.models import build

LADDER = [Point("a", 1e-1, 1.0), Point("b", 1e-3, 100.0), Point("slower and worse", 1e-2, 200.0)]


class Persistence(torch.nn.Module):
    def forward(self, history):
        return history[:, -1:].expand(-1, 2, -1, -1)


def beside_the_ladder(error, seconds, closed=None):
    return fno.Comparison(Point("model", error, seconds), LADDER, closed, 8, 900.0)


def test_a_model_below_the_curve_wins_and_pays_off():
    comparison = beside_the_ladder(1e-2, 1.0)
    assert comparison.solver_seconds == pytest.approx(10)
    assert comparison.break_even == pytest.approx(100)
    assert "the model wins" in describe(comparison)


def test_a_closure_can_take_the_win_away():
    comparison = beside_the_ladder(1e-2, 5.0, Point("closed", 5e-3, 2.0))
    assert comparison.solver_error < 5e-3
    assert "the solver wins" in describe(comparison)
    assert "never pays off" in describe(comparison)


def test_models_beyond_the_ends_of_the_ladder():
    assert beside_the_ladder(0.5, 0.1).solver_error == math.inf
    assert "at most 6 forecasts" in describe(beside_the_ladder(1e-4, 40.0))
    assert beside_the_ladder(1e-4, 300.0).break_even is None
    assert "the solver wins" in describe(beside_the_ladder(math.inf, 10.0))


def test_the_solver_is_sampled_as_the_data_are(tmp_path, monkeypatch):
    monkeypatch.setattr("fno.evaluation.baseline.LADDER", (2,))
    settings = {"resolution": 8, "grid": 16, "frames": 3, "warmup": 0, "spacing": 0.2, "viscosity": 0.01}
    # The first frame hides no scale, and the later ones have some that the stored points alias.
    settings |= {"initial": "taylor-green", "initial_wavenumber": 2, "forcing_wavenumber": 3, "sampling": "points"}
    data = generate("kolmogorov", 1, tmp_path / "data.h5", **settings)
    model = build(
        fno.ModelConfig(model="dcnn", in_steps=1, out_steps=2, spacing=0.2, shape=(8, 8), length=[2 * math.pi] * 2)
    )
    (solver,) = fno.compare(model, data).plain
    assert solver.error < 2e-3


def test_vrmse_is_the_mean_over_frames_of_the_error_over_the_deviation(tmp_path):
    data = generate("taylor-green", 3, tmp_path / "data.h5", resolution=16, grid=16, frames=3, viscosity=0.1)
    scores = fno.evaluate(Persistence(), data, in_steps=1)
    growth = [math.expm1(2 * 3**2 * 0.1 * time) for time in (0.1, 0.2)]
    assert scores["vrmse"] == pytest.approx(sum(growth) / 2 * math.sqrt(255 / 256), rel=1e-5)


def test_evaluate_draws_the_baseline_and_spares_other_files(run, dataset, model_folder):
    arguments = ("--samples", 1, "--model", model_folder, dataset)
    assert "Beside" not in run("fno evaluate --no-baseline", *arguments)
    assert not Path("runs").exists()
    for _ in range(2):
        assert "At equal time" in run("fno evaluate", *arguments)
    numbers = Path("runs/evaluation/error-against-time.json")
    model, *solvers = json.loads(numbers.read_text())["points"]
    assert min(solver["error"] for solver in solvers) < model["error"]
    assert numbers.with_suffix(".png").stat().st_size
    first = numbers.read_text()
    assert "another evaluation, which stays" in run("fno evaluate --samples 2 --model", model_folder, dataset)
    assert numbers.read_text() == first
    numbers.write_text("mine")
    assert "--overwrite" in run("fno evaluate", *arguments, status=1)
    assert numbers.read_text() == "mine"


def test_trajectories_that_are_too_short_are_refused(dataset):
    with pytest.raises(cfd.InputError, match="too short"):
        fno.compare(Persistence(), dataset, in_steps=11)

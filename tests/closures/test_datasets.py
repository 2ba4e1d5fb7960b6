"""Closures and filters in datasets: storing them, learning from them, and comparing."""

import json
import math
from pathlib import Path

import h5py
import pytest
import torch
from helpers import error, smooth

import torch_cfd as cfd
from data_gen import generate
from torch_cfd import closures
from torch_cfd.closures import comparison, scores
from torch_cfd.storage import Dataset

GRID = cfd.Grid((16, 16))
QUICK = "--frames 2 --long-frames 10 --test-windows 2 --updates 3"


@pytest.fixture(scope="module")
def coarse_frames(tmp_path_factory):
    """A forced flow that its stored grid does not resolve."""
    flow = cfd.NavierStokes2D(cfd.Grid((48, 48)), 8e-3, 0.1, cfd.Kolmogorov(2, 0.5))
    path = tmp_path_factory.mktemp("closures") / "data.h5"
    return generate(flow, 3, path, resolution=16, warmup=3, spacing=0.3, frames=6, dt=0.03, initial_amplitude=2)


def windows_from(flow, count=4):
    times = [0.0, 0.1, 0.2]
    runs = cfd.solve(flow, smooth(GRID, count).float(), times, 0.05)
    return [closures.Window(flow.unclosed(), times, frames) for frames in runs]


@pytest.mark.parametrize("more", ["", "--form velocity --diffusivities 0.1 --viscosity-max 0.2"])
def test_filtered_fields_are_stored_with_their_subgrid_terms(run, more):
    line = f"data-gen kolmogorov --samples 2 --frames 2 --warmup 0 --spacing 0.01 --dt 0.01 --grid 16 {more}"
    run(f"{line} --resolution 16 --out fine.h5")
    run(f"{line} --resolution 10 --filter gaussian --filter-width 2 --out coarse.h5")
    with Dataset("fine.h5") as fine, Dataset("coarse.h5") as coarse:
        grid = coarse.equation().grid
        gaussian = closures.GaussianFilter(2)
        assert error(coarse.read(1), gaussian(grid, fine.read(1))) < 1e-6
        stored = [torch.from_numpy(coarse.file[f"{name}_subgrid"][1]).view(2, -1, 10, 10) for name in coarse.fields]
        expected = closures.subgrid_term(fine.equation(1), fine.read(1), grid, gaussian)
        assert error(torch.cat(stored, 1).squeeze(1), expected) < 1e-5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--filter-width 2", "would do nothing"),
        ("--filter box --sampling points", "cannot go with"),
        ("--filter box --grid 16 --resolution 32", "no more modes"),
        ("--closure smagorinski", "unknown kind"),
    ],
)
def test_senseless_filters_and_closures_are_refused(run, flags, message):
    assert message in run(f"data-gen kolmogorov --samples 1 {flags} --out data.h5", status=1)
    assert not list(Path().glob("data.h5*"))


def test_a_dataset_states_its_closure(tmp_path):
    flow = cfd.NavierStokes2D(GRID, 0.01, closure=[closures.Leith(0.4), closures.ShellDamping([0.0, 1.0])])
    with Dataset(generate(flow, 1, tmp_path / "data.h5", frames=2, dt=0.05)) as data:
        first, second = data.read(0)
        assert error(cfd.solve(data.equation(), first, [0.1], 0.05)[0], second) < 1e-6
        assert error(cfd.solve(flow.unclosed(), first, [0.1], 0.05)[0], second) > 1e-3


def test_tuning_finds_the_coefficient_that_made_the_frames():
    windows = windows_from(cfd.NavierStokes2D(GRID, 0.01, closure=closures.SpectralViscosity(0.05 * 2**0.25, 0.1)))
    solver = closures.tune(lambda value: closures.SpectralViscosity(value, 0.1), (0.0125, 0.2), windows[:1])
    assert solver.closure.viscosity == pytest.approx(0.05 * 2**0.25)


def test_training_finds_the_rate_that_made_the_frames():
    windows = windows_from(cfd.NavierStokes2D(GRID, 0.01, closure=closures.ShellDamping([0.0, 2.0])))
    rates = torch.tensor([0.5, 1.0], dtype=torch.float64, requires_grad=True)
    solver = closures.ClosedSolver(GRID.shape, closures.ShellDamping(rates), 0.05)
    history = closures.train(solver, [rates], windows, updates=120, learning_rate=0.04)
    assert rates.tolist() == pytest.approx([0.0, 2.0], abs=0.05)
    assert history[-1] < history[0] / 10


def test_a_forecast_on_a_finer_grid_is_the_solvers():
    flow = cfd.NavierStokes2D(GRID, 0.01, forcing=lambda t: torch.sin(t) * smooth(GRID))
    finer = GRID.resized((24, 24))
    frames = smooth(GRID, 2, 1) * torch.tensor([1.0, 9.0]).view(2, 1, 1, 1)
    expected = GRID.resample(cfd.solve(flow.on(finer), finer.resample(frames), [1.05, 1.1], t0=1.0))
    assert error(closures.ClosedSolver(finer.shape).forecast(flow, frames, [1.05, 1.1], 1.0), expected) < 1e-12


def test_the_best_closure_beats_the_plain_solver_on_unseen_frames(coarse_frames):
    with Dataset(coarse_frames) as data:
        solver = closures.best_closure(data, [0, 1], frames=2)
        unseen = closures.windows_of(data, [2], 5, 1)
    assert solver.name == "ShellDamping at 32 × 32"
    assert solver.mean_errors(unseen)[-1] < closures.ClosedSolver(GRID.shape).mean_errors(unseen)[-1] / 1.8


def test_the_plain_error_at_equal_time_follows_the_best_grids():
    plain = [(1.0, 1.0), (2.0, 1.5), (4.0, 0.25)]
    assert scores.plain_error_at(2.0, plain) == pytest.approx(0.5)
    assert scores.plain_error_at(0.5, plain) is None
    assert scores.plain_error_at(5.0, plain) is None
    assert scores.spectrum_error([2.0, 0.5], [1.0, 1.0]) == pytest.approx(1.0)


def test_a_long_run_that_grows_is_not_bounded():
    wave = torch.sin(GRID.coordinates()[0]).expand(2, 16, 16).float()
    window = closures.Window(cfd.NavierStokes2D(GRID, 0.0), [0.0, 0.1], wave)
    solver = closures.ClosedSolver(GRID.shape, closures.ShellDamping([-1.0, -1.0]), 0.02)
    assert scores.long_run(solver, [window], 15) == (int(10 * math.log(scores.LARGEST_GROWTH)), None)


def test_one_command_compares_closures_and_continues_after_a_stop(run, coarse_frames, monkeypatch):
    monkeypatch.setattr(comparison, "TRAINING_WINDOWS", 2)
    line = f"torch-cfd closures {coarse_frames} {QUICK} --models leith dynamic-leith"
    with monkeypatch.context() as patch:
        patch.setattr(closures.DynamicLeith, "spectrum", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        run(line, status=130)
    assert not Path("runs/closures/results.json").exists()
    printed = run(line)
    assert printed.count("Fitting") == 1
    rows = json.loads(Path("runs/closures/results.json").read_text())["rows"]
    assert rows["none-32x32"]["errors"][-1] < rows["leith-16x16"]["errors"][-1] < rows["none-16x16"]["errors"][-1]
    assert rows["leith-16x16"]["bounded_frames"] == 10
    assert Path("runs/closures/comparison.png").exists()
    assert "up to date" in run(line)
    assert "other settings" in run(line, "--updates", 4, status=1)

    run("torch-cfd simulate kolmogorov --config runs/closures/leith-16x16.toml --resolution 16 --warmup 0 --frames 2")
    with h5py.File("runs/simulation.h5") as file:
        assert json.loads(file.attrs["parameters"])["closure"] == rows["leith-16x16"]["closure"]


def test_the_command_trains_a_users_module(run, coarse_frames, monkeypatch):
    from safetensors.torch import load_file

    monkeypatch.setattr(comparison, "TRAINING_WINDOWS", 2)
    monkeypatch.syspath_prepend(Path(__file__).parent)
    line = f"torch-cfd closures {coarse_frames} {QUICK} --models --out mine"
    assert "needs no arguments" in run(line, "--module", "torch.nn:Linear", status=1)
    assert "offers 6" in run(line, "--frames", 6, status=1)
    run(line, "--module", "own_closures:Stencil")
    rows = json.loads(Path("mine/results.json").read_text())["rows"]
    assert rows["module-16x16"]["errors"][-1] < rows["none-16x16"]["errors"][-1]
    assert load_file("mine/module.safetensors")["convolution.weight"].any()

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
from helpers import TINY_MODEL, error

import torch_cfd as cfd
from finetune.pipeline.experiments import EXPERIMENTS, Experiment
from finetune.settings import Tuning
from torch_cfd.storage import Dataset


@pytest.fixture
def paths(dataset, model_folder):
    return "--data", dataset, "--model", model_folder


def test_the_three_commands_work_without_paths(run):
    run("data-gen forced-turbulence --samples 3 --grid 24 --resolution 24 --warmup 5 --frames 12")
    run("fno train --epochs 10 --width 4 --modes 4")
    printed = run("finetune --norm h-1 --save-layers")
    assert all(word in printed for word in ("residual", "estimate", "error", "solver", "seconds"))
    with (
        xarray.open_dataset("runs/refined.h5", engine="h5netcdf") as refined,
        xarray.open_dataset("runs/data.h5", engine="h5netcdf") as data,
    ):
        assert refined.vorticity.dims == refined.prediction.dims == ("sample", "time", "x", "y")
        assert refined.attrs["initial_time"] == pytest.approx(data.time.values[5])
        assert error(refined.initial.values, data.vorticity.values[2:, 5]) == 0
        assert error(refined.vorticity.values, data.vorticity.values[2:, 6:]) < 1e-5
    assert Path("runs/refined-layers/2.safetensors").exists()
    assert "up to date" in run("finetune --norm h-1 --save-layers")
    assert "norm was h-1 and is now l2" in run("finetune --norm l2 --save-layers", status=1)


def test_failing_to_converge_is_said_every_time(run, paths):
    for _ in range(2):
        printed = run("finetune --optimizer adam --iterations 2", *paths, status=3)
        assert "2 of 2 trajectories did not converge" in printed
        assert "Samples 18, 19: all 2 iterations are spent" in printed


def test_the_future_in_the_file_plays_no_part(run, paths, dataset, model_folder):
    with h5py.File(shutil.copy(dataset, "blind.h5"), "r+") as file:
        file["vorticity"][:, 4:] = 1.0
    run("finetune --out a.h5", *paths)
    run("finetune --out b.h5 --data blind.h5 --model", model_folder)
    with h5py.File("a.h5") as seeing, h5py.File("b.h5") as blind:
        assert np.array_equal(seeing["vorticity"], blind["vorticity"])


def test_estimates_without_tuning_write_nothing(run, paths):
    rows = [
        line.split()
        for line in run("finetune --estimate-only", *paths).splitlines()
        if line.split()[:1] in (["18"], ["19"])
    ]
    assert [float(row[2]) for row in rows] == pytest.approx([float(row[3]) for row in rows], rel=0.1)
    assert len(rows) == 2
    assert not Path("runs").exists()


def test_another_models_prediction_from_a_file(run, dataset, model_folder):
    run("fno predict --model", model_folder, dataset)
    with h5py.File(dataset) as file:
        np.save("other.npy", 1.02 * file["vorticity"][:, 3:8])
    assert "--in-steps" in run("finetune --prediction other.npy --data", dataset, status=1)
    for arguments in ("runs/prediction.h5", "other.npy --in-steps 3 --samples 2"):
        run(f"finetune --overwrite --prediction {arguments} --data", dataset)
        with h5py.File("runs/refined.h5") as refined:
            assert refined["error_after"][:].max() < 1e-7 < 1e-3 < refined["error_before"][:].min()


def test_wrong_physics_and_wrong_paths_are_refused(run, dataset, model_folder):
    with h5py.File(shutil.copy(dataset, "d.h5"), "r+") as file:
        file.attrs["viscosity"] = 3e-3
    assert "Likely cause: the viscosity" in run("finetune --data d.h5 --model", model_folder, status=1)
    assert "is an input" in run("finetune --data d.h5 --out d.h5 --overwrite --model", model_folder, status=1)
    assert "no model" in run("finetune --data d.h5", status=1)
    assert "no file" in run("finetune", status=1)
    assert not list(Path().glob("runs/refined*"))


@pytest.fixture(scope="module")
def imperfect(dataset, tmp_path_factory):
    """The dataset with 1% noise and a fifth of its values missing, in its first four frames."""
    path = shutil.copy(dataset, tmp_path_factory.mktemp("imperfect") / "data.h5")
    random = np.random.default_rng(0)
    with h5py.File(path, "r+") as file:
        frames = file["vorticity"][:, :4]
        frames += 0.01 * frames.std() * random.standard_normal(frames.shape)
        file["vorticity"][:, :4] = np.where(random.random(frames.shape) < 0.2, np.nan, frames)
    return path


def test_imperfect_frames_are_described_and_refined_as_far_as_they_allow(run, imperfect, model_folder):
    line = f"finetune --samples 1 --effort 0.2 --save-fine --model {model_folder} --data"
    printed = run(line, imperfect)
    assert re.search(
        r"Sample 18: the known frames .* with [\d.]+% noise, with [\d.]+% of their values missing", printed
    )
    assert "allow no better than about" in printed and "can be trusted" in printed
    assert "% noise" in run(line, imperfect)
    with xarray.open_dataset("runs/refined.h5", engine="h5netcdf") as refined:
        assert refined.error_after[0] < 2e-3 < refined.solver_error[0]
        assert 1 / 3 < refined.estimate[0, -1] / refined.error_after[0] < 3
    run("data-gen import runs/refined-fine/18.npz --plain --out fine.h5")
    with Dataset("fine.h5") as fine, Dataset("runs/refined.h5") as refined:
        assert error(cfd.Grid((32, 32)).resample(fine.read(0, 1)), refined.read(0)) < 1e-6

    with h5py.File(shutil.copy(imperfect, "blind.h5"), "r+") as file:
        file["vorticity"][:, 4:] = 1.0
    run(line, "blind.h5", "--out", "blind-refined.h5")
    with h5py.File("runs/refined.h5") as seeing, h5py.File("blind-refined.h5") as blind:
        assert all(np.array_equal(seeing[name], blind[name]) for name in ("vorticity", "estimate"))


def test_fit_prints_and_stores_the_values(run, dataset, model_folder):
    with h5py.File(shutil.copy(dataset, "d.h5"), "r+") as file:
        file.attrs["viscosity"] = 1.3e-3
    printed = run("finetune --data d.h5 --samples 1 --fit viscosity drag forcing --model", model_folder)
    assert "fitted viscosity 0.001, drag" in printed
    with h5py.File("runs/refined.h5") as refined:
        assert (refined["fitted_viscosity"][0], refined["fitted_forcing"][0]) == pytest.approx((1e-3, 1), rel=1e-4)


@pytest.mark.parametrize(
    ("preset", "arguments"),
    [
        ("forced-turbulence", "--stepper rk2-cn"),
        ("taylor-green", "--stepper rk2-cn"),
        ("forced-turbulence", "--form velocity"),
        ("taylor-green", "--scale paper"),
        ("forced-turbulence", "--compare-loss h1+bsp"),
    ],
)
def test_the_pipeline_end_to_end(run, monkeypatch, preset, arguments):
    flow = {"resolution": 24, "min_grid": 0, "frames": 10} | ({"warmup": 4} if preset == "forced-turbulence" else {})
    options = {"run_changes": flow, "training": TINY_MODEL, "tuning": Tuning(tolerance=1e-6)}
    paper = Experiment(preset, 4, 1, 32, 12, fno3d={}, compared_samples=1, compared_iterations=3, **options)
    monkeypatch.setitem(EXPERIMENTS, preset, {"small": Experiment(preset, 4, 1, **options), "paper": paper})
    line = f"spectral-refiner {preset} {arguments} --epochs 2 --dealias 3/2 --out here"
    run(line)
    report = json.loads(Path("here/report.json").read_text())
    assert report["trajectories"][0]["error_after"] < 1e-6 < report["trajectories"][0]["error_before"]
    assert {"data.h5", "model", "refined.h5", "fields.png", "spectra.png", "convergence.png", "residual.png"} <= {
        path.name for path in Path("here").iterdir()
    }
    if "paper" in arguments:
        assert report["methods"]["refined, against the exact solution"]["error"][0] < 1e-6
    if "bsp" in arguments:
        plain, with_bsp = (report["methods"][f"ST-FNO{name}, 2 epochs"] for name in ("", " (h1+bsp)"))
        refined = report["methods"]["ST-FNO (h1+bsp) + gauss-newton, h-1"]
        assert plain["error"] != with_bsp["error"] and refined["spectrum"][0] < 1e-3 < with_bsp["spectrum"][0]
    times = {path: path.stat().st_mtime_ns for path in Path("here").glob("[!.]*.*")}
    run(line)
    assert times == {path: path.stat().st_mtime_ns for path in times}


def test_help_loads_no_torch():
    script = """
import contextlib, sys, torch_cfd.cli, data_gen.cli, fno.cli, finetune.cli
for main in (torch_cfd.cli.main, data_gen.cli.main, fno.cli.main, finetune.cli.main, finetune.cli.pipeline_main):
    with contextlib.suppress(SystemExit):
        main(["--help"])
assert "torch" not in sys.modules
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).count("usage:") == 5

import io
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import torch
from helpers import SHARED, error, needs_shared, smooth

import torch_cfd as cfd
from torch_cfd.storage import Dataset, Writer

GRID = cfd.Grid((16, 20))
SMALL = (
    "torch-cfd simulate kolmogorov --grid 24 --resolution 16 --viscosity 0.1 --warmup 0.3 --frames 300 --spacing 0.02"
)


def frames(path="runs/simulation.h5"):
    with Dataset(path) as data:
        return data.read(0)


@needs_shared
def test_a_real_snapshot_has_its_published_energy_and_enstrophy(run):
    printed = run("torch-cfd simulate --frames 2 --spacing 0.01", SHARED / "data/py2d/NX256_1.mat")
    assert "0.9465712823  9.7304301798" in printed
    assert frames().shape == (2, 256, 256)


def save_matlab_73(path, field):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["Omega"] = field.T


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("w.npy", np.save),
        ("w.npz", lambda path, field: np.savez(path, anything=field, x=np.arange(16))),
        ("w.mat", lambda path, field: scipy.io.savemat(path, {"Omega": field, "time": 3.0})),
        ("w73.mat", save_matlab_73),
        ("big-endian.npy", lambda path, field: np.save(path, np.asfortranarray(field.astype(">f8")))),
        ("velocity.npy", lambda path, field: np.save(path, cfd.velocity(GRID, torch.tensor(field)).movedim(0, -1))),
    ],
)
def test_a_users_field_gives_what_solve_gives(run, name, save):
    field = smooth(GRID) - smooth(GRID).mean()
    save(name, field.numpy())
    run("torch-cfd simulate --viscosity 0.1 --frames 3 --dt 0.05 --initial", name)
    assert error(frames(), cfd.solve(cfd.NavierStokes2D(GRID, 0.1), field, [0, 0.1, 0.2], 0.05)) < 1e-13


def test_flags_override_a_toml_file_which_overrides_its_preset(run):
    text = 'preset = "burgers"\r\nviscosity = 0.5\r\nframes = 3\r\ninitial-amplitude = 2\r\n'
    Path("flow.toml").write_text(text, "utf-8-sig")
    run("torch-cfd simulate flow.toml --frames 4")
    with Dataset("runs/simulation.h5") as data:
        assert (data.physics.equation, data.physics.viscosity, len(data.times)) == ("burgers", 0.5, 4)
        assert data.read(0, 0, 1).abs().max().item() == pytest.approx(2)


def test_an_output_that_takes_only_ascii_stops_nothing(run, monkeypatch):
    log = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", log)
    run(SMALL)
    assert b"Wrote" in log.buffer.getvalue()


@pytest.mark.parametrize("commits", [1, 2, 3])
def test_a_stopped_run_continues_bit_for_bit(run, monkeypatch, commits):
    line = SMALL + " --forcing random-ring"
    run(line, "--out", "whole.h5")
    put = Writer.put
    calls = []

    def stop_before_commit(writer, name, *arguments):
        put(writer, name, *arguments)
        if name == "restart":
            calls.append(name)
        if len(calls) > commits:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Writer, "put", stop_before_commit)
        assert "again to continue" in run(line, status=130)
    assert not Path("runs/simulation.h5").exists()
    run(line)
    assert torch.equal(frames(), frames("whole.h5"))
    assert "up to date" in run(line)


def test_a_run_extends_and_continues_at_another_resolution(run):
    line = SMALL + " --dtype float64 --dt 0.01"
    run(line, "--frames", 8, "--out", "whole.h5")
    run(line, "--frames", 3, "--out", "part.h5")
    run("torch-cfd simulate part.h5 --resolution 32 --grid 24 --frames 6 --dt 0.01 --out finer.h5")
    assert error(cfd.Grid((16, 16)).resample(frames("finer.h5")), frames("whole.h5")[2:]) < 1e-12
    assert "--extend" in run(line, "--frames", 8, "--out", "part.h5", status=1)
    run(line, "--frames", 8, "--out", "part.h5", "--extend")
    assert error(frames("part.h5"), frames("whole.h5")) < 1e-12


@pytest.mark.parametrize("preset", ["burgers", "taylor-green", "isotropic-turbulence"])
def test_plots(run, preset):
    run(f"torch-cfd simulate {preset} --grid 12 --resolution 12 --warmup 0 --frames 2")
    run("torch-cfd plot")
    assert sorted(path.name for path in Path("runs/simulation-figures").iterdir()) == [
        "animation.gif",
        "fields.png",
        "series.png",
        "spectra.png",
    ]
    assert "--overwrite" in run("torch-cfd plot", status=1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--viscosity -1e-3", "viscosity: input should be greater"),
        ("--viscosity nan", "finite"),
        ("--resolution 200000", "memory"),
        ("--resolution 8 8 8", "one for each of the 2 axes"),
        ("kolmogorof", "unknown preset"),
        ("misspelt.toml", "no setting 'viscocity'"),
        ("broken.toml", "not valid TOML"),
        ("empty.toml", "no settings"),
        ("nan.npy", "NaN"),
        ("two.npz", "--variable"),
        ("empty.mat", "empty, truncated"),
        ("missing.npy", "no file"),
        ("burgers --beta 1", "no beta"),
        ("kolmogorov --grid 32 --dt 0.5 --spacing 1 --warmup 5", "CFL"),
    ],
)
def test_bad_input_is_named_and_leaves_no_file(run, arguments, cause):
    Path("misspelt.toml").write_text("viscocity = 1")
    Path("broken.toml").write_text("viscosity = 0,1")
    Path("empty.mat").touch()
    Path("empty.toml").touch()
    np.save("nan.npy", np.full((8, 8), np.nan))
    np.savez("two.npz", a=np.ones((8, 8)), b=np.ones((8, 8)))
    assert cause in run("torch-cfd simulate " + arguments, status=1)
    assert not list(Path().glob("runs/sim*"))

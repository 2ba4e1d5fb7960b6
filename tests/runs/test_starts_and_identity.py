from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import error, smooth
from hypothesis import given
from hypothesis import strategies as st

import torch_cfd as cfd
from data_gen import generate, generation
from torch_cfd.runs import grids
from torch_cfd.runs.presets import PRESETS
from torch_cfd.runs.settings import RunSettings, canonical
from torch_cfd.storage import Dataset

pytestmark = pytest.mark.filterwarnings("ignore:the grid does not resolve")

GRID = cfd.Grid((16, 16))
STEPS = "--frames 3 --dt 0.02 --dtype float64"
SMALL = "data-gen forced-turbulence --grid 16 --resolution 16 --warmup 0 --frames 2 --samples 2"


def frames(path):
    with Dataset(path) as data:
        return data.read(0)


def everything(path):
    with Dataset(path) as data:
        return torch.stack([data.read(sample) for sample in range(data.samples)])


@pytest.mark.parametrize("own_source", [False, True])
def test_a_dataset_continues_in_another_form_and_with_other_scalars(run, own_source):
    source = smooth(GRID, 2, seed=1) if own_source else cfd.Kolmogorov(2)
    if own_source:
        source -= source.mean((1, 2), keepdim=True)
    generate(cfd.NavierStokes2D(GRID, 0.2, forcing=source, diffusivities=[0.3]), 1, "a.h5", frames=1, dtype="float64")
    line = f"torch-cfd simulate a.h5 --grid 16 {STEPS} --out"
    run(line, "same.h5")
    run(line, "velocity.h5", "--form", "velocity")
    run(line, "more.h5", "--diffusivities", 0.3, 0.1)
    run(line, "fewer.h5", "--diffusivities")
    same = frames("same.h5")
    assert error(cfd.vorticity(GRID, frames("velocity.h5")[:, :2]), same[:, 0]) < 1e-12
    assert error(frames("velocity.h5")[:, 2], same[:, 1]) < 1e-12
    assert error(frames("more.h5")[:, :2], same) < 1e-12
    assert error(frames("fewer.h5"), same[:, 0]) < 1e-12


def test_a_velocitys_mean_carries_the_flow_in_both_forms(run):
    x, y = GRID.coordinates()
    np.save("u.npy", torch.stack(torch.broadcast_tensors(1 + 0 * y, x.sin())).numpy())
    line = f"torch-cfd simulate u.npy --viscosity 0.1 {STEPS} --out"
    run(line, "vorticity.h5")
    run(line, "velocity.h5", "--form", "velocity")
    exact = np.exp(-0.02) * (x - 0.2).cos().expand(16, 16)
    assert error(frames("vorticity.h5")[-1], exact) < 1e-9
    assert error(cfd.vorticity(GRID, frames("velocity.h5")[-1]), exact) < 1e-9
    assert "--form velocity" in run(line, "slowed.h5", "--drag", 0.1, status=1)


@pytest.mark.parametrize(
    "arguments",
    [
        "kolmogorov --injection-rate 1",
        "decaying-turbulence --forcing-amplitude 2",
        "isotropic-turbulence --correlation-time 1",
        "burgers --form velocity",
        "burgers --hyperviscosity-order 3",
        "kolmogorov --initial rest --initial-amplitude 1",
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(run, arguments):
    assert f"{arguments.split()[-2]} would do nothing" in run(f"data-gen {arguments}", status=1)


@pytest.mark.parametrize("spelling", ["--length 1 1", "--resolution 16 16", "--hyperviscosity-order 4", "--min-grid 9"])
def test_another_spelling_is_the_same_job_and_the_same_trajectories(run, spelling):
    run(SMALL)
    assert "up to date" in run(f"{SMALL} {spelling}")
    run(f"{SMALL} {spelling} --out again.h5")
    with Dataset("runs/data.h5") as first, Dataset("again.h5") as second:
        assert first.trajectories.tolist() == second.trajectories.tolist()
        assert first.fingerprint == second.fingerprint


@given(st.sampled_from(list(PRESETS)), st.floats(0.1, 10), st.floats(0.1, 10))
def test_identity_follows_just_the_values_that_matter(name, idle, viscosity):
    settings = PRESETS[name].settings
    respelt = settings.but(correlation_time=idle, length=settings.length * (settings.ndim // len(settings.length)))
    job = {"command": "generate"}
    assert respelt.identity() == settings.identity()
    assert canonical(respelt.model_dump() | job) == canonical(settings.model_dump() | job)
    assert (settings.but(viscosity=viscosity).identity() == settings.identity()) == (viscosity == settings.viscosity)
    assert RunSettings.part_of(respelt.attributes()) == respelt


def test_trajectories_keep_the_numbers_of_the_first_release(run):
    run(SMALL)
    with Dataset("runs/data.h5") as data:
        assert data.trajectories.tolist() == [5578131397057078239, 7899559802442083422]


def test_a_flow_that_needs_a_finer_grid_gets_one_and_keeps_it(run, monkeypatch):
    line = "data-gen burgers --viscosity 0.004 --resolution 32 --min-grid 64 --frames 20 --dtype float64"
    printed = run(line, "--samples", 1)
    assert "finer grid" in printed
    assert "warning" not in printed
    run(line, "--samples", 1, "--grid", 2048, "--out", "truth.h5")
    run(line, "--samples", 1, "--grid", 64, "--out", "coarse.h5")
    assert error(frames("runs/data.h5"), frames("truth.h5")) < 1e-4
    assert error(frames("coarse.h5"), frames("truth.h5")) > 5e-3
    with h5py.File("runs/data.h5") as file:
        chosen = file.attrs["grid"]
    monkeypatch.delattr(grids, "_suffices")  # no second trial
    run(line, "--samples", 2, "--extend")
    with h5py.File("runs/data.h5") as file:
        assert file.attrs["grid"] == chosen


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_keeps_its_own_grid(name):
    settings = PRESETS[name].settings
    assert grids.is_a_presets_flow(settings.but(seed=3, frames=7))
    if settings.viscosity:
        assert not grids.is_a_presets_flow(settings.but(viscosity=settings.viscosity / 7))
    assert not grids.is_a_presets_flow(settings.but(length=7 * settings.length[0]))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("kuramoto-sivashinsky", {"warmup": 5, "frames": 40}),
        ("kolmogorov", {"grid": 32, "resolution": 20, "warmup": 0.5, "frames": 3, "viscosity": 0.05}),
        ("kolmogorov", {"grid": 256, "warmup": 0, "frames": 2, "spacing": 0.002, "dtype": "float64"}),
        ("isotropic-turbulence", {"grid": 12, "resolution": 8, "warmup": 0.1, "frames": 2, "viscosity": 0.3}),
    ],
)
def test_the_bits_depend_on_neither_threads_nor_batch(tmp_path, monkeypatch, name, changes):
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        together = generate(name, 5, tmp_path / "together.h5", **changes)
        torch.set_num_threads(1)
        monkeypatch.setitem(generation.BATCH_BYTES, "cpu", 1)
        alone = generate(name, 5, tmp_path / "alone.h5", **changes)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(everything(alone), everything(together))


def test_too_many_samples_are_refused_before_any_is_described(run, monkeypatch):
    monkeypatch.delattr(generation, "run_blueprint")
    assert "free" in run("data-gen forced-turbulence --samples 10000000", status=1)


@pytest.mark.parametrize(("warmup", "cause"), [("1e9", "steps"), ("1e18", "floating point")])
def test_an_endless_warm_up_is_no_blow_up(run, warmup, cause):
    printed = run("torch-cfd simulate kolmogorov --grid 32 --warmup", warmup, status=1)
    assert cause in printed
    assert "blew up" not in printed
    assert not list(Path().glob("runs/sim*"))

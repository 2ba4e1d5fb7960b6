"""Each fixture is written with the library that the layout's own writer uses."""

import math
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import torch
import xarray
from helpers import TINY_MODEL, error, flags, noise

from data_gen.formats import importing
from torch_cfd.storage import Dataset

SHAPE, SAMPLES, FRAMES = (12, 20), 3, 5
AMPLITUDES = 1 + np.arange(SAMPLES * FRAMES).reshape(SAMPLES, FRAMES, 1, 1) / 7


def sampled(name, length=(1.0, 1.0), offset=(0, 0), shape=SHAPE, points=None):
    """u, v or ω of ψ = sin(ax + 0.3) cos(2by + 1): a swap or a shift changes each of them."""
    x, y = np.meshgrid(
        *((np.arange(p) + o) * side / n for p, n, side, o in zip(points or shape, shape, length, offset)), indexing="ij"
    )
    a, b = 2 * math.pi / length[0], 4 * math.pi / length[1]
    p, q = a * x + 0.3, b * y + 1
    return (
        AMPLITUDES
        * {
            "u": -b * np.sin(p) * np.sin(q),
            "v": -a * np.cos(p) * np.cos(q),
            "w": (a**2 + b**2) * np.sin(p) * np.cos(q),
        }[name]
    )


def imported(path="runs/data.h5"):
    with Dataset(path) as data:
        return torch.stack([data.read(sample) for sample in range(data.samples)]), data.times.tolist(), data.physics


def write_fno(path, frames, times, version):
    arrays = {"a": frames[:, 0], "u": np.moveaxis(frames[:, 1:], 1, -1), "t": np.array([times[1:]], float)}
    if version == 5:
        return scipy.io.savemat(path, arrays)
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values.T, compression="gzip")


def write_well(path, velocity, x, y, boundary="PERIODIC"):
    with h5py.File(path, "w") as file:
        file["t1_fields/velocity"] = velocity.astype("float32")
        file["t0_fields/pressure"] = velocity[..., 0].astype("float32")
        file["scalars/Reynolds"] = 100.0
        for name, values in {"x": x, "y": y, "time": 0.5 * np.arange(FRAMES)}.items():
            file[f"dimensions/{name}"] = values.astype("float32")
        file["dimensions"].attrs["spatial_dims"] = ["x", "y"]
        file.create_group("boundary_conditions/y_edge").attrs["bc_type"] = boundary


@pytest.fixture(params=[2**22, 500], ids=["one block", "many blocks"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(importing, "BLOCK_POINTS", request.param)


@pytest.mark.parametrize("version", [5, 7.3])
def test_fno_paper(run, blocks, version):
    write_fno("ns_V1e-4_N3_T4.mat", sampled("w"), range(FRAMES), version)
    assert "name gives the viscosity" in run("data-gen import ns_V1e-4_N3_T4.mat")
    frames, times, physics = imported()
    assert error(frames, sampled("w")) == 0
    assert (times, physics.viscosity, physics.length, physics.forcing) == (
        [0, 1, 2, 3, 4],
        1e-4,
        (1.0,),
        "diagonal-wave",
    )
    assert "up to date" in run("data-gen import ns_V1e-4_N3_T4.mat")


def test_torch_cfd(run, blocks):
    torch.save(
        {"vorticity": torch.tensor(sampled("w", offset=(0.375, 0.375))), "stream": torch.empty(0), "residual": []},
        "d.pt",
    )
    assert "--length, --viscosity, --spacing" in run("data-gen import d.pt", status=1)
    run("data-gen import d.pt --preset forced-turbulence")
    frames, times, _ = imported()
    assert error(frames, sampled("w")) < 1e-13
    assert times[:2] == pytest.approx([30, 30.2])


def test_pino(run, blocks):
    np.save("NS_fft_Re500_T3.npy", sampled("w"))
    assert "--layout pino" in run("data-gen import NS_fft_Re500_T3.npy", status=1)
    run("data-gen import NS_fft_Re500_T3.npy --layout pino")
    frames, times, physics = imported()
    assert error(frames, sampled("w")) == 0
    assert (times[-1], physics.viscosity, physics.drag, physics.forcing) == (1, 1 / 500, 0, "kolmogorov")
    with Dataset("runs/data.h5") as data:
        assert data.attributes["consecutive"] == 1
        assert data.source[0, 0].item() == pytest.approx(-4)


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
def test_jax_cfd(run, blocks, engine):
    length, dims = (2 * math.pi, 3.0), ("sample", "time", "x", "y")
    variables = {
        name: (dims, sampled(name, length, offset), {"offset": offset})
        for name, offset in (("u", (1, 0.5)), ("v", (0.5, 1)))
    }
    centres = {axis: (np.arange(n) + 0.5) * side / n for axis, n, side in zip("xy", SHAPE, length)}
    xarray.Dataset(variables, {"time": 0.25 * np.arange(FRAMES), **centres}, {"stable_time_step": 0.007}).to_netcdf(
        "d.nc", engine=engine
    )
    run("data-gen import d.nc --viscosity 1e-3")
    frames, times, physics = imported()
    assert error(frames, sampled("w", length)) < 1e-12
    assert (times[1], physics.length) == (0.25, length)


@pytest.mark.parametrize("labels", ["periodic", "inclusive", "repeated edge", "centred"])
def test_the_well(run, blocks, labels):
    length = (1.0, 2.0)
    points = [n + (labels == "repeated edge") for n in SHAPE]
    offset = (0.5, -9.5) if labels == "centred" else (0, 0)
    velocity = np.stack([sampled(name, length, offset, points=points) for name in "uv"], -1)
    axes = [
        np.linspace(0, side, p, endpoint=labels in ("inclusive", "repeated edge")) + o * side / p
        for side, p, o in zip(length, points, offset)
    ]
    write_well("d.hdf5", velocity, *axes)
    assert "pressure is left out" in run("data-gen import d.hdf5 --viscosity 0.01")
    frames, times, physics = imported()
    assert error(frames, sampled("w", length)) < 1e-5
    assert (times[1], physics.length) == (0.5, length)


def test_a_mean_velocity_becomes_the_mean_flow(run):
    np.save("d.npy", np.stack([sampled("u") + 2, sampled("v")], 2))
    run("data-gen import d.npy --length 1 --viscosity 0.1 --spacing 1")
    frames, _, physics = imported()
    assert error(frames, sampled("w")) < 1e-13
    assert physics.mean_flow == pytest.approx((2, 0))


def test_a_single_field_and_named_axes(run):
    with h5py.File("field.h5", "w") as file:
        file["group/anything"] = sampled("w")[0, 0]
    run("data-gen import field.h5 --length 1 --viscosity 0.1 --out one.h5")
    assert error(imported("one.h5")[0], sampled("w")[:1, :1]) == 0
    np.savez("d.npz", w=sampled("w").transpose(1, 3, 2, 0))
    run("data-gen import d.npz --axes tyxn --preset forced-turbulence")
    run("data-gen import d.npz --axes txyn --swap-axes --preset forced-turbulence --out swapped.h5")
    assert error(imported()[0], sampled("w")) == error(imported("swapped.h5")[0], sampled("w")) == 0


def test_walls_import_as_plain_arrays_for_training_alone(run):
    velocity = noise(4, 10, 12, 20, 2).numpy()
    with h5py.File("ns_incom_inhom.h5", "w") as file:
        file["velocity"], file["particles"], file["force"] = velocity, velocity[..., :1], velocity[:, 0]
    assert "walls" in run("data-gen import ns_incom_inhom.h5 --viscosity 0.01", status=1)
    run("data-gen import ns_incom_inhom.h5 --plain")
    assert error(imported()[0], np.moveaxis(velocity, -1, 2)) == 0
    run("fno train --epochs 1", *flags(TINY_MODEL))
    assert "unseen" in run("fno evaluate")
    assert "states no equation" in run("finetune", status=1)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        (
            "nsforcing.pt",
            lambda path: torch.save({"x": torch.ones(3, 8, 8), "y": torch.ones(3, 8, 8)}, path),
            "not trajectories",
        ),
        ("trap.pt", lambda path: torch.save({"vorticity": Trap()}, path), "never loaded"),
        ("trap.npy", lambda path: np.save(path, np.array([Trap()])), "not a .npy file"),
        (
            "nan.npy",
            lambda path: np.save(path, np.where(AMPLITUDES > 2.9, np.nan, sampled("w"))),
            "sample 2 of nan.npy holds NaN",
        ),
        ("cut.npy", lambda path: (np.save(path, sampled("w")), os.truncate(path, 999)), "truncated"),
        (
            "cut.mat",
            lambda path: (write_fno(path, sampled("w"), range(FRAMES), 5), os.truncate(path, 999)),
            "truncated",
        ),
        ("empty.pt", lambda path: Path(path).touch(), "empty"),
        ("text.h5", lambda path: Path(path).write_text("hello"), "not a .h5 file"),
        ("d.csv", lambda path: Path(path).write_text("1,2"), "not an array file"),
        (
            "walls.hdf5",
            lambda path: write_well(path, np.ones((1, FRAMES, 4, 4, 2)), np.arange(4), np.arange(4), "WALL"),
            "not periodic",
        ),
    ],
)
def test_files_that_cannot_be_imported_say_why(run, name, write, cause):
    write(name)
    assert cause in run("data-gen import --preset forced-turbulence", name, status=1)
    assert not Path("sprung").exists()
    assert not Path("runs/data.h5").exists()


def test_an_fno_paper_file_goes_through_training_and_finetuning(run):
    run(
        "data-gen forced-turbulence --samples 4 --grid 48 --resolution 32 --warmup 0 --spacing 1 --frames 13 "
        "--out own.h5"
    )
    frames, times, _ = imported("own.h5")
    write_fno("ns_V1e-3_N4_T12.mat", frames.numpy(), times, 7.3)
    run("data-gen import ns_V1e-3_N4_T12.mat")
    run("fno train --epochs 1 --width 4 --modes 4")
    run("finetune --norm h-1")
    with Dataset("runs/refined.h5") as refined:
        assert refined.file["error_after"][0] < 1e-3 < refined.file["error_before"][0]


@pytest.mark.parametrize(
    "preset", ["kolmogorov --resolution 16 20 --diffusivities 0.1", "taylor-green-3d --resolution 8", "burgers"]
)
def test_an_export_loads_in_the_well_and_imports_again(run, preset):
    run(f"data-gen {preset} --min-grid 0 --samples 2 --warmup 0 --frames 3")
    run("data-gen export")
    assert "--overwrite" in run("data-gen export", status=1)
    run("data-gen import runs/well/data.hdf5 --out again.h5")
    (frames, times, physics), again = imported(), imported("again.h5")
    assert error(again[0], frames) < 1e-5
    assert (again[1], again[2]) == (pytest.approx(times), physics)
    well = pytest.importorskip("the_well.data").WellDataset(path="runs/well", n_steps_input=2, n_steps_output=1)
    stored = frames[1, 2].reshape(-1, *frames.shape[-physics.ndim :])
    names = [name for order in well.metadata.field_names.values() for name in order]
    first = names.index({1: "u", 2: "vorticity", 3: "velocity_x"}[physics.ndim])
    assert len(well) == 2
    assert error(well[1]["output_fields"][0, ..., first], stored[0]) < 1e-6


def test_check_passes_good_data_and_fits_its_parameters(run, dataset):
    assert "frame spacing 0.2 (stated 0.2), viscosity 0.001 (stated 0.001)" in run("data-gen check", dataset)
    assert "12 from t = 10 to 12.2, 0.2 apart" in run("data-gen info", dataset)


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (lambda file: file.attrs.modify("viscosity", 2e-3), "viscosity is stated as 0.002, and the frames fit 0.001"),
        (
            lambda file: file["time"].write_direct(2 * file["time"][:]),
            "spacing is stated as 0.4, and the frames fit 0.2",
        ),
        (lambda file: file["vorticity"].write_direct(file["vorticity"][:].swapaxes(2, 3).copy()), "FAIL axes"),
        (lambda file: file["vorticity"].__setitem__(5, file["vorticity"][2]), "samples 2 and 5 share frames"),
    ],
)
def test_check_names_what_is_wrong(run, dataset, change, finding):
    with h5py.File(shutil.copy(dataset, "d.h5"), "r+") as file:
        change(file)
    assert finding in run("data-gen check d.h5", status=1)

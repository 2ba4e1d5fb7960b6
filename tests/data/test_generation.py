import errno
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import xarray
from helpers import error

import torch_cfd as cfd
from data_gen import generation
from torch_cfd import diagnostics
from torch_cfd._support.files import exclusive
from torch_cfd.runs import flows
from torch_cfd.runs.presets import PRESETS
from torch_cfd.storage import FORMAT_VERSION, Dataset, Writer

SMALL = "data-gen forced-turbulence --grid 24 --resolution 16 --warmup 1 --frames 4 --dtype float64"


def everything(path="runs/data.h5"):
    with Dataset(path) as data:
        return torch.stack([data.read(sample) for sample in range(data.samples)])


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_writes_a_file_that_rebuilds_its_run(run, name):
    run(f"data-gen {name} --samples 2 --grid 16 --resolution 16 --warmup 0 --frames 2 --dtype float64 --dt 0.02")
    with Dataset("runs/data.h5") as data:
        frames = data.read(1)
        assert error(cfd.solve(data.equation(1), frames[0], data.times, 0.02), frames) < 1e-12


def test_xarray_opens_it_with_named_axes(run):
    run(SMALL, "--samples", 2, "--resolution", 16, 12, "--diffusivities", 0.01, "--viscosity-max", 0.01)
    with xarray.open_dataset("runs/data.h5", engine="h5netcdf") as data:
        assert data.vorticity.sizes == {"sample": 2, "time": 4, "x": 16, "y": 12}
        assert (data.scalars.dims[2], data.viscosity.dims) == ("scalar", ("sample",))
        assert data.y.values == pytest.approx(np.arange(12) / 12)
        assert [data.attrs[name] for name in ("format_version", "length", "viscosity", "drag")] == [1, 1.0, 1e-3, 0.0]


@pytest.mark.parametrize(
    "more", ["", "--viscosity-max 0.01 --forcing random-ring --forcing-wavenumber 20 --injection-rate 1e-3"]
)
def test_a_sample_depends_only_on_seed_and_index(run, more):
    run(f"{SMALL} {more} --samples 5")
    run(f"{SMALL} {more} --samples 2 --first-sample 3 --out tail.h5")
    run(f"{SMALL} {more} --samples 1 --seed 1 --out other.h5")
    assert error(everything("tail.h5"), everything()[3:]) < 1e-13
    assert torch.pdist(torch.cat([everything(), everything("other.h5")]).flatten(1)).min() > 1


def test_coarsening_truncates_the_spectrum(run):
    run(SMALL, "--samples", 1)
    run(SMALL, "--samples", 1, "--resolution", 24, "--out", "fine.h5")
    assert error(cfd.Grid((16, 16)).resample(everything("fine.h5")), everything()) < 1e-14


@pytest.mark.parametrize("stored", [12, 16])
def test_point_samples_are_the_computed_fields_values(run, stored):
    run(SMALL, "--samples", 1, "--resolution", stored, "--sampling", "points")
    run(SMALL, "--samples", 1, "--resolution", 48, "--out", "fine.h5")
    stride = 48 // stored
    assert error(everything(), everything("fine.h5")[..., ::stride, ::stride]) < 1e-14


def test_initial_fields_have_their_published_statistics():
    forced, decaying, kolmogorov = (
        PRESETS[name].settings.but(grid=64) for name in ("forced-turbulence", "decaying-turbulence", "kolmogorov")
    )
    assert torch.stack(
        [flows.initial_field(forced, i) for i in range(400)]
    ).square().mean().sqrt().item() == pytest.approx(0.262, rel=0.03)
    flow = cfd.NavierStokes2D(cfd.Grid((64, 64)), 0.0)
    assert diagnostics.energy(flow, flows.initial_field(decaying, 0)).item() == pytest.approx(0.25)
    fields = torch.stack([flows.initial_field(kolmogorov, i) for i in range(100)])
    assert cfd.velocity(flow.grid, fields[0]).norm(dim=0).max().item() == pytest.approx(7)
    assert diagnostics.spectrum(flow, fields)[1].mean(0).argmax() == 4


def test_a_finer_grid_adds_small_scales_to_the_same_field():
    coarse, fine = (cfd.initial.gaussian_random_field(cfd.Grid(shape, 1.0), (0, 3)) for shape in ((16, 12), (48, 64)))
    assert error(cfd.Grid((16, 12)).resample(fine), coarse) < 1e-14


def test_taylor_green_samples_are_exact(run):
    run("data-gen taylor-green")
    x, y = cfd.Grid((64, 64)).coordinates()
    assert (
        error(everything()[10, -1], 22 * torch.sin(11 * x) * torch.sin(11 * y) * np.exp(-2 * 121 * 0.01 * 1.9)) < 1e-11
    )


def test_repeating_changing_overwriting_and_extending(run):
    run(SMALL, "--samples", 2)
    written = Path("runs/data.h5").stat().st_mtime_ns
    assert "up to date" in run(SMALL, "--samples", 2)
    assert "seed was 0 and is now 1" in run(SMALL, "--samples", 2, "--seed", 1, status=1)
    assert "--extend" in run(SMALL, "--samples", 5, status=1)
    assert "--overwrite" in run(SMALL, "--samples", 1, "--extend", status=1)
    assert Path("runs/data.h5").stat().st_mtime_ns == written
    run(SMALL, "--samples", 5, "--extend")
    run(SMALL, "--samples", 5, "--out", "straight.h5")
    assert error(everything(), everything("straight.h5")) < 1e-13
    run(SMALL, "--samples", 1, "--overwrite")
    assert len(everything()) == 1


def test_a_users_file_and_a_second_writer_are_refused(run):
    Path("notes.h5").write_text("mine")
    assert "not an output" in run(SMALL, "--samples", 1, "--out", "notes.h5", status=1)
    assert Path("notes.h5").read_text() == "mine"
    with exclusive(Path("runs/data.h5")):
        assert "another process" in run(SMALL, "--samples", 1, status=1)


def test_a_full_disk_loses_nothing(run, monkeypatch):
    line = SMALL + " --samples 6 --dt 0.1"
    monkeypatch.setitem(generation.BATCH_BYTES, "cpu", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # one sample to a batch
    run(line, "--out", "straight.h5")
    put = Writer.put

    def put_until_full(writer, name, index, values):
        if index[0] == 5 and name == "vorticity":
            raise OSError(errno.ENOSPC, "No space left on device")
        put(writer, name, index, values)

    with monkeypatch.context() as patch:
        patch.setattr(Writer, "put", put_until_full)
        assert "No space left" in run(line, status=1)
    assert "5 are finished" in run("data-gen info")
    assert "is unfinished" in run("fno train", status=1)
    assert "seed was 0" in run(line, "--seed", 1, status=1)
    run(line)
    assert error(everything(), everything("straight.h5")) < 1e-13


def test_a_blow_up_names_the_sample_and_writes_no_dataset(run):
    assert "sample 7 blew up" in run("data-gen kolmogorov --grid 32 --first-sample 7 --samples 2 --dt 0.5", status=1)
    assert not Path("runs/data.h5").exists()


def test_an_output_larger_than_the_disk_is_refused(run):
    assert "GB free" in run("data-gen forced-turbulence --samples 100000 --frames 100000", status=1)


def edit(name, value):
    def apply(path):
        with h5py.File(path, "r+") as file:
            if name in file:
                file[name][1, ...] = value
            else:
                file.attrs[name] = value

    return apply


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(b""), "not a whole HDF5 file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-5000]), "truncated"),
        (lambda path: h5py.File(path, "w").close(), "no format_version"),
        (edit("format_version", FORMAT_VERSION + 1), "Upgrade"),
        (edit("vorticity", np.nan), "sample 1 of .* NaN"),
        (edit("frames_written", 3), "19 of 20 samples"),
        (edit("viscosity", -1), "viscosity"),
    ],
)
def test_damaged_files_get_a_clear_error(dataset, tmp_path, damage, cause):
    path = Path(shutil.copy(dataset, tmp_path))
    damage(path)
    with pytest.raises(cfd.InputError, match=cause), Dataset(path) as data:
        data.equation(), data.read(1)

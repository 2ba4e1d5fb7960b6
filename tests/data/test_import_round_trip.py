"""Our own export, out and in again."""

import h5py
import numpy as np
import pytest
import torch
from helpers import error

from torch_cfd.runs.presets import PRESETS
from torch_cfd.storage import Dataset

TINY = "--min-grid 0 --samples 2 --warmup 0 --frames 3 --spacing 0.01"


def content(path):
    with Dataset(path) as data:
        frames = torch.stack([data.read(sample, gaps=True) for sample in range(data.samples)])
        viscosities = data.viscosities(range(data.samples))
        description = {
            "physics": data.physics,
            "layout": (data.fields, data.length, data.times.tolist()),
            "numbers": (data.indices.tolist(), data.trajectories.tolist()),
            "viscosities": None if viscosities is None else viscosities.tolist(),
            "source": None if data.source is None else data.source.tolist(),
        }
    return frames, description


def assert_round_trip(run):
    run("data-gen export")
    run("data-gen import runs/well/data.hdf5 --out again.h5")
    frames, description = content("runs/data.h5")
    frames_again, description_again = content("again.h5")
    assert torch.equal(frames_again, frames.float())
    assert description_again == description


@pytest.mark.filterwarnings("ignore::torch_cfd.errors.ResolutionWarning")
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset(run, preset):
    run(f"data-gen {preset} {TINY} --resolution 12 --grid 12")
    assert_round_trip(run)


@pytest.mark.parametrize(
    "settings",
    [
        "--viscosity 0.01 --viscosity-max 0.1",
        "--mean-flow 1 0.5 --diffusivities 0.1 --length 3 5",
        "--form velocity --forcing random-ring --forcing-wavenumber 2 --first-sample 7",
    ],
)
def test_what_the_layout_has_no_place_for(run, settings):
    run(f"data-gen kolmogorov {TINY} --resolution 12 16 --grid 12 16 {settings}")
    assert_round_trip(run)


def test_a_dataset_imported_with_other_physics_keeps_its_trajectories(run):
    run(f"data-gen kolmogorov {TINY} --resolution 12 --grid 12")
    assert "already a dataset" in run("data-gen import runs/data.h5 --out again.h5", status=1)
    run("data-gen import runs/data.h5 --variable vorticity --viscosity 0.5 --out again.h5")
    frames, description = content("runs/data.h5")
    frames_again, description_again = content("again.h5")
    assert torch.equal(frames_again, frames)
    assert description_again == description | {"physics": description["physics"].but(viscosity=0.5)}


def test_an_export_follows_the_specification_and_loads_in_the_well(run):
    run(f"data-gen kolmogorov {TINY} --resolution 12 16 --grid 12 16 --diffusivities 0.1")
    run("data-gen export")
    assert "--overwrite" in run("data-gen export", status=1)
    with h5py.File("runs/well/data.hdf5") as file:
        assert {name: file.attrs[name] for name in file.attrs["simulation_parameters"]} == {
            "viscosity": 1e-3,
            "drag": 0.1,
        }
        for group in ("scalars", "t0_fields", "t1_fields", "t2_fields"):
            assert sorted(file[group].attrs["field_names"]) == sorted(file[group])
            assert all(array.dtype == np.float32 for array in file[group].values())
    well = pytest.importorskip("the_well.data").WellDataset(path="runs/well", n_steps_input=2, n_steps_output=1)
    names = [name for order in well.metadata.field_names.values() for name in order]
    assert len(well) == 2
    assert error(well[1]["output_fields"][0, ..., names.index("vorticity")], content("runs/data.h5")[0][1, 2, 0]) == 0

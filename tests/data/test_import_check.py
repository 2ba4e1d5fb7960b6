"""`data-gen check` passes sound data, and names what is wrong with the rest."""

import math
import shutil

import h5py
import numpy as np
import pytest
import torch
from helpers import error, smooth

import torch_cfd as cfd
from data_gen.gaps import filled, filling_error
from torch_cfd.consistency import FrameCheck


def scaled(factor):
    return lambda file: file["vorticity"].write_direct(factor * file["vorticity"][:])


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
        (scaled(-1), "--flip-sign"),
        (scaled(1e4), "the field is 10,000 times too large"),
        (scaled(2e4), "the flow would cross its box"),
        (lambda file: file["vorticity"].__setitem__((3, 0, 0, 0), np.inf), "sample 3 holds infinite values"),
    ],
)
def test_check_names_what_is_wrong(run, dataset, change, finding):
    with h5py.File(shutil.copy(dataset, "d.h5"), "r+") as file:
        change(file)
    assert finding in run("data-gen check d.h5 --samples 1", status=1)


@pytest.mark.parametrize("gaps", ["frames", "points"])
def test_check_works_with_gaps(run, dataset, gaps):
    with h5py.File(shutil.copy(dataset, "d.h5"), "r+") as file:
        values = file["vorticity"][:]
        if gaps == "frames":
            values[:, 5:7] = np.nan
        else:
            values[np.random.default_rng(0).random(values.shape) < 0.03] = np.nan
        file["vorticity"][:] = values
    assert "are gaps" in run("data-gen check d.h5 --samples 1")
    with h5py.File("d.h5", "r+") as file:
        file["time"][:] = 2 * file["time"][:]
    assert "the frame spacing is stated as" in run("data-gen check d.h5 --samples 1", status=1)


def test_filling_is_accurate_and_knows_its_error():
    field = smooth(cfd.Grid((32, 32)), 2)
    holed = field.masked_fill(torch.rand(field.shape, generator=torch.Generator().manual_seed(0)) < 0.1, torch.nan)
    true_error = error(filled(holed, 2), field)
    assert true_error < 1e-2
    assert true_error / 3 < filling_error(holed, 2) < 3 * true_error


def test_any_declared_parameter_is_fitted():
    grid = cfd.Grid((24, 24))
    flow = cfd.NavierStokes2D(grid, 0.05, beta=3.0)
    times = [0, 0.1, 0.25]
    frames = cfd.solve(flow, smooth(grid), times)
    assert FrameCheck(flow, frames, times).verdict().cause is None
    cause = FrameCheck(flow.with_parameters(beta=2.0), frames, times).verdict().cause
    assert cause == "the beta is stated as 2, and the frames fit 3"


def test_a_source_of_the_other_sign_is_named_with_the_field():
    grid = cfd.Grid((24, 24), 2 * math.pi)
    flow = cfd.NavierStokes2D(grid, 0.05, forcing=cfd.Kolmogorov(2))
    frames = cfd.solve(flow, 3 * smooth(grid), [0, 0.2])
    as_exponax_states_it = flow.with_forcing(cfd.Kolmogorov(2, -1.0))
    assert (
        "and its source have the opposite sign" in FrameCheck(as_exponax_states_it, -frames, [0, 0.2]).verdict().cause
    )

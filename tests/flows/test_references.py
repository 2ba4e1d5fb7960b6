"""Trajectories that other solvers computed: Dedalus, pyqg and Chebfun."""

import numpy as np
import pytest
from helpers import SHARED, error, needs_shared

import torch_cfd as cfd
from torch_cfd.storage import Dataset

pytestmark = [needs_shared, pytest.mark.filterwarnings("ignore::torch_cfd.errors.ResolutionWarning")]

CLASSES = {
    "boussinesq": cfd.Boussinesq2D,
    "magnetohydrodynamics": cfd.Magnetohydrodynamics2D,
    "quasi-geostrophic": cfd.QuasiGeostrophic,
    "gray-scott": lambda grid, du, dv, **rates: cfd.GrayScott(grid, (du, dv), **rates),
}


@pytest.mark.parametrize(("steps", "limit"), [(500, 1e-7), (None, 1e-5)])
@pytest.mark.parametrize("name", CLASSES)
def test_the_reference_files(name, steps, limit):
    with np.load(SHARED / "reference" / f"{name}.npz") as file:
        parameters = dict(file)
    initial, final, time, length = map(parameters.pop, ("initial", "final", "time", "length"))
    flow = CLASSES[name](cfd.Grid(initial.shape[1:], length), **parameters)
    (result,) = cfd.solve(flow, initial, [time], dt=steps and time / steps)
    assert max(map(error, result, final)) < limit


def test_korteweg_de_vries_imports_and_is_matched(run):
    run("data-gen import", SHARED / "data" / "pinns" / "KdV.mat", "--equation=korteweg-de-vries", "--dispersion=0.0025")
    with Dataset("runs/data.h5") as data:
        frames = data.read(0)
        ours = cfd.solve(data.equation(), frames[0], data.times)
    assert max(map(error, ours, frames)) < 1e-6

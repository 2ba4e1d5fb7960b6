"""Training on a dataset of a user's own equation."""

import math
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import error, smooth

import data_gen
import fno
import torch_cfd as cfd
from fno.data.symmetries import Symmetries
from torch_cfd.storage import Dataset

pytestmark = pytest.mark.filterwarnings("ignore::torch_cfd.errors.ResolutionWarning")
GRID = cfd.Grid((12, 12))
SIZES = {"width": 4, "layers": 1, "modes": 3, "epochs": 1}


@dataclass(eq=False)
class Oscillator(cfd.Equation):
    """∂t a = νΔa + b − a³ and ∂t b = νΔb − a, with a force on a that pulses in time and varies along x."""

    grid: cfd.Grid
    diffusivity: float = 0.1
    pulse: float = 0.0

    unknowns = (cfd.Variable("a"), cfd.Variable("b"))
    homogeneous = True

    def __post_init__(self):
        x, y = self.grid.coordinates()
        pattern = torch.stack([x.cos() + 0 * y, 0 * (x + y)])
        self.forcing = (lambda t: self.pulse * math.sin(3 * t) * pattern) if self.pulse else None

    def linear(self):
        return -self.diffusivity * self.grid.wavenumber_squared()

    def nonlinear(self, state):
        a, b = self.grid.to_physical(state).unbind(-3)
        return self.grid.to_spectral(torch.stack([b - a**3, -a], -3))

    def symmetries(self):
        return [self.mirror(0), self.swap(0, 1)]


def generated(flow, path):
    def initial(grid, key):
        return 0.3 * smooth(grid, 2, seed=key[1])

    return data_gen.generate(flow, 4, path, initial=initial, frames=6, spacing=0.1, dtype="float64")


@pytest.mark.parametrize(("pulse", "count"), [(0.0, 8 * 12 * 12), (1.0, 4)])
def test_only_symmetries_of_the_forced_equation_augment(tmp_path, pulse, count):
    flow = Oscillator(GRID, pulse=pulse)
    with Dataset(generated(flow, tmp_path / "data.h5")) as data:
        symmetries = Symmetries(data)
        assert sum(len(shifts) for _, shifts in symmetries.shifts) == count
        for pick in np.random.default_rng(0).random(6):
            frames = symmetries.apply(data.read(0), pick)
            assert error(cfd.solve(flow, frames[0], data.times), frames) < 1e-5


def test_it_trains_on_the_residual_and_is_evaluated(tmp_path):
    data = generated(Oscillator(GRID), tmp_path / "data.h5")
    model = fno.train(data, tmp_path / "model", loss="h1+residual", **SIZES).model
    assert fno.evaluate(model, data).rows == [3]
    assert "pdf/channel 1" in fno.evaluate_rollout(model, data, tmp_path / "rollout", 2)
    other = generated(Oscillator(GRID, diffusivity=0.2), tmp_path / "other.h5")
    assert fno.evaluate(model, other).differences == ["diffusivity was 0.1 and is now 0.2"]


def test_without_the_class_it_trains_with_no_augmentation(run):
    with h5py.File(generated(Oscillator(GRID), Path("data.h5")), "r+") as file:
        file.attrs["equation"] = "absent:Unknown"
    train = "fno train data.h5 --width 4 --layers 1 --modes 3 --epochs 1"
    assert "--equation" in run(train, "--augment", status=1)
    assert "--equation" in run(train, "--loss", "residual", status=1)
    assert "not augmented" in run(train)
    assert not fno.load("runs/model").provenance["job"]["augment"]
    run("fno predict data.h5")

"""A user's own equation goes through import, check and export by what it declares."""

import sys

import numpy as np
import pytest
import torch
from helpers import SHARED, needs_shared, smooth

import torch_cfd as cfd
from torch_cfd.storage import Dataset

MODULE = """
from dataclasses import dataclass

import torch_cfd as cfd


@dataclass(eq=False)
class KortewegDeVries(cfd.Equation):
    grid: cfd.Grid
    dispersion: float

    def linear(self):
        return 1j * self.dispersion * self.grid.wavenumbers()[0] ** 3

    def polynomial(self):
        (k,) = self.grid.wavenumbers()
        return cfd.PolynomialTerm.of(self.grid, [{0: 1}], lambda u: [u * u], [{0: -0.5j * k}])


@dataclass(eq=False)
class Reacting(cfd.Equation):
    grid: cfd.Grid
    spread: float = 0.1
    feed: float = 0.5

    unknowns = (cfd.Variable("u"), cfd.Variable("catalyst"))

    def linear(self):
        return -self.spread * self.grid.wavenumber_squared() - self.feed

    def polynomial(self):
        return cfd.PolynomialTerm.of(self.grid, [{0: 1}, {1: 1}], lambda u, v: [u * v * v], [{0: -1}, {0: 1}])
"""


@pytest.fixture
def imported_flows(run, tmp_path, monkeypatch):
    (tmp_path / "imported_flows.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("imported_flows")
    del sys.modules["imported_flows"]


def test_fields_and_parameters_are_found_by_the_equations_names(run, imported_flows):
    """The file gives one of the two parameters, and the number of axes."""
    grid = cfd.Grid((16, 20))
    times = np.array([0, 0.1, 0.2])
    frames = cfd.solve(imported_flows.Reacting(grid, 0.2, 0.3), 0.5 * smooth(grid, 2), times)
    np.savez("d.npz", catalyst=frames[:, 1], u=frames[:, 0], t=times, feed=0.3, length=grid.length)
    equation = ("--equation", "imported_flows:Reacting")

    run("data-gen import d.npz", *equation)
    assert "the spread is stated as 0.1, and the frames fit 0.2" in run("data-gen check", *equation, status=1)
    run("data-gen import d.npz --spread 0.2 --overwrite", *equation)
    run("data-gen check", *equation)
    assert "sprad" in run("data-gen import d.npz --sprad 0.2 --overwrite", *equation, status=1)

    run("data-gen export")
    run("data-gen import runs/well/data.hdf5 --out again.h5", *equation)
    with Dataset("runs/data.h5") as data, Dataset("again.h5") as again:
        assert torch.equal(data.read(0), frames)
        assert torch.equal(again.read(0), frames.float())
        assert again.physics == data.physics
        assert data.physics.parameters == {"spread": 0.2, "feed": 0.3}


@needs_shared
def test_korteweg_de_vries_from_pinns(run, imported_flows):
    equation = ("--equation", "imported_flows:KortewegDeVries")
    run("data-gen import", SHARED / "data" / "pinns" / "KdV.mat", *equation, "--dispersion", 0.0025)
    with Dataset("runs/data.h5") as data:
        assert (data.shape, data.length, len(data.times)) == ((512,), (2.0,), 201)
    assert "dispersion 0.0025 (stated 0.0025)" in run("data-gen check", *equation)

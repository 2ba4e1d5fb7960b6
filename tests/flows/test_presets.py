"""Each flow's preset, through the commands."""

import pytest
import torch
from helpers import error

import torch_cfd as cfd
from torch_cfd import plots
from torch_cfd.runs import flows
from torch_cfd.runs.catalogue import CLASSICS, EQUATIONS
from torch_cfd.runs.presets import PRESETS
from torch_cfd.storage import Dataset

pytestmark = pytest.mark.filterwarnings("ignore:the grid does not resolve")

NAMES = [name for name in EQUATIONS if name not in CLASSICS]


@pytest.mark.parametrize("name", NAMES)
def test_a_dataset_trains_and_refines(run, name):
    size = 8 if name == "boussinesq-3d" else 12
    grids = f"--grid {size} --resolution {size} --dtype float64 --tolerance 1e-9"
    run(f"data-gen {name} --samples 3 --warmup 0 --frames 4 --spacing {PRESETS[name].settings.spacing / 4} {grids}")
    run("fno train --epochs 1 --width 4 --in-steps 2 --out-steps 2")
    run("finetune --tolerance 1e-6")
    with Dataset("runs/data.h5") as data, Dataset("runs/refined.h5") as refined:
        assert error(refined.read(0), data.read(2)[2:]) < 1e-5
        panels = plots.spectra(data).axes
        assert len(panels) == len(data.equation().spectral_quantities) > 0


@pytest.mark.parametrize("name", NAMES)
def test_the_help_shows_every_parameter(name):
    settings = PRESETS[name].settings
    assert flows.resolved(settings) == settings


def test_sample_zero_is_orszag_and_tangs_vortex_and_the_others_differ():
    settings = PRESETS["magnetohydrodynamics"].settings.but(grid=12)
    x, y = cfd.Grid((12, 12)).coordinates()
    first, second = (flows.initial_field(settings, index) for index in range(2))
    assert error(first, torch.stack([x.cos() + y.cos(), 2 * (2 * x).cos() + y.cos()])) < 1e-14
    assert error(second, first) > 0.1


def test_the_initial_slope_is_a_setting(run):
    line = "data-gen decaying-turbulence --grid 16 --resolution 16 --warmup 0 --frames 1 --samples 1"
    assert "has no initial_slope" in run(line, "--initial-slope=-3", status=1)
    numbers = []
    for slope in (-3, -1):
        run(line, "--initial=power-law", "--initial-wavenumber=2", f"--initial-slope={slope}", "--overwrite")
        with Dataset("runs/data.h5") as data:
            _, (shells,) = cfd.diagnostics.spectrum(data.equation(), data.read(0))
            numbers.append(data.trajectories[0])
        assert (shells[6] / shells[2]).item() == pytest.approx(3.0**slope, rel=1e-5)
    assert numbers[0] != numbers[1]

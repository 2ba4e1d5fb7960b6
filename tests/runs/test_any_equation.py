import math
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import pytest
import torch
from helpers import error, smooth
from runs.own_equations import Dispersive, Exchange, SelfForced, wave

import torch_cfd as cfd
from data_gen import generate
from torch_cfd import plots
from torch_cfd.runs import catalogue, presets
from torch_cfd.runs.settings import RunSettings
from torch_cfd.storage import Dataset

pytestmark = pytest.mark.filterwarnings("ignore:the grid does not resolve")

OWN = "runs.own_equations"
RATES = [[-1.0, 0.0], [1.0, 0.0]]
SHORT = {"frames": 3, "dtype": "float64", "dt": 0.02}


def replayed(path, sample=0):
    """A file's frames, and what its own equation makes of the first."""
    with Dataset(path) as data:
        frames = data.read(sample)
        return frames, cfd.solve(data.equation(sample), frames[0], data.times, 0.02, t0=data.times[0])


def test_an_equation_and_a_function_make_a_dataset(tmp_path):
    flow = Dispersive(cfd.Grid((32,)), 0.1)
    path = generate(flow, 2, tmp_path / "data.h5", initial=wave, **SHORT)
    frames, again = replayed(path, 1)
    assert error(frames, cfd.solve(flow, torch.sin(2 * flow.grid.coordinates()[0]), [0, 0.1, 0.2], 0.02)) < 1e-13
    assert error(again, frames) < 1e-13


GRID = cfd.Grid((12, 16), (3.0, 4.0))


@pytest.mark.parametrize(
    "flow",
    [
        cfd.NavierStokes2D(GRID, 0.1, 0.2, cfd.Kolmogorov(2, 0.5), beta=1.0, diffusivities=[0.3]),
        cfd.NavierStokesVelocity(GRID, torch.tensor(0.1), forcing=cfd.Force(cfd.velocity(GRID, smooth(GRID)))),
        cfd.NavierStokes2D(GRID, 0.1, forcing=[cfd.RandomRing(3, 0.1, seed=5), cfd.Kolmogorov(1)]),
        cfd.NavierStokesVelocity(cfd.Grid((8, 8, 8)), 0.5),
        SelfForced(cfd.Grid((16,)), 0.1),
        SelfForced(cfd.Grid((16,)), 0.1).with_forcing(None),
        Exchange(GRID, torch.tensor(RATES, dtype=torch.float64), viscosity=0.0),
    ],
)
def test_the_file_rebuilds_the_object_that_made_it(tmp_path, flow):
    frames, again = replayed(generate(flow, 2, tmp_path / "data.h5", **SHORT), 1)
    assert error(frames, cfd.solve(flow, frames[0], [0, 0.1, 0.2], 0.02)) < 1e-12
    assert error(again, frames) < 1e-12


def test_a_forcing_that_is_code_is_never_dropped_in_silence(tmp_path):
    def forcing(time):
        return time * smooth(GRID)

    path = generate(cfd.NavierStokes2D(GRID, 0.1, forcing=forcing), 1, tmp_path / "data.h5", **SHORT)
    with Dataset(path) as data:
        with pytest.raises(cfd.InputError, match="cannot hold"):
            data.equation()
        flow = data.equation(parameters={"forcing": forcing})
        assert error(cfd.solve(flow, data.read(0)[0], data.times, 0.02), data.read(0)) < 1e-12


def test_edited_code_is_another_job(tmp_path, monkeypatch):
    def make(initial):
        return generate(Dispersive(cfd.Grid((16,)), 0.1), 1, tmp_path / "data.h5", initial=initial, **SHORT)

    written = make(lambda grid, key: 0.1 * torch.randn(grid.shape)).stat().st_mtime_ns
    assert make(lambda grid, key: 0.1 * torch.randn(grid.shape)).stat().st_mtime_ns == written
    with pytest.raises(cfd.InputError, match="code has changed"):
        make(lambda grid, key: -0.1 * torch.randn(grid.shape))
    linear = Dispersive.linear
    monkeypatch.setattr(Dispersive, "linear", lambda self: -linear(self))
    with pytest.raises(cfd.InputError, match="code has changed"):
        make(lambda grid, key: 0.1 * torch.randn(grid.shape))


@pytest.mark.parametrize(
    ("flow", "options", "cause"),
    [
        (cfd.Burgers(cfd.Grid((16,)), torch.tensor([0.1, 0.2])), {}, "one equation for all"),
        (cfd.Burgers(cfd.Grid((16,)), 0.1), {"viscosity": 1}, "states its own"),
        (cfd.Burgers(cfd.Grid((16,)), 0.1), {"initial": lambda grid, key: torch.ones(8)}, "shape"),
    ],
)
def test_what_a_dataset_cannot_hold_is_refused(tmp_path, flow, options, cause):
    with pytest.raises(cfd.InputError, match=cause):
        generate(flow, 2, tmp_path / "data.h5", **options)


def test_the_commands_take_a_class_with_a_matrix_and_its_own_initial_field(run):
    line = f"--equation {OWN}:Exchange --rates [[-1,0],[1,0]] --initial only-a --resolution 8 6 --frames 3"
    assert "RMS of b" in run(f"torch-cfd simulate {line} --dtype float64")
    run("torch-cfd simulate runs/simulation.h5 --frames 4 --out later.h5")
    with Dataset("later.h5") as data:
        assert data.fields == {"a": 0, "b": 0}
        assert data.equation().viscosity == 0.25
        assert data.read(0)[-1, :, 0, 0].tolist() == pytest.approx([math.exp(-0.5), 1 - math.exp(-0.5)], rel=1e-9)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("Dispersive", "needs a value for dispersion"),
        ("Dispersive --dispersion 1 --viscosity 1", "no setting 'viscosity'"),
        ("Dispersive --dispersion much", "valid number"),
        ("Dispersive --dispersion nan", "finite"),
        ("Dispersive --dispersion 1 --form velocity", "has no form"),
        ("Dispersive --dispersion 1 --initial only-a", "must be one of"),
        ("SelfForced --dispersion 1 --forcing diagonal-wave", "its own forcing"),
        ("Exchange --rates [[1,0],[0,1]]", "--dimensions"),
        ("Exchange --rates [[1,0],[0]] --dimensions 1", "equal lengths"),
    ],
)
def test_a_parameter_is_never_guessed_or_ignored(run, arguments, cause):
    assert cause in run(f"data-gen --equation {OWN}:{arguments}", status=1)


def test_a_built_in_equation_takes_one_line_and_a_preset(run, monkeypatch):
    monkeypatch.setitem(catalogue.EQUATIONS, "exchange", f"{OWN}:Exchange")
    settings = RunSettings(equation="exchange", dimensions=2, rates=RATES, initial="only-a", resolution=8, **SHORT)
    monkeypatch.setitem(presets.PRESETS, "decay", presets.Preset("A becomes B.", settings, 2, {}))
    assert "--rates [[-1.0" in run("data-gen decay --help")
    run("data-gen decay --diffusivities 1 2 --initial log-normal --grid 8")
    with Dataset("runs/data.h5") as data:
        assert (data.attributes["equation"], data.equation().diffusivities) == ("exchange", (1, 2))
    assert error(*replayed("runs/data.h5", 1)) < 1e-12


def test_opening_a_file_never_imports_what_it_names(run):
    run(f"data-gen --equation {OWN}:Dispersive --dispersion 0.1 --initial {OWN}:wave --samples 1 --frames 2")
    shutil.copy(Path(__file__).with_name("own_equations.py"), "elsewhere.py")
    with h5py.File("runs/data.h5", "r+") as file:
        file.attrs["equation"] = "elsewhere:Dispersive"
    with Dataset("runs/data.h5") as data, pytest.raises(cfd.InputError, match="--equation elsewhere:Dispersive"):
        data.equation()
    assert "elsewhere" not in sys.modules


def test_plots_take_tensors_arrays_and_datasets(tmp_path):
    flow = Exchange(GRID, torch.tensor(RATES, dtype=torch.float64))
    path = generate(flow, 2, tmp_path / "data.h5", **SHORT)
    frames, _ = replayed(path, 1)
    batch = torch.stack([0 * frames, frames]).requires_grad_()
    for figure in (plots.fields(path, sample=1), plots.fields(flow, batch, [0, 0.1, 0.2], sample=1)):
        assert error(figure.axes[5].images[0].get_array().data.T, frames[2, 1]) == 0
    (curve,) = plots.series(flow, frames.numpy()).axes[0].lines
    assert curve.get_ydata() == pytest.approx(frames[:, 0].square().mean((1, 2)).sqrt().numpy())
    assert [panel.get_ylabel() for panel in plots.spectra(flow, frames[0]).axes] == [
        "power of a per shell",
        "power of b per shell",
    ]


def test_help_loads_no_torch():
    code = "import sys, data_gen.cli, torch_cfd.cli\ntry: data_gen.cli.main(['kolmogorov', '--help'])\n"
    code += "finally: assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0

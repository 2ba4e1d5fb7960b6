"""The presets with an obstacle, and obstacles in datasets."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import error

import data_gen
import torch_cfd as cfd
from benchmarks import cylinder
from torch_cfd import plots
from torch_cfd.forcings.obstacles.masks import sharpest_edges, wall_offset
from torch_cfd.runs import flows
from torch_cfd.runs.presets import PRESETS
from torch_cfd.storage import Dataset

pytestmark = pytest.mark.filterwarnings("ignore:the grid does not resolve")

TINY = "--grid 24 12 --resolution 24 12 --warmup 0.2 --frames 4 --spacing 0.02"


@pytest.mark.parametrize("name", ["cylinder", "airfoil"])
def test_the_wall_lies_on_the_surface_and_the_grid_holds_its_edge(name):
    settings = PRESETS[name].settings
    flow = flows.build_equation(settings, settings.computing_shape)
    body, _ = flow.forcings
    assert body.inset == pytest.approx(wall_offset(body.edge, flow.viscosity, body.permeability), rel=0.01)
    assert body.edge >= max(sharpest_edges(flow.grid))


def test_the_preset_is_the_case_of_the_study():
    settings = PRESETS["cylinder"].settings
    preset = flows.build_equation(settings, settings.computing_shape)
    studied = cylinder.stream_past_cylinder(32, 8)
    for ours, theirs in zip(preset.forcings, studied.forcings, strict=True):
        assert error(ours.rate(preset.grid), theirs.rate(studied.grid)) < 0.01


def test_the_cylinder_sheds_at_the_studys_rate():
    flow = cylinder.stream_past_cylinder(8, 8)
    start = cfd.initial.mcwilliams(flow.grid, key=0, peak=1.5, speed=0.3).float()
    _, numbers = cylinder.measured(cylinder.Wake(flow, start), settling=50)
    assert numbers["Strouhal"] == pytest.approx(0.182, rel=0.02)


def test_shedding_is_measured_over_whole_periods():
    phase = 2 * np.pi * 0.17 * cylinder.SAMPLING * np.arange(72) + 1
    numbers = cylinder.shedding(1.3 + 0.2 * np.sin(2 * phase), 0.3 * np.sin(phase))
    assert numbers == pytest.approx({"Strouhal": 0.17, "drag": 1.3, "lift": 0.3}, rel=1e-3)


def test_simulate_and_plot_report_the_forces(run):
    table = run(f"torch-cfd simulate airfoil {TINY}").splitlines()
    with Dataset("runs/simulation.h5") as data:
        flow = data.equation()
        force = flow.forcings[0].force(flow, data.read(0)[-1])
        assert {"drag", "lift"} <= {panel.get_ylabel() for panel in plots.series(data).axes}
    assert list(map(float, table[-1].split()[-2:])) == pytest.approx(force.tolist(), rel=1e-3)


def test_the_manuals_toml_file_replaces_the_presets_body(run):
    page = (Path(__file__).parents[2] / "docs" / "obstacles.md").read_text("utf-8")
    Path("wedge.toml").write_text(page.split("```toml")[1].split("```")[0], "utf-8")
    run(f"torch-cfd simulate wedge.toml {TINY}")
    with Dataset("runs/simulation.h5") as data:
        assert [type(part.region) for part in data.equation().forcings] == [cfd.shapes.Polygon, cfd.shapes.Slab]


def test_a_dataset_trains_and_refines(run):
    run(f"data-gen cylinder --samples 3 {TINY} --dtype float64 --tolerance 1e-9")
    run("fno train --epochs 1 --width 4 --in-steps 2 --out-steps 2")
    run("finetune --tolerance 1e-6")
    with Dataset("runs/data.h5") as data, Dataset("runs/refined.h5") as refined:
        assert error(refined.read(0), data.read(2)[2:]) < 1e-5


def test_a_file_holds_masks_polygons_and_sliding_walls(tmp_path):
    grid = cfd.Grid((24, 12), (16.0, 8.0))
    bodies = [
        cfd.Obstacle(np.eye(8, dtype=bool), 0.5),
        cfd.Obstacle(cfd.shapes.Polygon([(1, 1), (6, 2), (2, 5)]), torch.tensor(0.25)),
        cfd.Obstacle.fitted(cfd.shapes.Slab(1, 6.0, 8.0), grid, 0.1, 1.0, velocity=(1.0, 0.0)),
    ]
    flow = cfd.NavierStokes2D(grid, 0.1, forcing=bodies)
    with Dataset(data_gen.generate(flow, 1, tmp_path / "data.h5", frames=2, dtype="float64", dt=0.05)) as data:
        frames = data.read(0)
        assert error(cfd.solve(data.equation(), frames[0], data.times, 0.05), frames) < 1e-12
        assert error(cfd.solve(flow, frames[0], data.times, 0.05), frames) < 1e-12

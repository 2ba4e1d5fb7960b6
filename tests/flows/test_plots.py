"""Figures of frames with gaps, of obstacles, and of the gallery."""

import math
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import torch_cfd as cfd
from torch_cfd import plots
from torch_cfd.runs.presets import PRESETS

DOCS = Path(__file__).parents[2] / "docs"
GRID = cfd.Grid((32, 32))


def test_a_gap_stays_local_and_whole_frames_give_the_series():
    flow = cfd.NavierStokesVelocity(GRID, 0.1)
    frames = torch.stack([scale * cfd.initial.taylor_green(GRID) for scale in (1, 2, 3)])
    frames[1, :, 5, 7] = math.nan
    drawn = plots.fields(flow, frames).axes[1].images[0].get_array().T
    assert drawn.mask.sum() == 4
    assert np.abs(drawn - 2 * cfd.vorticity(GRID, frames[0]).numpy()).max() < 0.03
    (curve,) = plots.series(flow, frames).axes[0].lines
    assert curve.get_xydata() == pytest.approx(np.array([[0, 0.25], [2, 2.25]]))


def test_a_dataset_with_no_whole_frame_still_shows_its_fields(run):
    run("torch-cfd simulate burgers --grid 16 --resolution 16 --frames 2 --spacing 0.001")
    with h5py.File("runs/simulation.h5", "r+") as file:
        file["u"][:, :, 3] = math.nan
    assert "without gaps" in run("torch-cfd plot --kinds series", status=1)
    assert "leaving out the spectra" in run("torch-cfd plot")
    assert {path.name for path in Path("runs/simulation-figures").iterdir()} == {"fields.png", "animation.gif"}


@pytest.mark.parametrize(("resolution", "is_whole"), [("32 16", True), ("16 8", False)])
def test_an_obstacle_and_its_drag_are_drawn_from_frames_with_every_mode(run, resolution, is_whole):
    run(f"torch-cfd simulate cylinder --grid 32 16 --resolution {resolution} --warmup 0 --frames 2 --spacing 0.01")
    assert ("drag" in [panel.get_ylabel() for panel in plots.series("runs/simulation.h5").axes]) == is_whole
    assert len(plots.fields("runs/simulation.h5").axes[0].images) == 1 + is_whole


def test_the_gallery_has_a_picture_and_a_command_for_each_flow():
    rows = re.findall(
        r"\((figures/gallery-.+?)\).*`torch-cfd simulate ([\w-]+)", (DOCS / "flows.md").read_text("utf-8")
    )
    assert {name for _, name in rows} == {name for name in PRESETS if not name.startswith("fno-")}
    assert all((DOCS / picture).exists() for picture, _ in rows)

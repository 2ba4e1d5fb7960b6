"""`python -m benchmarks.gallery [FLOW ...]`: run the gallery's commands in docs/flows.md, and redraw its pictures."""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from torch_cfd import cli
from torch_cfd.plots.drawing import draw_field, draw_frame, fit_colours, picture
from torch_cfd.plots.frames import Frames, stored
from torch_cfd.storage import Dataset

PAGE = Path(__file__).parents[1] / "docs" / "flows.md"
ENTRY = re.compile(r"\((figures/gallery-[\w-]+\.png)\).*`torch-cfd (simulate .+?)`")
HEIGHT = 180
"""In pixels."""
COLOURS = 64
"""A palette of this size shows no bands at that height, and keeps each file near 10 kB."""


def entries() -> dict[Path, list[str]]:
    """Each picture's path, with the arguments of the command that makes its dataset."""
    return {PAGE.parent / path: command.split() for path, command in ENTRY.findall(PAGE.read_text("utf-8"))}


def drawn(trajectory: Frames) -> Image.Image:
    """The last frame of the field that sets the flow apart, or in 1-D all frames, with time upward."""
    flow = trajectory.flow
    grid = flow.grid
    aspect = grid.length[0] / grid.length[1] if grid.ndim > 1 else 1.0
    figure = Figure((aspect, 1), dpi=HEIGHT)
    axes = figure.add_axes((0, 0, 1, 1))
    if grid.ndim == 1:
        values = np.stack([frame for _, frame in trajectory.spread(len(trajectory.times))], 1)
        image = draw_field(axes, values, (1, 1), "")
        fit_colours(image, [values])
    else:
        fields = list(picture(flow, trajectory.read(len(trajectory.times) - 1)).values())
        is_coupled = sum(not variable.passive for variable in flow.unknowns) > 1
        values = fields[-1 if is_coupled else 0]
        image = draw_frame(axes, flow, values, [values], "")
    image.set(interpolation="lanczos", interpolation_stage="data")
    axes.set_axis_off()
    with tempfile.TemporaryFile() as file:
        figure.savefig(file, format="png")
        return Image.open(file).convert("RGB").quantize(COLOURS)


def main() -> None:
    """Redraw the pictures of the flows that the command line names, or of all."""
    parser = argparse.ArgumentParser("python -m benchmarks.gallery")
    parser.add_argument("flows", nargs="*", help="names of presets (default: all in the gallery)")
    wanted = parser.parse_args().flows
    for path, arguments in entries().items():
        if wanted and arguments[1] not in wanted:
            continue
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder) / "flow.h5"
            if cli.main([*arguments, "--out", str(output)]):
                raise SystemExit(1)
            with Dataset(output) as data:
                drawn(stored(data, 0)).save(path, optimize=True)


if __name__ == "__main__":
    main()

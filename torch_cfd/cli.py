"""The `torch-cfd` command."""

from argparse import SUPPRESS, Namespace
from collections.abc import Sequence
from typing import get_args

from torch_cfd._support.command_line import RUNS, Parser, given, user_path
from torch_cfd._support.flags import name_or_path
from torch_cfd.runs.presets import PRESETS
from torch_cfd.runs.settings import Flow, InitialKind

SIMULATION = RUNS / "simulation.h5"
PLOTS = ("fields", "spectra", "series", "animation")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("torch-cfd", description="Simulate a periodic flow in one, two or three dimensions, and draw it.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    text = "Run one flow into a file. After a stop or a kill, the same command continues it."
    simulate = commands.add_parser("simulate", help=text, description=text)
    simulate.set_defaults(command=_simulate)
    simulate.add_argument(
        "source",
        nargs="?",
        help=f"a TOML file of settings, a file with an initial field, or a preset: {', '.join(PRESETS)}",
    )
    simulate.add_argument(
        "--initial",
        type=name_or_path,
        default=SUPPRESS,
        help="a .mat, .npy, .npz or .h5 field, a dataset to continue from its last frame, or a kind: "
        f"{', '.join(get_args(InitialKind))}",
    )
    simulate.add_argument("--preset", default=SUPPRESS, help="the preset that a file's settings change")
    simulate.add_argument("--variable", help="the array to take, where the initial field's file has several")
    simulate.add_argument(
        "--sample", type=int, default=0, help="which random initial field, or which sample of a dataset (default: 0)"
    )
    simulate.add_output(SIMULATION)
    simulate.add_argument("--extend", action="store_true", help="add frames to an existing output")
    simulate.add_device()
    simulate.add_settings("the flow (a preset or file changes these defaults)", Flow(), skip={"initial"})

    text = "Draw a trajectory of a dataset."
    plot = commands.add_parser("plot", help=text, description=text)
    plot.set_defaults(command=_plot)
    plot.add_argument("data", nargs="?", type=user_path, default=SIMULATION, help="a dataset (default: %(default)s)")
    plot.add_argument("--kinds", nargs="+", choices=PLOTS, default=PLOTS, help="what to draw (default: all)")
    plot.add_argument("--sample", type=int, default=0, help="which trajectory (default: 0)")
    plot.add_argument(
        "--format",
        choices=("png", "pdf", "svg"),
        default="png",
        help="of the still figures; the animation is a GIF (default: png)",
    )
    plot.add_output(None, "the folder for the figures (default: DATA-figures)")
    return parser.run(arguments)


def _simulate(options: Namespace) -> None:
    from torch_cfd._support import cluster
    from torch_cfd.runs import simulation

    changes = given(options, Flow)
    if "preset" in options:
        changes["preset"] = options.preset
    flow, start = simulation.configure(options.source, changes, options.variable, options.sample)
    simulation.simulate(
        flow, options.out, start, options.sample, cluster.start(options.device), options.overwrite, options.extend
    )


def _plot(options: Namespace) -> None:
    from torch_cfd.plots.trajectory import plot_dataset

    folder = options.out or options.data.with_name(f"{options.data.stem}-figures")
    for path in plot_dataset(options.data, folder, options.kinds, options.sample, options.format, options.overwrite):
        print(f"Wrote {path}.")

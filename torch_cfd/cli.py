"""The `torch-cfd` command."""

import logging
from argparse import SUPPRESS, Namespace
from collections.abc import Sequence

from torch_cfd._support.command_line import DATA, RUNS, Parser, given, user_path
from torch_cfd._support.flags import name_or_path
from torch_cfd.closures.settings import Comparison
from torch_cfd.runs.catalogue import INITIAL_KINDS
from torch_cfd.runs.presets import PRESETS
from torch_cfd.runs.settings import RunSettings

logger = logging.getLogger(__name__)

SIMULATION = RUNS / "simulation.h5"
PLOTS = ("fields", "spectra", "series", "animation")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these `arguments`, or with the process's, and return its exit status."""
    parser = Parser("torch-cfd", description="Simulate a periodic flow in one, two or three dimensions, and draw it.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    text = "Run one flow into a file. After a stop or a kill, the same command continues it."
    _add_simulate(commands.add_parser("simulate", help=text, description=text))
    text = "Draw a trajectory of a dataset."
    _add_plot(commands.add_parser("plot", help=text, description=text))
    text = "Train and tune closures on a dataset, and compare them with the plain solver on several grids."
    _add_closures(commands.add_parser("closures", help=text, description=text))
    return parser.run(arguments)


def _add_simulate(parser: Parser) -> None:
    parser.set_defaults(command=_simulate)
    parser.add_argument(
        "source",
        nargs="?",
        type=name_or_path,
        help=f"a TOML file of settings, a file with an initial field, or a preset: {', '.join(PRESETS)}",
    )
    parser.add_argument("--preset", default=SUPPRESS, help="the preset whose settings a file changes")
    parser.add_argument(
        "--initial",
        type=name_or_path,
        default=SUPPRESS,
        help="a file with a field, a dataset to continue from its last frame, your own package.module:function, or a "
        f"kind: {', '.join(INITIAL_KINDS)}, or one that the equation's class defines",
    )
    parser.add_argument("--variable", help="the array to take, where the initial field's file has several")
    parser.add_argument("--axes", help="its axes as letters from t, c, x, y and z, where the file does not tell them")
    parser.add_argument(
        "--sample", type=int, default=0, help="which random initial field, or which sample of a dataset (default: 0)"
    )
    parser.add_output(SIMULATION)
    parser.add_argument("--extend", action="store_true", help="add frames to an existing output")
    parser.add_device()
    parser.add_settings("the flow (a preset or file changes these defaults)", RunSettings(), skip={"initial"})


def _add_plot(parser: Parser) -> None:
    parser.set_defaults(command=_plot)
    parser.add_argument("data", nargs="?", type=user_path, default=SIMULATION, help="a dataset (default: %(default)s)")
    parser.add_argument("--kinds", nargs="+", choices=PLOTS, default=PLOTS, help="what to draw (default: all)")
    parser.add_argument("--sample", type=int, default=0, help="which trajectory (default: 0)")
    parser.add_argument(
        "--format",
        choices=("png", "pdf", "svg"),
        default="png",
        help="of the still figures; the animation is a GIF (default: png)",
    )
    parser.add_output(None, "the folder for the figures (default: DATA-figures)")
    parser.add_equation()


def _add_closures(parser: Parser) -> None:
    parser.set_defaults(command=_closures)
    parser.add_argument("data", nargs="?", type=user_path, default=DATA, help="a dataset (default: %(default)s)")
    parser.add_output(RUNS / "closures", "the folder for the results, the figure and the fitted closures")
    parser.add_device()
    parser.add_equation()
    parser.add_settings("the comparison", Comparison())


def _closures(options: Namespace) -> None:
    from torch_cfd._support import cluster
    from torch_cfd.closures.comparison import compare

    settings = Comparison(**given(options, Comparison))
    device = cluster.start(options.device)
    if cluster.is_leader():
        print(compare(options.data, options.out, settings, device, options.overwrite).table())


def _simulate(options: Namespace) -> None:
    from tabulate import tabulate

    from torch_cfd._support import cluster
    from torch_cfd._support.files import require_distinct
    from torch_cfd.runs.simulation import simulate
    from torch_cfd.runs.starts import configure

    if options.config:
        require_distinct(options.out, options.config)
    changes = given(options, RunSettings)
    if "preset" in options:
        changes["preset"] = options.preset
    settings, start = configure(options.source, changes, options.variable, options.sample, options.axes)
    device = cluster.start(options.device)
    rows = simulate(settings, options.out, start, options.sample, device, options.overwrite, options.extend)
    table = [[f"{row.pop('time'):g}", *map(_precise, row.values())] for row in rows]
    print(tabulate(table, ["time", *rows[0]], disable_numparse=True))


def _precise(value: float) -> str:
    """Ten digits, without an exponent for values of an everyday size."""
    return f"{value:.10f}" if 1e-3 < abs(value) < 1e6 else f"{value:.9e}"


def _plot(options: Namespace) -> None:
    from torch_cfd.plots import plot_dataset

    folder = options.out or options.data.with_name(f"{options.data.stem}-figures")
    for path in plot_dataset(options.data, folder, options.kinds, options.sample, options.format, options.overwrite):
        logger.info("Wrote %s.", path)

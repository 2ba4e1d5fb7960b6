"""The `data-gen` command."""

from argparse import Namespace
from collections.abc import Sequence

from torch_cfd.command_line import DATA, Parser, given
from torch_cfd.presets import PRESETS
from torch_cfd.settings import Flow


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(
        "data-gen", description="Make, convert and check datasets. After a stop or a kill, the same command continues."
    )
    commands = parser.add_subparsers(required=True, metavar="PRESET or COMMAND")
    for name, preset in PRESETS.items():
        generate = commands.add_parser(name, help=preset.summary, description=preset.summary)
        generate.set_defaults(command=_generate, preset=preset)
        generate.add_argument(
            "--samples", type=int, default=preset.samples, metavar="N", help="trajectories (default: %(default)s)"
        )
        generate.add_argument(
            "--first-sample", type=int, default=0, metavar="N", help="the index of the first one (default: 0)"
        )
        published = ", ".join(f"{key} {value}" for key, value in preset.published.items()) or "the same as ours"
        generate.add_argument("--published", action="store_true", help=f"use the original work's settings: {published}")
        generate.add_output(DATA)
        generate.add_argument("--extend", action="store_true", help="add samples to an existing output")
        generate.add_device()
        generate.add_settings("the flow", preset.flow)
    return parser.run(arguments)


def _generate(options: Namespace) -> None:
    flow = options.preset.flow.but(**(options.preset.published if options.published else {}) | given(options, Flow))
    from data_gen.generation import generate
    from torch_cfd import cluster

    generate(
        flow,
        options.samples,
        options.out,
        options.first_sample,
        cluster.start(options.device),
        options.overwrite,
        options.extend,
    )

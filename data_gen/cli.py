"""The `data-gen` command."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from data_gen.settings import Import
from torch_cfd._support.command_line import DATA, RUNS, Parser, given, user_path
from torch_cfd.runs.presets import PRESETS
from torch_cfd.runs.settings import Flow, Physics


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(
        "data-gen", description="Make, convert and check datasets. After a stop or a kill, the same command continues."
    )
    commands = parser.add_subparsers(required=True, metavar="PRESET or COMMAND")
    for name, preset in PRESETS.items():
        generate = commands.add_parser(name, help=preset.summary, description=preset.summary)
        generate.set_defaults(command=_generate, preset=name)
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

    def add(name: str, command: Callable[[Namespace], int | None], text: str) -> Any:
        child = commands.add_parser(name, help=text, description=text)
        child.set_defaults(command=command)
        if name != "import":
            child.add_argument("data", nargs="?", type=user_path, default=DATA, help="a dataset (default: %(default)s)")
        return child

    convert = add("import", _import, "Convert another program's file into a dataset.")
    convert.add_argument("file", type=user_path, help="a .mat, .pt, .npy, .npz, .nc or .h5 file")
    convert.add_output(DATA)
    convert.add_settings("the file", Import())
    convert.add_settings(
        "the equation, where the file does not state it", Physics(), skip={"seed"}, show_defaults=False
    )
    add("info", _info, "Describe a dataset, finished or not.")
    check = add("check", _check, "Test a dataset against its equation, and look for poor resolution and duplicates.")
    check.add_argument(
        "--samples", type=int, default=4, metavar="N", help="trajectories to test with the solver (default: 4)"
    )
    add("export", _export, "Write a dataset in The Well's layout.").add_output(RUNS / "well" / "data.hdf5")
    return parser.run(arguments)


def _generate(options: Namespace) -> None:
    preset = PRESETS[options.preset]
    flow = preset.flow.but(**(preset.published if options.published else {}) | given(options, Flow))
    from data_gen.generation import generate
    from torch_cfd._support import cluster

    device = cluster.start(options.device)
    generate(
        flow,
        options.samples,
        options.out,
        options.first_sample,
        device,
        options.overwrite,
        options.extend,
        options.preset,
    )


def _import(options: Namespace) -> None:
    from data_gen.formats.importing import import_file
    from torch_cfd._support import cluster

    cluster.start("cpu")
    import_file(options.file, options.out, options.overwrite, **given(options, Import), **given(options, Physics))


def _info(options: Namespace) -> None:
    from data_gen.inspection import describe

    print(describe(options.data))


def _check(options: Namespace) -> int:
    from data_gen.inspection import check

    findings = check(options.data, options.samples)
    for finding in findings:
        print(f"{'ok  ' if finding.passed else 'FAIL'} {finding.topic}: {finding.text}")
    return 0 if all(finding.passed for finding in findings) else 1


def _export(options: Namespace) -> None:
    from data_gen.formats.well import export_well

    export_well(options.data, options.out, options.overwrite)
    print(f"Wrote {options.out}.")

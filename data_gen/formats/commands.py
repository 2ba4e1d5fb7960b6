"""The subcommands of `data-gen` that take a file. Nothing here loads torch before one of them runs."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from data_gen.settings import Import
from torch_cfd._support.command_line import DATA, RUNS, Parser, given, user_path
from torch_cfd.runs.settings import Physics


def add_commands(commands: Any) -> None:
    """Add import, info, check and export.

    Args:
        commands: What `Parser.add_subparsers` returned.
    """
    convert = _add(commands, "import", _import, "Convert another program's file into a dataset.")
    convert.add_argument("file", type=user_path, help="a .mat, .pt, .npy, .npz, .nc, .h5, .csv or .txt file")
    convert.add_output(DATA)
    convert.add_settings("the file", Import())
    title = "the equation, where the file does not state it"
    convert.add_settings(title, Physics(), skip={"seed"}, show_defaults=False)

    info = _add(commands, "info", _info, "Describe a dataset, finished or not.")
    check = _add(
        commands, "check", _check, "Test a dataset against its equation, and look for poor resolution and duplicates."
    )
    export = _add(commands, "export", _export, "Write a dataset in The Well's layout.")
    for parser in (info, check, export):
        parser.add_argument("data", nargs="?", type=user_path, default=DATA, help="a dataset (default: %(default)s)")
    check.add_argument(
        "--samples", type=int, default=4, metavar="N", help="trajectories to test with the solver (default: 4)"
    )
    check.add_equation()
    export.add_output(RUNS / "well" / "data.hdf5")


def _add(commands: Any, name: str, command: Callable[[Namespace], int | None], text: str) -> Parser:
    parser: Parser = commands.add_parser(name, help=text, description=text)
    parser.set_defaults(command=command)
    return parser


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

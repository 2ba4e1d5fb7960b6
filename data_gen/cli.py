"""The `data-gen` command."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from data_gen.formats.commands import add_commands
from torch_cfd._support.command_line import DATA, Parser, given
from torch_cfd._support.flags import flag_for, shown
from torch_cfd.runs.presets import PRESETS, Preset, preset_named
from torch_cfd.runs.settings import RunSettings

GENERAL = "generate"
NO_PRESET = Preset("Any equation, built in or your own, with no preset's settings.", RunSettings(), 16, {})


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these `arguments`, or with the process's, and return its exit status."""
    parser = Parser(
        "data-gen", description="Make, convert and check datasets. After a stop or a kill, the same command continues."
    )
    commands = parser.add_subparsers(required=True, metavar="PRESET or COMMAND")
    for name, preset in PRESETS.items():
        child = commands.add_parser(name, help=preset.summary, description=preset.summary)
        child.set_defaults(preset=name)
        _add_generate(child, preset)
    child = commands.add_parser(GENERAL, help=NO_PRESET.summary, description=NO_PRESET.summary)
    child.add_argument("--preset", choices=PRESETS, help="a preset to start from after all, as a TOML file may say")
    _add_generate(child, NO_PRESET)
    add_commands(commands)
    return parser.run(_with_command(sys.argv[1:] if arguments is None else arguments))


def _with_command(words: Sequence[str]) -> list[str]:
    """A line that starts with an equation or a TOML file needs no command's name."""
    first = words[0] if words else ""
    if first.lower().endswith(".toml"):
        return [GENERAL, "--config", *words]
    return [GENERAL, *words] if first.startswith(("--equation", "--config")) else list(words)


def _add_generate(parser: Parser, preset: Preset) -> None:
    parser.set_defaults(command=_generate)
    parser.add_argument("--samples", type=int, metavar="N", help=f"trajectories (default: {preset.samples})")
    parser.add_argument(
        "--first-sample", type=int, default=0, metavar="N", help="the index of the first one (default: 0)"
    )
    published = " ".join(f"{flag_for(name)} {shown(value)}" for name, value in preset.published.items())
    parser.add_argument(
        "--published", action="store_true", help=f"use the original work's settings: {published or 'the same as ours'}"
    )
    parser.add_output(DATA)
    parser.add_argument("--extend", action="store_true", help="add samples to an existing output")
    parser.add_device()
    parser.add_settings("the flow", preset.settings)


def _generate(options: Namespace) -> None:
    from data_gen.generation import generate
    from torch_cfd._support import cluster
    from torch_cfd._support.files import require_distinct
    from torch_cfd.runs.flows import configured

    if options.config:
        require_distinct(options.out, options.config)
    preset = preset_named(options.preset) if options.preset else NO_PRESET
    defaults = preset.settings.but(**preset.published) if options.published else preset.settings
    generate(
        configured(defaults, given(options, RunSettings), inherit=preset is not NO_PRESET),
        preset.samples if options.samples is None else options.samples,
        options.out,
        first_sample=options.first_sample,
        device=cluster.start(options.device),
        overwrite=options.overwrite,
        extend=options.extend,
        preset=options.preset or "",
    )

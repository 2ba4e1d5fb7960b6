"""What the commands share. Nothing here loads torch, so that `--help` answers at once."""

import argparse
import io
import re
import signal
import sys
import typing
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from torch_cfd.errors import ReportedError, explained
from torch_cfd.runs.settings import Settings

RUNS = Path("runs")
DATA, MODEL = RUNS / "data.h5", RUNS / "model"


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, **options: Any) -> None:
        super().__init__(prog, allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse takes -1e-3 for a flag

    def error(self, message: str) -> typing.NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\nSee {self.prog} --help.\n")

    def add_output(self, default: Path | None, what: str = "the file to write") -> None:
        self.add_argument(
            "--out", type=user_path, default=default, help=what + (" (default: %(default)s)" if default else "")
        )
        self.add_argument(
            "--overwrite", action="store_true", help="replace an output that was made with other settings"
        )

    def add_device(self) -> None:
        self.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")

    def add_settings(
        self, title: str, defaults: Settings, skip: Collection[str] = (), show_defaults: bool = True
    ) -> None:
        """A flag for each setting. Values stay text, and absent unless given; `given` collects them."""
        group = self.add_argument_group(title)
        for name, field in type(defaults).model_fields.items():
            if name in skip:
                continue
            options: dict[str, Any] = {
                "dest": name,
                "default": argparse.SUPPRESS,
                "help": (field.description or "").replace("%", "%%"),
            }
            default = getattr(defaults, name)
            if field.annotation is bool:
                options["action"] = argparse.BooleanOptionalAction
            elif typing.get_origin(field.annotation) is Literal:
                options["choices"] = typing.get_args(field.annotation)
            else:
                options |= {"metavar": "TEXT" if field.annotation in (str, str | None) else "N"}
                options |= {"nargs": "+"} if "tuple" in str(field.annotation) else {}
            if show_defaults and default not in (None, ()):
                options["help"] += (
                    f" (default: {' '.join(map(_shown, default)) if isinstance(default, tuple) else _shown(default)})"
                )
            group.add_argument("--" + name.replace("_", "-"), **options)

    def run(self, arguments: Sequence[str] | None) -> int:
        """Call the chosen command, and turn the failures that users can mend into one line and an exit status."""
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":  # a log file on Windows
            sys.stdout.reconfigure(errors="backslashreplace")
        options = self.parse_args(arguments)
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: print(
                    f"{self.prog}: warning: {message}", file=sys.stderr
                )
                return int(options.command(options) or 0)
        except (ReportedError, OSError, MemoryError, ValidationError) as error:
            print(
                f"{self.prog}: error: {explained(error) if isinstance(error, ValidationError) else error}",
                file=sys.stderr,
            )
            return 1
        except KeyboardInterrupt:
            print(f"\n{self.prog}: stopped. Run the same command again to continue.", file=sys.stderr)
            return 130
        finally:
            signal.signal(signal.SIGTERM, previous)


def given(options: argparse.Namespace, kind: type[Settings]) -> dict[str, Any]:
    """The settings of that kind which the user typed."""
    return {name: value for name, value in vars(options).items() if name in kind.model_fields}


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)

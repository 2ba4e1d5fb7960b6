"""What the commands share. Nothing here loads torch, so that `--help` answers at once."""

import argparse
import io
import json
import re
import signal
import sys
from collections.abc import Collection, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from pydantic import BaseModel

from torch_cfd._support import flags, plugins
from torch_cfd._support.flags import flag_for, user_path
from torch_cfd._support.reporting import one_line, showing_logs
from torch_cfd.errors import InputError

__all__ = ["DATA", "MODEL", "RUNS", "Parser", "given", "user_path"]

RUNS = Path("runs")
DATA = RUNS / "data.h5"
MODEL = RUNS / "model"

FAILED = 1
MISUSED = 2
INTERRUPTED = 128 + signal.SIGINT


class Parser(argparse.ArgumentParser):
    """A parser with `--quiet` and `--version`. One that has a `command` among its defaults also has `--config`.

    Args:
        prog: The command's name.
        **options: As for `argparse.ArgumentParser`.
    """

    def __init__(self, prog: str, **options: Any) -> None:
        super().__init__(prog, allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse takes -1e-3 for a flag
        self._takes_parameters = False
        self.add_argument("--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="print the version")
        self.add_argument(
            "--quiet", action="store_true", default=argparse.SUPPRESS, help="show only results, warnings and errors"
        )

    def set_defaults(self, **defaults: Any) -> None:
        if "command" in defaults and "--config" not in self._option_string_actions:
            text = "a TOML file of values under these flags' names; flags override it"
            self.add_argument("--config", type=user_path, metavar="FILE", help=text)
        super().set_defaults(**defaults)

    def error(self, message: str) -> NoReturn:
        self.exit(MISUSED, f"{self.prog}: error: {message}\nSee {self.prog} --help.\n")

    def add_output(self, default: Path | None, what: str = "the file to write") -> None:
        """Add `--out`, described by `what`, and `--overwrite`."""
        if default:
            what += " (default: %(default)s)"
        self.add_argument("--out", type=user_path, default=default, help=what)
        self.add_argument(
            "--overwrite", action="store_true", help="do the work again, and replace an output made with other settings"
        )

    def add_device(self) -> None:
        """Add `--device`."""
        self.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")

    def add_equation(self) -> None:
        """Add `--equation`, which imports the class that a dataset of a user's own equation needs."""
        self.add_argument(
            "--equation",
            type=_reference,
            default=argparse.SUPPRESS,
            metavar="MODULE:CLASS",
            help="where to import the dataset's equation from, if it is your own",
        )

    def add_settings(
        self, title: str, defaults: BaseModel, skip: Collection[str] = (), show_defaults: bool = True
    ) -> None:
        """Add a flag for each setting. `given` collects the ones that were typed.

        Settings with the field `parameters` also take any other flag, as a parameter of their equation.

        Args:
            title: The flags' heading in the help.
            defaults: The settings, with the values that the help shows.
            skip: Settings that get no flag.
            show_defaults: Whether the help shows those values.
        """
        group = self.add_argument_group(title)
        for name, field in type(defaults).model_fields.items():
            if name in skip:
                continue
            default = getattr(defaults, name)
            if name == "parameters":
                self._takes_parameters = True
                known = [f"{flag_for(key)} {flags.shown(value)}" for key, value in default.items()]
                group.description = "Each parameter of the equation's class is a flag too. " + " ".join(known)
            else:
                options = flags.setting_options(field, default if show_defaults else None)
                group.add_argument(flag_for(name), dest=name, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        """Parse the words, and then parse them again after those that a TOML file stands for."""
        words = list(sys.argv[1:] if args is None else args)
        if "--config" not in self._option_string_actions:
            return super().parse_known_args(words, namespace)
        self._add_parameters(words)
        typed, unknown = super().parse_known_args(words, namespace)
        path = typed.config or self._take_positional_file(typed, words)
        if path is None:
            return typed, unknown
        from_file = self._words_of(path, typed)
        self._add_parameters(from_file)
        return super().parse_known_args([*from_file, f"--config={path}", *words], None)

    def run(self, arguments: Sequence[str] | None) -> int:
        """Call the chosen command, and turn the failures that users can mend into one line.

        Args:
            arguments: The words after the program's name, or None for this process's.

        Returns:
            The exit status.
        """
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":  # a log file on Windows
            sys.stdout.reconfigure(errors="backslashreplace")
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            options = self.parse_args(arguments)
            with showing_logs(self.prog, getattr(options, "quiet", False)):
                if ":" in (getattr(options, "equation", None) or ""):
                    _load_equation(options.equation)
                return int(options.command(options) or 0)
        except KeyboardInterrupt:
            print(f"\n{self.prog}: stopped. Run the same command again to continue.", file=sys.stderr)
            return INTERRUPTED
        except Exception as error:
            cause = one_line(error)
            if cause is None:
                raise
            print(f"{self.prog}: error: {cause}", file=sys.stderr)
            return FAILED
        finally:
            signal.signal(signal.SIGTERM, previous)
            plugins.loaded.clear()

    def _add_parameters(self, words: list[str]) -> None:
        """Take each unknown flag for a parameter of the equation, which later refuses those that it lacks."""
        if not self._takes_parameters:
            return
        for position, word in enumerate(words):
            flag, joined, _ = word.partition("=")
            name = flag.removeprefix("--").replace("-", "_")
            if flag.startswith("--") and name.isidentifier() and flag not in self._option_string_actions:
                count = 1 if joined else flags.count_values(words[position + 1 :])
                self.add_argument(flag, dest=name, action=flags.ParameterFlag, nargs=count, default=argparse.SUPPRESS)

    def _take_positional_file(self, typed: argparse.Namespace, words: list[str]) -> Path | None:
        """A TOML file that stands in the place of an optional argument. It is removed from the words."""
        for action in self._optional_positionals():
            value = str(getattr(typed, action.dest, ""))
            if value.lower().endswith(".toml"):
                words.remove(next(word for word in words if word.lower().endswith(Path(value).name.lower())))
                return user_path(value)
        return None

    def _words_of(self, path: Path, typed: argparse.Namespace) -> list[str]:
        """The flags that a TOML file stands for. Its positional arguments become defaults."""
        positionals = {action.dest: action for action in self._optional_positionals()}
        words: list[str] = []
        for name, value in flags.read_toml(path).items():
            action = self._option_string_actions.get(flag_for(name))
            if plugins.is_reference(value):
                if not plugins.is_reference(str(getattr(typed, name, ""))):
                    raise InputError(f"{path} names code, which a file cannot import. Pass {flag_for(name)} {value}")
            elif name in positionals:
                positionals[name].default = flags.located(positionals[name], str(value), path)
            elif action is not None and not isinstance(action, flags.ParameterFlag):
                words += flags.words_for(action, name, value, path)
            elif not self._takes_parameters:
                raise InputError(f"there is no setting {name!r} for {path} to give; see {self.prog} --help")
            elif action is None:
                words.append(f"{flag_for(name)}={json.dumps(value, default=str)}")
        return words

    def _optional_positionals(self) -> list[argparse.Action]:
        return [action for action in self._actions if not action.option_strings and action.nargs == "?"]


def given(options: argparse.Namespace, kind: type[BaseModel]) -> dict[str, Any]:
    """The settings of the class `kind` that the user typed, or gave in a TOML file."""
    return {name: value for name, value in vars(options).items() if name in kind.model_fields}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        print(f"spectral-refiner {version('spectral-refiner')}")
        parser.exit()


def _reference(text: str) -> str:
    if not plugins.is_reference(text):
        raise argparse.ArgumentTypeError(f"give your own class as package.module:Class; got {text!r}")
    return text


def _load_equation(reference: str) -> None:
    from torch_cfd.equations.base import Equation

    target = plugins.load(reference)
    if not (isinstance(target, type) and issubclass(target, Equation)):
        raise InputError(f"{reference} is not a subclass of torch_cfd.Equation")

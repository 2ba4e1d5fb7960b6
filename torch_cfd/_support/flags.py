"""Flags from settings classes, from TOML files, and for an equation's own parameters."""

import argparse
import itertools
import json
import tomllib
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic.fields import FieldInfo

from torch_cfd._support.plugins import is_reference
from torch_cfd.errors import InputError


def flag_for(name: str) -> str:
    """`--mean-flow` for `mean_flow`."""
    return "--" + name.replace("_", "-")


def user_path(text: str) -> Path:
    """A path in which `~` is the home folder."""
    return Path(text).expanduser()


def name_or_path(text: str) -> str:
    """The type of a flag that takes a name or a file. `names_a_file` tells which."""
    return text


def names_a_file(text: str) -> bool:
    """Whether `text` is a file's path, and not a name or a package.module:name. A file has a suffix."""
    return bool(Path(text).suffix) and not is_reference(text)


def setting_options(field: FieldInfo, default: Any) -> dict[str, Any]:
    """What `add_argument` needs for one setting. Values stay text, for the settings class to check.

    Args:
        field: The setting's type and description.
        default: The value that the help shows, or None.
    """
    text = field.description or ""
    if default not in (None, ()):
        text += f" (default: {shown(default)})"
    options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": text.replace("%", "%%")}
    if field.annotation is bool:
        options["action"] = argparse.BooleanOptionalAction
    elif typing.get_origin(field.annotation) is Literal:
        options["choices"] = typing.get_args(field.annotation)
    else:
        options["metavar"] = "TEXT" if _mentions(field.annotation, str) else "N"
        if _mentions(field.annotation, tuple):
            options["nargs"] = "*"
    return options


def shown(value: Any) -> str:
    """A value as it would be typed after its flag."""
    if isinstance(value, tuple | list):
        is_matrix = any(isinstance(item, tuple | list) for item in value)
        return json.dumps(value) if is_matrix else " ".join(map(shown, value))
    return f"{value:.6g}" if isinstance(value, float) else str(value)


class ParameterFlag(argparse.Action):
    """Collects an equation's own parameter in the dictionary `parameters`. Several words make a list.

    A table that is itself called `parameters` gives several, also one whose name is a setting's, such as `forcing`.
    """

    def __call__(self, parser: Any, namespace: argparse.Namespace, words: Any, flag: str | None = None) -> None:
        values = [literal(word) for word in words]
        parameters = vars(namespace).setdefault("parameters", {})
        value = values[0] if len(values) == 1 else values
        is_table = self.dest == "parameters" and isinstance(value, dict)
        parameters.update(value if is_table else {self.dest: value})


def count_values(words: Sequence[str]) -> int:
    """How many of the words after a parameter's flag belong to it: a run of numbers, or else one word."""
    numbers = itertools.takewhile(lambda word: isinstance(literal(word), int | float), words)
    return max(1, len(list(numbers)))


def read_toml(path: Path) -> dict[str, Any]:
    """The values in a settings file, under names with underscores."""
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from None
    if not values:
        raise InputError(f"{path} holds no settings")
    return {name.replace("-", "_"): value for name, value in values.items()}


def words_for(action: argparse.Action, name: str, value: Any, path: Path) -> list[str]:
    """The words that a user would type to give a flag this value.

    Args:
        action: The flag.
        name: Its name in the file.
        value: Its value in the file.
        path: The file, from whose folder relative paths start.
    """
    flag = flag_for(name)
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise InputError(f"{name} in {path} must be true or false; got {value!r}")
        opposites = [other for other in action.option_strings if other != flag and other.startswith("--")]
        return [flag] if value else opposites[:1]
    takes_several = action.nargs not in (None, "?")
    if isinstance(value, dict) or (isinstance(value, list) and not takes_several):
        raise InputError(f"{name} in {path} takes a single value; got {value!r}")
    items = value if isinstance(value, list) else [value]
    words = [located(action, str(item), path) for item in items]
    return [flag, *words] if takes_several else [f"{flag}={words[0]}"]


def located(action: argparse.Action, word: str, path: Path) -> str:
    """`word` as the value of a flag in the file `path`. If it names a file, it does so from that one's folder."""
    is_path = action.type is user_path or (action.type is name_or_path and names_a_file(word))
    return str(path.parent / user_path(word)) if is_path else word


def literal(word: str) -> Any:
    """A number, a truth value, a list such as [[1, 2], [3, 4]], or else the word itself."""
    for parse in (json.loads, float):  # JSON has no .5
        try:
            return parse(word)
        except ValueError:
            continue
    return word


def _mentions(annotation: Any, kind: type) -> bool:
    if annotation is kind or typing.get_origin(annotation) is kind:
        return True
    return any(_mentions(part, kind) for part in typing.get_args(annotation))

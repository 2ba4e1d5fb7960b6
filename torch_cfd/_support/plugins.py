"""Load the code that a user names on the command line, as in `package.module:name`."""

import os
import pkgutil
import sys
from typing import Any

from torch_cfd.errors import InputError

loaded: list[Any] = []
"""What `load` has returned during the present command, oldest first."""


def is_reference(text: object) -> bool:
    """Whether `text` has the form `package.module:name`."""
    if not isinstance(text, str) or text.count(":") != 1:
        return False
    return all(part.isidentifier() for part in text.replace(":", ".").split("."))


def load(reference: str) -> Any:
    """Import a module and return one of its names. This runs the module, so never pass it text from a file.

    Args:
        reference: `package.module:name`. Installed packages are searched first, and then the current folder.
    """
    if not is_reference(reference):
        raise InputError(f"{reference!r} must have the form package.module:name, as in my_file:MyClass for my_file.py")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        target = pkgutil.resolve_name(reference)
    except Exception as error:  # the user's module may raise anything
        raise InputError(f"cannot load {reference}: {type(error).__name__}: {error}") from error
    loaded.append(target)
    return target


def reference_to(target: Any) -> str:
    """The `package.module:name` of a class or function."""
    return f"{target.__module__}:{target.__qualname__.rpartition('<locals>.')[2]}"

"""Find the class that an equation's name stands for, without importing anything that a file could name."""

import pkgutil
import sys
from collections.abc import Iterator

from torch_cfd._support import plugins
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.runs.catalogue import EQUATIONS, VELOCITY_FORM
from torch_cfd.runs.settings import Physics

SCRIPT = "__main__"


def class_of(physics: Physics) -> type[Equation]:
    """The class of `physics.equation`: a built-in one, or one that this program has already defined or imported."""
    if physics.equation == "navier-stokes-2d" and physics.form == "velocity":
        return pkgutil.resolve_name(VELOCITY_FORM)
    if physics.equation in EQUATIONS:
        return pkgutil.resolve_name(EQUATIONS[physics.equation])
    module, _, name = physics.equation.partition(":")
    defined = list(_subclasses(Equation))
    bound = vars(sys.modules[module]).get(name) if sys.modules.get(module) else None
    exact = [kind for kind in defined if kind is bound or plugins.reference_to(kind) == physics.equation]
    # A module has another name when it runs as a script, and after it has moved.
    moved = [kind for kind in plugins.loaded if kind in defined and kind.__name__ == name]
    scripts = [
        kind
        for kind in defined
        if kind.__name__ == name
        and SCRIPT in (module, kind.__module__)
        and not kind.__module__.startswith("torch_cfd.")
    ]
    for candidates in (moved, exact, scripts):
        if candidates:
            return candidates[-1]  # the latest, where a notebook has defined it again
    reference = f"your_module:{name}" if module == SCRIPT else physics.equation
    raise InputError(
        f"the equation {physics.equation} is not built in, and files never import code. Pass --equation {reference}, "
        "or import the class in your program."
    )


def name_of(kind: type[Equation]) -> str:
    """The built-in name of the class `kind`, or else its package.module:Class."""
    reference = plugins.reference_to(kind)
    if not plugins.is_reference(reference):  # a file whose name is no identifier can only be a script
        return f"{SCRIPT}:{kind.__name__}"
    return next((name for name, known in EQUATIONS.items() if known == reference), reference)


def _subclasses(kind: type[Equation]) -> Iterator[type[Equation]]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)

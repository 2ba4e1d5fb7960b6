"""What the usual names of arrays and dimensions mean. Case does not matter."""

import re

from torch_cfd.storage.arrays.file import leaf

SPACE = "xyz"
ORDER = "ntc" + SPACE
"""The letters of the axes, in this project's order: sample, time, component and space."""

VORTICITY = ("vorticity", "vort", "omega", "w", "rot", "zeta", "curl", "vorticity_z", "omega_z", "wz")
VELOCITY = ("velocity", "vel", "uv", "uvw")
VELOCITY_COMPONENTS = (
    ("u", "v", "w"),
    ("ux", "uy", "uz"),
    ("vx", "vy", "vz"),
    ("u_x", "u_y", "u_z"),
    ("v_x", "v_y", "v_z"),
    ("u1", "u2", "u3"),
    ("velocity_x", "velocity_y", "velocity_z"),
    ("x_velocity", "y_velocity", "z_velocity"),
)
NOT_A_FLOW = ("psi", "stream", "streamfunction", "stream_function", "pressure", "ux", "uy", "vx", "vy", "u_x", "u_y")
"""Names which say that a lone 2-D array is not a vorticity."""

_COORDINATE_FORMS = (
    r"{0}|{0}{0}|{0}s|{0}[-_ ]?(c|coordinates?|coords?|grid|axis|star|span|eval|vec|values|hash_\w+)|(grid|coords?)_{0}"
)
_COORDINATES = {
    "t": _COORDINATE_FORMS.format("t") + "|times?|sim_time",
    "x": _COORDINATE_FORMS.format("x") + "|lon|longitude",
    "y": _COORDINATE_FORMS.format("y") + "|lat|latitude",
    "z": _COORDINATE_FORMS.format("z"),
}
_OTHER_DIMENSIONS = {
    "n": r"n|samples?|batch|members?|ensemble|runs?|traj|trajectory|trajectories|reali[sz]ations?|seeds?|cases?",
    "t": r"nt|frames?|steps?|time_?steps?|snapshots?",
    "c": r"c|comp|components?|channels?|fields?|scalars?|variables?|vector|direction|layers?",
    "x": r"nx|i|x_\w+",
    "y": r"ny|j|y_\w+",
    "z": r"nz|z_\w+",
}
_MADE_UP_DIMENSION = r"(phony_)?dim_?\d+"


def key(name: str) -> str:
    """A name as the tables here spell it: in lower case, without its groups or a unit in brackets."""
    return re.sub(r"\s*[(\[].*", "", leaf(name)).strip().lower()


def coordinate_letter(name: str) -> str:
    """The letter of the axis whose coordinates an array of this name holds, or ""."""
    return _matching(_COORDINATES, name)


def dimension_letter(name: str) -> str:
    """The letter of a dimension of this name, or ""."""
    return _matching(_COORDINATES, name) or _matching(_OTHER_DIMENSIONS, name)


def is_named(dimension: str) -> bool:
    """Whether a person named this dimension, and not a library."""
    return bool(dimension) and not re.fullmatch(_MADE_UP_DIMENSION, dimension)


def _matching(patterns: dict[str, str], name: str) -> str:
    return next((letter for letter, pattern in patterns.items() if re.fullmatch(pattern, key(name))), "")

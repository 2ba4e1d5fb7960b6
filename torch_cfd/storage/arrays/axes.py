"""Which axis of an array is which: by its name, else by a coordinate of its size, else by its place."""

from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from torch_cfd.errors import InputError
from torch_cfd.storage.arrays import names
from torch_cfd.storage.arrays.file import ArrayFile
from torch_cfd.storage.arrays.names import SPACE

UNUSED = "_"
"""The letter of an axis of length 1 that means nothing."""
SECONDS = {
    "nanoseconds": 1e-9,
    "microseconds": 1e-6,
    "milliseconds": 1e-3,
    "minutes": 60.0,
    "hours": 3600.0,
    "days": 86400.0,
}
"""xarray picks one of these units by itself when it saves dates or durations, so times are brought to seconds."""


class Coordinate(NamedTuple):
    """The points along one axis.

    Attributes:
        name: The array that holds them.
        values: The points, in the file's precision.
        place: If that array is a mesh, the axis along which it varies.
    """

    name: str
    values: np.ndarray
    place: int = 0


def loose_coordinates(file: ArrayFile) -> dict[str, list[Coordinate]]:
    """The vectors and meshes that are named like coordinates, under their axes' letters.

    Args:
        file: An open file.
    """
    found: dict[str, list[Coordinate]] = {}
    for name in file.arrays if len(file.arrays) > 1 else ():
        letter = names.coordinate_letter(name)
        coordinate = _coordinate(file, name) if letter else None
        if coordinate is not None:
            found.setdefault(letter, []).append(coordinate)
    return found


def coordinates_along(file: ArrayFile, name: str, axes: str) -> dict[str, Coordinate]:
    """The coordinates of those axes of an array that have any.

    Args:
        file: An open file.
        name: The array.
        axes: A letter for each of its axes.
    """
    array = file.arrays[name]
    loose = loose_coordinates(file)
    found = {}
    for axis, (letter, size) in enumerate(zip(axes, array.shape)):
        if letter not in "t" + SPACE:
            continue
        scale = array.scales.get(axis, "")
        candidates = [_coordinate(file, scale)] if scale in file.arrays else loose.get(letter, [])
        if not candidates and letter in SPACE and not any(array.dims):
            candidates = loose.get("x", [])  # one vector serves every side of a square
        if fitting := [one for one in candidates if one is not None and len(one.values) == size]:
            found[letter] = fitting[0]
    instants = [one for one in loose.get("t", []) if len(one.values) == 1]
    if instants and "t" not in axes:
        found["t"] = instants[0]
    return found


def _coordinate(file: ArrayFile, name: str) -> Coordinate | None:
    if file.rank(name) > 1:
        return _mesh(file, name)
    values = file.read(name).ravel()
    unit = str(file.attribute(name, "units", "")).split(" ")[0].lower()
    if factor := SECONDS.get(unit.removesuffix("s") + "s"):
        values = values.astype(float) * factor
    return Coordinate(name, values)


def _mesh(file: ArrayFile, name: str) -> Coordinate | None:
    """An array that rises or falls along one axis and is constant along the others, as `meshgrid` makes."""
    shape = file.shape(name)
    lines = []
    for axis in range(len(shape)):
        index = [slice(None) if other == axis else slice(1) for other in range(len(shape))]
        lines.append(file.read(name, *index).ravel())
    varying = [axis for axis, line in enumerate(lines) if np.ptp(line) > 0]
    if len(varying) != 1 or len(set(np.sign(np.diff(lines[varying[0]])))) != 1:
        return None
    return Coordinate(name, lines[varying[0]], varying[0])


@dataclass
class AxisNamer:
    """Finds the letters of one array's axes.

    Args:
        file: An open file.
        name: The array.
        ndim: The number of space axes, if the equation is known.
        components: The length of its component axis if it should have one, 0 if it has none, or None if unknown.
        one_frame: Whether a single frame is expected.

    Attributes:
        by_place: After `letters`, those that nothing but the axis's place supports.
    """

    file: ArrayFile
    name: str
    ndim: int | None = None
    components: int | None = None
    one_frame: bool = False

    def __post_init__(self) -> None:
        self.shape = self.file.shape(self.name)
        self.dims = self._dimension_names()
        self.by_place = ""
        self._letters = [self._stated_letter(axis) for axis in range(len(self.shape))]

    def letters(self) -> str:
        """A letter of `names.ORDER` for each axis, or `UNUSED`.

        Raises:
            InputError: The file leaves it open.
        """
        coordinates = loose_coordinates(self.file)
        self._match_time(coordinates.get("t", []))
        self._match_space({letter: found[0] for letter, found in coordinates.items() if letter in SPACE})
        ndim = self.ndim or self._space_count or (3 if len(self.shape) == len(names.ORDER) else 2)
        self._place_components(ndim)
        self._place_space(ndim)
        self._place_the_rest(ndim)
        used = [letter for letter in self._letters if letter != UNUSED]
        if len(set(used)) < len(used):
            self._refuse(f"its dimensions {', '.join(self.dims)} name one axis twice")
        return "".join(self._letters)

    def _dimension_names(self) -> tuple[str, ...]:
        dims = self.file.arrays[self.name].dims
        if any(map(names.is_named, dims)):
            return tuple(dim if names.is_named(dim) else "" for dim in dims)
        for owner in (self.name, ""):
            for attribute in ("dims", "dimensions", "axes"):
                listed = self.file.attribute(owner, attribute)
                listed = listed.replace(",", " ").split() if isinstance(listed, str) else listed
                if isinstance(listed, list) and len(listed) == len(self.shape):
                    return tuple(map(str, listed))
        return ("",) * len(self.shape)

    def _stated_letter(self, axis: int) -> str:
        scale = self.file.arrays[self.name].scales.get(axis)
        declared = str(self.file.attribute(scale, "axis", "")).lower() if scale else ""  # as in the CF conventions
        letter = declared if declared in ("t", *SPACE) else names.dimension_letter(self.dims[axis])
        if self.shape[axis] == 1 and self.dims[axis] and letter not in ("n", "t", "c"):
            return UNUSED
        return letter

    @property
    def _free(self) -> list[int]:
        return [axis for axis, letter in enumerate(self._letters) if not letter]

    @property
    def _space_count(self) -> int:
        return sum(letter in self._letters for letter in SPACE)

    def _match_time(self, candidates: list[Coordinate]) -> None:
        if "t" in self._letters:
            return
        for times in candidates:
            fitting = [axis for axis in self._free if self.shape[axis] == len(times.values) > 1]
            if len(fitting) > 1:
                self._refuse(f"{len(fitting)} of its axes are as long as {times.name}")
            if fitting:
                self._letters[fitting[0]] = "t"
                return

    def _match_space(self, coordinates: dict[str, Coordinate]) -> None:
        """Axes of one length take their coordinates in the order of a mesh, or else x before y."""
        wanted = [letter for letter in sorted(coordinates) if letter not in self._letters]
        wanted.sort(key=lambda letter: coordinates[letter].place)
        for size in {len(coordinates[letter].values) for letter in wanted} - {1}:
            letters = [letter for letter in wanted if len(coordinates[letter].values) == size]
            fitting = [axis for axis in self._free if self.shape[axis] == size]
            if list(coordinates) == ["x"] and len(fitting) == (self.ndim or 2):
                letters = list(SPACE[: len(fitting)])
            if len(fitting) > len(letters):
                self._refuse(f"{len(fitting)} of its axes are as long as {coordinates[letters[0]].name}")
            for axis, letter in zip(fitting, letters):
                self._letters[axis] = letter
            if len(fitting) > 1 and not any(coordinate.place for coordinate in coordinates.values()):
                self.by_place += "".join(letters)

    def _place_components(self, ndim: int) -> None:
        """A grid has no side as short as a velocity's components, so such an axis is found wherever it lies."""
        if "c" in self._letters or self.components == 0:
            return
        count = self.components or ndim
        fitting = [axis for axis in self._free if self.shape[axis] == count > 1]
        is_expected = self.components is not None or self.one_frame or ndim == 3
        if not is_expected:  # by its place alone: last, or after the time
            time = self._letters.index("t") if "t" in self._letters else len(self.shape)
            last = [axis for axis in self._free if axis == len(self.shape) - 1 and self.shape[axis] in (2, 3)]
            fitting = last or [axis for axis in fitting if axis > time]
            fitting = [axis for axis in fitting if not self.dims[axis]]
        if len(fitting) > 1 and "t" in self._letters[: fitting[0]]:
            self._refuse(f"{len(fitting)} of its axes could hold the {count} components")
        if fitting:
            self._letters[fitting[-1]] = "c"
            self.by_place += "" if self.components else "c"

    def _place_space(self, ndim: int) -> None:
        missing = [letter for letter in SPACE if letter not in self._letters][: max(0, ndim - self._space_count)]
        long = [axis for axis in self._free if self.shape[axis] > 1]
        chosen = long[max(0, len(long) - len(missing)) :]
        if len(missing) == 2 and len(long) > 2 and "t" not in self._letters:
            before, first, second = (self.shape[axis] for axis in long[-3:])
            if before == first != second:
                self._refuse("its square part is not at the end, so the time may come first or last")
        for axis, letter in zip(chosen, missing):
            self._place(axis, letter)
        for axis in self._free:
            if chosen and axis > chosen[0]:
                self._letters[axis] = UNUSED
        if not self._space_count:
            self._refuse("none of its axes is left for space")

    def _place_the_rest(self, ndim: int) -> None:
        wanted = [letter for letter in "tnc" if letter not in self._letters]
        for axis in reversed(self._free):
            if self.shape[axis] == 1 and (self.one_frame or len(self._free) > len(wanted)):
                self._letters[axis] = UNUSED
        free = self._free
        if len(free) > len(wanted):
            self._refuse(f"it has too many axes for a {ndim}-D flow")
        for axis, letter in zip(free, sorted(wanted[: len(free)], key=names.ORDER.index)):
            self._place(axis, letter)

    def _place(self, axis: int, letter: str) -> None:
        if self.dims[axis] and letter != "n":
            self._refuse(f"the meaning of its dimension {self.dims[axis]!r} is not known")
        self._letters[axis] = letter
        self.by_place += letter

    def _refuse(self, cause: str) -> NoReturn:
        raise InputError(
            f"the axes of {self.name} {self.shape} in {self.file.path} are ambiguous: {cause}. Name them with "
            "--axes, as letters from n (sample), t (time), c (component), x, y and z."
        )

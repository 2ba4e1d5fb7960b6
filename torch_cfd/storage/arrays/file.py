"""A file of any container, as named arrays with attributes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from torch_cfd.errors import InputError

ENCODING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
"""The attributes by which the CF conventions pack values and mark gaps."""
IMAGINARY_ROUND_OFF = 1e-5
"""An inverse transform leaves imaginary parts below this share of the values, even in single precision."""
LISTED_ARRAYS = 12


@dataclass
class Array:
    """One array of a file.

    Args:
        stored: The values as stored. They are read on slicing where the container allows.
        dims: The name of each axis, or "" for an axis without one. Empty if the container has no names.
        scales: For each axis that has coordinates attached, the name of the array that holds them.
        reversed_axes: Whether `stored` has every axis in reverse order, as in MATLAB's v7.3 files.
    """

    stored: Any
    dims: tuple[str, ...] = ()
    scales: dict[int, str] = field(default_factory=dict)
    reversed_axes: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the file's writer meant."""
        shape = tuple(self.stored.shape)
        return shape[::-1] if self.reversed_axes else shape

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        if self.reversed_axes:
            return np.array(self.stored[index[::-1]]).T
        return np.array(self.stored[index])


@dataclass
class ArrayFile:
    """An open file.

    Args:
        path: Where it lies.
        arrays: Its numeric arrays. Names inside groups hold slashes.
        attributes: Those of each array and group, and of the file itself under "".
        labels: Its vectors of text, such as the names along a component axis.
    """

    path: Path
    arrays: dict[str, Array]
    attributes: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    labels: dict[str, list[str]] = field(default_factory=dict)

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of the array `name`."""
        return self.arrays[name].shape

    def rank(self, name: str) -> int:
        """How many axes of the array `name` are longer than 1."""
        return sum(size > 1 for size in self.shape(name))

    def attribute(self, owner: str, name: str, default: Any = None) -> Any:
        """An attribute as plain Python values.

        Args:
            owner: The name of an array or a group, or "" for the file.
            name: The attribute's name.
            default: What to return if there is none.
        """
        return plain(self.attributes.get(owner, {}).get(name, default))

    def read(self, name: str, *index: slice) -> np.ndarray:
        """Real, decoded values in float32 or float64, with NaN for a gap.

        Args:
            name: An array's name.
            *index: Slices of its leading axes.
        """
        index += (slice(None),) * (len(self.shape(name)) - len(index))
        try:
            values = self.arrays[name][index]
        except OSError as error:
            raise InputError(f"{name} in {self.path} is damaged ({error})") from None
        attributes = self.attributes.get(name, {})
        if encoding := {key: plain(attributes[key], keep_type=True) for key in ENCODING if key in attributes}:
            values = _decoded(values, encoding)
        if values.dtype.names:  # MATLAB's complex numbers
            values = values["real"] + 1j * values["imag"]
        if values.dtype.kind == "c":
            values = self._real_part(name, values)
        is_single = values.dtype.kind == "f" and values.itemsize <= 4
        return values.astype(np.float32 if is_single else np.float64, copy=False)

    def only(self, variable: str | None, dimensions: range) -> str:
        """The name of one array.

        Args:
            variable: The user's choice, with or without its groups. None takes the only array that fits.
            dimensions: How many axes longer than 1 an array may have to fit.
        """
        if variable is None:
            names = [name for name in self.arrays if self.rank(name) in dimensions]
        elif variable.lstrip("/") in self.arrays:
            names = [variable.lstrip("/")]
        else:
            names = [name for name in self.arrays if leaf(name) == variable]
            if not names:
                raise InputError(f"{self.path} has no array {variable!r}; it has {self.contents}")
        if len(names) != 1:
            advice = "Choose one with --variable" if names else "None has a fitting number of dimensions"
            raise InputError(f"{self.path} has {self.contents}. {advice}.")
        return names[0]

    @property
    def contents(self) -> str:
        """The arrays' names and shapes, for a message."""
        listed = [f"{name} {self.shape(name)}" for name in self.arrays]
        if len(listed) > LISTED_ARRAYS:
            listed[LISTED_ARRAYS:] = [f"and {len(listed) - LISTED_ARRAYS} more"]
        return ", ".join(listed) or "no arrays of numbers"

    def _real_part(self, name: str, values: np.ndarray) -> np.ndarray:
        imaginary = np.nan_to_num(np.abs(values.imag)).max()
        if imaginary > IMAGINARY_ROUND_OFF * np.nan_to_num(np.abs(values.real)).max():
            raise InputError(
                f"{name} in {self.path} is complex, with imaginary parts up to {imaginary:.3g}. "
                "If it is a spectrum, save the field in physical space."
            )
        return values.real


def leaf(name: str) -> str:
    """An array's name without its groups."""
    return name.rpartition("/")[2]


def plain(value: Any, keep_type: bool = False) -> Any:
    """An attribute with text for bytes, and one value for a list of one, which is how netCDF stores numbers.

    Args:
        value: The attribute as its container gives it.
        keep_type: Leave numbers as NumPy's, whose precision decides that of unpacked values.
    """
    if isinstance(value, np.ndarray | list):
        items = [plain(item, keep_type) for item in (value.ravel() if isinstance(value, np.ndarray) else value)]
        return items[0] if len(items) == 1 else items
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.item() if isinstance(value, np.generic) and not keep_type else value


def _decoded(values: np.ndarray, encoding: dict[str, Any]) -> np.ndarray:
    import xarray  # it loads pandas, which files without an encoding should not wait for

    dims = [f"axis_{axis}" for axis in range(values.ndim)]
    packed = xarray.Dataset({"array": (dims, values, encoding)})
    return xarray.decode_cf(packed)["array"].to_numpy()

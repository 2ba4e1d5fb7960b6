"""Open each kind of container, without running anything in it."""

import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io
import torch

from torch_cfd.errors import InputError
from torch_cfd.storage.arrays.file import Array, ArrayFile, leaf, plain
from torch_cfd.storage.arrays.names import coordinate_letter
from torch_cfd.storage.arrays.text import read_text

BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
"""How netCDF-4 marks the placeholder of a dimension that has no coordinates."""
UNWRITTEN = 9.969209968386869e36
"""What netCDF puts in the real values that a program never wrote, unless it names another fill value."""
DAMAGE = (
    OSError,
    ValueError,
    EOFError,
    RuntimeError,
    TypeError,
    LookupError,
    zipfile.BadZipFile,
    zlib.error,
    scipy.io.matlab.MatReadError,
)
"""What the libraries raise on a file that is cut short or of another kind."""


@contextmanager
def open_arrays(path: Path) -> Iterator[ArrayFile]:
    """Open a file of arrays.

    Args:
        path: A file that ends in one of `SUFFIXES`.

    Raises:
        InputError: It is missing, damaged or of another kind.
    """
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if suffix not in SUFFIXES:
        raise InputError(f"{path} is not an array file; those end in {', '.join(SUFFIXES)}")
    with ExitStack() as stack:
        try:
            file = _OPENERS[suffix](path, stack)
        except InputError:
            raise
        except pickle.UnpicklingError:
            raise InputError(
                f"{path} is damaged, or holds Python objects besides tensors, which are never loaded"
            ) from None
        except DAMAGE as error:
            raise InputError(f"{path} is empty, truncated or not a {path.suffix} file ({error})") from None
        file.arrays = {name: array for name, array in file.arrays.items() if _holds_numbers(array.stored)}
        yield file


def _holds_numbers(stored: Any) -> bool:
    return bool(stored.size) and (stored.dtype.kind in "fiuc" or stored.dtype.names == ("real", "imag"))


class _Remapped:
    """A .npy file that is mapped anew for each slice, which keeps the pages read earlier out of memory."""

    def __init__(self, path: Path) -> None:
        mapped = np.load(path, mmap_mode="r")
        self.path = path
        self.shape = mapped.shape
        self.dtype = mapped.dtype
        self.size = mapped.size

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return np.load(self.path, mmap_mode="r")[index]


def _npy(path: Path, stack: ExitStack) -> ArrayFile:
    return ArrayFile(path, {path.stem: Array(_Remapped(path))})


def _npz(path: Path, stack: ExitStack) -> ArrayFile:
    return _from_mapping(path, stack.enter_context(np.load(path)))


def _torch(path: Path, stack: ExitStack) -> ArrayFile:
    content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return _from_mapping(path, content if isinstance(content, dict) else {path.stem: content})


def _matlab(path: Path, stack: ExitStack) -> ArrayFile:
    if not h5py.is_hdf5(path):
        return _from_mapping(path, scipy.io.loadmat(path))
    file = _hdf5(path, stack)
    file.arrays = {
        name: Array(array.stored, reversed_axes=True)
        for name, array in file.arrays.items()
        if not name.startswith("#") and file.attribute(name, "MATLAB_class") != "char"
    }
    return file


def _netcdf(path: Path, stack: ExitStack) -> ArrayFile:
    file = _hdf5(path, stack) if h5py.is_hdf5(path) else _classic_netcdf(path, stack)
    for name, array in file.arrays.items():
        if array.stored.dtype.kind == "f":
            file.attributes[name] = {"_FillValue": array.stored.dtype.type(UNWRITTEN), **file.attributes[name]}
    return file


def _classic_netcdf(path: Path, stack: ExitStack) -> ArrayFile:
    import xarray  # it loads pandas, which other files should not wait for

    classic = stack.enter_context(xarray.open_dataset(path, engine="scipy", mask_and_scale=False, **_RAW_TIMES))
    file = ArrayFile(path, {}, {"": classic.attrs})
    for name, variable in classic.variables.items():
        dims = tuple(map(str, variable.dims))
        scales = {axis: dim for axis, dim in enumerate(dims) if dim in classic.variables}
        file.arrays[str(name)] = Array(variable, dims, scales)
        file.attributes[str(name)] = variable.attrs
        if variable.ndim == 1 and variable.dtype.kind in "OSU":
            file.labels[str(name)] = [plain(label) for label in variable.values]
    return file


def _hdf5(path: Path, stack: ExitStack) -> ArrayFile:
    root = stack.enter_context(h5py.File(path, "r"))
    file = ArrayFile(path, {}, {"": root.attrs})

    def add(name: str, item: h5py.Group | h5py.Dataset) -> None:
        file.attributes[name] = item.attrs
        if not isinstance(item, h5py.Dataset) or str(file.attribute(name, "NAME")).startswith(BARE_DIMENSION):
            return
        file.arrays[name] = _with_dimensions(item)
        if item.ndim == 1 and h5py.check_string_dtype(item.dtype):
            file.labels[name] = [plain(label) for label in item]

    root.visititems(add)
    return file


def _with_dimensions(dataset: h5py.Dataset) -> Array:
    """HDF5 names an axis by a label or by an attached scale. netCDF-4's dimensions are such scales."""
    dims = []
    scales = {}
    for axis, dimension in enumerate(dataset.dims if dataset.ndim else ()):
        attached = [scale.name.lstrip("/") for scale in dimension.values()]
        attached.sort(key=lambda name: not coordinate_letter(name))  # the simulation's time before the wall clock's
        if attached:
            scales[axis] = attached[0]
        dims.append(dimension.label or leaf(scales.get(axis, "")))
    return Array(dataset, tuple(dims), scales)


def _from_mapping(path: Path, content: Mapping[str, Any]) -> ArrayFile:
    return ArrayFile(path, {name: Array(values) for name, values in _flattened(content)})


def _flattened(content: Mapping[str, Any], group: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The arrays and numbers in nested dicts or MATLAB structs."""
    for key, value in content.items():
        name = f"{group}{key}"
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{name}/")
        elif isinstance(value, torch.Tensor):
            is_short = value.is_floating_point() and value.itemsize < 4  # NumPy has no bfloat16
            yield name, (value.float() if is_short else value).numpy(force=True)
        elif _is_list_of(value, torch.Tensor) and len({item.shape for item in value}) == 1:
            yield from _flattened({name: torch.stack(list(value))})
        elif isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
            yield from _flattened(dict(zip(value.dtype.names, value.item())), f"{name}/")
        elif isinstance(value, np.ndarray | int | float) or _is_list_of(value, int | float):
            yield name, np.asarray(value)


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value)


_RAW_TIMES: dict[str, Any] = {"decode_times": False, "decode_timedelta": False}
_OPENERS: dict[str, Callable[[Path, ExitStack], ArrayFile]] = {
    ".mat": _matlab,
    ".npy": _npy,
    ".npz": _npz,
    **dict.fromkeys((".h5", ".hdf5"), _hdf5),
    **dict.fromkeys((".nc", ".nc4"), _netcdf),
    **dict.fromkeys((".pt", ".pth"), _torch),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".dat"), lambda path, _: read_text(path)),
}
SUFFIXES = tuple(_OPENERS)

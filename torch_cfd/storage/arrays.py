"""Open the array files that users bring, without running anything in them."""

import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io
import torch

from torch_cfd.errors import InputError

SUFFIXES = (".mat", ".npy", ".npz", ".h5", ".hdf5", ".nc", ".pt", ".pth")
_DAMAGE = (
    OSError,
    ValueError,
    EOFError,
    RuntimeError,
    TypeError,
    IndexError,
    zipfile.BadZipFile,
    zlib.error,
    scipy.io.matlab.MatReadError,
)


@dataclass
class ArrayFile:
    """Named arrays, which are read on slicing where the format allows."""

    path: Path
    arrays: dict[str, Any]
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)  # of each array, and of the file under ""
    reversed_axes: bool = False  # MATLAB's v7.3 files store every axis in reverse order

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.arrays[name].shape[:: -1 if self.reversed_axes else 1])

    def read(self, name: str, *index: slice) -> np.ndarray:
        """A slice of the leading axes, in the order that the file's writer meant."""
        index += (slice(None),) * (len(self.shape(name)) - len(index))
        array = self.arrays[name]
        if isinstance(array, np.memmap):  # a fresh mapping keeps the pages read earlier out of this process's memory
            array = np.load(self.path, mmap_mode="r")
        values = np.array(array[index[::-1]]).T if self.reversed_axes else np.array(array[index])
        return values.astype(
            np.float32 if values.dtype.kind == "f" and values.itemsize <= 4 else np.float64, copy=False
        )

    def only(self, variable: str | None, dimensions: range) -> str:
        """The name `variable`, or else that of the one array with so many dimensions longer than 1."""
        if variable is not None:
            if variable not in self.arrays:
                raise InputError(f"{self.path} has no real array {variable!r}; it has {self.contents}")
            return variable
        names = [name for name in self.arrays if sum(n > 1 for n in self.shape(name)) in dimensions]
        if len(names) != 1:
            advice = "Choose one with --variable" if names else "None has a fitting number of dimensions"
            raise InputError(f"{self.path} has {self.contents}. {advice}.")
        return names[0]

    @property
    def contents(self) -> str:
        return ", ".join(f"{name} {self.shape(name)}" for name in self.arrays) or "no real arrays"


@contextmanager
def open_arrays(path: Path) -> Iterator[ArrayFile]:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path} is not an array file; those end in {', '.join(SUFFIXES)}")
    with ExitStack() as stack:
        try:
            file = _open(path, path.suffix.lower(), stack)
        except pickle.UnpicklingError:
            raise InputError(
                f"{path} is damaged, or holds Python objects besides tensors, which are never loaded"
            ) from None
        except _DAMAGE as error:
            raise InputError(f"{path} is empty, truncated or not a {path.suffix} file ({error})") from None
        file.arrays = {
            name: a for name, a in file.arrays.items() if getattr(a, "dtype", np.dtype("O")).kind in "fiu" and a.size
        }
        yield file


def _open(path: Path, suffix: str, stack: ExitStack) -> ArrayFile:
    if suffix == ".npy":
        return ArrayFile(path, {path.stem: np.load(path, mmap_mode="r")})
    if suffix == ".npz":
        return ArrayFile(path, dict(stack.enter_context(np.load(path))))
    if suffix in (".pt", ".pth"):
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        tensors = content if isinstance(content, dict) else {path.stem: content}
        return ArrayFile(
            path, {name: t.numpy(force=True) for name, t in tensors.items() if isinstance(t, torch.Tensor)}
        )
    if suffix == ".mat" and not h5py.is_hdf5(path):
        return ArrayFile(path, scipy.io.loadmat(path))
    if suffix == ".nc" and not h5py.is_hdf5(path):
        classic = stack.enter_context(scipy.io.netcdf_file(path, mmap=False))
        attributes = {name: vars(item) for name, item in (("", classic), *classic.variables.items())}
        return ArrayFile(path, {name: variable.data for name, variable in classic.variables.items()}, attributes)
    file = stack.enter_context(h5py.File(path, "r"))
    items = {"": file}
    file.visititems(lambda name, item: items.update({name: item}))
    arrays = {name: item for name, item in items.items() if isinstance(item, h5py.Dataset)}
    return ArrayFile(path, arrays, {name: item.attrs for name, item in items.items()}, reversed_axes=suffix == ".mat")

"""The dataset file, described in docs/file-format.md, and the array files that users bring."""

from torch_cfd.storage.blueprint import FORMAT_VERSION, Blueprint, Piece
from torch_cfd.storage.outputs import fill, require_room, writing
from torch_cfd.storage.reader import Dataset
from torch_cfd.storage.writer import Writer

__all__ = ["FORMAT_VERSION", "Blueprint", "Dataset", "Piece", "Writer", "fill", "require_room", "writing"]

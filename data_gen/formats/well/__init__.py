"""The Well's HDF5 layout, in and out."""

from data_gen.formats.well.reading import read, recognises
from data_gen.formats.well.writing import export_well

__all__ = ["export_well", "read", "recognises"]

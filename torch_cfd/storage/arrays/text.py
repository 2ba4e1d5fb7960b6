"""Matrices in text files, as NumPy, MATLAB, pandas and spreadsheets write them."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torch_cfd.errors import InputError
from torch_cfd.storage.arrays.file import Array, ArrayFile
from torch_cfd.storage.arrays.names import coordinate_letter

DELIMITERS = ("\t", ";", "|", ",")
"""By precedence: beside any of the others, a comma is a decimal mark."""
COMMENT = re.compile(r"\s*(%|#(?!N/A|[A-Z/0]+[!?]))")
"""A line that starts with a spreadsheet's error, such as #DIV/0!, is no comment."""
GAPS = ("", "na", "n/a", "#n/a", "null")


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_text(path: Path) -> ArrayFile:
    """Read a matrix, or a table with one row for each point and columns such as x, y and vorticity.

    Comments, titles and the labels of rows and columns are skipped. An empty cell is a gap.

    Args:
        path: A UTF-8 file whose cells are parted by tabs, semicolons, bars, commas or spaces.
    """
    rows = _rows(path.read_text("utf-8-sig"))
    start = next((index for index, row in enumerate(rows) if _is_data(row.cells)), None)
    if start is None:
        raise InputError(f"{path} holds no rows of numbers")
    header = rows[start - 1].cells if start else []
    rows = rows[start:]
    if not header and _is_numbering(rows[0].cells):
        header = rows.pop(0).cells
    matrix = _matrix(path, rows)
    if len(header) != matrix.shape[1]:
        header = []
    if any(coordinate_letter(name) for name in header[1:]) or (len(header) == 2 and coordinate_letter(header[0])):
        return _gridded(path, header, matrix)
    if header and (not header[0] or _is_numbering([row.cells[0] for row in rows])):
        matrix = matrix[:, 1:]
    return ArrayFile(path, {path.stem: Array(matrix)})


def _rows(text: str) -> list[_Row]:
    lines = {
        number: line
        for number, line in enumerate(text.splitlines(), 1)
        if line.strip(" \t,;|") and not COMMENT.match(line)
    }
    last = next(reversed(lines.values()), "")
    delimiter = next((mark for mark in DELIMITERS if mark in last.strip()), " ")
    stripped = (line.strip() if delimiter == " " else line for line in lines.values())
    table = csv.reader(stripped, delimiter=delimiter, skipinitialspace=True)
    rows = [_Row(number, [cell.strip() for cell in cells]) for number, cells in zip(lines, table)]
    while rows and not any(row.cells[-1] for row in rows):  # a delimiter at the end of every line
        rows = [_Row(row.line, row.cells[:-1]) for row in rows]
    return rows


def _number(cell: str) -> float | None:
    if cell.lower() in GAPS:
        return np.nan
    try:
        return float(cell.replace(",", ".").replace("−", "-").replace("D", "E"))
    except ValueError:
        return None


def _is_data(cells: list[str]) -> bool:
    """A title or a header has more words than numbers. A row with a typing error has not."""
    filled = [_number(cell) for cell in cells if cell]
    return 2 * filled.count(None) < len(filled)


def _is_numbering(cells: list[str]) -> bool:
    """Whether these count 0, 1, 2, … or 1, 2, 3, …, perhaps after an empty corner."""
    cells = cells if cells[0] else cells[1:]
    return len(cells) > 2 and any(cells == [str(first + i) for i in range(len(cells))] for first in (0, 1))


def _matrix(path: Path, rows: list[_Row]) -> np.ndarray:
    width = len(rows[0].cells)
    matrix = np.empty((len(rows), width))
    for values, (line, cells) in zip(matrix, rows):
        if len(cells) != width:
            raise InputError(f"line {line} of {path} has {len(cells)} values, and line {rows[0].line} has {width}")
        numbers = [_number(cell) for cell in cells]
        if None in numbers:
            raise InputError(f"line {line} of {path} holds {cells[numbers.index(None)]!r}, which is not a number")
        values[:] = numbers
    return matrix


def _gridded(path: Path, header: list[str], matrix: np.ndarray) -> ArrayFile:
    """Arrays with named dimensions, from a table whose columns are coordinates and values."""
    import pandas

    dims = tuple(name for name in header if coordinate_letter(name))
    table = pandas.DataFrame(matrix, columns=header).drop(columns="", errors="ignore").set_index(list(dims))
    points = np.prod([table.index.get_level_values(dim).nunique() for dim in dims], dtype=float)
    if table.index.has_duplicates or points > 2 * len(table):
        raise InputError(f"the rows of {path} are not the points of one grid in {', '.join(dims)}")
    grid = table.sort_index().to_xarray()
    arrays = {dim: Array(grid[dim].to_numpy()) for dim in dims}
    for name, variable in grid.data_vars.items():
        arrays[str(name)] = Array(variable.to_numpy(), dims, dict(enumerate(dims)))
    return ArrayFile(path, arrays)

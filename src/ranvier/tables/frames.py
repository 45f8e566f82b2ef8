"""Tables in memory: data frames, dicts of columns, lists of dicts, and a dict that is one row."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import numpy as np

from ranvier.data.stored import blaming
from ranvier.errors import InputError

_Duration = timedelta | np.timedelta64


def is_frame(data: Any) -> bool:
    is_rows = isinstance(data, list | tuple) and bool(data) and isinstance(data[0], Mapping)
    # SciPy's dictionary of keys is a mapping too.
    return is_rows or hasattr(data, "columns") or (isinstance(data, Mapping) and not hasattr(data, "shape"))


def columns_of(data: Any) -> list[tuple[str, np.ndarray]]:
    """Each column's name, and its cells as numbers or as Python strings."""
    if isinstance(data, list | tuple):
        if not all(isinstance(row, Mapping) for row in data):
            raise InputError("a list of rows must hold nothing but dicts")
        data = {name: [row.get(name) for row in data] for name in dict.fromkeys(n for r in data for n in r)}
    with blaming("the data frame"):
        # Arrow's `columns` are the values.
        names = data.column_names if hasattr(type(data), "column_names") else getattr(data, "columns", data)
        columns = [(str(name), _as_column(str(name), data[name])) for name in names]
    for name, cells in columns:
        if len(cells) != len(columns[0][1]):
            raise InputError(
                f"the column {name!r} has {len(cells)} rows, but {columns[0][0]!r} has {len(columns[0][1])}; "
                "give each column, and a target or weight that is not one column's name, a value for each row"
            )
    return columns


def _are_floats(cells: np.ndarray) -> bool:
    """Whole numbers alone stay exact, as long ids need."""
    kinds = set(map(type, cells)) - {type(None)}
    return any(issubclass(kind, float | np.floating) for kind in kinds) and all(
        issubclass(kind, float | np.floating)
        or (kind is int and all(abs(c) < 2**53 for c in cells if type(c) is int))
        for kind in kinds
    )


def _in_seconds(cell: Any) -> Any:
    return np.timedelta64(cell) / np.timedelta64(1, "s") if isinstance(cell, _Duration) else cell


def _as_column(name: str, values: Any) -> np.ndarray:
    cells = np.atleast_1d(np.asarray(values, None if hasattr(values, "__array__") else object))
    if cells.size != len(cells):
        raise InputError(f"the column {name!r} has the shape {cells.shape}; it needs one value a row")
    cells = cells.ravel()
    if cells.dtype.kind == "m":
        cells = cells / np.timedelta64(1, "s")
    if cells.dtype == object and any(issubclass(kind, _Duration) for kind in set(map(type, cells))):
        cells = np.array([_in_seconds(cell) for cell in cells], object)
    if cells.dtype == object and _are_floats(cells):
        cells = cells.astype(np.float64)
    if cells.dtype.kind in "iuf":
        return np.ascontiguousarray(cells, {"i": np.int64, "u": np.uint64, "f": np.float64}[cells.dtype.kind])
    if cells.dtype.kind == "M":
        cells = np.datetime_as_string(cells.astype("datetime64[us]"))
    return np.array(["" if cell is None else str(cell) for cell in cells.tolist()], object)

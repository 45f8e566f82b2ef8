"""A column of cells, in one form whatever it came from.

A column is an Arrow array of strings, int64, float64 or microseconds in UTC. A few rows to predict on stay
lists of cells, because each call into Arrow takes longer than reading a cell in Python.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ranvier.errors import InputError
from ranvier.readers.spellings import Cell, spell_cell, to_utc

Column: TypeAlias = Any

TIMESTAMP = pa.timestamp("us")
_FIRST_SECOND, _LAST_SECOND = np.array(["0001-01-01", "9999-12-31T23:59:59"], "M8[s]").astype(int).tolist()
_EXACT_IN_A_FLOAT = 2**53
_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_PLAIN_TYPES = (str, int, float, type(None))


def to_cell(value: Any) -> Cell:
    """Durations become seconds. Anything that is neither a number nor a date becomes its text."""
    if type(value) in _PLAIN_TYPES:
        return value
    if type(value).__name__ in ("NAType", "NaTType", "MaskedConstant"):  # of pandas and NumPy
        return None
    if isinstance(value, np.datetime64 | np.timedelta64):
        return to_cell(value.astype(f"{value.dtype.kind}8[us]").item())
    if isinstance(value, Decimal) and value.is_finite() and value == value.to_integral_value():
        return int(value)
    if isinstance(value, Decimal | float | np.floating):
        return float(value)
    if isinstance(value, np.generic | np.ndarray):
        return to_cell(value.tolist())
    if isinstance(value, date):
        return to_utc(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, list | tuple | set):
        return str([to_cell(each) for each in (sorted(value, key=str) if isinstance(value, set) else value)])
    return str(value)


def from_values(values: Iterable[Any]) -> Column:
    cells = [None if cell != cell else cell for cell in map(to_cell, values)]
    kinds = set(map(type, cells)) - {type(None)}
    largest = max((abs(cell) for cell in cells if type(cell) is int), default=0) if int in kinds else 0
    if kinds == {int} and largest < 2**63:
        return pa.array(cells, pa.int64())
    if kinds <= {int, float} and largest < _EXACT_IN_A_FLOAT:
        return pa.array(cells, pa.float64())
    if kinds == {datetime}:
        return pa.array(cells, TIMESTAMP)
    return pa.array(cells if kinds == {str} else map(_spell_among_words, cells), pa.string())


def _spell_among_words(cell: Cell) -> str:
    """A number that was typed must not come to look like 1.875, which may be read as 1875."""
    text = spell_cell(cell)
    return f"{text}0" if isinstance(cell, float) and _LIKE_THOUSANDS.fullmatch(text) else text


def check_dates(origin: str, name: str, array: Any, earlier_rows: int) -> None:
    """Python has only the years 1 to 9999. Databases write `infinity` as a date far beyond them."""
    kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        seconds = (
            array.cast(kind).cast(pa.timestamp("s", getattr(kind, "tz", None)), safe=False).cast(pa.int64())
        )
        outside = pc.or_(pc.less(seconds, _FIRST_SECOND), pc.greater(seconds, _LAST_SECOND))
        if (row := pc.index(outside, True).as_py()) >= 0:
            raise InputError(
                f"{origin}, data row {earlier_rows + row + 1}: the date in the column {name!r} is outside "
                "the years 1 to 9999; correct it, or leave the cell empty"
            )


def from_arrow(array: Any) -> Column:
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    kind, types = array.type, pa.types
    if types.is_dictionary(kind):
        return from_arrow(array.dictionary).take(array.indices)
    if types.is_integer(kind):
        return array.cast(pa.string() if kind == pa.uint64() else pa.int64())
    if types.is_floating(kind):
        return array.cast(pa.float64())
    if types.is_timestamp(kind) or types.is_date(kind):
        return array.cast(pa.timestamp("us", getattr(kind, "tz", None)), safe=False).view(TIMESTAMP)
    if types.is_duration(kind):
        return pc.divide(
            array.cast(pa.duration("us"), safe=False).view(pa.int64()).cast("f8", safe=False), 1e6
        )
    if types.is_boolean(kind):
        return pc.if_else(array, "True", "False")
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        array.validate(full=True)  # its offsets reach a kernel
        return array.cast(pa.string())
    return from_values(array.to_pylist())


def is_text(column: Column) -> bool:
    """Whether it is an array of strings, which have compiled paths."""
    return not isinstance(column, list) and column.type == pa.string()


def factorize(column: Column) -> tuple[list[Cell], np.ndarray]:
    """The cells that occur, and for each row which of them it has. Only those of an array are distinct."""
    if isinstance(column, list):
        return column, np.arange(len(column))
    encoded = column.dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def count_cells(column: Column) -> dict[Cell, int]:
    """How often each cell occurs in an Arrow array."""
    cells, codes = factorize(column)
    return dict(zip(cells, np.bincount(codes).tolist(), strict=True))


def list_cells(column: Column) -> list[Cell]:
    return column if isinstance(column, list) else column.to_pylist()


def take_rows(column: Column, rows: np.ndarray) -> Column:
    return [column[row] for row in rows] if isinstance(column, list) else column.take(rows)


def concatenate(columns: Sequence[Column]) -> Column:
    if len(columns) == 1:
        return columns[0]
    if len({column.type for column in columns}) == 1:
        return pa.concat_arrays(columns)
    return from_values(cell for column in columns for cell in column.to_pylist())


def view_bytes(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """The UTF-8 of an array of strings, and the int32 (rows + 1,) offsets of its cells. A null is empty."""
    _, offsets, data = (column := column.fill_null("") if column.null_count else column).buffers()
    arrays = (
        np.frombuffer(data or b"", np.uint8),
        np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset),
    )
    for array in arrays:
        array.flags.writeable = False  # or a kernel would be compiled for either kind
    return arrays

"""Reads a column as numbers, and decides which decimal mark a table has."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ranvier.data.preprocessor import MISSING
from ranvier.preprocessing.columns.notation import settle
from ranvier.readers.columns import TIMESTAMP, Column, factorize, is_text, view_bytes
from ranvier.readers.spellings import TRUTHS, Cell, Mark, make_key, parse_number
from ranvier.readers.table import Table
from ranvier.system.jit import compiled, inlined

# What `classify` says of a cell. All from WHOLE on are plain numbers.
EMPTY, OTHER, WHOLE, ZERO_PADDED, FRACTION, LIKE_THOUSANDS = range(6)
_MOST_CELLS_AS_EVIDENCE = 5000
_HUNDREDS = re.compile(r"[^\d.,]*[1-9]\d\d[^\d.,]*")
_USUAL_MARKS: dict[str | None, Mark] = {",": ".", ";": ","}  # by the separator
_POWERS = 10.0 ** np.arange(16)
_ZERO, _NINE, _MINUS, _PLUS, _LOWER_E, _UPPER_E = b"09-+eE"


@inlined
def _add_digits(data: np.ndarray, at: Any, end: Any, whole: Any) -> tuple[Any, Any]:
    while at < end and _ZERO <= data[np.uint64(at)] <= _NINE:
        at, whole = at + 1, 10 * whole + data[np.uint64(at)] - _ZERO
    return at, whole


@compiled
def _parse(kinds: np.ndarray, numbers: np.ndarray, data: np.ndarray, offsets: np.ndarray, mark: int) -> None:
    """A number is NaN unless it has so few digits that one division gives the nearest float64."""
    for row in range(len(kinds)):
        start, end = np.int64(offsets[row]), np.int64(offsets[row + 1])
        first = start + (start < end and data[start] == _MINUS)
        at, whole = _add_digits(data, first, end, 0)
        digits, decimals, kind = at - first, 0, WHOLE
        if digits > 1 and data[start] == _ZERO:
            kind = ZERO_PADDED
        if digits and at < end and data[at] == mark:
            at, whole = _add_digits(data, at + 1, end, whole)
            decimals = at - first - digits - 1
            kind = LIKE_THOUSANDS if decimals == 3 and digits < 4 and data[first] != _ZERO else FRACTION
        is_exact = digits and at == end and digits + decimals < len(_POWERS)
        numbers[row] = (-1.0 if first > start else 1.0) * whole / _POWERS[decimals] if is_exact else np.nan
        if digits and at + 2 < end and data[at] in (_LOWER_E, _UPPER_E) and data[at + 1] in (_MINUS, _PLUS):
            at, kind = _add_digits(data, at + 2, end, 0)[0], FRACTION if kind >= FRACTION else OTHER
        kinds[row] = EMPTY if start == end else kind if digits and at == end else OTHER


def classify(column: Column, decimal: Mark = ".") -> tuple[np.ndarray, np.ndarray]:
    """The kind of each cell in an array of strings, and the values of the short plain numbers."""
    kinds, numbers = np.empty(len(column), np.uint8), np.empty(len(column))
    _parse(kinds, numbers, *view_bytes(column), ord(decimal))
    return kinds, numbers


def read_numbers(column: Column, decimal: Mark | None, missing: Collection[str] = ()) -> np.ndarray:
    """float64: NaN where a cell is missing, and infinite where it is not a number.

    `missing` has more keys.
    """
    if is_text(column):
        kinds, numbers = classify(column, decimal or ".")
        if (long := (kinds >= WHOLE) & np.isnan(numbers)).any():
            numbers[long] = _cast(column if long.all() else column.filter(long), decimal)
        if (others := kinds == OTHER).any():
            numbers[others] = _read_each(column.filter(others), decimal, missing, alone=kinds.max() == OTHER)
    elif isinstance(column, list) or column.type == TIMESTAMP:
        numbers = _read_each(column, decimal, missing, alone=True)
    else:
        numbers = np.asarray(column.to_numpy(zero_copy_only=False), np.float64)
    if missing:  # such as -999
        numbers = np.where(np.isin(numbers, list_numbers(missing, decimal)), np.nan, numbers)
    return numbers


def list_numbers(keys: Collection[str], decimal: Mark | None = ".") -> list[float]:
    return [number for key in keys if (number := parse_number(key, decimal or ".")) is not None]


def _cast(column: Column, decimal: Mark | None) -> np.ndarray:
    column = pc.replace_substring(column, ",", ".") if decimal == "," else column
    return np.asarray(column.cast(pa.float64()).to_numpy())


def _read_each(column: Column, decimal: Mark | None, missing: Collection[str], alone: bool) -> np.ndarray:
    """True and false are 1 and 0, unless they stand among numbers."""
    cells, codes = factorize(column)
    numbers = [read_number(cell, decimal, missing) for cell in cells]
    if math.inf in numbers and alone and not any(map(math.isfinite, numbers)):
        numbers = [TRUTHS.get(make_key(cell), number) for cell, number in zip(cells, numbers, strict=True)]
    return np.array(numbers, np.float64)[codes]


def read_number(cell: Cell, decimal: Mark | None, missing: Collection[str] = ()) -> float:
    if isinstance(cell, float | int):
        return cell if isinstance(cell, float) or abs(cell) < 2**1000 else math.inf
    if isinstance(cell, str) and (number := parse_number(cell, decimal or ".")) is not None:
        return math.inf if decimal is None and "," in cell and parse_number(cell, ",") is not None else number
    key = make_key(cell).strip()
    return math.nan if key in MISSING or key in missing else math.inf


def settle_decimal(
    table: Table, positions: Sequence[int], asked: Mark | None, trained: Mark | None
) -> Mark | None:
    if asked:
        return asked
    votes: Counter[Mark] = Counter()
    either_way = ambiguous = None
    separator = table.parts[0].separator
    for at in positions:
        column, has_hundreds = table.sample.columns[at], False
        if is_text(column):
            kinds, numbers = classify(column)
            votes["."] += int((kinds == FRACTION).sum())
            has_hundreds = bool(np.isin(np.abs(numbers[kinds == WHOLE]) // 100, range(1, 10)).any())
            undecided = np.concatenate(
                [np.flatnonzero(kinds == LIKE_THOUSANDS)[:1], np.flatnonzero(kinds == OTHER)]
            )
            column = column.take(undecided[:_MOST_CELLS_AS_EVIDENCE]).to_pylist()
        texts = [cell for cell in column if isinstance(cell, str)] if isinstance(column, list) else []
        has_hundreds = has_hundreds or any(map(_HUNDREDS.fullmatch, texts))
        for cell in (each for each in texts if "." in each or "," in each):
            point, comma = parse_number(cell, "."), parse_number(cell, ",")
            if (point is None) != (comma is None):
                votes["," if point is None else "."] += 1
            elif point is not None:
                either_way = f"{cell!r} in the column {table.names[at]!r}"
                # 1.875 is a plain number, unless it stands among hundreds, or in a file with semicolons.
                if "," in cell or has_hundreds or separator == ";":
                    ambiguous = ambiguous or either_way
                # Training would take the mark for a group's, but the file's separator says otherwise.
                if (usual := _USUAL_MARKS.get(separator)) and usual in cell and trained not in (None, usual):
                    trained, ambiguous = None, either_way
    question = "the mark in {} may be a decimal mark or a thousands separator; set the decimal mark with"
    mark = settle(
        table, "decimal", (".", ","), votes, trained, question, either_way if trained else ambiguous
    )
    return mark or ("." if either_way else None)

"""Cuts CSV and TSV into cells, so that every line is part of a row or else is named in an error.

Arrow's reader lets a stray quote swallow the lines below it, and DuckDB's does the same or refuses mixed line
endings. Python's is strict enough, but ten times too slow.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ranvier.data.blocks import count_readers, prefetch, read_ahead
from ranvier.data.stored import DataFile
from ranvier.errors import InputError, spell_setting, warn
from ranvier.readers.columns import Column
from ranvier.readers.dialect import Dialect
from ranvier.readers.spellings import fold_name, spell_cell
from ranvier.readers.text import MAX_LINE_BYTES, EmptyRows, read_text
from ranvier.recipe import TableInput
from ranvier.system.jit import compiled, inlined

_BLOCK_BYTES, _BLOCK_BYTES_A_COLUMN = 2**22, 2**12
_QUOTE, _SPACE, _TAB, _LF, _CR = b'" \t\n\r'
_FINE, _RAGGED, _STRAY_QUOTE, _TOO_LONG = range(4)
_TALLY = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("line", "rows", "fault", "found"),
            *("empty", "first_empty", "empty_at_end"),
            *("quoted_cells", "needed_quotes", "long_cells", "first_doubtful", "first_suspect"),
        )
    ]
)


class _QuoteError(InputError):
    """The file's quotes do not enclose cells."""


@dataclass(frozen=True)
class _Rows:
    data: np.ndarray  # uint8: the cells' bytes, row after row
    ends: np.ndarray  # int32 (cells + 1,), from 0


def read_delimited(file: DataFile, dialect: Dialect, settings: TableInput) -> Iterator[list[Column]]:
    quoted = settings.quoted
    if quoted is None:  # CSV has one rule for quotes, but in TSV they are often just characters
        quoted = dialect.separator != "\t" or _has_sound_quotes(file, dialect, settings)
    rows = prefetch(_cut(file, dialect, settings, quoted))
    return read_ahead(partial(_to_columns, dialect.width), rows, count_readers())


def _has_sound_quotes(file: DataFile, dialect: Dialect, settings: TableInput) -> bool:
    try:
        for _ in _cut(file, dialect, settings, True, quietly=True):
            pass
    except _QuoteError:
        return False
    return True


def _cut(
    file: DataFile, dialect: Dialect, settings: TableInput, quoted: bool, quietly: bool = False
) -> Iterator[_Rows]:
    tally = np.zeros(1, _TALLY)
    counts, rest, above = tally[0], b"", dialect.letters_above_data
    counts["line"] = dialect.lines_above_data + 1
    separator = np.frombuffer(dialect.separator.encode(), np.uint8)
    pieces = read_text(file, settings.encoding, max(_BLOCK_BYTES, _BLOCK_BYTES_A_COLUMN * dialect.width))
    for text in chain(pieces, ["\n"]):
        text, above = text[above:], max(above - len(text), 0)
        block = rest + text.encode()
        data, ends = np.empty(len(block), np.uint8), np.empty(len(block) + 1, np.int32)
        done, cells = _cut_rows(
            data,
            ends,
            tally,
            np.frombuffer(block, np.uint8),
            separator,
            dialect.width,
            quoted,
            dialect.ends_at_cr,
        )
        rest = block[done:]
        if counts["fault"] or len(rest) > MAX_LINE_BYTES:
            raise _explain(f"{file.name}, line {counts['line']}", counts, dialect.width, rest)
        yield _Rows(data, ends[: cells + 1])
    as_characters = (
        f"if quotes are ordinary characters in this file, use {spell_setting('input.quoted', False)}"
    )
    if rest:
        raise _QuoteError(
            f"{file.name}, line {counts['line']}: a quote opens a cell and nothing closes it. Correct it, or "
            + as_characters
        )
    if settings.quoted is None and (line := _find_stray_quotes(counts, dialect.width)):
        # A lone column has no separators that could show that its quotes are just characters.
        raise (_QuoteError if dialect.width > 1 else InputError)(
            f"{file.name}, line {line}: a quoted cell contains lines that look like separate rows. If it is "
            f"one cell, use {spell_setting('input.quoted', True)}; {as_characters}"
        )
    if not quietly:
        EmptyRows(file.name, count=counts["empty"], first=counts["first_empty"]).warn()


def _find_stray_quotes(counts: Any, width: int) -> int:
    """The line of a cell that may be several rows between two stray quotes, or 0.

    The cell is accepted if the file has other cells of several lines, or quotes on most rows. If the file
    only needs quotes elsewhere, the cell is accepted only if it could look like rows by chance.
    """
    if counts["long_cells"] or 2 * counts["quoted_cells"] > counts["rows"]:
        return 0
    has_other_quotes = counts["needed_quotes"] if width > 1 else counts["quoted_cells"] > 2
    return int(counts["first_suspect"] or (0 if has_other_quotes else counts["first_doubtful"]))


def _explain(place: str, counts: Any, width: int, rest: bytes) -> InputError:
    if counts["fault"] == _STRAY_QUOTE:
        return _QuoteError(
            f"{place}: a quoted cell does not end at its closing quote. Write a quote inside a cell as two "
            "quotes or, if quotes are ordinary characters in this file, use "
            f"{spell_setting('input.quoted', False)}"
        )
    kind = _QuoteError if rest.partition(b"\n")[0].count(b'"') else InputError
    if counts["fault"] == _RAGGED:
        return kind(
            f"{place}: expected {width} cells but found {counts['found']}. Correct the line, or if the table "
            "was read wrongly, set input.separator or input.skip_rows"
        )
    return kind(f"{place}: a line can have at most {MAX_LINE_BYTES:,} bytes; is a closing quote missing?")


@inlined
def _is_separator(text: np.ndarray, at: int, separator: np.ndarray) -> bool:
    if text[at] != separator[0] or at + len(separator) > len(text):
        return False
    same = True
    for offset in range(1, len(separator)):
        same &= text[at + offset] == separator[offset]
    return same


@inlined
def _skip_spaces(text: np.ndarray, at: int, separator: np.ndarray) -> int:
    while at < len(text) and text[at] == _SPACE and separator[0] != _SPACE:
        at += 1
    return at


@compiled
def _cut_rows(
    data: np.ndarray,
    ends: np.ndarray,
    tally: np.ndarray,
    text: np.ndarray,
    separator: np.ndarray,
    width: int,
    quoted: bool,
    ends_at_cr: bool,
) -> tuple[int, int]:
    """Copies the cells of whole rows to `data`. Gives how much of `text` they took, and how many they are.

    `data` is as long as `text`, and `ends` one longer. It stops before a row that is unfinished or faulty.
    """
    counts, size, done, kept = tally[0], len(text), 0, 0
    mark, other_end = separator[0], _CR if ends_at_cr else _LF
    ends[0] = 0
    while done < size:
        at, filled, cells = done, np.int64(ends[kept]), 0
        quoted_cells = inner_lines = inner_rows = inner_separators = doubled = 0
        is_like_rows = True
        while True:
            opening = _skip_spaces(text, at, separator)
            if quoted and opening < size and text[opening] == _QUOTE:
                at, quoted_cells, on_line = opening + 1, quoted_cells + 1, cells
                while at + 1 < size and (text[at] != _QUOTE or text[at + 1] == _QUOTE):
                    data[filled] = text[at]
                    if text[at] == _QUOTE:
                        at, doubled = at + 1, 1
                    elif text[at] == _LF or (text[at] == _CR and text[at + 1] != _LF):
                        inner_lines += 1
                        if text[at + 1] != _LF and text[at + 1] != _CR:
                            is_like_rows &= on_line == width - 1
                            inner_rows, on_line = inner_rows + 1, 0
                    elif _is_separator(text, at, separator):
                        inner_separators, on_line = inner_separators + 1, on_line + 1
                    at, filled = at + 1, filled + 1
                at = _skip_spaces(text, at + 1, separator)
            else:
                while at < size:
                    byte = text[at]
                    if byte in (_LF, other_end) or (byte == mark and _is_separator(text, at, separator)):
                        break
                    data[filled] = byte
                    at, filled = at + 1, filled + 1
                if not ends_at_cr and filled > ends[kept + cells] and data[filled - 1] == _CR:
                    filled -= 1
            if at >= size or (at + 1 == size and text[at] != _LF):
                return done, kept
            cells += 1
            ends[kept + cells] = filled
            if not _is_separator(text, at, separator):
                break
            at += len(separator)
        if text[at] != _LF and text[at] != _CR:
            counts.fault = _STRAY_QUOTE
            return done, kept
        first = np.int64(ends[kept])
        while first < filled and (data[first] == _SPACE or data[first] == _TAB):
            first += 1
        if first == filled and not (width == 1 and quoted_cells):
            if cells == width:
                counts.first_empty = counts.first_empty or counts.line
                counts.empty_at_end += 1
        elif cells != width or at - done > MAX_LINE_BYTES:
            counts.fault, counts.found = _RAGGED if cells != width else _TOO_LONG, cells
            return done, kept
        else:
            kept, counts.rows = kept + cells, counts.rows + 1
            counts.empty, counts.empty_at_end = counts.empty + counts.empty_at_end, 0
            if inner_rows and is_like_rows and inner_separators == inner_rows * (width - 1):
                counts.first_doubtful = counts.first_doubtful or counts.line
                counts.first_suspect = counts.first_suspect or counts.line * (inner_separators > 1)
                counts.quoted_cells += width == 1
            else:
                counts.quoted_cells += quoted_cells
                counts.long_cells += inner_lines
                counts.needed_quotes += inner_separators + doubled
        done = at + (2 if text[at] == _CR and text[at + 1] == _LF else 1)
        counts.line += 1 + inner_lines
    return done, kept


def _to_columns(width: int, rows: _Rows) -> list[Column]:
    count = len(rows.ends) // width if width > 1 else len(rows.ends) - 1
    data, offsets = np.empty(rows.ends[-1], np.uint8), np.empty((width, count + 1), np.int32)
    _transpose(data, offsets, rows.data, rows.ends)
    shared = pa.py_buffer(data)
    return [pa.StringArray.from_buffers(count, pa.py_buffer(each), shared) for each in offsets]


@compiled
def _transpose(data: np.ndarray, offsets: np.ndarray, cells: np.ndarray, ends: np.ndarray) -> None:
    """Puts each column's bytes together. `offsets` is (columns, rows + 1)."""
    width, count = offsets.shape[0], offsets.shape[1] - 1
    places = np.zeros(width + 1, np.int64)
    for row in range(count):
        for column in range(width):
            places[column + 1] += ends[row * width + column + 1] - ends[row * width + column]
    for column in range(width):
        places[column + 1] += places[column]
        offsets[column, 0] = places[column]
    for row in range(count):
        for column in range(width):
            # Unsigned, so that no index is tested for being negative.
            start, place = np.uint64(ends[row * width + column]), np.uint64(places[column])
            length = np.uint64(ends[row * width + column + 1]) - start
            for offset in range(length):
                data[place + np.uint64(offset)] = cells[start + np.uint64(offset)]
            places[column] = offsets[column, row + 1] = place + length


def drop_headers(
    name: str, header: tuple[str, ...] | None, blocks: Iterator[list[Column]]
) -> Iterator[list[Column]]:
    """Files that were joined end to end repeat their header."""
    if not header or len(header) == 1:
        yield from blocks
        return
    names, rows, dropped = list(map(fold_name, header)), 0, 0
    spellings = pa.array(
        {form for each in header for form in (each, each.lower(), each.upper(), f" {each}")} - {""},
        pa.string(),
    )
    for columns in blocks:
        repeats = np.zeros(len(columns[0]), bool)
        if columns[-1].type == pa.string():
            repeats = pc.is_in(columns[-1], spellings).to_numpy(zero_copy_only=False).copy()
        for column in columns[:2]:
            if repeats.any():
                texts = (spell_cell(cell).lstrip("\ufeff") for cell in column.filter(repeats).to_pylist())
                repeats[repeats] = [fold_name(text) in names for text in texts]
        for row in np.flatnonzero(repeats):
            cells = [fold_name(spell_cell(column[row].as_py()).lstrip("\ufeff")) for column in columns]
            repeats[row] = cells == names
            if cells != names and sorted(cells) == sorted(names):
                raise InputError(
                    f"{name}, data row {rows + row + 1} is a header with the columns in a different order; "
                    "give each table as a separate file"
                )
        rows, dropped = rows + len(repeats), dropped + int(repeats.sum())
        yield [column.filter(~repeats) for column in columns] if repeats.any() else columns
    if dropped:
        warn(f"{name}: leaving out {dropped:,} repeated header(s).")

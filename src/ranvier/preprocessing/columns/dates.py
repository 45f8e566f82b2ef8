"""Reads a column as days since 1970, and decides how a table writes its dates."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ranvier.data.preprocessor import MISSING, DateColumn
from ranvier.errors import InputError
from ranvier.preprocessing.columns.notation import settle
from ranvier.readers.columns import TIMESTAMP, Column, factorize, is_text
from ranvier.readers.spellings import EPOCH, Cell, WrittenDate, find_offset, make_key, parse_date, spell_cell
from ranvier.readers.table import Table

_ISO = re.compile(r"\d{4}-\d\d-\d\d([ T][\d:.]+(Z|[-+][\d:]+)?)?", re.ASCII)
_NO_DATE = pa.array(["", "NA", "NaT", "NULL", "null", "\\N"])
_MICROSECOND = timedelta(microseconds=1)
_LATEST_SHORT_YEAR = 2049


@dataclass(frozen=True)
class DateReader:
    column: DateColumn
    day_first: bool | None
    is_asked: (
        bool  # the user named the order, so it holds for 01.02.2024 too, which otherwise has its day first
    )
    missing: Collection[str] = ()

    def read(self, column: Column) -> np.ndarray:
        """float64: NaN where a cell is missing, and infinite where `explain` has a reason."""
        if is_text(column) and not self.missing:
            column = _cast_if_iso(column)
        if isinstance(column, list) or column.type != TIMESTAMP or self.column.short_years:
            cells, codes = factorize(column)
            days = (math.inf if isinstance(each, str) else each for each in map(self._read_cell, cells))
            return np.fromiter(days, np.float64, len(cells))[codes]
        return np.asarray(column.view(pa.int64()).to_numpy(zero_copy_only=False) / 1e6 / 86400)

    def explain(self, cell: Cell) -> str:
        return str(self._read_cell(cell))

    def _read_cell(self, cell: Cell) -> float | str:
        """The cell as days since 1970, or the reason why it cannot be read."""
        if (key := make_key(cell).strip()) in MISSING or key in self.missing:
            return math.nan
        moment = cell if isinstance(cell, datetime) else self._parse(spell_cell(cell))
        if isinstance(moment, str):
            return moment
        first = self.column.first_year
        if self.column.short_years and first and not first <= moment.year < first + 100:
            return (
                f"lies outside {first} to {first + 99}, the century that was assumed for two-digit years in "
                "training; write the training data's years with four digits, and train again"
            )
        return (moment - EPOCH) // _MICROSECOND / 1e6 / 86400

    def _parse(self, text: str) -> datetime | str:
        if (written := parse_date(text)) is None:
            return "is not a date"
        if not written.has_century and self.column.first_year is None:
            return "has a two-digit year, so its century is unknown; write all four digits"
        day_first = True if written.mark == "." and not self.is_asked else self.day_first
        local, other = (each.resolve(self.column.first_year or 0) for each in (written, written.swap()))
        if written.mark and day_first is None and local != other and local and other:
            return "may have the day or the month first; choose with input.day_first"
        if written.mark and not day_first:
            local = other or (local if day_first is None else None)
        if local is None:
            order = f" with the {'day' if day_first else 'month'} first (input.day_first)"
            return "is not a date" + order * bool(written.mark and day_first is not None)
        zone = written.zone
        if not zone or not (self.column.reads_zone_names or zone[0] in "+-"):
            return local
        if (offset := find_offset(zone, local)) is None:
            return (
                f"has the time zone {zone}, which is unknown or ambiguous; write its offset, such as +01:00"
            )
        return local - offset if 1 < local.year < 9999 else local


def _cast_if_iso(column: Column) -> Column:
    """Arrow reads the usual form many times faster than Python, but only if all cells have it."""
    present = pc.if_else(pc.is_in(column, _NO_DATE), None, column)
    if present.null_count < len(present) and (form := _ISO.fullmatch(present.drop_null()[0].as_py())):
        with suppress(pa.ArrowInvalid):
            return present.cast(pa.timestamp("us", "UTC" if form[2] else None)).view(TIMESTAMP)
    return column


def _list_written(column: Column) -> list[tuple[str, WrittenDate]]:
    if is_text(column):
        column = _cast_if_iso(column)
    cells = factorize(column)[0] if isinstance(column, list) or is_text(column) else ()
    return [(cell, date) for cell in cells if isinstance(cell, str) and (date := parse_date(cell))]


def settle_day_first(
    table: Table, positions: Sequence[int], asked: bool | None, trained: bool | None
) -> bool | None:
    if asked is not None:
        return asked
    votes: Counter[bool] = Counter()
    ambiguous = None
    for at in positions:
        written = _list_written(table.sample.columns[at])
        if _may_begin_with_years([date for _, date in written]):
            raise InputError(
                f"{table.name}: dates such as {written[0][0]!r} in the column {table.names[at]!r} may have "
                "the year first; write years with four digits or, if the year comes last, set input.day_first"
            )
        for cell, date in written:
            if date.mark in ("/", "-") and min(date.day, date.month) <= 12 < max(date.day, date.month):
                votes[date.day > 12] += 1
            elif date.mark in ("/", "-") and date.day != date.month:
                ambiguous = ambiguous or f"{cell!r} in the column {table.names[at]!r}"
    question = "the date {} may have the day or the month first; choose with"
    return settle(table, "day_first", (True, False), votes, trained, question, ambiguous)


def _may_begin_with_years(dates: Sequence[WrittenDate]) -> bool:
    """Whether dates may start with the year, as 21-03-31 does.

    Their last numbers then cover the days of a month, or are all 1.
    """
    if not dates or any(date.has_century or not date.mark or date.month > 12 for date in dates):
        return False
    firsts, lasts = {date.day for date in dates}, {date.year for date in dates}
    if lasts == {1}:
        return len(dates) > 2 * len(firsts)
    return min(lasts) > 0 and 28 <= max(lasts) <= 31 and len(lasts) > len(firsts)


def fit_century(column: Column) -> dict[str, Any]:
    """The hundred years around a column's own, in which a year of two digits is taken to lie."""
    dates = [date for _, date in _list_written(column)]
    years = [date.year for date in dates if date.has_century]
    if not dates and (moments := _cast_if_iso(column) if is_text(column) else column).type == TIMESTAMP:
        years = [year for year in pc.min_max(pc.year(moments)).as_py().values() if year]
    short_years = bool(dates and not years)
    if short_years:  # they lie together, on the far side of their widest gap
        digits = np.unique([date.year for date in dates])
        gaps = np.diff(digits, append=digits[0] + 100)
        last = _LATEST_SHORT_YEAR - (_LATEST_SHORT_YEAR - int(digits[gaps.argmax()])) % 100
        years = [last - 100 + int(gaps.max()), last]
    fits = years and max(years) - min(years) < 100
    return {"first_year": (min(years) + max(years)) // 2 - 49 if fits else None, "short_years": short_years}

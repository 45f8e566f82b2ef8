"""Reads a table's columns as a model's fitted ones say, and refuses a cell that does not fit."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property, lru_cache

import numpy as np

from ranvier.data.cells import Cells
from ranvier.data.preprocessor import (
    MISSING,
    CategoryColumn,
    Classes,
    Columns,
    DateColumn,
    HashedColumn,
    NumberColumn,
    Preprocessor,
    Standardized,
    TermsColumn,
    TextColumn,
)
from ranvier.errors import InputError, spell_setting, warn
from ranvier.plan.samples import UNKNOWN_CLASS
from ranvier.preprocessing.columns.dates import DateReader, settle_day_first
from ranvier.preprocessing.columns.hashing import hash_categories, hash_text
from ranvier.preprocessing.columns.keys import (
    ABSENT,
    UNSEEN,
    Lookup,
    find_case_clashes,
    list_missing,
    read_answers,
)
from ranvier.preprocessing.columns.label_lists import split_labels
from ranvier.preprocessing.columns.numbers import read_number, read_numbers, settle_decimal
from ranvier.preprocessing.columns.roles import spell_role
from ranvier.preprocessing.columns.texts import read_terms
from ranvier.readers.columns import factorize, list_cells
from ranvier.readers.spellings import CURRENCIES, Cell, is_number, make_key, parse_date, spell_cell
from ranvier.readers.table import Block, Table
from ranvier.recipe import TableInput

_LARGEST = float(np.finfo(np.float32).max)


@lru_cache(maxsize=16)
def _make_lookups(columns: Columns, missing: Collection[str]) -> dict[int, Lookup]:
    return {
        index: Lookup(column.values, fold_case=column.fold_case, missing={*column.missing, *missing})
        for index, column in enumerate(columns.columns)
        if isinstance(column, CategoryColumn)
    }


def has_label_lists(settings: TableInput, target: object) -> bool:
    """Whether one column lists each row's labels, so that cells hold them as they hold a text's words."""
    return isinstance(target, Classes) and target.several and len(settings.targets) == 1


class Transform:
    """From blocks of a table to `Cells`. If they are `labelled`, a missing target is NaN."""

    def __init__(self, table: Table, settings: TableInput, fitted: Preprocessor, *, labelled: bool) -> None:
        assert isinstance(fitted.inputs, Columns)
        self._table, self._settings, self._target = table, settings, fitted.target
        self._columns, self._missing = fitted.inputs.columns, list_missing(settings)
        self._lookups = _make_lookups(fitted.inputs, self._missing)
        self._positions = [table.position(column.name, ", which the model reads") for column in self._columns]
        self._targets = [table.position(name, " to be the target") for name in settings.targets if labelled]
        used = [*self._positions, *self._targets]
        if len(set(used)) < len(used):
            twice = table.names[Counter(used).most_common(1)[0][0] or 0]
            raise InputError(
                f"{table.name}: {twice!r} matches two of the model's columns; name each column as in the "
                "training data"
            )
        # Data to evaluate on need not have the weights that training had.
        self._weight_at = table.find(fitted.inputs.weight) if labelled and fitted.inputs.weight else None
        self.weighted = self._weight_at is not None
        columns = dict(zip(self._positions, self._columns, strict=True))
        self.numbers = [at for at, column in columns.items() if type(column) is NumberColumn]
        self.numbers += [] if isinstance(self._target, Classes) else self._targets
        self.numbers += [] if self._weight_at is None else [self._weight_at]
        self._decimal = settle_decimal(table, self.numbers, settings.decimal, fitted.inputs.decimal)
        dates = {at: column for at, column in columns.items() if isinstance(column, DateColumn)}
        day_first = settle_day_first(table, list(dates), settings.day_first, fitted.inputs.day_first)
        is_asked = settings.day_first is not None
        self._dates = {at: DateReader(each, day_first, is_asked, self._missing) for at, each in dates.items()}

    def __iter__(self) -> Iterator[Cells]:
        return self._table.map_blocks(self.read)

    def read(self, block: Block) -> Cells:
        width = len(self._columns) + len(self._targets) + self.weighted
        values, words = np.empty((width, len(block.rows))), {}
        for index, (at, column) in enumerate(zip(self._positions, self._columns, strict=True)):
            match column:
                case NumberColumn():
                    values[index] = self.read_number(block, at)
                    if column.currency:
                        self._check_currency(block, at, column.currency)
                case DateColumn():
                    values[index] = self.read_days(block, at)
                case CategoryColumn():
                    values[index] = self._lookups[index].read(block.columns[at])
                case HashedColumn():
                    values[index] = hash_categories(block.columns[at], column, self._missing) % np.uint64(
                        column.buckets
                    )
                case TermsColumn():
                    values[index], words[index] = read_terms(block.columns[at], column, self._missing)
                case TextColumn():
                    values[index], words[index] = hash_text(block.columns[at], column, self._missing)
        for number, at in enumerate(self._targets):
            index = len(self._columns) + number
            if has_label_lists(self._settings, self._target):
                values[index], words[index] = self._read_listed_classes(block, at)
            else:
                values[index] = self._read_target(block, at, number)
        if self._weight_at is not None:
            values[-1] = self.read_number(block, self._weight_at)
            if (bad := ~(values[-1] >= 0)).any():
                place, cell = self._table.quote(block.rows[bad.argmax()], self._weight_at)
                raise InputError(f"{place}: {cell!r} is not a weight of 0 or more")
        return Cells(np.ascontiguousarray(values.T), words)

    def read_number(self, block: Block, position: int) -> np.ndarray:
        column = block.columns[position]
        if isinstance(column, list) and not self._missing:  # a row or two, in as few steps as can be
            numbers = [read_number(cell, self._decimal) for cell in column]
            if not any(abs(number) > _LARGEST for number in numbers):
                return np.array(numbers)
        values = read_numbers(column, self._decimal, self._missing)
        if (bad := np.abs(values) > _LARGEST).any():
            place, cell = self._table.quote(block.rows[bad.argmax()], position)
            if is_number(cell) and re.fullmatch(r"[^eE]*[.,][^eE]*", cell):
                mark = f"the decimal mark {self._decimal!r}" if self._decimal else "no decimal mark"
                raise InputError(
                    f"{place}: {cell!r} is not a valid number in a table with {mark}; correct it, or set "
                    "input.decimal"
                )
            raise self._refuse(place, cell, position, "is not a finite number")
        return values

    def _check_currency(self, block: Block, position: int, currency: str) -> None:
        cells, codes = factorize(block.columns[position])
        others = re.compile(f"[{CURRENCIES.replace(currency, '')}]")
        if (bad := np.array([bool(others.search(str(cell))) for cell in cells])[codes]).any():
            place, cell = self._table.quote(block.rows[bad.argmax()], position)
            raise InputError(
                f"{place}: {cell!r} is not in {currency}, the currency of the training data; convert it"
            )

    def read_days(self, block: Block, position: int) -> np.ndarray:
        days = self._dates[position].read(block.columns[position])
        if (bad := np.isinf(days)).any():
            place, cell = self._table.quote(block.rows[bad.argmax()], position)
            cause = self._dates[position].explain(cell)
            if parse_date(cell):
                raise InputError(f"{place}: {cell!r} {cause}")
            raise self._refuse(place, cell, position, cause)
        return days

    def _refuse(self, place: str, cell: str, position: int, cause: str) -> InputError:
        missing = [*(self._settings.missing or ()), cell.strip()]
        return InputError(
            f"{place}: {cell!r} {cause}. Correct it, count it as missing with "
            f"{spell_setting('input.missing', missing)}, or train with "
            f"{spell_role(self._table.names[position], 'category')}"
        )

    def _read_target(self, block: Block, position: int, number: int) -> np.ndarray:
        if isinstance(self._target, Classes) and self._target.several:
            values = read_answers(block.columns[position], self._missing)
            if (bad := np.isinf(values)).any():
                place, answer = self._table.quote(block.rows[bad.argmax()], position)
                raise InputError(
                    f"{place}: {answer!r} is neither yes nor no, but each of these targets must be yes or no"
                )
            return values
        if isinstance(self._target, Classes):
            for row, cell in enumerate(list_cells(block.columns[position]) if self._table.is_lines else ()):
                if " " in str(cell):
                    raise InputError(
                        f"{self._table.place(block.rows[row])} has several labels, but the model takes one"
                    )
            numbers = self._classes.read(block.columns[position])
            return np.where(numbers == ABSENT, np.nan, np.where(numbers == UNSEEN, UNKNOWN_CLASS, numbers))
        values = self.read_number(block, position)
        if isinstance(self._target, Standardized):
            mean, deviation = self._target.mean, self._target.deviation
            values = values - (mean[number] if isinstance(mean, tuple) else mean)
            return values / (deviation[number] if isinstance(deviation, tuple) else deviation)
        return values

    @cached_property
    def _classes(self) -> Lookup:
        assert isinstance(self._target, Classes)
        labels = list(map(str, self._target.labels))
        fold_case = not (self._settings.match_case or find_case_clashes(labels))
        return Lookup(labels, fold_case=fold_case, missing={*MISSING, *self._missing}, absent=ABSENT)

    def _read_listed_classes(self, block: Block, position: int) -> tuple[np.ndarray, np.ndarray]:
        """How many of the model's classes each row has, and those classes."""
        cells, codes = factorize(block.columns[position])
        distinct = list(map(self._find_classes, cells))
        known = [distinct[code] for code in codes.tolist()]
        return np.array(list(map(len, known))), np.array([each for row in known for each in row], np.int32)

    def _find_classes(self, cell: Cell) -> list[int]:
        """An empty list gives `ABSENT`, to tell it from no list."""
        assert isinstance(self._target, Classes)
        is_lines, separator = self._table.is_lines, self._settings.label_separator
        labels = spell_cell(cell).split() if is_lines else split_labels(cell, separator)
        found = list(dict.fromkeys(map(self._classes.find, labels)))
        if make_key(cell) in self._missing or (make_key(cell) in MISSING and max(found, default=-1) < 0):
            return []
        known = [UNKNOWN_CLASS if each == UNSEEN else each for each in found if each != ABSENT]
        return known or [ABSENT]


class Unseen:
    """Counts the cells of categories that training did not see, which give the network nothing."""

    def __init__(self, table: Table, fitted: Columns) -> None:
        self._table, self._columns = table, fitted.columns
        self._indices = [at for at, column in enumerate(fitted.columns) if isinstance(column, CategoryColumn)]
        self._counts: Counter[int] = Counter()
        self._first: dict[int, int] = {}
        self._rows = 0

    def add(self, cells: Cells) -> None:
        unseen = cells.values[:, self._indices] == UNSEEN
        for at in np.flatnonzero(unseen.any(axis=0)):
            self._counts[self._indices[at]] += int(unseen[:, at].sum())
            self._first.setdefault(self._indices[at], self._rows + int(unseen[:, at].argmax()))
        self._rows += len(cells)

    def warn(self) -> None:
        for index, count in self._counts.items():
            name = self._columns[index].name
            cell = self._table.quote(self._first[index], self._table.position(name))[1]
            example = repr(cell) if cell else "an empty cell"
            warn(
                f"{self._table.name}, column {name!r}: {count:,} of {self._rows:,} rows "
                f"({count / self._rows:.0%}) have a value not seen in training, such as {example}.",
            )

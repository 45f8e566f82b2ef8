"""A table's cells as numbers: the compact form that is kept on disk, before it is widened to features."""

import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import structs

from ranvier.errors import InputError
from ranvier.fitted import (
    CategoryColumn,
    Classes,
    Column,
    Columns,
    DateColumn,
    Fitted,
    HashedColumn,
    Label,
    NumberColumn,
    Standardized,
    TextColumn,
)
from ranvier.recipe import TableInput
from ranvier.samples import ranges
from ranvier.tables import parsing
from ranvier.tables.parsing import Notation
from ranvier.tables.spellings import NO_CLASS, TOTALS
from ranvier.tables.table import Table, find, literals

_LARGEST = float(np.finfo(np.float32).max)
_MIXER = np.uint64(0x9E3779B97F4A7C15)

log = logging.getLogger("ranvier")


@dataclass(frozen=True, eq=False)
class Cells:
    """`values` is float64 (rows, columns): each fitted column's, then any target and any weight.

    A category's value is its index, and a text's is how many features it has. Those lie one row after another
    in `words`, as int32, under the position of their column. Several classes are kept as a text is.
    """

    values: np.ndarray
    words: dict[int, np.ndarray]

    def __len__(self) -> int:
        return len(self.values)

    @property
    def size(self) -> int:
        return self.values.nbytes + sum(each.nbytes for each in self.words.values())

    def take(self, rows: np.ndarray) -> "Cells":
        words = {}
        for column, features in self.words.items():
            ends = np.cumsum(counts := self.values[:, column].astype(np.int64))
            words[column] = features[ranges((ends - counts)[rows], ends[rows])]
        return Cells(self.values.take(rows, axis=0), words)

    def cut(self, edges: np.ndarray) -> list["Cells"]:
        """Views of the rows before, between and after the edges."""
        words = {
            column: np.split(
                features, np.append(0, np.cumsum(self.values[:, column]))[edges].astype(np.int64)
            )
            for column, features in self.words.items()
        }
        pieces = enumerate(np.split(self.values, edges))
        return [Cells(values, {column: each[at] for column, each in words.items()}) for at, values in pieces]

    @classmethod
    def joined(cls, pieces: Sequence["Cells"]) -> "Cells":
        words = {
            column: np.concatenate([each.words[column] for each in pieces]) for column in pieces[0].words
        }
        return cls(np.concatenate([each.values for each in pieces]), words)


def _quoted(text: str) -> str:
    """As TOML, within single quotes of a shell."""
    return json.dumps(text, ensure_ascii=False).replace("'", "\\u0027")


def role_option(name: str, role: str) -> str:
    if re.fullmatch(r"[\w-]+", name):
        return f"--set input.roles.{name}={role}"
    return f"--set 'input.roles={{{_quoted(name)} = \"{role}\"}}'"


def class_keys(table: Table, settings: TableInput, labels: Sequence[Label]) -> list[str]:
    """What becomes of cells that hold the labels. Python's lower case is not DuckDB's for `İ` and `Σ`."""
    cells = f"(SELECT unnest([{literals(map(str, labels))}]) AS c0, unnest(range({len(labels)})) AS number)"
    return list(table.arrays([parsing.category(0, settings, NO_CLASS)], cells)[0])


def measured(table: Table, relation: str, expressions: dict[int, str], what: str) -> list[np.ndarray]:
    """Numbers or dates by their columns' positions. A cell that is neither that nor missing is refused."""
    rows, *columns = table.arrays(["number", *expressions.values()], relation)
    for position, values in zip(expressions, columns, strict=True):
        if (bad := np.abs(values) > _LARGEST).any():
            place, cell = _cell(table, position, int(rows[bad.argmax()]))
            raise InputError(
                f"{place}: {cell[:60]!r} is not {what}. Correct it, count it as missing with "
                f"--set 'input.missing=[{_quoted(cell[:60].strip())}]', or train with "
                f"{role_option(table.names[position], 'category')}"
            )
    return columns


def numbers_in(notation: Notation, relation: str, positions: Sequence[int]) -> list[np.ndarray]:
    what = f"a finite number{' with a decimal comma' if notation.decimal == ',' else ''}"
    return measured(notation.table, relation, {at: notation.number(at) for at in positions}, what)


def days_in(notation: Notation, relation: str, position: int) -> np.ndarray:
    (days,) = measured(notation.table, relation, {position: notation.days(position)}, "a date like the rest")
    return days


def _cell(table: Table, position: int, row: int) -> tuple[str, str]:
    (cell,) = table.texts(position, range(row, row + 1))
    return f"{table.place(row)}, column {table.names[position]!r}", cell


def refuse_totals(table: Table, known: Collection[str] = ()) -> None:
    """A spreadsheet's last row may sum the others. Its first cell then says so, as no other row's does."""
    words = [word for word in TOTALS if word not in known]
    says_so = f"list_contains([{literals(words)}], lower(trim(c0::VARCHAR)))"
    last = table.rows_in(range(table.rows - 1, table.rows))
    if table.is_lines or not table.fetch(f"FROM {last} WHERE {says_so}"):
        return
    if table.fetch(f"SELECT count(*) FROM cells WHERE {says_so}") == [(1,)]:
        raise InputError(f"{table.place(table.rows - 1)} is a row of totals; delete it")


class Reader:
    """Reads a table as a model's fitted columns say. A missing target is NaN."""

    def __init__(self, table: Table, settings: TableInput, fitted: Fitted, *, labelled: bool) -> None:
        assert isinstance(fitted.inputs, Columns)
        self._table, self._settings, self._target = table, settings, fitted.target
        self._columns = fitted.inputs.columns
        self._positions = [table.position(column.name, ", which the model reads") for column in self._columns]
        self._target_at = table.position(settings.target or "", " to be the target") if labelled else None
        # Data to evaluate on need not have the weights that training had.
        self._weight_at = (
            find(table.names, fitted.inputs.weight) if labelled and fitted.inputs.weight else None
        )
        self.weighted = self._weight_at is not None
        numeric_target = None if isinstance(self._target, Classes) else self._target_at
        others = [at for at in (numeric_target, self._weight_at) if at is not None]
        self._numbers = self._positions_of(NumberColumn) + others
        if labelled and isinstance(self._target, Classes):
            self._classes = ["", *class_keys(table, settings, self._target.labels)]
        if labelled:
            first = self._columns[self._positions.index(0)] if 0 in self._positions else None
            classes = self._classes if self._target_at == 0 and isinstance(self._target, Classes) else ()
            refuse_totals(table, first.values if isinstance(first, CategoryColumn) else classes)
        trained = structs.replace(
            settings,
            decimal=settings.decimal or fitted.inputs.decimal,
            day_first=fitted.inputs.day_first if settings.day_first is None else settings.day_first,
        )
        self._notation = Notation.of(table, trained, self._numbers, self._positions_of(DateColumn))

    def _positions_of(self, kind: type[Column]) -> list[int]:
        return [at for at, column in zip(self._positions, self._columns, strict=True) if type(column) is kind]

    def __iter__(self) -> Iterator[Cells]:
        return map(self._page, self._table.pages())

    def _page(self, page: range) -> Cells:
        relation = self._table.rows_in(page)
        numbers = list(dict.fromkeys(self._numbers))
        found = dict(zip(numbers, numbers_in(self._notation, relation, numbers), strict=True))
        indices, words = {}, {}
        for index, (at, column) in enumerate(zip(self._positions, self._columns, strict=True)):
            if isinstance(column, DateColumn):
                found[at] = days_in(self._notation, relation, at)
            elif isinstance(column, CategoryColumn):
                indices[at] = parsing.index_among(parsing.category(at, self._settings), column.values)
            elif isinstance(column, HashedColumn):
                indices[at] = f"{parsing.hashed(parsing.category(at, self._settings))} % {column.buckets}"
            elif isinstance(column, TextColumn):
                found[at], words[index] = self._text(page, at, column)
        if indices:
            found |= zip(indices, self._table.arrays(list(indices.values()), relation), strict=True)
        for at in self._positions_of(CategoryColumn):
            if not page.start and found[at].max() < 0:  # such as 1 and 0, where training had yes and no
                place, cell = _cell(self._table, at, 0)
                seen = repr(cell[:60]) if cell else "an empty cell"
                log.warning("%s", f"warning: {place}: training saw neither {seen} nor the values below it.")
        columns = [found[at] for at in self._positions]
        if self._target_at is not None and isinstance(self._target, Classes) and self._target.several:
            counts, words[len(columns)] = self._listed_classes(page, self._target_at)
            columns.append(counts)
        elif self._target_at is not None:
            columns.append(self._targets(page, self._target_at, found))
        if self._weight_at is not None:
            self._refuse(
                ~(found[self._weight_at] >= 0), page, self._weight_at, "is not a weight of 0 or more"
            )
            columns.append(found[self._weight_at])
        return Cells(np.stack(columns, axis=1, dtype=np.float64), words)

    def _targets(self, page: range, position: int, found: dict[int, np.ndarray]) -> np.ndarray:
        if isinstance(self._target, Standardized):
            return (found[position] - self._target.mean) / self._target.deviation
        if not self._target:
            return found[position]
        (numbers,) = self._table.arrays([self._class_number(position)], self._table.rows_in(page))
        self._refuse(numbers < 0, page, position, "is none of the classes that the model was trained on")
        return np.where(numbers, numbers - 1, np.nan)

    def _class_number(self, position: int) -> str:
        """From 1. It is 0 for a missing class, and -1 for an unknown one."""
        return parsing.index_among(parsing.category(position, self._settings, NO_CLASS), self._classes)

    def _listed_classes(self, page: range, position: int) -> tuple[np.ndarray, np.ndarray]:
        """How many of the model's classes each row has, and those classes."""
        each_label = parsing.each_label(position, self._table.rows_in(page))
        rows, numbers = self._table.arrays(
            [f"number - {page.start}", self._class_number(position)], each_label
        )
        return np.bincount(rows[numbers > 0], minlength=len(page)), (numbers[numbers > 0] - 1).astype(
            np.int32
        )

    def _refuse(self, bad: np.ndarray, page: range, position: int, cause: str) -> None:
        if bad.any():
            place, cell = _cell(self._table, position, page.start + int(bad.argmax()))
            raise InputError(f"{place}: {cell[:60]!r} {cause}")

    def _text(self, page: range, position: int, column: TextColumn) -> tuple[np.ndarray, np.ndarray]:
        """How many features each row has, and those features."""
        words = parsing.words(position, self._settings)
        each_word = f"(SELECT number, unnest({words}) AS word FROM {self._table.rows_in(page)})"
        rows, hashes = self._table.arrays([f"number - {page.start}", parsing.hashed("word")], each_word)
        runs, features = hashes, np.full((len(hashes), column.ngrams), -1, np.int32)
        for extra in range(min(column.ngrams, len(hashes))):
            if extra:
                runs = runs[:-1] * _MIXER + hashes[extra:]
            within_a_row = rows[: len(runs)] == rows[extra:]
            buckets = ((runs ^ runs >> np.uint64(32)) % np.uint64(column.buckets)).astype(np.int32)
            features[: len(runs), extra] = np.where(within_a_row, buckets, -1)
        return np.bincount(rows, (features >= 0).sum(axis=1), len(page)), features[features >= 0]

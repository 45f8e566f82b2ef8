"""A table's cells, parsed once into a private DuckDB database that spills to disk."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ranvier.errors import InputError
from ranvier.files import FULL_DISK, no_room_for_scratch
from ranvier.recipe.table import suggestion
from ranvier.tables.dialects import folded

MAX_COLUMNS = 10_000
MAX_LINE_BYTES = 2**21
_SAMPLE_ROWS, _SAMPLE_CELLS = 100_000, 10**7
_PAGE_CELLS = 2**21
_MOST_BYTES_IN_MEMORY = 2**25
_NAMES_SHOWN = 30


def literal(text: str) -> str:
    """Text as SQL. Nothing else that a user wrote enters a query: columns are `c0`, `c1` and so on."""
    return "'" + text.replace("'", "''") + "'"


def literals(texts: Iterable[str]) -> str:
    return ", ".join(map(literal, texts))


@dataclass(frozen=True)
class Part:
    """A file or a frame, and the query that gives its columns as `c0`, `c1` and so on."""

    name: str
    format: str
    names: tuple[str, ...]
    query: str
    remark: str = ""  # what was decided in reading it

    def __post_init__(self) -> None:
        if not 0 < len(self.names) <= MAX_COLUMNS:
            raise InputError(
                f"{self.name} has {len(self.names):,} columns, and a table has 1 to {MAX_COLUMNS:,}; "
                "store wider data as an array"
            )
        if len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise InputError(
                f"{self.name} has two columns named {twice!r}; rename one, or if that row is no header, "
                "use --set input.header=false"
            )


def find(names: Sequence[str], name: str) -> int | None:
    if name in names:
        return names.index(name)
    return next((at for at, each in enumerate(names) if folded(each) == folded(name)), None)


@contextmanager
def database(size: int) -> Iterator[Any]:
    """A connection for about `size` bytes of data. It fetches no extension, and leaves no file behind."""
    import duckdb

    with tempfile.TemporaryDirectory(prefix="ranvier-") as folder:
        is_small = size <= _MOST_BYTES_IN_MEMORY
        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "temp_directory": folder,
            "threads": 1 if is_small else 4,
        }
        with duckdb.connect(":memory:" if is_small else Path(folder, "cells"), config=settings) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield connection


class Table:
    """The relation `cells` holds the rows in order, and `sample` up to 100,000 from all over them.

    A column is text unless its file gave it a numeric type.
    """

    def __init__(self, connection: Any, parts: Sequence[Part]) -> None:
        self._connection, self.parts, self.names = connection, parts, parts[0].names
        self.name = parts[0].name + (f" and {len(parts) - 1} more" if len(parts) > 1 else "")
        self.is_lines = parts[0].format == "fasttext"
        # DuckDB fills a block of each column on each thread, and otherwise needs little.
        self.fetch(f"SET memory_limit = '{512 + 4 * len(self.names)}MB'")
        selections = (
            f"SELECT {self._aligned(part)}, {at} AS part FROM ({part.query})" for at, part in enumerate(parts)
        )
        self._fill(f"CREATE TABLE cells AS {' UNION ALL '.join(selections)}")
        self.rows: int = self.fetch("SELECT count(*) FROM cells")[0][0]
        if not self.rows:
            raise InputError(f"{self.name} has no rows of data")
        self.is_text = [kind == "VARCHAR" for _, kind, *_ in self.fetch("DESCRIBE cells")[:-1]]
        one_in = -(-self.rows // min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(self.names)))
        self.is_sampled = one_in > 1
        self.fetch(
            f"CREATE {'TABLE' if self.is_sampled else 'VIEW'} sample AS "
            f"SELECT *, rowid AS number FROM cells WHERE hash(rowid) % {one_in} = 0"
        )

    def _fill(self, query: str) -> None:
        """To read in parallel DuckDB guesses where rows begin, which cells of several lines can defeat."""
        try:
            self.fetch(f"SET VARIABLE in_parallel = true; {query}")
        except InputError:
            self.fetch(f"SET VARIABLE in_parallel = false; {query}")

    def _aligned(self, part: Part) -> str:
        positions = [find(part.names, name) for name in self.names]
        if None in positions:
            absent = self.names[positions.index(None)]
            raise InputError(f"{part.name} has no column {absent!r}, which {self.parts[0].name} has")
        return ", ".join(f"c{position} AS c{at}" for at, position in enumerate(positions))

    def position(self, name: str, purpose: str = "") -> int:
        if (found := find(self.names, name)) is not None:
            return found
        hint = suggestion(name, self.names)
        if not hint.startswith("did"):
            shown = ", ".join(map(repr, self.names[:_NAMES_SHOWN]))
            hint = (
                f"it has {shown}{', …' if len(self.names) > _NAMES_SHOWN else ''}. If that is misread, "
                "use --set with input.separator, input.header or input.skip_rows"
            )
        raise InputError(f"{self.name} has no column {name!r}{purpose}; {hint}")

    def pages(self) -> Iterator[range]:
        step = min(_PAGE_CELLS // len(self.names), 2**16)
        return (range(start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def rows_in(self, page: range) -> str:
        """A relation like `sample`."""
        rows = f"rowid >= {page.start} AND rowid < {page.stop}"
        return f"(SELECT *, rowid AS number FROM cells WHERE {rows})"

    def texts(self, position: int, page: range) -> list[str]:
        """Cells as they were written."""
        return list(self.arrays([f"coalesce(c{position}::VARCHAR, '')"], self.rows_in(page))[0])

    def place(self, row: int) -> str:
        query = f"SELECT part, count(*) FROM cells WHERE rowid <= {row} GROUP BY part ORDER BY part"
        part, number = self.fetch(query)[-1]
        return f"{self.parts[part].name}, data row {number}"

    def fetch(self, query: str) -> list[tuple[Any, ...]]:
        with explaining(self.name):
            return list(self._connection.execute(query).fetchall())

    def arrays(self, expressions: Sequence[str], relation: str) -> list[np.ndarray]:
        """In the order of the relation's `number`. DuckDB may plan `IN` as a join, which keeps no order."""
        selected = ", ".join(f"{expression} AS e{at}" for at, expression in enumerate(expressions))
        with explaining(self.name):
            query = f"SELECT number, {selected} FROM {relation}"
            numbers, *columns = self._connection.execute(query).fetchnumpy().values()
        order = numbers.argsort(kind="stable")  # so that a row's words keep theirs
        return [column[order] for column in columns]


@contextmanager
def explaining(name: str) -> Iterator[None]:
    import duckdb

    try:
        yield
    except duckdb.OutOfMemoryException as error:
        raise MemoryError(f"{name}: {_first_line(error)}") from None
    except duckdb.Error as error:
        if any(os.strerror(code) in str(error) for code in FULL_DISK):
            raise no_room_for_scratch() from None
        raise InputError(_explained(name, error)) from None
    except RuntimeError as error:  # how DuckDB passes on what a signal's handler raised
        raise (error.__cause__ or error) from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _explained(name: str, error: Exception) -> str:
    """DuckDB's advice is about its own options."""
    message = str(error)
    if file := re.search(r"^ *file = (.*)$", message, re.MULTILINE):
        name = file[1] if " and " in name else name
    if line := re.search(r"CSV Error on Line: (\d+)", message):
        name += f", line {line[1]}"
    if re.search(r"^Original Line: [ \t\r\n]+^Expected Number", message, re.MULTILINE):
        return f"{name}: the line holds nothing but spaces; delete it"
    if widths := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
        found = "more" if int(widths[2]) > int(widths[1]) else widths[2]
        return (
            f"{name}: expected {widths[1]} cells but found {found}. Correct the line, or if the table is "
            "misread, use --set with input.separator or input.skip_rows"
        )
    if "Maximum line size" in message:
        return f"{name}: a line has at most {MAX_LINE_BYTES:,} bytes; is a closing quote missing?"
    if "utf-8" in message and "Invalid unicode" in message:
        return f"{name}: this is not UTF-8; save the table as CSV UTF-8"
    if "unterminated quote" in message:
        return f"{name}: a quoted cell does not end at its closing quote; write a quote within a cell twice"
    if "state machine" in message or "state_machine" in message:
        return f"{name} mixes kinds of line ending, or has a stray quote; save it again as CSV"
    return f"{name} cannot be read: {_first_line(error)}"

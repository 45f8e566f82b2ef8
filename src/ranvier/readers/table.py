"""A table that has been read: its names, and its rows in blocks, in memory or in a temporary file."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from ranvier.data.blocks import count_readers, read_ahead
from ranvier.data.permutation import random_bits
from ranvier.data.temporary import TemporaryArray
from ranvier.errors import InputError, warn
from ranvier.readers.columns import Column, concatenate, list_cells, take_rows
from ranvier.readers.spellings import fold_name, spell_cell
from ranvier.recipe.inputs import Role
from ranvier.recipe.section import suggest_word

Result = TypeVar("Result")

MAX_COLUMNS = 25_000
_SAMPLE_ROWS, _SAMPLE_CELLS, _SAMPLE_BYTES = 100_000, 10**7, 2**28
_MOST_BYTES_IN_MEMORY = 2**25
_NAMES_SHOWN = 30


def count_block_rows(width: int) -> int:
    return int(np.clip(2**21 // width, 2**10, 2**15))


@dataclass(frozen=True)
class Part:
    """A file or a frame. Its `blocks` are read once, and each is a list of columns."""

    name: str
    format: str
    names: Sequence[str]
    blocks: Iterable[list[Column]]
    remark: str = ""  # what was decided in reading it
    declared: Mapping[int, Role] = field(default_factory=dict)  # the roles that its columns' types settle
    separator: str | None = None
    has_header: bool = True


@dataclass(frozen=True)
class Block:
    """Some of a table's rows, and their numbers in it."""

    rows: Any  # a range, or for a sample an array
    columns: list[Column]

    def take(self, chosen: np.ndarray) -> "Block":
        rows = self.rows.start + chosen if isinstance(self.rows, range) else self.rows[chosen]
        return Block(rows, [take_rows(column, chosen) for column in self.columns])


class Names:
    """Finds a name as it is written, or else in any letter case if only one fits."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {name: at for at, name in enumerate(names)}

    @cached_property
    def _folded(self) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        for name, at in self._exact.items():
            found[fold_name(name)] = None if fold_name(name) in found else at
        return found

    def find(self, name: str) -> int | None:
        return self._exact[name] if name in self._exact else self._folded.get(fold_name(name))


class Table:
    """The rows of one or more parts, with the columns of the first."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self.parts: list[Part] = []
        self.rows = self._size = 0
        self.part_starts: list[int] = []
        self._starts: list[int] = []
        # Each block's columns, or its schema and where it lies in the temporary file.
        self._blocks: list[list[Column] | tuple[Any, int, int]] = []
        self._scratch: TemporaryArray | None = None
        for part in parts:
            positions = self._add_part(part)
            for columns in part.blocks:
                self._add_block([columns[at] for at in positions])
        self.name = self.parts[0].name + (f" and {len(self.parts) - 1} more" if self.parts[1:] else "")
        self.is_lines = self.parts[0].format == "fasttext"
        if not self.rows:
            raise InputError(f"{self.name} has no rows of data")

    def _add_part(self, part: Part) -> Sequence[int]:
        """Gives the positions of the table's columns in it."""
        if not 0 < len(part.names) <= MAX_COLUMNS:
            raise InputError(
                f"{part.name} has {len(part.names):,} columns, but a table must have 1 to {MAX_COLUMNS:,}; "
                "store wider data as an array"
            )
        if len(set(part.names)) < len(part.names):
            twice = next(name for name in part.names if part.names.count(name) > 1)
            remedy = ", or set input.header to false if that row is not a header" * bool(part.separator)
            raise InputError(f"{part.name} has two columns named {twice!r}; rename one{remedy}")
        self.parts.append(part)
        self.part_starts.append(self.rows)
        find, first = Names(part.names).find, self.parts[0]
        if part is first:
            self.names, self.find, self.declared = tuple(part.names), find, dict(part.declared)
            return range(len(part.names))
        positions: dict[int, None] = {}
        for name in self.names:
            if (at := find(name)) is None or at in positions:
                raise InputError(f"{part.name} has no column {name!r}, which {first.name} has")
            if at in part.declared:
                self.declared.setdefault(len(positions), part.declared[at])
            positions[at] = None
        if extra := [name for at, name in enumerate(part.names) if at not in positions]:
            warn(f"{part.name}: {extra[0]!r} is not read, because {first.name} has no such column.")
        return list(positions)

    def _add_block(self, columns: list[Column]) -> None:
        if not len(columns[0]):
            return
        self._starts.append(self.rows)
        self.rows += len(columns[0])
        if self.parts[-1].format != "frame":  # which is in memory already
            self._size += sum(column.nbytes for column in columns)
        if self._size <= _MOST_BYTES_IN_MEMORY:
            self._blocks.append(columns)
            return
        self._scratch = self._scratch or TemporaryArray(self.parts[0].name, np.uint8)
        batch, start = pa.record_batch(columns, names=[""] * len(columns)), self._scratch.size
        self._scratch.extend(np.frombuffer(batch.serialize(), np.uint8))
        schemas = (
            each[0] for each in self._blocks[-1:] if isinstance(each, tuple) and each[0] == batch.schema
        )
        self._blocks.append((next(schemas, batch.schema), start, self._scratch.size))

    @property
    def spans(self) -> list[range]:
        """The rows of each block."""
        return list(map(range, self._starts, [*self._starts[1:], self.rows]))

    def map_blocks(self, function: Callable[[Block], Result]) -> Iterator[Result]:
        """Apply a function to each block on several threads. The results come in order."""
        if len(self._blocks) == 1:
            return map(function, self)
        return read_ahead(
            lambda index: function(self._read_block(index)), range(len(self._blocks)), count_readers()
        )

    def _read_block(self, index: int) -> Block:
        if isinstance(columns := self._blocks[index], tuple):
            assert self._scratch
            schema, start, stop = columns
            columns = pa.ipc.read_record_batch(
                pa.py_buffer(self._scratch.array()[start:stop]), schema
            ).columns
        return Block(range(self._starts[index], self._starts[index] + len(columns[0])), columns)

    def __iter__(self) -> Iterator[Block]:
        return map(self._read_block, range(len(self._blocks)))

    @cached_property
    def sample(self) -> Block:
        """All rows, or about 100,000 from all over the table."""
        share = min(
            min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(self.names)) / self.rows, _SAMPLE_BYTES / (self._size + 1)
        )
        if share >= 1 and len(self._blocks) == 1:
            return self._read_block(0)

        def draw(block: Block) -> Block:
            lots = random_bits(np.uint64(0), np.arange(block.rows.start, block.rows.stop, dtype=np.uint64))
            return block.take(np.flatnonzero(lots <= share * 2.0**64))

        blocks = list(self.map_blocks(draw))
        pieces = zip(*(block.columns for block in blocks), strict=True)
        return Block(np.concatenate([block.rows for block in blocks]), list(map(concatenate, pieces)))

    def position(self, name: str, purpose: str = "") -> int:
        if (found := self.find(name)) is not None:
            return found
        hint = suggest_word(name, self.names)
        if not hint.startswith("did"):
            hint = f"its columns are {', '.join(map(repr, self.names[:_NAMES_SHOWN]))}"
            hint += ", …" * (len(self.names) > _NAMES_SHOWN)
            if self.parts[0].separator:
                hint += (
                    ". If the table was read wrongly, set input.separator, input.header or input.skip_rows"
                )
        raise InputError(f"{self.name} has no column {name!r}{purpose}; {hint}")

    def read_rows(self, rows: range) -> Iterator[Block]:
        for index in range(
            bisect_right(self._starts, rows.start) - 1, bisect_right(self._starts, rows.stop - 1)
        ):
            block = self._read_block(index)
            wanted = slice(max(rows.start - block.rows.start, 0), rows.stop - block.rows.start)
            yield Block(block.rows[wanted], [column[wanted] for column in block.columns])

    def read_texts(self, position: int, rows: range) -> list[str]:
        """Cells as they were written."""
        columns = (block.columns[position] for block in self.read_rows(rows))
        return [spell_cell(cell) for each in columns for cell in list_cells(each)]

    def place(self, row: int) -> str:
        part = bisect_right(self.part_starts, row) - 1
        return f"{self.parts[part].name}, data row {row - self.part_starts[part] + 1}"

    def quote(self, row: int, position: int) -> tuple[str, str]:
        """The place of a cell and the start of its text, for an error message."""
        (text,) = self.read_texts(position, range(row, row + 1))
        return f"{self.place(row)}, column {self.names[position]!r}", text[:60]

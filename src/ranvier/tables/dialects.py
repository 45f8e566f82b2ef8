"""How a text table is laid out, told from its first lines.

DuckDB can guess this too, but takes every line above a ragged one for a title, and loses those rows silently.
"""

import csv
import gzip
import io
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

from ranvier.data.idx import GZIP_MAGIC
from ranvier.data.stored import DataFile, blaming
from ranvier.errors import InputError
from ranvier.recipe import TableInput
from ranvier.tables.spellings import MISSING, looks_like_a_date, looks_like_a_number

BOM = "\ufeff"
# A tie goes to the earlier one, since a comma may be a decimal mark.
_SEPARATORS = ("\t", ";", "|", ",")
_HEAD_BYTES = 2**20
_HEAD_ROWS = 200
_MOST_TITLE_ROWS = 20
_LEAST_REGULARITY = 0.5


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool
    rows_above_data: int
    title_rows: int
    header: tuple[str, ...] | None
    width: int


@dataclass(frozen=True)
class _Row:
    first_line: int  # from 0
    end_line: int
    cells: list[str]


@dataclass(frozen=True)
class _Head:
    text: str
    separator: str
    quoted: bool
    rows: list[_Row]  # those that are not empty

    @property
    def width(self) -> int:
        """The commonest, counting from the end so that a tie goes against a title."""
        return Counter(len(row.cells) for row in reversed(self.rows)).most_common(1)[0][0]

    @property
    def regularity(self) -> float:
        width = self.width
        return sum(len(row.cells) == width for row in self.rows) / len(self.rows) if width > 1 else 0


def folded(name: str) -> str:
    """Names that differ only in case, in how accents are stored or in outer spaces are one name."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def is_gzipped(file: DataFile) -> bool:
    return file.head(len(GZIP_MAGIC)) == GZIP_MAGIC


def first_bytes(file: DataFile) -> bytes:
    if not is_gzipped(file):
        return file.head(_HEAD_BYTES)
    with blaming(file.name), gzip.open(file.path) as stream:
        return stream.read(_HEAD_BYTES)


def check_packing(file: DataFile) -> None:
    """DuckDB ignores gzip's checksum, and would take damaged cells for data."""
    if is_gzipped(file):
        with blaming(file.name), gzip.open(file.path) as stream:
            while stream.read(_HEAD_BYTES):
                pass


def first_lines(file: DataFile) -> str:
    head = first_bytes(file)
    if len(head) == _HEAD_BYTES:
        head = head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1]
    try:
        return head.decode()
    except UnicodeDecodeError as error:
        line = head.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{file.name}, line {line}: this is not UTF-8; save the table as CSV UTF-8"
        ) from None


def dialect_of(name: str, text: str, settings: TableInput, expected: Collection[str]) -> Dialect:
    """A row with most of the `expected` names is the header, whatever the settings were for another file."""
    with blaming(name):
        heads = [_head(text, each) for each in dict.fromkeys([settings.separator or "\t", *_SEPARATORS])]
    if not all(head.rows for head in heads):
        raise InputError(f"{name} has no rows")
    asked, wanted = heads[0], set(map(folded, expected))
    heads.sort(key=lambda head: -head.regularity)
    for head in heads if wanted else ():
        for position, row in enumerate(head.rows[: _MOST_TITLE_ROWS + 1]):
            if _has_names(row, wanted) and (len(row.cells) > 1 or not heads[0].regularity):
                return _dialect(head, position, has_header=True)
    head = asked if settings.separator else heads[0]
    if head.regularity < _LEAST_REGULARITY and not (wanted or settings.separator or settings.skip_rows):
        raise InputError(
            f"{name} has no rows of equal width. Name the separator with --set input.separator=CHARACTER, "
            "or give plain text --recipe word-vectors"
        )
    titles = _title_rows(name, head, settings.skip_rows)
    if settings.header is None and head.rows[titles].cells == ["0", "1"] and wanted <= {"0", "1"}:
        raise InputError(
            f"{name} begins with 0 and 1, which may be data or the columns' names; "
            "say which with --set input.header=false or --set input.header=true"
        )
    has_header = _begins_with_names(head.rows[titles:]) if settings.header is None else settings.header
    if not has_header and settings.skip_rows is None:  # a padded row is then a sample that lacks its values
        titles = next(at for at, row in enumerate(head.rows) if at == titles or len(row.cells) == head.width)
    return _dialect(head, titles, has_header=has_header)


def _has_names(row: _Row, wanted: set[str]) -> bool:
    """A target may be given by its column's number, which any row of data may hold."""
    if len(wanted) == 1 and not wanted.isdisjoint(map(str, range(len(row.cells) + 1))):
        return False
    return 2 * len(wanted.intersection(map(folded, row.cells))) > len(wanted)


def _rows(text: str, separator: str, quoted: bool, strict: bool = False) -> Iterator[_Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _HEAD_BYTES))
    lines, quote, line = io.StringIO(text, newline=""), '"' if quoted else None, 0
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, strict=strict)
    for cells in reader:
        yield _Row(line, reader.line_num, cells)
        line = reader.line_num


def _head(text: str, separator: str) -> _Head:
    def rows(quoted: bool, strict: bool) -> _Head:
        first = islice(_rows(text.removeprefix(BOM), separator, quoted, strict), _HEAD_ROWS)
        return _Head(text, separator, quoted, [row for row in first if any(map(str.strip, row.cells))])

    try:
        return rows(quoted=True, strict=separator == "\t")
    except csv.Error as error:
        if "end of data" in str(error) and len(text.encode()) > _HEAD_BYTES // 2:
            head = rows(quoted=True, strict=False)
            if any(row.end_line > row.first_line + 1 for row in head.rows[:-1]):
                return head  # it was cut within one of its cells of several lines
        return rows(quoted=False, strict=False)  # in TSV a quote is often just a character


def _title_rows(name: str, head: _Head, skip_rows: int | None) -> int:
    """A title is narrower than the table, or a lone cell that a spreadsheet has padded."""
    if skip_rows is not None:
        if skip_rows > head.rows[-1].first_line:
            raise InputError(f"{name}: input.skip_rows = {skip_rows} leaves none of its first rows")
        return sum(row.first_line < skip_rows for row in head.rows)
    width = head.width
    for position, row in enumerate(head.rows[: _MOST_TITLE_ROWS + 1]):
        is_padded = width > 1 and not any(map(str.strip, row.cells[1:])) and not _is_value(row.cells[0])
        is_narrow = len(row.cells) < width and not all(map(_is_value, row.cells))
        if not (is_padded or is_narrow):
            return position
    return 0


def _is_value(cell: str) -> bool:
    return looks_like_a_number(cell.strip()) or looks_like_a_date(cell.strip())


def _begins_with_names(rows: Sequence[_Row]) -> bool:
    """Names stand out above numbers and dates. Above words, they are what does not come again."""
    first, *others = (row.cells for row in rows)
    if not others:
        return not any(map(_is_value, first))
    if first == ["", "0", "1"]:
        return True
    numbered = first[0 if first[0] else 1 : -1]  # as pandas does, after the empty name of its index
    if len(numbered) > 1 and numbered == list(map(str, range(len(numbered)))):
        return first[-1] == str(len(numbered)) or not _is_value(first[-1])
    above_values, repeats = [], False
    for position, cell in enumerate(first):
        below = [
            row[position] for row in others if position < len(row) and folded(row[position]) not in MISSING
        ]
        if folded(cell) not in MISSING and below:
            repeats |= cell in below
            if 2 * sum(map(_is_value, below)) > len(below):
                above_values.append(cell)
    return not all(map(_is_value, above_values)) if above_values else not repeats


def _dialect(head: _Head, titles: int, *, has_header: bool) -> Dialect:
    row = head.rows[titles]
    header = tuple(cell.strip() for cell in row.cells) if has_header else None
    # DuckDB skips rows, which may span lines. As here, a quote after a byte-order mark then opens no cell.
    line, rows = row.end_line if has_header else row.first_line, _rows(head.text, head.separator, head.quoted)
    above = len(list(takewhile(lambda each: each.first_line < line, rows)))
    return Dialect(head.separator, head.quoted, above, titles, header, len(row.cells))

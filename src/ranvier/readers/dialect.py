"""How a table is laid out, told from its first rows: the separator, the title and the header."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import median_high

from ranvier.data.stored import error_context
from ranvier.errors import InputError, spell_option, spell_setting, warn
from ranvier.readers.spellings import fold_name, is_date, is_missing, is_value
from ranvier.readers.text import HEAD_BYTES
from ranvier.recipe import TableInput

HEAD_ROWS = 200
# A tie goes to the earlier one, since a comma may be a decimal mark.
_SEPARATORS = ("\t", ";", "|", ",")
_MOST_TITLE_ROWS = 20
_ROWS_BELOW_A_HEADER, _MOST_CELLS_BELOW = 50, 50_000
_LEAST_ROWS_TO_COMPARE = 10
_LEAST_REGULARITY = 0.5
_YEARS = range(1800, 2200)


@dataclass(frozen=True)
class Row:
    first_line: int  # from 0
    end_line: int
    cells: list[str]

    @property
    def extent(self) -> int:
        """The row's width, without the empty cells at its end."""
        return next(at for at in range(len(self.cells), -1, -1) if not at or self.cells[at - 1].strip())


@dataclass(frozen=True)
class Head:
    """A table's first rows, without the empty ones."""

    rows: list[Row]
    separator: str = ""

    @property
    def width(self) -> int:
        """The most common row width. In a tie the later rows win, so that a title does not."""
        return Counter(len(row.cells) for row in reversed(self.rows)).most_common(1)[0][0]

    @property
    def regularity(self) -> float:
        width = self.width
        return sum(len(row.cells) == width for row in self.rows) / len(self.rows) if width > 1 else 0


@dataclass(frozen=True)
class Dialect:
    separator: str
    title_rows: int
    header: tuple[str, ...] | None
    width: int
    lines_above_data: int
    letters_above_data: int = 0
    ends_at_cr: bool = True

    @property
    def remarks(self) -> list[str]:
        titles = [f"below {self.title_rows} title row(s)"] * bool(self.title_rows)
        return titles + ["with no header"] * (not self.header)


def split_head(name: str, text: str, settings: TableInput) -> list[Head]:
    """The first rows under each separator that is possible. The likeliest comes first."""
    with error_context(name):
        separators = dict.fromkeys([settings.separator or "\t", *_SEPARATORS])
        heads = [_split(text, separator, settings.quoted) for separator in separators]
    if not all(head.rows for head in heads):
        raise InputError(f"{name} has no rows")
    return sorted(heads, key=lambda head: (head.separator != settings.separator, -head.regularity))


def _split(text: str, separator: str, quoted: bool | None) -> Head:
    csv.field_size_limit(max(csv.field_size_limit(), HEAD_BYTES))
    lines, rows, line = io.StringIO(text, newline=""), [], 0
    quote = None if quoted is False else '"'
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=separator != " ")
    for cells in islice(reader, HEAD_ROWS):
        rows.append(Row(line, reader.line_num, cells))
        line = reader.line_num
    head = Head([row for row in rows if any(map(str.strip, row.cells))], separator)
    if quoted is None and head.rows and head.regularity < 1 and '"' in text:  # a stray quote may hide rows
        bare = _split(text, separator, False)
        return bare if bare.regularity == 1 else head
    return head


def find_named_header(heads: Sequence[Head], expected: Collection[str]) -> tuple[Head, int] | None:
    """The row that has most of the `expected` names."""
    wanted, is_regular = set(map(fold_name, expected)), any(head.regularity for head in heads)
    for head in heads if wanted else ():
        found = []
        for position, row in enumerate(head.rows[: _MOST_TITLE_ROWS + 1]):
            # A target may be given by its column's number, which any row of data may hold.
            if len(wanted) == 1 and not wanted.isdisjoint(map(str, range(len(row.cells) + 1))):
                continue
            has_most = 2 * len(wanted.intersection(map(fold_name, row.cells))) > len(wanted)
            if has_most and (len(row.cells) > 1 or position == 0 == len(wanted) - 1 or not is_regular):
                found.append(position)
        if found:  # a title of one cell may be the target's name too
            return head, next((at for at in found if head.rows[at].extent > 1 or not is_regular), found[0])
    return None


def find_dialect(
    name: str, heads: Sequence[Head], settings: TableInput, expected: Collection[str]
) -> Dialect:
    """A row with most of the `expected` names is the header, whatever the settings were for another file."""
    if named := find_named_header(heads, expected):
        return _describe(name, *named, settings, has_header=True)
    head = heads[0]
    if head.regularity < _LEAST_REGULARITY and not (expected or settings.separator or settings.skip_rows):
        raise InputError(
            f"{name}: no usual separator splits its rows into equal numbers of cells. Set one with "
            f"{spell_setting('input.separator', 'CHARACTER')}, or, for plain text, use "
            f"{spell_option('recipe', 'word-vectors')}"
        )
    titles = _count_titles(name, head, settings.skip_rows)
    has_header = _begins_with_names(name, head.rows[titles:]) if settings.header is None else settings.header
    if not has_header and settings.skip_rows is None:
        # A row of several cells is then a sample that lacks some.
        titles = next(at for at, row in enumerate(head.rows) if at == titles or len(row.cells) > 1)
    if settings.skip_rows and not has_header and _looks_like_data(head.rows[0], head.rows[titles:]):
        warn(
            f"{name}: input.skip_rows leaves out {titles} row(s) that look like data.",
        )
    return _describe(name, head, titles, settings, has_header=has_header)


def _looks_like_data(row: Row, below: Sequence[Row]) -> bool:
    kinds = [list(map(is_value, each.cells)) for each in (row, below[0])]
    return row is not below[0] and row.extent > 1 and kinds[0] == kinds[1]


def _count_titles(name: str, head: Head, skip_rows: int | None) -> int:
    """A title is narrower than the table, or a cell or two that a spreadsheet has padded."""
    if skip_rows is not None:
        if skip_rows > head.rows[-1].first_line:
            raise InputError(
                f"{name}: input.skip_rows = {skip_rows} skips all the rows that are used to detect the "
                "table's layout"
            )
        return sum(row.first_line < skip_rows for row in head.rows)
    width, extent = head.width, median_high(row.extent for row in head.rows)
    for position, row in enumerate(head.rows[: _MOST_TITLE_ROWS + 1]):
        filled = [cell for cell in row.cells if cell.strip()]
        is_padded = (
            not row.cells[-1].strip() and len(filled) <= min(extent // 2, 2) and not is_value(filled[0])
        )
        is_narrow = len(row.cells) < width and not all(map(is_value, filled))
        if not (is_padded or is_narrow):
            return position
    return 0


def _list_columns(rows: Sequence[Row], width: int) -> list[list[str]]:
    """The cells that are not missing, of the first few rows."""
    rows = [
        row
        for row in rows[: min(_ROWS_BELOW_A_HEADER, _MOST_CELLS_BELOW // width + 1)]
        if len(row.cells) == width
    ]
    return [[row.cells[at] for row in rows if not is_missing(row.cells[at])] for at in range(width)]


def _holds_values(cells: Sequence[str]) -> bool:
    return 2 * sum(map(is_value, cells)) > len(cells)


def _begins_with_names(name: str, rows: Sequence[Row]) -> bool:
    """Whether the first row is a header: words above numbers or dates, or words that never occur again."""
    first = [cell.strip() for cell in rows[0].cells]
    if len(rows) == 1:
        return not any(map(is_value, first))
    numbered = first[0 if first[0] else 1 : -1]  # as pandas does, after the empty name of its index
    if first == ["", "0", "1"] or (len(numbered) > 1 and numbered == list(map(str, range(len(numbered))))):
        return first[-1] == str(len(numbered)) or not is_value(first[-1])
    columns = _list_columns(rows[1:], len(first))
    pairs = zip(first, columns, strict=True)
    measured = [(cell, below) for cell, below in pairs if _holds_values(below) and not is_missing(cell)]
    if not measured:
        names = {(at, cell) for at, cell in enumerate(first) if not is_missing(cell)}
        repeats = [len(names.intersection(enumerate(map(str.strip, row.cells)))) for row in rows[1:]]
        # Files that were joined repeat a whole header, but seldom.
        if set(repeats) <= {0, len(names)}:
            return 5 * repeats.count(len(names)) <= len(repeats)
        if any(map(_stands_out, first, columns)):  # while another cell comes again, as in `message,spam`
            raise _ask_for_header(name, first)
        return False
    cells, belows = zip(*measured, strict=True)
    if not all(map(is_value, cells)) or any(
        is_date(cell) and not any(map(is_date, below)) for cell, below in measured
    ):
        return True
    are_years = all(map(_is_year, cells)) and not all(_is_year(cell) for below in belows for cell in below)
    if are_years and len(cells) > 1 and _are_even(cells):
        return True
    # Such as wavelengths, above readings that are not evenly spaced.
    are_steps = len(cells) > 2 and _are_even(cells) and not any(map(_are_even, zip(*belows, strict=False)))
    has_fractions = not all(cell.strip().isdecimal() for below in belows for cell in below)
    if first == ["0", "1"] or are_years or (are_steps and (has_fractions or len(cells) > 4)):
        raise _ask_for_header(name, first)
    return False


def _stands_out(cell: str, below: Sequence[str]) -> bool:
    """Whether it is a new value above a few that repeat, or one word above sentences."""
    values = Counter(map(fold_name, below))
    if len(below) < _LEAST_ROWS_TO_COMPARE or is_missing(cell) or fold_name(cell) in values:
        return False
    are_sentences = sum(" " in each for each in below) > 0.9 * len(below)
    return min(values.values()) > 2 or (are_sentences and " " not in cell)


def _ask_for_header(name: str, first: Sequence[str]) -> InputError:
    return InputError(
        f"{name} begins with {', '.join(first[:4])[:60]}, which may be data or column names; choose with "
        f"{spell_setting('input.header', False)} or {spell_setting('input.header', True)}"
    )


def _is_year(cell: str) -> bool:
    return cell.strip().isdecimal() and len(cell.strip()) == 4 and int(cell) in _YEARS


def _are_even(cells: Sequence[str]) -> bool:
    """Whether they are whole numbers that rise or fall in equal steps."""
    if not all(cell.strip().isdecimal() and len(cell) < 19 for cell in cells):
        return False
    steps = {int(after) - int(before) for before, after in pairwise(cells)}
    return len(steps) == 1 and steps != {0}


def _describe(name: str, head: Head, titles: int, settings: TableInput, *, has_header: bool) -> Dialect:
    row, below = head.rows[titles], head.rows[titles + 1 :]
    if has_header and len(below) > 2 and _holds_units(below[0].cells, below[1:], settings.missing or ()):
        raise InputError(
            f"{name}, line {below[0].first_line + 1} holds units or a dividing line instead of values; "
            "delete it"
        )
    header = tuple(cell.strip() for cell in row.cells) if has_header else None
    return Dialect(
        head.separator, titles, header, len(row.cells), row.end_line if has_header else row.first_line
    )


def _holds_units(cells: Sequence[str], below: Sequence[Row], missing: Sequence[str]) -> bool:
    """Whether a row has words or signs, and never a value, where the rows below have numbers and dates."""
    if len(cells) < 2 or any(map(is_value, cells)):
        return False
    if "-" in "".join(cells) and not any(map(str.isalnum, "".join(cells))):
        return True
    measured = [
        cell
        for cell, column in zip(cells, _list_columns(below, len(cells)), strict=True)
        if _holds_values(column)
    ]
    absent = set(map(fold_name, missing))
    return len(measured) > 1 and not all(is_missing(cell) or fold_name(cell) in absent for cell in measured)

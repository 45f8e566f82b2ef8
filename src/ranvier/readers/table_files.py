"""A reader for each format of table. Each takes a file, the recipe's settings, and any fitted columns."""

import io
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from operator import methodcaller
from typing import Any

import pyarrow as pa

from ranvier.data.preprocessor import Columns
from ranvier.data.stored import DataFile, error_context
from ranvier.errors import InputError, spell_setting
from ranvier.readers.columns import Column, check_dates, from_arrow, from_values, to_cell
from ranvier.readers.delimited import drop_headers, read_delimited
from ranvier.readers.dialect import HEAD_ROWS, Dialect, Head, Row, find_dialect, find_named_header, split_head
from ranvier.readers.spellings import is_number, spell_cell
from ranvier.readers.table import Names, Part, count_block_rows
from ranvier.readers.text import EmptyRows, read_head, read_lines
from ranvier.recipe import TableInput
from ranvier.recipe.inputs import Role
from ranvier.recipe.section import suggest_word

LABEL = re.compile(r"__label__(\S+)")
# Not a cell of a CSV that holds such a label.
_LABELLED_LINE = re.compile(r"(^|\s)__label__[^\s,;]+(?![,;]\S)(\s|[,;]|$)")
JSON_LINE = re.compile(r'\s*\{\s*"[^"]*"\s*:')
_SEPARATOR_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs"}


def read_text_file(file: DataFile, settings: TableInput, fitted: Columns | None) -> Part:
    text = read_head(file, settings.encoding)
    first_line = re.split(r"[\r\n]", text.lstrip(), maxsplit=1)[0]
    line_end = "\n" if "\n" in text or "\r" not in text else "\r"
    if JSON_LINE.match(first_line):
        return _read_json_lines(file, settings.encoding, line_end)
    if _LABELLED_LINE.search(first_line) and (fitted.lines if fitted else not settings.separator):
        return _read_labelled_lines(file, settings.encoding, line_end)
    heads = split_head(file.name, text, settings)
    if fitted and fitted.lines and not _has_text_column(file.name, text, heads, settings.header):
        return _read_labelled_lines(file, settings.encoding, line_end)
    dialect = find_dialect(file.name, heads, settings, _list_expected(settings, fitted))
    above = "".join(islice(io.StringIO(text, newline=""), dialect.lines_above_data))
    # In a lone column nothing would show that a stray carriage return had made two rows of one.
    dialect = replace(
        dialect, letters_above_data=len(above), ends_at_cr=dialect.width > 1 or line_end == "\r"
    )
    separator = dialect.separator
    return Part(
        file.name,
        "tsv" if separator == "\t" else "csv",
        _name_columns(dialect, settings, fitted),
        drop_headers(file.name, dialect.header, read_delimited(file, dialect, settings)),
        ", ".join([f"separated by {_SEPARATOR_NAMES.get(separator, repr(separator))}", *dialect.remarks]),
        separator=separator,
        has_header=bool(dialect.header),
    )


def _list_expected(settings: TableInput, fitted: Columns | None) -> list[str]:
    if fitted:
        return [column.name for column in fitted.columns]
    is_told = settings.header is not None or settings.skip_rows is not None or settings.separator
    return list(settings.targets) if settings.target and not is_told else []


def _name_columns(dialect: Dialect, settings: TableInput, fitted: Columns | None) -> list[str]:
    """Without a header, columns lie as they did in training, with or without the target."""
    trained = fitted.names if fitted else ()
    targets = set(map(Names(trained).find, settings.targets))
    inputs = [name for at, name in enumerate(trained) if at not in targets]
    stand_ins = next((each for each in (trained, inputs) if len(each) == dialect.width), [""] * dialect.width)
    return _number_unnamed(dialect.header or stand_ins)


def _number_unnamed(names: Iterable[str]) -> list[str]:
    return [name.strip() or f"column{number}" for number, name in enumerate(names, 1)]


def _has_text_column(name: str, text: str, heads: Sequence[Head], is_told: bool | None) -> bool:
    """A model of labelled lines is given more lines, or a table with its column `text`."""
    if is_told is not None:
        return is_told
    if named := find_named_header(heads, ["text"]):
        head, position = named
        header = head.rows[position]
        if position == 0 and header.extent == 1:
            return True
        if head.regularity > 0.5:
            line = next(islice(io.StringIO(text, newline=""), header.first_line, None))
            if f"{head.separator} " not in line:
                return True
            raise InputError(
                f"{name}, line {header.first_line + 1} may be a text or the header of a table; choose with "
                f"{spell_setting('input.header', False)} or {spell_setting('input.header', True)}"
            )
    first, *others = (row.cells for row in heads[0].rows)
    if heads[0].regularity == 1 and others:
        columns = zip(first, *others, strict=True)
        names_numbers = any(all(map(is_number, below)) and not is_number(cell) for cell, *below in columns)
        if names_numbers or all(map(str.isidentifier, first)):
            raise InputError(
                f"{name} is a table; give the name `text` to the column that the model should read"
            )
    return False


def _read_labelled_lines(file: DataFile, encoding: str, line_end: str) -> Part:
    """fastText's lines. Several labels share a cell."""

    def read_blocks() -> Iterator[list[Column]]:
        empty_rows = EmptyRows(file.name)
        for first, lines in read_lines(file, encoding, line_end):
            rows = [
                row for line in empty_rows.drop(lines, first, str.strip) for row in _split_at_returns(line)
            ]
            labels = [" ".join(LABEL.findall(row)) for row in rows]
            texts = [LABEL.sub("", row) for row in rows]
            yield [pa.array(labels, pa.string()), pa.array(texts, pa.string())]
        empty_rows.warn()

    return Part(file.name, "fasttext", ("label", "text"), read_blocks(), "as fastText lines")


def _split_at_returns(line: str) -> list[str]:
    """A lone carriage return ends a line where the labels show it. Elsewhere it is part of the text."""
    if "\r" not in (line := line.rstrip("\r")):
        return [line]
    end = r"()\r+(?= *__label__)" if LABEL.match(line.lstrip()) else r"(__label__\S+ *)\r+"
    return [row for row in re.sub(end, "\\1\n", line).split("\n") if row.strip()]


def _read_json_lines(file: DataFile, encoding: str, line_end: str) -> Part:
    def parse(number: int, line: str) -> dict[str, Any]:
        try:
            row = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{file.name}, line {number} is not one JSON object: {getattr(error, 'msg', error)}"
            ) from None
        if not isinstance(row, dict):
            raise InputError(f"{file.name}, line {number} is not a JSON object")
        return row

    def read_rows() -> Iterator[list[dict[str, Any]]]:
        for first, lines in read_lines(file, encoding, line_end):
            yield [parse(number, line) for number, line in enumerate(lines, first) if line.strip()]

    def read_blocks() -> Iterator[list[Column]]:
        with error_context(file.name):
            for rows in read_rows():
                yield [from_values(row.get(name) for row in rows) for name in names]

    # Any line may bring a new key.
    names = list(dict.fromkeys(name for rows in read_rows() for row in rows for name in row))
    return Part(file.name, "jsonl", _number_unnamed(names), read_blocks())


def read_workbook(file: DataFile, settings: TableInput, fitted: Columns | None) -> Part:
    rows = _read_sheet(file, settings.sheet)
    first_rows = list(islice(rows, HEAD_ROWS))
    texts = [[spell_cell(cell) for cell in row] for row in first_rows]
    width = max(map(len, texts), default=0)
    filled = [Row(at, at + 1, row + [""] * (width - len(row))) for at, row in enumerate(texts) if row]
    if not filled:
        raise InputError(
            f"{file.name}: the sheet is empty; name another with {spell_setting('input.sheet', 'NAME')}"
        )
    dialect = find_dialect(file.name, [Head(filled)], settings, _list_expected(settings, fitted))

    def read_blocks() -> Iterator[list[Column]]:
        first, empty_rows = dialect.lines_above_data + 1, EmptyRows(file.name, dialect.lines_above_data)
        data = islice(chain(first_rows, rows), dialect.lines_above_data, None)
        while block := list(islice(data, count_block_rows(width))):
            if wide := next((at for at, row in enumerate(block, first) if len(row) > width), 0):
                raise InputError(f"{file.name}, row {wide} has a cell to the right of the table; delete it")
            padded = [row + [None] * (width - len(row)) for row in empty_rows.drop(block, first, bool)]
            yield [from_values(row[at] for row in padded) for at in range(width)]
            first += len(block)
        empty_rows.warn()

    blocks = drop_headers(file.name, dialect.header, read_blocks())
    names = _name_columns(dialect, settings, fitted)
    return Part(file.name, "xlsx", names, blocks, ", ".join(dialect.remarks), has_header=bool(dialect.header))


def _read_sheet(file: DataFile, name: str | int | None) -> Iterator[list[Any]]:
    """Each row, without the empty cells at its end."""
    from openpyxl.cell.read_only import ReadOnlyCell

    blanks = set[tuple[int, int]]()  # a cell that is stored with no value has just a style, or else a formula
    for cells in _read_cells(file, name, data_only=True):
        row = [to_cell(cell.value) for cell in cells]
        stored = (cell for cell in cells if cell.value is None and isinstance(cell, ReadOnlyCell))
        blanks.update((cell.row, cell.column) for cell in stored if cell.data_type == "n")
        while row and not spell_cell(row[-1]).strip():
            row.pop()
        yield row
    for cell in chain.from_iterable(_read_cells(file, name, data_only=False) if blanks else ()):
        if cell.data_type == "f" and (cell.row, cell.column) in blanks:
            raise InputError(
                f"{file.name}, cell {cell.coordinate} has a formula with no saved value; open the workbook "
                "in a spreadsheet program, and save it again"
            )


def _read_cells(file: DataFile, name: str | int | None, *, data_only: bool) -> Iterator[Sequence[Any]]:
    import openpyxl

    with error_context(file.name), file.opened() as stream:
        with warnings.catch_warnings(action="ignore"):  # of styles and other things that are not read
            sheets = openpyxl.load_workbook(stream, read_only=True, data_only=data_only).worksheets
        titles = [sheet.title for sheet in sheets]
        if (at := 0 if name is None else Names(titles).find(str(name))) is None:
            raise InputError(f"{file.name} has no sheet '{name}'; {suggest_word(str(name), titles)}")
        sheets[at].reset_dimensions()  # some programs state too few rows
        yield from sheets[at].iter_rows()


def read_parquet(file: DataFile, settings: TableInput, fitted: Columns | None) -> Part:
    from pyarrow import parquet

    with error_context(file.name):
        opened = parquet.ParquetFile(file.path, page_checksum_verification=True)
        batches = opened.iter_batches(count_block_rows(len(opened.schema_arrow) or 1))
        if fitted and not fitted.durations_in_seconds:
            fields = (
                each.with_type(pa.int64()) if pa.types.is_duration(each.type) else each
                for each in opened.schema_arrow
            )
            batches = map(methodcaller("cast", pa.schema(fields)), batches)
        return _describe_batches(file, "parquet", opened.schema_arrow, batches)


def read_feather(file: DataFile, settings: TableInput, fitted: Columns | None) -> Part:
    with error_context(file.name):
        if file.head(6) != b"ARROW1":
            stream = pa.ipc.open_stream(pa.OSFile(str(file.path)))
            return _describe_batches(file, "feather", stream.schema, stream)
        opened = pa.ipc.open_file(pa.OSFile(str(file.path)))
        batches = map(opened.get_batch, range(opened.num_record_batches))
        return _describe_batches(file, "feather", opened.schema, batches)


def _describe_batches(file: DataFile, format: str, schema: Any, batches: Iterable[Any]) -> Part:
    def read_blocks() -> Iterator[list[Column]]:
        with error_context(file.name):
            rows = 0
            for batch in batches:
                batch.validate(full=True)
                for name, array in zip(schema.names, batch.columns, strict=True):
                    check_dates(file.name, name, array, rows)
                rows += len(batch)
                for start in range(0, len(batch), step := count_block_rows(len(schema))):
                    yield list(map(from_arrow, batch[start : start + step].columns))

    # pandas stores a frame's index as columns, and says in its notes what Parquet's types cannot.
    notes = schema.pandas_metadata or {}
    categorical = {
        each.get("field_name")
        for each in notes.get("columns", ())
        if each.get("pandas_type") == "categorical"
    }
    declared: dict[int, Role] = {}
    for at, field in enumerate(schema):
        if field.name in notes.get("index_columns", ()):
            declared[at] = "id"
        elif pa.types.is_dictionary(field.type) or field.name in categorical:
            declared[at] = "category"
    return Part(file.name, format, _number_unnamed(schema.names), read_blocks(), declared=declared)

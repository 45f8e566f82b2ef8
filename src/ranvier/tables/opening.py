"""From files or a frame to a `Table`. Files are told apart by their contents."""

import codecs
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from msgspec import structs

from ranvier.data import Data, Format, format_name, paths_in
from ranvier.data.stored import DataFile
from ranvier.errors import InputError
from ranvier.fitted import Columns
from ranvier.recipe import TableInput
from ranvier.tables import frames
from ranvier.tables.dialects import BOM, check_packing, dialect_of, first_bytes, first_lines, is_gzipped
from ranvier.tables.table import MAX_LINE_BYTES, Part, Table, database, explaining, find, literal

_PARQUET_MAGIC = b"PAR1"
_JSON = re.compile(r'[\s\[]*\{\s*"[^"]*"\s*:')
_LABEL = "__label__"
_LABELLED_LINES = ("label", "text")
_NUMERIC_TYPES = ("INT", "FLOAT", "DOUBLE", "DECIMAL")
_PACKING = 8  # about how much smaller a compressed file is
_SEPARATOR_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs"}


def with_labels(
    settings: TableInput, target: Data | None, weight: Data | None
) -> tuple[TableInput, dict[str, Data]]:
    """Each is the name of a column or, beside a frame, its values. Also gives the columns to add."""
    beside = {}

    def column(given: Data, default: str) -> str:
        names = given if isinstance(given, list | tuple) else [given]
        if len(names) == 1 and isinstance(names[0], str | os.PathLike | Integral):
            return str(names[0])
        beside[default] = given
        return default

    if target is not None:
        name = column(target, settings.target or str(getattr(target, "name", None) or "target"))
        if find([settings.target or ""], name) is None:
            settings = structs.replace(settings, target=name)
    if weight is not None:
        others = {name: role for name, role in settings.roles.items() if role != "weight"}
        settings = structs.replace(settings, roles=others | {column(weight, "sample_weight"): "weight"})
    return settings, beside


def holds_a_table(data: Data, other_formats: Sequence[Format]) -> bool:
    """A frame, Parquet, or separated text that no other format claims."""
    if not (paths := paths_in(data)):
        return frames.is_frame(data)
    file = DataFile(paths[0])
    if file.head(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC:
        return True
    try:
        if not is_gzipped(file) and format_name(file.path, other_formats):
            return False
    except InputError:
        pass
    head = first_bytes(file)
    is_text = b"\0" not in head or head.startswith(codecs.BOM_UTF16)  # which is refused by name
    return is_text and any(mark in head for mark in (b",", b";", b"\t", b"|", _LABEL.encode()))


@contextmanager
def opened(
    data: Data, settings: TableInput, fitted: Columns | None = None, beside: Mapping[str, Data] | None = None
) -> Iterator[Table]:
    """A model's `fitted` columns help to find a header, or stand in for one. A frame gains those `beside`."""
    if paths := paths_in(data):
        if beside:
            raise InputError(
                f"{paths[0]} is a table, so its target and its weight are each one column's name"
            )
        files = list(map(DataFile, paths))
        with database(_PACKING * sum(file.size for file in files)) as connection:
            yield Table(connection, [_file(connection, file, settings, fitted) for file in files])
        return
    if getattr(data, "ndim", 0) == 1 and hasattr(data, "to_dict"):
        is_column = fitted and len(fitted.columns) == 1 and data.name == fitted.columns[0].name
        data = {data.name: data} if is_column else data.to_dict()  # a Series, as `frame.iloc[row]` gives
    if not frames.is_frame(data):
        raise InputError(
            "the model reads named columns; give a table's file, a data frame or a dict, "
            f"not {type(data).__name__}"
        )
    columns = frames.columns_of(data)
    for name, values in (beside or {}).items():
        columns = frames.columns_of(dict(columns) | {name: values})
    with database(sum(cells.nbytes for _, cells in columns)) as connection:
        part = Part("the data frame", "frame", tuple(name for name, _ in columns), "FROM frame")
        if not len(columns[0][1]):
            raise InputError(f"{part.name} has no rows of data")
        connection.register("frame", {f"c{at}": cells for at, (_, cells) in enumerate(columns)})
        yield Table(connection, [part])


def _file(connection: Any, file: DataFile, settings: TableInput, fitted: Columns | None) -> Part:
    path = literal(glob.escape(str(file.path)))
    if file.head(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC:
        return _parquet(connection, file, f"read_parquet({path}, hive_partitioning = false)")
    options = (
        f"{path}, auto_detect = false, header = false, hive_partitioning = false, "
        f"max_line_size = {MAX_LINE_BYTES}, compression = '{'gzip' if is_gzipped(file) else 'none'}', "
        "parallel = getvariable('in_parallel')"
    )
    check_packing(file)
    text = first_lines(file)
    if text.removeprefix(BOM).lstrip().startswith(_LABEL) or (fitted and fitted.lines):
        return _lines(file, options)
    if _JSON.match(text.removeprefix(BOM)):
        raise InputError(f"{file.name} is JSON; save the table as CSV or Parquet")
    needed = [column.name for column in fitted.columns] if fitted else []
    told = settings.header is not None or settings.skip_rows is not None or settings.separator
    if not (needed or told) and settings.target:
        needed = [settings.target]
    dialect = dialect_of(file.name, text, settings, needed)
    names = _numbered(dialect.header or _stand_ins(dialect.width, settings, fitted))
    columns = [f"c{at}" for at in range(dialect.width)]
    quote = literal('"' if dialect.quoted else "")
    types = ", ".join(f"{column}: 'VARCHAR'" for column in columns)
    query = (
        f"FROM read_csv({options}, delim = {literal(dialect.separator)}, quote = {quote}, escape = {quote}, "
        f"skip = {dialect.rows_above_data}, columns = {{{types}}}) "
        f"WHERE coalesce({', '.join(columns)}) IS NOT NULL"
    )
    remarks = [f"separated by {_SEPARATOR_NAMES.get(dialect.separator, repr(dialect.separator))}"]
    remarks += [f"below {dialect.title_rows} row(s) of title"] * bool(dialect.title_rows)
    remarks += ["with no header"] * (not dialect.header)
    return Part(file.name, "tsv" if dialect.separator == "\t" else "csv", names, query, ", ".join(remarks))


def _stand_ins(width: int, settings: TableInput, fitted: Columns | None) -> Sequence[str]:
    """Without a header, columns lie as they did in training, with or without the target."""
    names = fitted.names if fitted else ()
    inputs = [name for at, name in enumerate(names) if at != find(names, settings.target or "")]
    return names if width == len(names) else inputs if width == len(inputs) else [""] * width


def _numbered(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name or f"column{number}" for number, name in enumerate(names, 1))


def _lines(file: DataFile, options: str) -> Part:
    """fastText's lines. Several labels share a cell. Strictness would refuse mixed line endings."""
    label = literal(rf"{_LABEL}([^\s\pZ]+)")
    query = (
        f"SELECT array_to_string(regexp_extract_all(line, {label}, 1), ' ') AS c0, "
        f"regexp_replace(line, {label}, '', 'g') AS c1 "
        f"FROM read_csv({options}, delim = '\x1f', quote = '', escape = '', strict_mode = false, "
        "columns = {line: 'VARCHAR'}) WHERE trim(line) != ''"
    )
    return Part(file.name, "fasttext", _LABELLED_LINES, query, "as fastText's lines")


def _parquet(connection: Any, file: DataFile, relation: str) -> Part:
    with explaining(file.name):
        described = connection.execute(f"DESCRIBE FROM {relation}").fetchall()
    selected = []
    for at, (_, kind, *_) in enumerate(described):
        cell = f"#{at + 1}"
        if kind == "TIMESTAMP WITH TIME ZONE":
            cell = f"make_timestamp(epoch_us({cell}))"  # in UTC, wherever it is read
        is_number = kind != "INTERVAL" and kind.partition("(")[0].removesuffix("EGER").endswith(
            _NUMERIC_TYPES
        )
        selected.append(f"{cell}{'' if is_number and not kind.endswith(']') else '::VARCHAR'} AS c{at}")
    names = _numbered([name.strip() for name, *_ in described])
    return Part(file.name, "parquet", names, f"SELECT {', '.join(selected)} FROM {relation}")

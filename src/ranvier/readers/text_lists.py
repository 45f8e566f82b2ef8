"""Lists of strings, which may be texts or the paths of files."""

import os
import re
from numbers import Real
from typing import Any

from ranvier.data.preprocessor import Columns, TermsColumn, TextColumn
from ranvier.errors import InputError

_FILE_NAME = re.compile(
    r"[^\n]*\.(csv|tsv|tab|txt|jsonl?|ndjson|xlsx|parquet|feather|arrow|np[yz]|h5|hdf5|gz|zst|bz2|xz|zip)",
    re.IGNORECASE,
)
_STRINGS_TESTED = 20


class Texts(dict[str, Any]):
    """A table whose one column is known to be text."""


def name_text_column(fitted: object) -> str | None:
    """The name of the model's text column, if that is its only input."""
    columns = fitted.columns if isinstance(fitted, Columns) else ()
    return columns[0].name if len(columns) == 1 and isinstance(columns[0], TermsColumn | TextColumn) else None


def holds_strings(data: Any, *, expected: bool = False) -> bool:
    """Whether it is a list, an array or a Series of strings, of which some may be missing.

    Where texts are `expected`, all of them may be missing, and numbers count as their digits.
    """
    is_arrow = hasattr(data, "to_pylist") and not hasattr(data, "columns")
    if not (isinstance(data, list | tuple) or is_arrow or len(getattr(data, "shape", ())) == 1):
        return False
    cells = (each.as_py() for each in data) if is_arrow else data
    present = (
        each for each in cells if not (isinstance(each, Real | None) or type(each).__name__ == "NAType")
    )
    return isinstance(next(present, "" if expected else None), str)


def wrap_texts(data: Any, name: str, *, to_train: bool) -> Any:
    """Wrap a list of strings as a table of texts, unless the strings are paths.

    They are paths if most look like names of data files or, with `to_train`, if most are existing files. A
    text that happens to name a file must not be read as one, and a path must not be used as a text.
    """
    if isinstance(data, str) and not (to_train or _FILE_NAME.fullmatch(data) or os.path.lexists(data)):
        raise InputError(f"there is no file {data[:60]!r}; if that is a text, give it in a list")
    if not holds_strings(data, expected=not to_train):
        return data
    if isinstance(data, list | tuple):
        first = [str(each) for each in data[:_STRINGS_TESTED]]
        if 2 * sum(bool(_FILE_NAME.fullmatch(each)) for each in first) > len(first):
            return data
        if 2 * sum(map(os.path.isfile, first)) > len(first):
            if to_train:
                return data
            raise InputError(
                "these strings may be texts or the paths of files; give the files as pathlib.Path objects, "
                f"or the texts as {{{name!r}: texts}}"
            )
    elif hasattr(data, "iloc") and data.index.dtype.kind == "O" and name in data.index:
        return data  # a row of a frame
    return Texts({name: data})

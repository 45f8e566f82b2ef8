"""What a command's paths stand for: models, files of data, or standard input."""

import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedReader
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, cast

from ranvier.errors import InputError
from ranvier.system.files import writing_scratch
from ranvier.system.launcher import launch

_STANDARD_INPUT = (Path("-"), Path("/dev/stdin"))
_PIECE_BYTES = 2**20


def is_model_file(path: Path) -> bool:
    """A safetensors file begins with the length of its index, which is JSON."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(24)[8:] == b'{"__metadata__":'


def split_off_models(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """The models at the front of a list, and the data after them."""
    from ranvier.models.run_folder import MODEL_FILE

    models = list(takewhile(lambda path: is_model_file(path) or is_model_file(path / MODEL_FILE), paths))
    if len(models) == len(paths):
        raise InputError(f"{paths[-1]} is a model; name the data after the models")
    return models, paths[len(models) :]


@contextmanager
def reading_standard_input(paths: list[Path], fitted: object, settings: Any) -> Iterator[Iterable[Any]]:
    """Yields the data in pieces. `-`, or no path at all, stands for standard input.

    Lines for a model of text are passed on as they come. Other data is copied, since it is read out of order.
    """
    if paths and not any(path in _STANDARD_INPUT for path in paths):
        yield [paths]
        return
    from ranvier.readers.text_lists import name_text_column

    column = name_text_column(fitted) if len(paths) < 2 else None
    if sys.stdin is None or (not paths and not column and sys.stdin.isatty()) or launch().tasks > 1:
        raise InputError(
            "give a DATA file, or pipe the data to standard input (which works only with one process)"
        )
    pieces = iter(partial(cast(BufferedReader, sys.stdin.buffer).read1, _PIECE_BYTES), b"")
    if column:
        from ranvier.readers.line_stream import begins_a_table, read_first_line, stream_lines

        pieces = chain([head := read_first_line(pieces)], pieces)
        if not begins_a_table(head, column, settings):
            yield ({column: lines} for lines in stream_lines(pieces, settings.encoding))
            return
    with tempfile.TemporaryDirectory(prefix="ranvier-") as folder:
        copy = Path(folder, "input")
        with writing_scratch(), copy.open("wb") as file:
            file.writelines(pieces)
        try:
            yield [[copy if path in _STANDARD_INPUT else path for path in paths] or [copy]]
        except InputError as error:
            raise InputError(str(error).replace(str(copy), "standard input")) from None

"""An export or a saved model replaces an earlier one, but never a user's data."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ranvier.chess.formats import FORMATS
from ranvier.data import Data, format_name, paths_in
from ranvier.data.stored import DataFile
from ranvier.errors import InputError
from ranvier.files import writable
from ranvier.storage import tensor_file

# Parquet, or text that does not begin as word2vec's files do. Every other export has control bytes.
_TABLE_OR_TEXT = re.compile(rb"PAR1|(?!\d+ \d+\n)[^\x00-\x08\x0e-\x1f]+\Z")


def place_for_export(path: str | os.PathLike[str], data: Data | None) -> Path:
    """`export MODEL DATA` is an easy slip, since `predict` and `evaluate` read so."""
    if not (file := writable(path)).exists():
        return file
    if _holds_a_model(file):
        raise InputError(f"{file} holds a model, which the export would replace; name another file to write")
    if _holds_data(file) or file.resolve() in map(Path.resolve, paths_in(data)):
        raise InputError(f"{file} holds data, which the export would replace; name another file to write")
    return file


def place_for_model(path: str | os.PathLike[str]) -> Path:
    if (file := writable(path)).exists() and file.stat().st_size and not _holds_a_model(file):
        raise InputError(f"{file} exists and is not a model; name another file to write")
    return file


def _holds_a_model(path: Path) -> bool:
    with suppress(InputError):
        return bool(tensor_file.read(path, lazily=True))
    return False


def _holds_data(path: Path) -> bool:
    with suppress(InputError):
        return bool(_TABLE_OR_TEXT.match(DataFile(path).head(2**16)) or format_name(path, FORMATS))
    return False

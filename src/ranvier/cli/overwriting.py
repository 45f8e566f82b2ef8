"""`export` and `import` replace what they wrote before, but never a user's data or the model itself."""

import re
from contextlib import suppress
from pathlib import Path

from ranvier.chess.formats import FORMATS
from ranvier.data import format_name
from ranvier.data.stored import DataFile
from ranvier.errors import InputError
from ranvier.training import tensor_file

# Parquet, or text that does not begin as word2vec's files do. Every other export has control bytes.
_TABLE_OR_TEXT = re.compile(rb"PAR1|(?!\d+ \d+\n)[^\x00-\x08\x0e-\x1f]+\Z")


def check_export(file: Path, data: Path | None) -> None:
    """`export MODEL DATA` is an easy slip, since `predict` and `evaluate` read so."""
    if not file.is_file():
        return
    if _holds_a_model(file):
        raise InputError(f"{file} holds a model, which the export would replace; name another file to write")
    if _holds_data(file) or (data and data.resolve() == file.resolve()):
        raise InputError(f"{file} holds data, which the export would replace; name another file to write")


def check_import(model: Path) -> None:
    if model.is_file() and model.stat().st_size and not _holds_a_model(model):
        raise InputError(f"{model} exists and is not a model; name another file to write")


def _holds_a_model(path: Path) -> bool:
    with suppress(InputError):
        return bool(tensor_file.read(path, lazily=True))
    return False


def _holds_data(path: Path) -> bool:
    with suppress(InputError):
        return bool(_TABLE_OR_TEXT.match(DataFile(path).head(2**16)) or format_name(path, FORMATS))
    return False

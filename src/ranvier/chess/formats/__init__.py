"""The file formats for chess positions. Each format's module is imported when it is first needed."""

from importlib import import_module
from typing import TYPE_CHECKING

from ranvier.data import Dataset
from ranvier.data.stored import Bytes

if TYPE_CHECKING:
    from ranvier.chess.formats.reader import Reader


def find_reader(format: str) -> type["Reader"]:
    reader: type[Reader] = import_module(f"{__name__}.{format}").READER
    return reader


def open_positions(format: str, file: Bytes) -> Dataset:
    from ranvier.chess.formats.position_file import PositionFile

    return PositionFile(find_reader(format)(file))

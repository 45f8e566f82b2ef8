"""The files that chess positions come in. A format's module is imported when a file of it is met."""

from importlib import import_module

from ranvier.chess.formats.identifying import READERS, identified
from ranvier.data import Format, Source
from ranvier.data.stored import DataFile


def _format(name: str) -> Format:
    def open_file(file: DataFile) -> Source:
        from ranvier.chess.formats.source import PositionFile

        return PositionFile(import_module(f"{__name__}.{name}").READER(file))

    return Format(name, lambda head: identified(head) == name, open_file)


FORMATS = tuple(map(_format, READERS))

"""The text in a file, which may be compressed."""

import codecs
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from ranvier.data.stored import DataFile, error_context
from ranvier.errors import InputError, spell_setting, warn
from ranvier.readers.signatures import name_compression

Line = TypeVar("Line")

MAX_LINE_BYTES = 2**21
HEAD_BYTES = 2**20


@contextmanager
def open_bytes(file: DataFile) -> Iterator[Any]:
    """Each library checks what it unpacks, and raises if the file is damaged or cut short."""
    with error_context(file.name), file.opened() as packed, _unpack(file, packed) as stream:
        yield stream


def _unpack(file: DataFile, stream: Any) -> Any:
    if (compression := name_compression(file.head(16))) != "zip":
        return decompress(stream, compression)
    if len(members := list_members(file)) != 1:
        raise InputError(f"{file.name} holds {len(members)} files; unpack it, and name the ones to read")
    return zipfile.ZipFile(stream).open(members[0])


def decompress(stream: Any, compression: str | None) -> Any:
    match compression:
        case "gzip":
            return gzip.GzipFile(fileobj=stream)
        case "xz":
            return io.BufferedReader(_XzStreams(stream))
        case "zstd" | "bz2":  # Python's own bz2 takes a damaged later stream for the file's end
            import pyarrow as pa

            return pa.CompressedInputStream(stream, compression)
    return stream


class _XzStreams(io.RawIOBase):
    """`lzma.LZMAFile` takes a damaged later stream, or the padding before one, for the file's end."""

    def __init__(self, packed: Any) -> None:
        self._packed, self._stream = packed, lzma.LZMADecompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data.lstrip(b"\0")
                while not data:
                    if not (data := self._packed.read(HEAD_BYTES)):
                        return 0
                    data = data.lstrip(b"\0")
                self._stream = lzma.LZMADecompressor()
            elif self._stream.needs_input and not (data := self._packed.read(HEAD_BYTES)):
                raise EOFError("the compressed data ends too soon")
            if unpacked := self._stream.decompress(data, len(buffer)):
                buffer[: len(unpacked)] = unpacked
                return len(unpacked)


def list_members(file: DataFile) -> list[str]:
    """The files in a zip archive, without those that macOS adds."""
    with error_context(file.name), zipfile.ZipFile(file.path) as archive:
        return [name for name in archive.namelist() if not re.search(r"^__MACOSX/|(/|\.DS_Store)$", name)]


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError):
        raise InputError(
            f"input.encoding: {encoding!r} is not a text encoding; try cp1252 or utf-16"
        ) from None


def read_text(file: DataFile, encoding: str, size: int) -> Iterator[str]:
    """Yield the text in pieces of about `size` bytes, without a byte-order mark."""
    check_encoding(encoding)
    decoder, offset, mark = codecs.getincrementaldecoder(encoding)(), 0, "\ufeff"
    with open_bytes(file) as stream:
        while True:
            offset += len(data := stream.read(size))
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                line = _find_line(file, encoding, offset - len(error.object) + error.start)
                raise wrong_encoding(f"{file.name}, line {line}", encoding) from None
            if mark and text[:4096].count("\0") > len(text[:4096]) / 3:  # UTF-16 with no mark is valid UTF-8
                raise wrong_encoding(file.name, encoding)
            if not data:
                return
            yield text.removeprefix(mark)
            mark = ""


def _find_line(file: DataFile, encoding: str, offset: int) -> int:
    """The number of the line that has this byte."""
    with open_bytes(file) as stream:
        pieces = (stream.read(min(offset - at, MAX_LINE_BYTES)) for at in range(0, offset, MAX_LINE_BYTES))
        return 1 + sum(text.count("\n") for text in codecs.iterdecode(pieces, encoding, "ignore"))


def wrong_encoding(place: str, encoding: str) -> InputError:
    return InputError(
        f"{place}: the text is not {encoding.upper()}. Save it as UTF-8, or name its encoding, such as "
        f"cp1252 or utf-16, with {spell_setting('input.encoding', 'NAME')}"
    )


def read_head(file: DataFile, encoding: str) -> str:
    """The first lines, whole."""
    pieces = read_text(file, encoding, HEAD_BYTES)
    head = next(pieces, "")
    if next(pieces, None) is None:
        return head
    return head[: max(head.rfind("\n"), head.rfind("\r")) + 1 or None]


def read_lines(file: DataFile, encoding: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Blocks of lines, each with the number of its first."""
    number, rest = 1, ""
    for text in read_text(file, encoding, MAX_LINE_BYTES):
        *lines, rest = (rest + text).split(separator)
        if len(lines[0] if lines else rest) > MAX_LINE_BYTES:
            raise InputError(f"{file.name}, line {number}: a line can have at most {MAX_LINE_BYTES:,} bytes")
        yield number, lines
        number += len(lines)
    yield number, [rest]


@dataclass
class EmptyRows:
    """Counts empty rows above a data row, since they make predictions differ from the file's line numbers."""

    name: str
    last: int = 0  # the line of the header, or of the latest row that is not empty
    count: int = 0
    first: int = 0

    def drop(self, rows: Sequence[Line], first: int, is_filled: Callable[[Line], object]) -> list[Line]:
        """`first` is the number of the first row's line."""
        filled = {number: row for number, row in enumerate(rows, first) if is_filled(row)}
        for number in filled:
            if number > self.last + 1:
                self.count, self.first = self.count + number - self.last - 1, self.first or self.last + 1
            self.last = number
        return list(filled.values())

    def warn(self) -> None:
        if self.count:
            left_out = f"leaving out {self.count:,} empty row(s); the first is line {self.first}"
            warn(f"{self.name}: {left_out}.")

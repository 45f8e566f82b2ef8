"""Lines of text from a pipe, which are answered as they come."""

import codecs
import re
from collections.abc import Iterable, Iterator

from ranvier.errors import InputError
from ranvier.readers.signatures import name_compression
from ranvier.readers.spellings import fold_name
from ranvier.readers.table_files import JSON_LINE, LABEL
from ranvier.readers.text import MAX_LINE_BYTES, check_encoding, wrong_encoding
from ranvier.recipe import TableInput

_NAME = "standard input"
_BINARY_TABLES = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff", b"PK\3\4")


def read_first_line(pieces: Iterator[bytes]) -> bytes:
    """The first line, and any further bytes that were read with it."""
    head = b""
    for piece in pieces:
        if b"\n" in (head := head + piece) or len(head) > MAX_LINE_BYTES:
            break
    return head


def begins_a_table(head: bytes, column: str, settings: TableInput) -> bool:
    """Whether the input needs the file readers, because it starts with a header or is not plain lines."""
    check_encoding(settings.encoding)
    text = head.decode(settings.encoding, "replace").lstrip("\ufeff")
    line = text.partition("\n")[0].removesuffix("\r")
    if head.startswith(_BINARY_TABLES) or name_compression(head[:16]) or JSON_LINE.match(line):
        return True
    # A model of a table without a header could not tell its rows from lines.
    if "\0" in line or "\r" in line or re.fullmatch(r"column\d+", column):
        return True
    if settings.header is not None:
        return settings.header
    cells = [cell.strip('"') for cell in re.split(r"[,;\t|]", line)]
    are_names = len(cells) > 1 and all(map(str.isidentifier, filter(None, cells))) and cells[-1] != ""
    return are_names or (fold_name(column) in map(fold_name, cells) and not re.search("[,;] ", line))


def stream_lines(pieces: Iterable[bytes], encoding: str) -> Iterator[list[str]]:
    """The lines that each piece completes, empty ones too, without any labels."""
    rest, number = "", 1
    try:
        for text in codecs.iterdecode(pieces, encoding):
            *lines, rest = (rest + text).split("\n")
            if len(rest) > MAX_LINE_BYTES:
                raise InputError(f"{_NAME}, line {number}: a line can have at most {MAX_LINE_BYTES:,} bytes")
            if lines:
                number += len(lines)
                yield [LABEL.sub("", line) for line in lines]
    except UnicodeError:
        raise wrong_encoding(f"{_NAME}, from line {number}", encoding) from None
    if rest:
        yield [LABEL.sub("", rest)]

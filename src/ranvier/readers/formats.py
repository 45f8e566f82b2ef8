"""The one table of the formats that data comes in. Files are told apart by contents, never by names."""

import codecs
import re
import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from ranvier.chess.formats import open_positions
from ranvier.chess.formats.signatures import READERS, identify_format
from ranvier.data.stored import HEAD_BYTES, DataFile
from ranvier.errors import InputError
from ranvier.readers.archives import identify_packed_format, open_packed_positions
from ranvier.readers.hdf5 import is_hdf5, open_hdf5
from ranvier.readers.idx import has_idx_length, is_idx, open_idx
from ranvier.readers.numpy_files import open_npy, open_npz
from ranvier.readers.records import RecordFile
from ranvier.readers.signatures import COMPRESSIONS, explain_foreign, is_tar, name_compression
from ranvier.readers.svmlight import is_svmlight, open_svmlight
from ranvier.readers.text import list_members, open_bytes

Content = Literal["arrays", "positions", "records", "table"]

_MARKS = re.compile(rb'[,;\t|]|__label__|\{\s*"')
_CONTROLS = bytes(range(9)) + bytes(range(14, 27))


@dataclass(frozen=True)
class Format:
    """What `open` takes and gives depends on what the format `holds`.

    - arrays: `open(file)` gives a `Bundle`.
    - positions: `open(file)` gives a `Dataset`.
    - records: `open(file, record_bytes)` gives a `Dataset`.
    - table: `open(file, settings, fitted columns)` gives a `Part`.
    """

    name: str
    holds: Content
    matches: Callable[[bytes], object]  # is given the file's first bytes
    open: Callable[..., Any]
    confirms: Callable[[DataFile], bool] = lambda file: True  # for what the first bytes cannot tell
    compressions: tuple[str, ...] = ()  # those that `open` unpacks


def _begins(pattern: bytes) -> Callable[[bytes], object]:
    return re.compile(pattern).match


def _is_zip(head: bytes) -> bool:
    return name_compression(head) == "zip"


def _has_member(ending: str, file: DataFile) -> bool:
    return zipfile.is_zipfile(file.path) and any(name.endswith(ending) for name in list_members(file))


def _is_chess(name: str, head: bytes) -> bool:
    return not is_tar(head) and identify_format(head) == name


def _is_packed(head: bytes) -> bool:
    return is_tar(head) or bool(name_compression(head))


def _holds_chess(name: str, file: DataFile) -> bool:
    return identify_packed_format(file) == name


def _has_columns(head: bytes) -> bool:
    return (
        _is_text(head) and bool(_MARKS.search(head)) and not (name_compression(head) or explain_foreign(head))
    )


def _is_text(head: bytes) -> bool:
    """Whether the bytes are text in any encoding, so that the error can suggest `input.encoding`."""
    is_wide = (
        head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        or not any(head[1:32:2])
        or not any(head[:32:2])
    )
    return is_wide or 16 * (len(head) - len(head.translate(None, _CONTROLS))) <= len(head) + 16


def _import_later(name: str) -> Callable[..., Any]:
    """A reader of tables. Other data should not wait for Arrow's import."""

    def read(*arguments: Any) -> Any:
        from ranvier.readers import table_files

        return getattr(table_files, name)(*arguments)

    return read


TEXT = Format("text", "table", _has_columns, _import_later("read_text_file"), compressions=COMPRESSIONS)
# The first match counts. Short signatures come after positions and records, which may begin so by chance.
FORMATS = (
    Format("npy", "arrays", _begins(b"\x93NUMPY"), open_npy),
    Format("npz", "arrays", _is_zip, open_npz, partial(_has_member, ".npy")),
    Format("hdf5", "arrays", is_hdf5, open_hdf5),
    # Chess records have no signature, and small numbers can pass for them. A damaged IDX file comes later.
    Format(
        "idx",
        "arrays",
        lambda head: is_idx(head) or name_compression(head) == "gzip",
        open_idx,
        has_idx_length,
    ),
    *(Format(name, "positions", partial(_is_chess, name), partial(open_positions, name)) for name in READERS),
    *(
        Format(
            name, "positions", _is_packed, partial(open_packed_positions, name), partial(_holds_chess, name)
        )
        for name in READERS
    ),
    Format("records", "records", lambda head: not _is_zip(head), RecordFile),
    Format("idx", "arrays", is_idx, open_idx, compressions=("gzip",)),
    Format("svmlight", "arrays", is_svmlight, open_svmlight),
    Format("xlsx", "table", _is_zip, _import_later("read_workbook"), partial(_has_member, "xl/workbook.xml")),
    Format("parquet", "table", _begins(b"PAR1"), _import_later("read_parquet")),
    Format("feather", "table", _begins(b"ARROW1|\xff{4}"), _import_later("read_feather")),
    TEXT,
)


def find_format(
    file: DataFile, wanted: Collection[Content] = ("arrays", "positions", "table")
) -> Format | None:
    """The file's format, among those that hold what is `wanted`. A known unsupported format is refused."""

    def match(head: bytes) -> Format | None:
        for each in FORMATS:
            if each.holds in wanted and each.matches(head) and each.confirms(file):
                return each
        if explanation := explain_foreign(head):
            raise InputError(f"{file.name} {explanation}")
        return None

    head = file.head(HEAD_BYTES)
    if (found := match(head)) or not (compression := name_compression(head)):
        return found
    with open_bytes(file) as stream:
        head = stream.read(HEAD_BYTES)
    if name_compression(head) or ((found := match(head)) and compression not in found.compressions):
        raise InputError(
            f"{file.name} is compressed with {compression}, but only text tables and positions for a chess "
            "network can be read from such a file; unpack it"
        )
    return found

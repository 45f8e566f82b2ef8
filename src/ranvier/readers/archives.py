"""Chess positions in compressed files and archives, which are unpacked into the scratch store.

Training reads blocks in any order, which a compressed stream cannot serve. Every chess format may be joined
end to end, so the files in an archive become one.
"""

import io
import logging
import shutil
import tarfile
import tempfile
import zipfile
from bisect import bisect_right
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import lru_cache
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from ranvier.chess.formats import find_reader, open_positions
from ranvier.chess.formats.signatures import TEXT_FORMATS, identify_format
from ranvier.data.dataset import BLOCK_BYTES, Dataset
from ranvier.data.stored import HEAD_BYTES, DataFile, error_context
from ranvier.data.temporary import TemporaryArray
from ranvier.errors import InputError, warn
from ranvier.readers.signatures import is_tar, name_compression
from ranvier.readers.text import decompress, list_members

_MOST_LAYERS = 3  # as in a compressed archive of compressed files
_MOST_FILES_TRIED = 16
_LARGE_BYTES = 2**26
# Unpacking stops before the disk is full, so that other programs and the run's checkpoints still have room.
_SPARE_DISK_BYTES = 2**28

log = logging.getLogger("ranvier")


class _Member(io.RawIOBase):
    """A stream whose first bytes are known before it is read."""

    def __init__(self, name: str, stream: Any) -> None:
        self.name, self._stream = name, stream
        with error_context(name):
            self.head = self._unread = stream.read(HEAD_BYTES)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        """Exactly `size` bytes, unless the stream ends."""
        first, self._unread = self._unread[:size], self._unread[size:]
        with error_context(self.name):
            return bytes(first + self._stream.read(size - len(first)))

    @property
    def format(self) -> str | None:
        # Small numbers in an array can pass for positions.
        return None if self.head.startswith(b"\x93NUMPY") or is_tar(self.head) else identify_format(self.head)


def _walk(member: _Member, layers: int) -> Iterator[_Member]:
    """The files within a stream, or else itself. Each must be read before the next is asked for."""
    compression = None if member.format else name_compression(member.head)
    if layers and is_tar(member.head):
        with error_context(member.name), tarfile.open(fileobj=member, mode="r|") as archive:
            for entry in archive:
                if entry.isfile() and not PurePosixPath(entry.name).name.startswith("._"):  # macOS adds those
                    name = f"{member.name}, file {entry.name}"
                    yield from _walk(_Member(name, archive.extractfile(entry)), layers - 1)
                elif entry.islnk() or entry.issym():
                    warn(f"{member.name}: leaving out {entry.name}, which is a link.")
            _check_end(member.name, archive.fileobj)
    elif layers and compression and compression != "zip":
        yield from _walk(_Member(member.name, decompress(member, compression)), layers - 1)
    elif member.head:
        yield member


def _check_end(name: str, rest: Any) -> None:
    """`tarfile` takes a damaged or missing header for the end, which really is two blocks of zeros."""
    block = rest.read(BLOCK_BYTES)
    is_sound = len(block) >= tarfile.BLOCKSIZE
    while block and (is_sound := is_sound and not block.strip(b"\0")):
        block = rest.read(BLOCK_BYTES)
    if not is_sound:
        raise InputError(
            f"{name} is truncated or corrupt: the end marker of the tar archive is missing or damaged"
        )


def _list_files(file: DataFile) -> Generator[_Member, None, None]:
    with error_context(file.name), file.opened() as stream:
        if name_compression(file.head(16)) != "zip":
            yield from _walk(_Member(file.name, stream), _MOST_LAYERS)
            return
        with zipfile.ZipFile(stream) as archive:
            for name in list_members(file):
                yield from _walk(_Member(f"{file.name}, file {name}", archive.open(name)), _MOST_LAYERS - 1)


@lru_cache(maxsize=1)
def identify_packed_format(file: DataFile) -> str | None:
    """The format of the first file of positions in the archive. The caller reports any damage."""
    with suppress(InputError), closing(_list_files(file)) as members:
        return next((member.format for member in islice(members, _MOST_FILES_TRIED) if member.format), None)
    return None


class _Unpacked(TemporaryArray):
    """Files one after another, which errors still name separately."""

    def __init__(self, name: str) -> None:
        super().__init__(name, np.uint8)
        self._names: list[str] = []
        self._starts: list[int] = []

    def locate(self, offset: int) -> tuple[str, int]:
        index = bisect_right(self._starts, offset) - 1
        return self._names[index], self._starts[index]

    def add(self, member: _Member) -> None:
        if self.size and member.format in TEXT_FORMATS:
            self.extend(np.frombuffer(b"\n", np.uint8))  # the last line may have had no end
        self._names.append(member.name)
        self._starts.append(self.size)
        while block := member.read(BLOCK_BYTES):
            folder = tempfile.gettempdir()
            if self.size < _LARGE_BYTES <= self.size + len(block):
                log.info("Unpacking %s into %s.", self.name, folder)
            if self.size >= _LARGE_BYTES and shutil.disk_usage(folder).free < _SPARE_DISK_BYTES:
                raise InputError(
                    f"{self.name} unpacks to more than {self.size:,} bytes, and {folder} has no room for "
                    "more; set TMPDIR to a folder on a larger disk"
                )
            self.extend(np.frombuffer(block, np.uint8))


def open_packed_positions(format: str, file: DataFile) -> Dataset:
    unpacked, others, reader = _Unpacked(file.name), [], find_reader(format)
    try:
        with closing(_list_files(file)) as members:
            for member in members:
                if not member.format:
                    others.append(member.name)
                    continue
                if member.format != format:
                    raise InputError(
                        f"{member.name} is {member.format}, but the files before it are {format}; "
                        "an archive must hold one format"
                    )
                unpacked.add(member)
                reader.check_length(unpacked)
    except BaseException:
        unpacked.close()  # an error's traceback would keep the disk full
        raise
    if others:
        warn(f"Leaving out {len(others):,} file(s) that are not in a chess format; the first is {others[0]}.")
    return open_positions(format, unpacked.finish())

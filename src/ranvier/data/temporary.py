"""The scratch store: arrays that are written a piece at a time, and kept on disk if they are large."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from ranvier.data.dataset import BLOCK_BYTES
from ranvier.data.stored import Bytes, StoredArray
from ranvier.errors import InputError
from ranvier.system.files import writing, writing_scratch

_MOST_BYTES_IN_MEMORY = 2**20
_MOST_OWN_FILES, _MOST_SHELF_BYTES = 32, 2**33


class TemporaryArray(Bytes):
    """A one-dimensional array that moves to a nameless file as it grows. Reading begins after all writing."""

    def __init__(self, name: str, dtype: type, folder: Path | None = None) -> None:
        self.name, self.size, self.length = name, 0, 0
        self._dtype: np.dtype = np.dtype(dtype)
        where = str(folder) if folder else None
        self._file: Any = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, dir=where)  # noqa: SIM115
        self._folder, self._lock = folder, threading.Lock()
        self.close = weakref.finalize(self, _discard, self._file)
        self._shelf: TemporaryArray | None = None
        self._start = 0  # on the shelf

    def extend(self, values: np.ndarray) -> None:
        with writing(self._folder) if self._folder else writing_scratch():
            self.size += self._file.write(np.ascontiguousarray(values, self._dtype).data)
            self._file.flush()
        self.length += len(values)

    def array(self) -> StoredArray:
        return StoredArray(self, 0, (self.length,), self._dtype)

    def finish(self) -> Self:
        """End the writing.

        If many arrays are kept, they share files, as a process has a limit on open files.
        """
        if len(_finished) < _MOST_OWN_FILES:
            _finished.add(self)
            return self
        shelf = _shelves.setdefault(key := (os.getpid(), threading.get_ident()), TemporaryArray("", np.uint8))
        if shelf.size > _MOST_SHELF_BYTES:  # its room is freed only with its last array
            shelf = _shelves[key] = TemporaryArray("", np.uint8)
        start, content = shelf.size, StoredArray(self, 0, (self.size,), np.dtype(np.uint8))
        for at in range(0, self.size, BLOCK_BYTES):
            block = content[at : at + BLOCK_BYTES]
            with shelf.opened() as file:
                file.seek(shelf.size)
                shelf.extend(block)
        self.close()
        self._shelf, self._start, self._file = shelf, start, None
        return self

    def read_into(self, out: np.ndarray, offset: int) -> None:
        if not self._shelf:
            return super().read_into(out, offset)
        if offset + out.nbytes > self.size:
            raise InputError(f"{self.name} is truncated: it ends before byte {max(offset, self.size)}")
        return self._shelf.read_into(out, self._start + offset)

    def head(self, size: int) -> bytes:
        self.read_into(content := np.empty(min(size, self.size), np.uint8), 0)
        return content.tobytes()

    @contextmanager
    def opened(self) -> Iterator[BufferedIOBase]:
        with self._lock:
            yield self._file


_finished: weakref.WeakSet[TemporaryArray] = weakref.WeakSet()
# Arrays that share a file lie one after another on the shelf of their process and thread.
_shelves: weakref.WeakValueDictionary[tuple[int, int], TemporaryArray] = weakref.WeakValueDictionary()


def _discard(file: IO[bytes]) -> None:
    """Closing writes what is left in the buffer, and so fails again on a full disk."""
    with suppress(OSError):
        file.close()


def unpack_to_disk(name: str, stream: IO[bytes] | BufferedIOBase, size: int) -> TemporaryArray:
    """The next `size` bytes of a compressed stream, which must be its last."""
    if size > shutil.disk_usage(tempfile.gettempdir()).free:
        raise InputError(
            f"{name} claims to unpack to {size} bytes, more than {tempfile.gettempdir()} has room for; "
            "if that size is right, store it uncompressed or set TMPDIR"
        )
    unpacked = TemporaryArray(name, np.uint8)
    while missing := size - unpacked.size:
        if not (block := stream.read(min(missing, BLOCK_BYTES))):
            raise InputError(f"{name} is truncated: {missing} of its {size} bytes of values are missing")
        unpacked.extend(np.frombuffer(block, np.uint8))
    # Reading to the end also makes the stream compare its checksum.
    if stream.read(1):
        raise InputError(f"{name} holds more than the {size} bytes of values that its header declares")
    return unpacked.finish()

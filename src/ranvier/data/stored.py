"""Arrays that stay in their files, and are read a block at a time.

Nothing is mapped: mapped pages count as resident, and a mapped file that shrinks kills the process.
"""

import hashlib
import math
import os
import stat
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import Protocol

import numpy as np

from ranvier.data.dataset import digest
from ranvier.errors import InputError
from ranvier.system.files import is_full_disk

HEAD_BYTES = 2**14  # a file's format is told from so many
_END_BYTES = 2**12
_MOST_BYTES_HASHED_WHOLE = 2**25


@contextmanager
def error_context(name: str) -> Iterator[None]:
    """Report a failure to read as bad input. The libraries' parsers raise errors of nearly every class."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if is_full_disk(error):
            raise
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        raise InputError(f"{name} cannot be read: {cause or type(error).__name__}") from error


class Bytes(ABC):
    """Bytes that several threads can read at any offset."""

    name: str
    size: int

    @abstractmethod
    def opened(self) -> AbstractContextManager[BufferedIOBase]:
        """A file object that only the caller uses."""

    def locate(self, offset: int) -> tuple[str, int]:
        """The name of the file that a byte came from, and the offset at which that begins."""
        return self.name, 0

    def read_into(self, out: np.ndarray, offset: int) -> None:
        """Fill a C-contiguous array."""
        with error_context(self.name), self.opened() as file:
            file.seek(offset)
            count = file.readinto(out.reshape(-1).view(np.uint8).data)
        if count < out.nbytes:
            raise InputError(f"{self.name} is truncated: it ends before byte {offset + count}")

    def head(self, size: int) -> bytes:
        """The first bytes: `size` of them, or all that there are."""
        with error_context(self.name), self.opened() as file:
            file.seek(0)
            return file.read(size)


class DataFile(Bytes):
    """A user's file.

    Each read opens it again, so a run may have more files than a process has descriptors.
    """

    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path.absolute()
        with error_context(self.name):
            status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise InputError(f"{path} is a folder; name the files in it")
        if not stat.S_ISREG(status.st_mode):
            raise InputError(
                f"{path} is a pipe or a device; the data is not read sequentially, so save it to a regular "
                "file"
            )
        if not status.st_size:
            raise InputError(f"{path} is empty")
        self.size, self._stamp = status.st_size, (status.st_size, status.st_mtime_ns)
        with error_context(self.name), self.path.open("rb") as file:
            self._ends = self._hash_of_ends(file)

    @contextmanager
    def opened(self) -> Iterator[BufferedIOBase]:
        """A file may be touched, copied over itself or added to while it is in use, but not rewritten."""
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            if (stamp := (status.st_size, status.st_mtime_ns)) != self._stamp:
                if self._hash_of_ends(file) != self._ends:
                    change = "truncated" if status.st_size < self.size else "rewritten"
                    raise InputError(f"{self.name} has been {change} since it was opened")
                self._stamp = stamp
            yield file

    def _hash_of_ends(self, file: BufferedIOBase) -> int:
        length = min(self.size, _END_BYTES)
        file.seek(self.size - length)
        last = file.read(length)
        file.seek(0)
        first = file.read(length)
        file.seek(0)
        return zlib.crc32(first + last)


class Array(Protocol):
    """What NumPy's arrays, HDF5's datasets and `StoredArray` have in common."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


class StoredArray:
    """An array whose values lie one after another from `offset`."""

    def __init__(
        self, file: Bytes, offset: int, shape: tuple[int, ...], dtype: np.dtype, *, by_columns: bool = False
    ) -> None:
        self.file, self.offset, self.shape, self.dtype = file, offset, shape, dtype
        self.by_columns = by_columns and len(shape) > 1
        self.end = offset + math.prod(shape) * dtype.itemsize
        if self.end > file.size:
            raise InputError(
                f"{file.name} is truncated: its {dtype.name} array of shape {shape} should end "
                f"at byte {self.end}, but there are only {file.size}"
            )

    def __getitem__(self, rows: slice, /) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        shape = (stop - start, *self.shape[1:])
        if not self.by_columns:
            return self.read_into(np.empty(shape, self.dtype), start)
        transposed = np.empty(shape[::-1], self.dtype)
        for column, values in enumerate(transposed.reshape(math.prod(shape[1:]), -1)):
            self.file.read_into(values, self.offset + (column * self.shape[0] + start) * self.dtype.itemsize)
        return transposed.T

    def read_into(self, out: np.ndarray, start: int) -> np.ndarray:
        """Fill `out` with the rows from `start`, of an array that is stored by rows."""
        self.file.read_into(out, self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize)
        return out


def digest_sample(array: Array) -> str:
    """A hash of an array's shape, type and values; of a large one, 1 MiB from 16 places and both ends."""
    rows, row_bytes = array.shape[0], math.prod(array.shape[1:]) * array.dtype.itemsize
    length = min(rows, 2**16 // row_bytes + 1)
    if rows * row_bytes <= _MOST_BYTES_HASHED_WHOLE:
        length = max(length, math.ceil(rows / 16))
    contents = hashlib.blake2b()
    for start in sorted({place * (rows - length) // 15 for place in range(16)}):
        contents.update(array[start : start + length].tobytes())
    return digest(array.shape, array.dtype.str, contents.hexdigest())

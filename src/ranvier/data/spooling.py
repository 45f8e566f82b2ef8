"""Arrays that are written a piece at a time, and kept on disk."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase

import numpy as np

from ranvier.data.stored import Bytes, StoredArray
from ranvier.files import scratch_file, writing_scratch


class Spool(Bytes):
    """A one-dimensional array that grows in a nameless temporary file. Reading begins after all writing."""

    def __init__(self, name: str, dtype: type) -> None:
        self.name, self.size, self.length = name, 0, 0
        self._dtype: np.dtype = np.dtype(dtype)
        self._file = scratch_file(self)
        self._lock = threading.Lock()

    def extend(self, values: np.ndarray) -> None:
        with writing_scratch():
            self.size += self._file.write(np.ascontiguousarray(values, self._dtype).data)
            self._file.flush()
        self.length += len(values)

    def array(self) -> StoredArray:
        return StoredArray(self, 0, (self.length,), self._dtype)

    @contextmanager
    def opened(self) -> Iterator[BufferedIOBase]:
        with self._lock:
            yield self._file

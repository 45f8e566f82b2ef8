"""Arrays that are written a piece at a time, and kept on disk."""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from typing import Any

import numpy as np

from ranvier.data.stored import Bytes, StoredArray


class Spool(Bytes):
    """A one-dimensional array that grows in a nameless temporary file. Reading begins after all writing."""

    def __init__(self, name: str, dtype: type) -> None:
        self.name, self.size, self.length = name, 0, 0
        self._dtype: np.dtype = np.dtype(dtype)
        self._file: Any = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()

    def extend(self, values: np.ndarray) -> None:
        self.size += self._file.write(np.ascontiguousarray(values, self._dtype).data)
        self.length += len(values)

    def array(self) -> StoredArray:
        return StoredArray(self, 0, (self.length,), self._dtype)

    @contextmanager
    def opened(self) -> Iterator[BufferedIOBase]:
        with self._lock:
            yield self._file

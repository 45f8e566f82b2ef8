"""An endless series of reshuffled passes over a source, in bounded memory.

A pass deals the source's blocks to windows, and shuffles the rows within each. Data that fits the buffer
has one window a pass, which is read only once.
"""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Self

import numpy as np

from ranvier.data.permutation import key_for, shuffled
from ranvier.data.reading import read_all, read_blocks
from ranvier.data.rows import joined
from ranvier.data.source import BLOCK_BYTES, Source
from ranvier.errors import InputError
from ranvier.samples import Order, Samples, selected

# A window should sample many places of a file that is sorted, unless that makes the reads tiny.
_BLOCKS_A_WINDOW = 256
_LEAST_BLOCK_BYTES = 2**14


@dataclass(frozen=True)
class Cursor:
    """A position in a stream: the windows finished since its start, and the rows taken from the next."""

    window: int = 0
    row: int = 0


_START = Cursor()


class Stream:
    """The sequence of rows depends only on the source, `seed`, `shuffle` and `buffer_bytes`.

    A background thread reads each window while the one before is in use, and then passes it to `announce`.
    """

    def __init__(
        self,
        source: Source,
        *,
        batch_size: int,
        seed: int,
        shuffle: bool,
        buffer_bytes: float,
        cursor: Cursor = _START,
        announce: Callable[[Samples], None] | None = None,
    ) -> None:
        if batch_size < 1 or not buffer_bytes > 0:
            raise ValueError(f"the batch size {batch_size} and the buffer {buffer_bytes} must be positive")
        if cursor.window < 0 or cursor.row < 0:
            raise InputError(f"{cursor} is not a position in the data")
        self._source, self._batch_size, self._seed, self._shuffle = source, batch_size, seed, shuffle
        self._announce = announce
        self._window, self._row = cursor.window, cursor.row

        size = source.rows * source.row_bytes
        self._resident = source.in_memory or size <= buffer_bytes
        block_bytes = max(buffer_bytes / _BLOCKS_A_WINDOW, min(_LEAST_BLOCK_BYTES, buffer_bytes / 8))
        self._blocks = source.blocks(min(block_bytes, BLOCK_BYTES))
        self._windows_a_pass = min(math.ceil(size / buffer_bytes), len(self._blocks))

        self._stopping = threading.Event()
        self._loader = ThreadPoolExecutor(1, "ranvier-window")
        self._current: Samples | None = None
        self._coming: Future[Samples] | None = self._loader.submit(self._load, self._window)

    @property
    def cursor(self) -> Cursor:
        """The position after the last `take`."""
        return Cursor(self._window, self._row)

    def ready(self, within: float) -> bool:
        """Wait some seconds for the window that the next batch reaches into, and tell whether it has come."""
        left = 0 if self._current is None else len(self._current) - self._row
        return left >= self._batch_size or self._coming is None or bool(wait([self._coming], within).done)

    def take(self, rows: int) -> tuple[Samples, Order]:
        """Samples, and which of their rows come next: exactly `rows`, or else some whole batches."""
        if rows < 1:
            raise ValueError(f"cannot take {rows} rows")
        samples = self._samples()
        left = len(samples) - self._row
        if self._resident or rows <= left:
            return samples, self._advance(rows)
        if left >= self._batch_size:
            return samples, self._advance(left - left % self._batch_size)
        del samples  # so that it is freed before the window after next is allocated
        rows = min(rows, self._batch_size)
        return joined(self._pieces(rows)), Order(rows, np.arange)

    def _pieces(self, rows: int) -> Iterator[Samples]:
        """Copies of the next rows, from as many windows as they take."""
        while rows:
            count = min(rows, len(self._samples()) - self._row)
            yield selected(self._samples(), self._advance(count)[:])
            rows -= count

    def _samples(self) -> Samples:
        """The current window. The first call for each waits for it, and has the next one started."""
        if self._current is None:
            if self._coming is None:
                raise ValueError("the stream is closed")
            samples = self._coming.result()
            if self._row >= len(samples):
                raise InputError(f"{self.cursor} is not a position in {self._source.name}")
            self._current = samples
            if not self._resident:
                self._coming = self._loader.submit(self._load, self._window + 1)
        return self._current

    def _advance(self, rows: int) -> Order:
        """Move past the next rows of the current window, and list them."""
        size = len(self._samples())
        # The passes over resident data are one series, so that a single call can span many of them.
        series, turn = (0, self._window) if self._resident else (self._window, 0)
        first, key = turn * size + self._row, key_for(self._seed, "rows", series)
        finished, self._row = divmod(self._row + int(rows), size)
        self._window += finished
        if finished and not self._resident:
            self._current = None
        return Order(int(rows), lambda start, stop: self._order(size, key, first + start, first + stop))

    def _order(self, size: int, key: int, start: int, stop: int) -> np.ndarray:
        if self._shuffle:
            return shuffled(size, key, start, stop)
        first = start % size
        order = np.arange(first, first + stop - start, dtype=np.int64)
        return order if order[-1] < size else order % size

    def _load(self, window: int) -> Samples:
        if self._resident:
            samples = read_all(self._source, self._stopping)
        else:
            samples = read_blocks(self._source, self._blocks_of(window), self._stopping)
        if self._announce and not self._stopping.is_set():
            self._announce(samples)
        return samples

    def _blocks_of(self, window: int) -> list[range]:
        count, length = len(self._blocks), self._blocks.step
        start, stop = (edge * count // self._windows_a_pass for edge in (window, window + 1))
        # Sorted, because disks prefer to go forwards and the rows are shuffled anyway.
        blocks = np.sort(self._order(count, key_for(self._seed, "blocks"), start, stop)).tolist()
        return [range(block * length, min((block + 1) * length, self._source.rows)) for block in blocks]

    def close(self) -> None:
        """Stop reading, within the time that a block takes. `announce` is not called after this returns."""
        self._stopping.set()
        self._loader.shutdown(cancel_futures=True)
        self._current = self._coming = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

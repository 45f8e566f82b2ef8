"""An endless series of reshuffled passes over a dataset, in bounded memory.

A pass assigns the dataset's blocks to windows, and shuffles the rows within each. Data that fits the buffer
has one window a pass, which is read only once. Nothing here needs to know beforehand how many rows there are.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from ranvier.data.blocks import nothing_left, read_all
from ranvier.data.dataset import Dataset
from ranvier.data.passes import Pass, draw_pass
from ranvier.data.permutation import derive_key, permute
from ranvier.data.rows import concatenate_samples
from ranvier.errors import InputError
from ranvier.plan.samples import Order, Samples, select_rows


@dataclass(frozen=True, kw_only=True)
class Cursor:
    """A position in a stream: the passes finished, then windows of the next, then rows of the next."""

    passes: int = 0
    window: int = 0
    row: int = 0


_START = Cursor()


class Readers(Protocol):
    """Processes that take the same rows from equal streams, and each read a part of every window."""

    rank: int
    size: int

    def gather(self, own: int) -> list[int]: ...


@dataclass(frozen=True)
class _Window:
    """Some `rows`, and where they lie in the stream. Those from `first` on are held, as `samples`."""

    samples: Samples
    start: Cursor
    windows: int  # in its pass
    rows: int
    first: int = 0

    @property
    def end(self) -> Cursor:
        passes, window = divmod(self.start.window + 1, self.windows)
        return Cursor(passes=self.start.passes + passes, window=window)


class Loader:
    """The sequence of rows depends only on the dataset, `seed`, `shuffle`, `buffer_bytes` and these:

    Each pass drops a share `skip` of the rows, and draws those that are `drawn`.
    Without `interleave`, passes take the dataset's files in turn.
    With `whole_passes`, no batch holds rows of two passes.
    A background thread reads each window while the one before is in use, and then passes it to `announce`.
    If it `is_shared` with other `readers`, an order has -1 for the rows that another one holds.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        batch_size: int,
        seed: int,
        shuffle: bool,
        buffer_bytes: float,
        skip: float = 0,
        interleave: bool = True,
        whole_passes: bool = False,
        cursor: Cursor = _START,
        announce: Callable[[Samples], None] | None = None,
        readers: Readers | None = None,
    ) -> None:
        if batch_size < 1 or not buffer_bytes > 0:
            raise ValueError(f"the batch size {batch_size} and the buffer {buffer_bytes} must be positive")
        if min(cursor.passes, cursor.window, cursor.row) < 0:
            raise InputError(f"{cursor} is not a position in the data")
        self._batch_size, self._seed, self._shuffle = batch_size, seed, shuffle
        self._buffer_bytes, self._skip, self._whole_passes = buffer_bytes, skip, whole_passes
        self._turns = [dataset] if interleave else dataset.parts
        self.cursor = cursor  # the position after the last `take`

        fits = dataset.counted and (dataset.in_memory or dataset.size <= buffer_bytes)
        self._takes_all = not (skip or dataset.layout.drawn)
        self._resident = fits and self._takes_all and len(self._turns) == 1
        self._readers = None if self._resident else readers
        self._announce = None if self._readers else announce
        self._pass: Pass | None = None  # the loader's
        self._stopping = threading.Event()
        self._loader = ThreadPoolExecutor(1, "ranvier-window")
        self._current: _Window | None = None
        self._coming: Future[_Window] | None = self._loader.submit(self._load, cursor)
        self._windows = 1  # in the pass of the last window

    @property
    def is_shared(self) -> bool:
        return self._readers is not None

    def ready(self, within: float) -> bool:
        """Wait some seconds for the window that the next batch needs, and return whether it is ready."""
        left = 0 if self._current is None else self._current.rows - self.cursor.row
        return left >= self._batch_size or self._coming is None or bool(wait([self._coming], within).done)

    def pass_rows(self) -> int | None:
        """The length of this pass, if it is known."""
        dataset = self._turns[self.cursor.passes % len(self._turns)]
        return dataset.rows if dataset.counted and self._takes_all else None

    def share_done(self) -> float:
        """How much of this pass has been taken, counting its windows as equal."""
        within = self.cursor.row / self._current.rows if self._current else 0
        return (self.cursor.window + within) / self._windows

    def shares_ahead(self, rows: np.ndarray) -> np.ndarray:
        """What `share_done` will be after more rows, for as far as the next `take` goes."""
        window = self._window()
        return (window.start.window + (self.cursor.row + rows) / window.rows) / window.windows

    def take(self, rows: int) -> tuple[Samples, Order]:
        """Samples, and which of their rows come next: exactly `rows`, or else some whole batches.

        With `whole_passes` it stops at the end of a pass, which may turn out to be here.
        """
        if rows < 1:
            raise ValueError(f"cannot take {rows} rows")
        passes, window = self.cursor.passes, self._window()
        if self._whole_passes and window.start.passes > passes:
            self.cursor = window.start
            return window.samples, Order(0, np.arange)
        samples, left = window.samples, window.rows - self.cursor.row
        if rows <= left or (self._resident and not self._whole_passes):
            return samples, self._advance(rows)
        if self._whole_passes and not window.end.window:
            return samples, self._advance(left)
        if left >= self._batch_size:
            return samples, self._advance(left - left % self._batch_size)
        del samples, window  # so that it is freed before the window after next is allocated
        pieces, marks = zip(*self._pieces(min(rows, self._batch_size), passes), strict=True)
        is_held = np.concatenate(marks)
        order = np.where(is_held, np.cumsum(is_held) - 1, -1)
        samples = concatenate_samples(filter(len, pieces)) if is_held.any() else pieces[0]
        return samples, Order(len(order), lambda start, stop: order[start:stop])

    def _pieces(self, rows: int, passes: int) -> Iterator[tuple[Samples, np.ndarray]]:
        """Copies of the next rows, from as many windows as they take, and which of those rows are held."""
        while rows and not (self._whole_passes and self.cursor.passes > passes):
            if self._whole_passes and self._window().start.passes > passes:
                self.cursor = self._window().start
                return
            count = min(rows, self._window().rows - self.cursor.row)
            yield _held(self._window().samples, self._advance(count)[:])
            rows -= count

    def _window(self) -> _Window:
        """The current window. The first call for each waits for it, and has the next one started."""
        if self._current is None:
            if self._coming is None:
                raise ValueError("the stream is closed")
            window = self._coming.result()
            if self._readers:
                window = self._with_other_parts(window, self._readers)
            if self.cursor.row >= window.rows:
                raise InputError(f"{self.cursor} is not a position in {self._turns[0].name}")
            self._current, self._windows = window, window.windows
            if not self._resident:
                self._coming = self._loader.submit(self._load, window.end)
        return self._current

    def _with_other_parts(self, window: _Window, readers: Readers) -> _Window:
        """The first from this one on in which some reader has rows. Only this thread may ask the others."""
        empty = 0
        while not sum(counts := readers.gather(len(window.samples))):
            empty = empty + 1 if window.start.window else 1
            if empty == window.windows and not window.end.window:
                raise nothing_left(self._turns[window.start.passes % len(self._turns)])
            window = self._loader.submit(self._load, window.end).result()
        return replace(window, rows=sum(counts), first=sum(counts[: readers.rank]))

    def _advance(self, rows: int) -> Order:
        """Move past the next rows of the current window, and list them."""
        window = self._window()
        size, first, start = window.rows, self.cursor.row, window.start
        finished, row = divmod(first + int(rows), size)
        if self._resident:
            # Its passes are one series, so that a single call can span many of them.
            first, key = self.cursor.passes * size + first, derive_key(self._seed, "rows", 0)
            self.cursor = Cursor(passes=self.cursor.passes + finished, row=row)
        else:
            key = derive_key(self._seed, "rows", start.passes, start.window)
            self.cursor = (
                window.end if finished else Cursor(passes=start.passes, window=start.window, row=row)
            )
            self._current = None if finished else window
        held = range(window.first, window.first + len(window.samples))

        def between(start: int, stop: int) -> np.ndarray:
            order = self._order(size, key, first + start, first + stop)
            if len(held) == size:
                return order
            return np.where((order >= held.start) & (order < held.stop), order - held.start, -1)

        return Order(int(rows), between)

    def _order(self, size: int, key: int, start: int, stop: int) -> np.ndarray:
        if self._shuffle:
            return permute(size, key, start, stop)
        first = start % size
        order = np.arange(first, first + stop - start, dtype=np.int64)
        return order if order[-1] < size else order % size

    def _load(self, start: Cursor) -> _Window:
        if self._resident:
            samples = read_all(self._turns[0], self._stopping)
            window = _Window(samples, _START, 1, len(samples))
        else:
            window = self._first_with_rows(start.passes, start.window)
        if self._announce and not self._stopping.is_set():
            self._announce(window.samples)
        return window

    def _first_with_rows(self, passes: int, first: int) -> _Window:
        if self._pass is None or self._pass.number != passes:
            dataset = draw_pass(self._turns[passes % len(self._turns)], self._skip, self._seed, passes)
            self._pass = Pass(dataset, passes, self._seed if self._shuffle else None, self._buffer_bytes)
        part = (self._readers.rank, self._readers.size) if self._readers else ()
        for window in range(first, self._pass.windows):
            if (samples := self._pass.read(window, self._stopping, *part)) or self._readers:
                return _Window(
                    samples, Cursor(passes=passes, window=window), self._pass.windows, len(samples)
                )
        if not first:
            raise nothing_left(self._pass.dataset)
        return self._first_with_rows(passes + 1, 0)

    def close(self) -> None:
        """Stop reading, within the time that a block takes. `announce` is not called after this returns."""
        self._stopping.set()
        self._loader.shutdown(cancel_futures=True)
        self._current = self._coming = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _held(samples: Samples, rows: np.ndarray) -> tuple[Samples, np.ndarray]:
    return select_rows(samples, rows[rows >= 0]), rows >= 0

"""Reading many blocks of a dataset: in order, or on several threads into one piece."""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

import numpy as np

from ranvier.data.dataset import Dataset, Layout, Wrapper
from ranvier.data.rows import concatenate_samples, own_pages, slice_rows
from ranvier.errors import InputError
from ranvier.plan.samples import Samples
from ranvier.system.resources import available_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

PIECE_BYTES = 2**23
# A network's outputs can be far wider than its inputs, and callers hold them for a whole piece.
_MOST_PIECE_ROWS = 2**16
_MOST_READERS = 4
# The size of blocks that are joined is an estimate, and outgrowing it costs a copy.
_SPARE_ROOM = 1.25


def read_in_order(dataset: Dataset) -> Iterator[Samples]:
    """All rows, in pieces of about `PIECE_BYTES` at most. The next piece is read while this one is used."""

    def read(block: range) -> Samples:
        return dataset.read(block.start, block.stop)

    blocks, threads = list(dataset.blocks(PIECE_BYTES)), 1 if dataset.counted else count_readers()
    for piece in read_ahead(read, blocks, threads) if len(blocks) > 1 else map(read, blocks):
        for start in range(0, len(piece), _MOST_PIECE_ROWS):
            yield slice_rows(piece, start, min(start + _MOST_PIECE_ROWS, len(piece)))


def count_readers() -> int:
    return min(available_cores(), _MOST_READERS)


def read_blocks(dataset: Dataset, blocks: list[range], size: float, stopping: threading.Event) -> Samples:
    """The rows of the blocks, of about `size` bytes. Raises `CancelledError` soon after `stopping` is set."""
    ends = list(accumulate(map(len, blocks)))
    whole = (
        _allocate(dataset.layout, ends[-1]) if dataset.counted and dataset.layout.kind != "sparse" else None
    )

    def read(index: int) -> Samples:
        if stopping.is_set():
            raise CancelledError
        block = blocks[index]
        if whole is None:
            return dataset.read(block.start, block.stop)
        out = slice_rows(whole, ends[index] - len(block), ends[index])
        piece = dataset.read(block.start, block.stop, out)
        for room, values in zip(vars(out).values(), vars(piece).values(), strict=True):
            if room is not values:
                room[...] = values
        return out

    with closing(read_ahead(read, range(len(blocks)), count_readers())) as pieces:
        if whole is None:
            return concatenate_samples(pieces, room=math.ceil(_SPARE_ROOM * size))
        deque(pieces, maxlen=0)
        return whole


def read_all(dataset: Dataset, stopping: threading.Event) -> Samples:
    if dataset.in_memory:
        return dataset.read(0, dataset.slots)
    return read_blocks(dataset, list(dataset.blocks()), dataset.size, stopping)


def _allocate(layout: Layout, rows: int) -> Samples:
    return Samples(
        _empty((rows, layout.features), np.uint8 if layout.kind == "records" else np.float32),
        _empty((rows, layout.target_columns), np.float32) if layout.target_columns else None,
        _empty((rows,), np.float32) if layout.weighted else None,
    )


def _empty(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    return np.frombuffer(own_pages(math.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)


def read_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """`map`, on threads that keep a little ahead. Results and errors come in order, whatever the timing."""
    pool = ThreadPoolExecutor(threads, "ranvier-read")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) == 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, none of which may be None. Another thread makes the next while this one is used."""
    with ThreadPoolExecutor(1, "ranvier-read") as pool:
        # A future that stayed in a variable would tie its error to this frame, and so keep files open.
        coming = [pool.submit(next, items, None)]
        while (item := coming.pop().result()) is not None:
            coming.append(pool.submit(next, items, None))
            yield item


def cache_in_memory(dataset: Dataset, most_bytes: float) -> Dataset:
    """The dataset, kept in memory from its first reading on if it takes at most `most_bytes`.

    A cached dataset must know its number of rows, so one that is not `counted` is read now.
    """
    return _Cached(dataset) if dataset.size <= most_bytes else dataset


class _Cached(Wrapper):
    def __init__(self, inner: Dataset) -> None:
        super().__init__(inner)
        self.in_memory = self.counted = True
        self._samples: Samples | None = None
        self._lock = threading.Lock()
        if not inner.counted:
            self.rows = len(self._all())
            if not self.rows:
                raise nothing_left(inner)

    def _all(self) -> Samples:
        with self._lock:
            if self._samples is None:
                self._samples = read_all(self.inner, threading.Event())
            return self._samples

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        return self._all() if stop - start == self.rows else slice_rows(self._all(), start, stop)


def nothing_left(dataset: Dataset) -> InputError:
    return InputError(
        f"{dataset.name}: no samples are left; relax the filter, or change the validation share"
    )


@dataclass(frozen=True)
class TargetSummary:
    min: float
    max: float
    whole: bool  # every target is a whole number


def targets_in_pieces(dataset: Dataset) -> Iterator[np.ndarray]:
    """Yield the targets in pieces, without reading inputs that are stored separately."""
    step = max(1, PIECE_BYTES // (32 + 8 * dataset.layout.target_columns))
    for start in range(0, dataset.slots, step):
        targets = dataset.read_targets(start, min(start + step, dataset.slots))
        if targets is None:
            raise InputError(f"{dataset.name} has no targets")
        yield targets


def summarize_targets(dataset: Dataset) -> TargetSummary:
    low, high, whole = np.inf, -np.inf, True
    for targets in targets_in_pieces(dataset):
        low, high = float(targets.min(initial=low)), float(targets.max(initial=high))
        whole = whole and bool((targets == np.rint(targets)).all())
    return TargetSummary(float(np.float32(low)), float(np.float32(high)), whole)

"""Cutting, joining and converting samples in memory."""

import math
import mmap
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, islice

import numpy as np

from ranvier.plan.samples import Samples, SparseRows

_GROWTH = 1.5


def slice_rows(samples: Samples, start: int, stop: int) -> Samples:
    """Consecutive rows, as views."""
    inputs = samples.inputs
    if isinstance(inputs, SparseRows):
        starts = inputs.starts[start : stop + 1]
        inputs = inputs.with_entries(starts - starts[0], slice(starts[0], starts[-1]))
    else:
        inputs = inputs[start:stop]
    labels = (None if each is None else each[start:stop] for each in (samples.targets, samples.weights))
    return Samples(inputs, *labels)


def own_pages(size: int) -> mmap.mmap:
    """Memory that is committed when written and released when freed. `malloc` keeps blocks up to 32 MB."""
    # A forked child must not share it. Windows has no fork, and would count a private mapping twice.
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # rows are read at random, which huge pages make cheaper
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


class _Growing:
    """An array that grows in place, so that joining does not hold both the pieces and the whole."""

    def __init__(self, pieces: float, room: int) -> None:
        """Reserves `pieces` times the first piece, up to `room` bytes. Windows counts all that as used."""
        self._pieces, self._room, self._size = pieces, room, 0
        self._bytes: bytearray | mmap.mmap = bytearray()
        self._empty: np.ndarray | None = None

    def extend(self, piece: np.ndarray | None) -> None:
        if piece is not None:
            start, self._size = self._size, self._size + piece.nbytes
            if self._pieces and self._size > len(self._bytes):
                wanted = self._size * _GROWTH if start else min(self._size * self._pieces, self._room)
                larger = own_pages(max(math.ceil(wanted), self._size))
                larger[:start] = memoryview(self._bytes)[:start]
                self._bytes = larger
            self._bytes[start : self._size] = piece.reshape(-1).view(np.uint8).data
            self._empty = piece[:0].copy()

    def array(self) -> np.ndarray | None:
        if self._empty is None:
            return None
        values = np.frombuffer(self._bytes, self._empty.dtype, self._size // self._empty.itemsize)
        return values.reshape(-1, *self._empty.shape[1:])


def _count_bytes(samples: Samples) -> int:
    rows = samples.inputs
    inputs = (rows.starts, rows.indices, rows.values) if isinstance(rows, SparseRows) else (rows,)
    return sum(each.nbytes for each in (*inputs, samples.targets, samples.weights) if each is not None)


def concatenate_samples(pieces: Iterable[Samples], room: int = 0) -> Samples:
    """A copy of the rows of one or more pieces with the same layout. `room` is a guess at its bytes."""
    pieces = iter(pieces)
    first = list(islice(pieces, 1))
    count = room / max(sum(map(_count_bytes, first)), 1)
    pieces = chain(iter(first), pieces)  # which lets go of the first when it has passed
    del first
    inputs, starts, values, targets, weights = (_Growing(count, room) for _ in range(5))
    entries = valued_entries = features = 0
    for piece in pieces:
        targets.extend(piece.targets)
        weights.extend(piece.weights)
        if not isinstance(piece.inputs, SparseRows):
            inputs.extend(piece.inputs)
            continue
        rows, features = piece.inputs, piece.inputs.features
        inputs.extend(rows.indices)
        starts.extend(rows.starts[:-1] + entries)
        if rows.values is not None:
            values.extend(np.ones(entries - valued_entries, np.float32))
            values.extend(rows.values)
            valued_entries = entries + len(rows.values)
        entries += len(rows.indices)
    if features:
        starts.extend(np.array([entries], np.int64))
        if values.array() is not None:
            values.extend(np.ones(entries - valued_entries, np.float32))
    whole, row_starts = inputs.array(), starts.array()
    if whole is None:
        raise ValueError("there are no pieces to join")
    all_inputs = whole if row_starts is None else SparseRows(row_starts, whole, values.array(), features)
    return Samples(all_inputs, targets.array(), weights.array())


def to_dense(rows: SparseRows) -> np.ndarray:
    """Entries that repeat a column are added, and their sum may be infinite."""
    dense = np.zeros((len(rows), rows.features), np.float32)
    cells = np.repeat(np.arange(len(rows)) * rows.features, np.diff(rows.starts)) + rows.indices
    with np.errstate(over="ignore"):
        np.add.at(dense.reshape(-1), cells, np.float32(1) if rows.values is None else rows.values)
    return dense


def to_sparse(dense: np.ndarray) -> SparseRows:
    rows, features = dense.shape
    cells = np.flatnonzero(dense != 0)
    starts = np.searchsorted(cells, np.arange(rows + 1) * features)
    values = dense.reshape(-1)[cells]
    return SparseRows(starts, (cells % features).astype(np.int32), unless_binary(values), features)


def unless_binary(values: np.ndarray) -> np.ndarray | None:
    """Kernels are faster without values, so drop them when all are 1."""
    return None if values.min(initial=1) == 1 == values.max(initial=1) else values


def row_of_entry(starts: np.ndarray, entry: int) -> int:
    return int(np.searchsorted(starts, entry, side="right")) - 1

"""Cells in a nameless temporary file, and their shuffling in bounded memory."""

import math
import tempfile
import threading
import weakref
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np

from ranvier.data.permutation import key_for, random_bits, shuffled
from ranvier.files import discard, writing_scratch
from ranvier.tables.cells import Cells

_BLOCK_BYTES = 2**17
_MOST_BYTES_IN_MEMORY = 2**20
# Each pile is an open file. One that is still too large is dealt again.
_MOST_PILES = 100
_LOAD_BYTES = 2**24


class Spill:
    """Written once, in order; then any thread can read any rows."""

    def __init__(self) -> None:
        self._file: Any = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        self.close = weakref.finalize(self, discard, self._file)
        self._lock = threading.Lock()
        self._edges, self._offsets = [0], [0]
        self._columns = 0
        self._texts: list[int] = []
        self.checksum = self.words = 0

    @property
    def rows(self) -> int:
        return self._edges[-1]

    @property
    def size(self) -> int:
        return self._offsets[-1]

    def rows_in(self, size: float) -> int:
        return max(1, int(size * self.rows / self.size))

    @property
    def block_rows(self) -> int:
        return self.rows_in(_BLOCK_BYTES)

    def append(self, cells: Cells) -> None:
        if not len(cells):
            return
        self._columns, self._texts = cells.values.shape[1], list(cells.words)
        self.words += sum(map(len, cells.words.values()))
        step = max(1, _BLOCK_BYTES * len(cells) // cells.size)
        for block in cells.cut(np.arange(step, len(cells), step)):
            content = b"".join(array.tobytes() for array in (block.values, *block.words.values()))
            with writing_scratch():
                self._file.write(content)
                self._file.flush()
            self.checksum = zlib.crc32(content, self.checksum)
            self._edges.append(self.rows + len(block))
            self._offsets.append(self.size + len(content))

    def read(self, start: int, stop: int) -> Cells:
        first, last = (bisect_right(self._edges, row) - 1 for row in (start, stop - 1))
        cells = Cells.joined([self._block(index) for index in range(first, last + 1)])
        return cells.cut(np.array([start, stop]) - self._edges[first])[1]

    def _block(self, index: int) -> Cells:
        with self._lock:
            self._file.seek(self._offsets[index])
            content = self._file.read(self._offsets[index + 1] - self._offsets[index])
        rows = self._edges[index + 1] - self._edges[index]
        values = np.frombuffer(content, np.float64, rows * self._columns).reshape(rows, -1)
        ends = values[:, self._texts].sum(axis=0).cumsum().astype(np.int64)
        words = np.split(np.frombuffer(content, np.int32, offset=values.nbytes), ends)
        return Cells(values, dict(zip(self._texts, words, strict=False)))


def reshuffled(spill: Spill, seed: int, buffer_bytes: float) -> Spill:
    """The same rows in a uniformly random order. The spill is used up."""
    result = Spill()
    for cells in _shuffled(spill, key_for(seed, "table"), buffer_bytes):
        result.append(cells)
    return result


def _shuffled(spill: Spill, key: int, buffer_bytes: float) -> Iterator[Cells]:
    if spill.size <= buffer_bytes or spill.rows < 2:
        if spill.rows:
            yield spill.read(0, spill.rows).take(shuffled(spill.rows, key, 0, spill.rows))
        spill.close()
        return
    piles = [Spill() for _ in range(min(math.ceil(1.2 * spill.size / buffer_bytes), _MOST_PILES))]
    step = spill.rows_in(_LOAD_BYTES)
    for start in range(0, spill.rows, step):
        rows = np.arange(start, min(start + step, spill.rows), dtype=np.uint64)
        choices = (random_bits(np.uint64(key), rows) % np.uint64(len(piles))).astype(np.uint8)
        dealt = spill.read(start, start + len(rows)).take(choices.argsort(kind="stable"))
        edges = np.bincount(choices, minlength=len(piles)).cumsum()[:-1]
        for pile, cells in zip(piles, dealt.cut(edges), strict=True):
            pile.append(cells)
    spill.close()
    for number, pile in enumerate(piles):
        yield from _shuffled(pile, key_for(key, "pile", number), buffer_bytes)

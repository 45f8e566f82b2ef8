"""Shuffling and interleaving series of rows, however long they are."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ranvier.data.cells import Cells, CellStore
from ranvier.data.permutation import derive_key, permute, random_bits

_PIECE_ROWS = 2**16
_LOAD_BYTES = 2**24
_MOST_PILES = 100  # each is an open file


def shuffle_on_disk(
    pieces: Iterable[Cells], size: float, buffer_bytes: float, key: int, folder: Path | None = None
) -> Iterator[Cells]:
    """The rows of pieces of about `size` bytes in all, in a uniformly random order.

    Each row goes to a random pile, and each pile is shuffled in the same way until it fits the buffer.
    """
    if size <= buffer_bytes:
        for load in _join_pieces(pieces, math.inf):
            yield load.take(permute(len(load), key, 0, len(load)))
        return
    piles = [CellStore(folder) for _ in range(min(math.ceil(1.2 * size / buffer_bytes), _MOST_PILES))]
    start = 0
    for load in _join_pieces(pieces, _LOAD_BYTES):
        bits = random_bits(np.uint64(key), np.arange(start, start + len(load), dtype=np.uint64))
        choices = (bits % np.uint64(len(piles))).astype(np.uint8)
        edges = np.bincount(choices, minlength=len(piles)).cumsum()[:-1]
        for pile, cells in zip(piles, load.take(choices.argsort(kind="stable")).cut(edges), strict=True):
            pile.append(cells)
        start += len(load)
    for number, pile in enumerate(piles):
        size = pile.size if pile.rows > 1 else 0  # a single row may be larger than the buffer
        yield from shuffle_on_disk(pile.drain(), size, buffer_bytes, derive_key(key, "pile", number), folder)


def _join_pieces(pieces: Iterable[Cells], size: float) -> Iterator[Cells]:
    """Join pieces into groups of at least `size` bytes. The last group may be smaller."""
    held, held_bytes = [], 0
    for piece in pieces:
        held.append(piece)
        if (held_bytes := held_bytes + piece.size) >= size:
            load, held, held_bytes = Cells.join(held), [], 0
            yield load
    if held_bytes:
        load, held = Cells.join(held), []
        yield load


def interleave_series(series: Sequence[Iterable[np.ndarray]], lengths: Sequence[int]) -> Iterator[np.ndarray]:
    """The rows of several series, each in its order, and spread evenly if it has about its length."""
    iterators = [iter(each) for each in series]
    held: dict[int, np.ndarray] = {}
    total, given, due = sum(lengths), [0] * len(series), 0
    going = list(range(len(series)))
    while going:
        due += _PIECE_ROWS
        rows, times = [], []
        for index in list(going):
            while (wanted := due * lengths[index] // total - given[index]) > 0:
                piece = held.pop(index) if index in held else next(iterators[index], None)
                if piece is None:
                    going.remove(index)
                    break
                if len(piece) > wanted:
                    piece, held[index] = piece[:wanted], piece[wanted:]
                rows.append(piece)
                times.append((given[index] + 0.5 + np.arange(len(piece))) / lengths[index])
                given[index] += len(piece)
        if rows:
            yield np.concatenate(rows).take(np.concatenate(times).argsort(kind="stable"), axis=0)

"""Tensors that only the leader has a file for, or of which each rank has some columns.

They travel a few rows at a time, so that no rank ever holds one whole.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, cast

import numpy as np

from ranvier.cluster.exchanges import share_of, shares
from ranvier.cluster.ranks import Ranks

# An array, or a matrix that has `shape` and `dtype`, and gives an array for a slice of its rows.
Tensor = Any

_BLOCK_BYTES = 2**24


def bytes_of(tensor: Tensor) -> int:
    return int(math.prod(tensor.shape) * tensor.dtype.itemsize)


def blocks_of(tensor: Tensor) -> Iterator[np.ndarray]:
    """The tensor as contiguous blocks of rows, in order."""
    if isinstance(tensor, np.ndarray):
        yield np.ascontiguousarray(tensor)
    else:
        yield from (np.ascontiguousarray(tensor[rows]) for rows in _row_blocks(tensor))


def _row_blocks(matrix: Tensor) -> list[slice]:
    rows = matrix.shape[0]
    step = max(1, _BLOCK_BYTES * rows // max(bytes_of(matrix), 1))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def receive(ranks: Ranks, tensor: Tensor, is_split: bool) -> np.ndarray:
    """This rank's columns, or all of them. Every rank has an array already, but only the leader can read."""
    columns = share_of(tensor.shape[-1], ranks) if is_split and tensor.shape else None
    if isinstance(tensor, np.ndarray):
        return np.ascontiguousarray(tensor[..., columns]) if columns else tensor
    own = np.empty((tensor.shape[0], columns.stop - columns.start) if columns else tensor.shape, tensor.dtype)
    cuts = list(accumulate(shares(tensor.shape[1], ranks.size)))[:-1]
    for rows in _row_blocks(tensor):
        if ranks.rank:
            own[rows] = ranks.swap({}, [0])[0]
        else:
            own[rows], *others = np.hsplit(tensor[rows], cuts) if columns else [tensor[rows]] * ranks.size
            ranks.swap(dict(enumerate(others, 1)), [])
        ranks.gather(None)  # or the leader would run ahead, and MPI hold what it has sent
    return own


def with_whole(
    ranks: Ranks,
    function: Callable[..., None],
    groups: Sequence[Mapping[str, np.ndarray]],
    is_split: Callable[[str], bool],
) -> None:
    """On the leader, call a function with each group of tensors. The others send rows as it asks for them."""
    split = [(number, name) for number, group in enumerate(groups) for name in group if is_split(name)]
    widths = np.sum(ranks.gather([groups[number][name].shape[-1] for number, name in split]), axis=0)

    def fetch(number: int, name: str, rows: slice) -> np.ndarray:
        ranks.leaders((number, name, rows))
        parts = ranks.swap(dict[int, np.ndarray](), ranks.others)
        return np.concatenate([groups[number][name][rows], *(parts[rank] for rank in ranks.others)], axis=-1)

    if ranks.rank:
        while request := ranks.leaders(cast(Any, None)):
            number, name, rows = request
            ranks.swap({0: groups[number][name][rows]}, [])
        return
    wholes: list[dict[str, Tensor]] = [dict(group) for group in groups]
    for (number, name), width in zip(split, widths.tolist(), strict=True):
        own = groups[number][name]
        joined = _Joined((len(own), width), own.dtype, partial(fetch, number, name))
        wholes[number][name] = joined if own.ndim == 2 else joined[:]
    function(*wholes)
    ranks.leaders(None)


class _Joined:
    def __init__(self, shape: tuple[int, int], dtype: np.dtype, fetch: Callable[..., np.ndarray]) -> None:
        self.shape, self.dtype, self._fetch = shape, dtype, fetch

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._fetch(rows)

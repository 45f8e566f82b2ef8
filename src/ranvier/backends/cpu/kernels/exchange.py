"""Kernels that copy tiled matrices to and from plain arrays, for Python code.

Each group of `group_width` columns starts on a tile. With `places`, the plain rows are in unsorted order.
"""

import numpy as np

from ranvier.backends.cpu.kernels import machine
from ranvier.backends.cpu.kernels.frames import (
    DONE,
    Matrix,
    Span,
    Work,
    block,
    given_place,
    items,
    prefetch_row,
    setting,
)
from ranvier.backends.cpu.kernels.simd import TILE, load, splat, store
from ranvier.system.jit import inlined

ALWAYS = -1  # a value of `when`, which is otherwise the column of the setting that enables the call
AHEAD = 6  # rows to prefetch ahead; in a plain array they are too far apart for the hardware prefetcher


def store_plain(
    work: Work,
    plain: Span,
    source: Matrix,
    row_stride: int,
    column_stride: int,
    group_width: int,
    places: Span,
    when: int,
) -> int:
    if when != ALWAYS and not setting(work, when):
        return DONE
    result, values = items(plain, np.float32), block(source, work, work.tile)
    column, lanes = _locate_tile(work.tile, group_width)
    for row in range(work.stop - work.start):
        at = given_place(work, places, work.start + row) * row_stride + column * column_stride
        if lanes == TILE and column_stride == 1:
            prefetch_row(result, at + AHEAD * row_stride)
            store(result, at, load(values, row * TILE))
        else:
            for lane in range(lanes):
                result[np.uint64(at + lane * column_stride)] = values[np.uint64(row * TILE + lane)]
    return DONE


def load_plain(
    work: Work, out: Matrix, plain: Span, row_stride: int, column_stride: int, group_width: int, places: Span
) -> int:
    result, values = block(out, work, work.tile), items(plain, np.float32)
    column, lanes = _locate_tile(work.tile, group_width)
    for row in range(work.stop - work.start):
        at = given_place(work, places, work.start + row) * row_stride + column * column_stride
        if lanes == TILE and column_stride == 1:
            prefetch_row(values, at + AHEAD * row_stride)
            store(result, row * TILE, load(values, at))
        else:
            store(result, row * TILE, splat(0.0))
            for lane in range(lanes):
                result[np.uint64(row * TILE + lane)] = values[np.uint64(at + lane * column_stride)]
    return DONE


@inlined
def _locate_tile(tile: int, group_width: int) -> tuple[int, int]:
    """Return the tile's first column in the plain array, and its number of columns."""
    group, within = divmod(tile, (group_width + TILE - 1) // TILE)
    return group * group_width + within * TILE, min(TILE, group_width - within * TILE)


def call_host(work: Work, function: int, when: int) -> int:
    if when != ALWAYS and not setting(work, when):
        return DONE
    return machine.call(function, (work.settings, work.batch_rows))

"""Kernels that pick, for each row, one of several runs of columns."""

import numpy as np

from ranvier.backends.cpu.kernels.frames import DONE, Matrix, Span, Work, block, items
from ranvier.backends.cpu.kernels.simd import TILE, splat, store
from ranvier.jit import inlined


def load_buckets(work: Work, out: Matrix, bounds: Span, by_entries: Span, views: int) -> int:
    result, limits, buckets = block(out, work, 0), items(bounds, np.int64), items(by_entries, np.int64)
    for row in range(work.start, work.stop):
        at = (row - work.start) * TILE
        store(result, at, splat(0.0))
        result[at] = buckets[(limits[2 * row + 1] - limits[2 * row]) // views]
    return DONE


def pick(work: Work, out: Matrix, source: Matrix, buckets: Matrix, views: int) -> int:
    units, chosen = out.width // views, block(buckets, work, 0)
    for at in range(0, (work.stop - work.start) * TILE, TILE):
        store(block(out, work, work.tile), at, splat(0.0))
        for view in range(views):
            start = view * (source.width // views) + int(chosen[at]) * units
            _copy_run(work, out, view * units, source, start, units, at)
    return DONE


def spread(work: Work, out: Matrix, source: Matrix, buckets: Matrix, views: int) -> int:
    units, chosen = source.width // views, block(buckets, work, 0)
    for at in range(0, (work.stop - work.start) * TILE, TILE):
        store(block(out, work, work.tile), at, splat(0.0))
        for view in range(views):
            start = view * (out.width // views) + int(chosen[at]) * units
            _copy_run(work, out, start, source, view * units, units, at)
    return DONE


@inlined
def _copy_run(
    work: Work, out: Matrix, out_start: int, source: Matrix, source_start: int, width: int, at: int
) -> None:
    """Copy one row's columns from one start to the other, as far as they fall in this tile of `out`."""
    result = block(out, work, work.tile)
    column, end = max(out_start, work.tile * TILE), min(out_start + width, (work.tile + 1) * TILE)
    while column < end:
        origin = column - out_start + source_start
        values, count = block(source, work, origin // TILE), min(end - column, TILE - origin % TILE)
        for lane in range(count):
            result[np.uint64(at + column % TILE + lane)] = values[np.uint64(at + origin % TILE + lane)]
        column += count

"""Kernels for indices. `runs` holds, for each row, its index and the end of its run of equal indices."""

import numpy as np

from ranvier.backends.cpu.kernels.elementwise import mix
from ranvier.backends.cpu.kernels.frames import (
    DONE,
    Matrix,
    Span,
    Work,
    block,
    cell_at,
    items,
    lanes_used,
    setting,
)
from ranvier.backends.cpu.kernels.simd import TILE, load, splat, store
from ranvier.plan.operands import STEP
from ranvier.system.jit import inlined


def load_index(work: Work, out: Matrix, indices: Span, order: Span, first_column: int, columns: int) -> int:
    source, samples = items(indices, np.int32), items(order, np.int64)[work.first :]
    result = block(out, work, work.tile)
    for row in range(work.start, work.stop):
        at, given = (row - work.start) * TILE, samples[row] * columns + first_column + work.tile * TILE
        store(result, at, splat(0.0))
        for lane in range(lanes_used(out, work.tile)):
            result[np.uint64(at + lane)] = source[np.uint64(given + lane)]
    return DONE


def sample(
    work: Work, out: Matrix, indices: Matrix, count: int, key: int, skew: int, halvings: int, by_step: int
) -> int:
    """Draw hashed random indices below `count`, as the plan's `Sample` operation defines them.

    Without `indices`, every row gets the same draws.
    """
    result, given = block(out, work, work.tile), block(indices, work, 0)
    start = key + (np.int64(setting(work, STEP)) if by_step else 0)
    for row in range(work.stop - work.start):
        if row and not indices.size:
            store(result, row * TILE, load(result, 0))
            continue
        store(result, row * TILE, splat(0.0))
        for lane in range(lanes_used(out, work.tile)):
            bits = mix(np.uint32(start + 0x9E3779B9 * (work.tile * TILE + lane)))
            for column in range(indices.width if indices.size else 0):
                bits = mix(np.uint32(bits ^ np.uint32(given[cell_at(indices, row, column)])))
            choice = np.int64(np.uint32(mix(bits)))
            shift = 32 + ((choice >> 8) % halvings if choice & 255 < skew else 0)
            result[row * TILE + lane] = np.uint64(np.uint32(bits)) * np.uint64(count) >> np.uint64(shift)
    return DONE


def find_runs(work: Work, runs: Span, index: Matrix) -> int:
    result, given, end = items(runs, np.int32), block(index, work, 0), work.stop
    for row in range(work.stop - 1, work.start - 1, -1):
        result[2 * row] = given[(row - work.start) * TILE]
        if result[2 * row] != result[2 * end - 2]:
            end = row + 1
        result[2 * row + 1] = end
    return DONE


def gather(work: Work, out: Matrix, source: Matrix, runs: Span, views: int) -> int:
    units, indices = out.width // views, items(runs, np.int32)[2 * work.start :]
    for row in range(work.stop - work.start):
        store(block(out, work, work.tile), row * TILE, splat(0.0))
        for view in range(views):
            start = view * (source.width // views) + indices[2 * row] * units
            _copy_run(work, out, view * units, source, start, units, row * TILE)
    return DONE


def scatter(work: Work, out: Matrix, source: Matrix, runs: Span, views: int) -> int:
    units, indices = source.width // views, items(runs, np.int32)[2 * work.start :]
    for row in range(work.stop - work.start):
        store(block(out, work, work.tile), row * TILE, splat(0.0))
        for view in range(views):
            start = view * (out.width // views) + indices[2 * row] * units
            _copy_run(work, out, start, source, view * units, units, row * TILE)
    return DONE


@inlined
def _copy_run(
    work: Work, out: Matrix, out_start: int, source: Matrix, source_start: int, width: int, at: int
) -> None:
    """Copy `width` columns of the row at offset `at`, but only those that fall in this tile of `out`."""
    result = block(out, work, work.tile)
    column, end = max(out_start, work.tile * TILE), min(out_start + width, (work.tile + 1) * TILE)
    while column < end:
        origin = column - out_start + source_start
        values, count = block(source, work, origin // TILE), min(end - column, TILE - origin % TILE)
        for lane in range(count):
            result[np.uint64(at + column % TILE + lane)] = values[np.uint64(at + origin % TILE + lane)]
        column += count

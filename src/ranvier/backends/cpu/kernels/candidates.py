"""Kernels for a sampled layer: each row of the batch lists the same number of table rows, its candidates."""

import numpy as np

from ranvier.backends.cpu.kernels.frames import DONE, Matrix, Span, Work, block, items, lanes_used, whole
from ranvier.backends.cpu.kernels.simd import TILE, fma, load, splat, store, sum_of_lanes


def dot_rows(work: Work, out: Matrix, inputs: Matrix, table: Matrix, indices: Span) -> int:
    """out[row, column] = inputs[row] · table[indices[row, column]]."""
    result, given, rows = block(out, work, work.tile), block(inputs, work, 0), whole(table, work, 0)
    entries, tiles = items(indices, np.uint32), (table.width + TILE - 1) // TILE
    for row in range(work.stop - work.start):
        first = (work.start + row) * out.width + work.tile * TILE
        store(result, row * TILE, splat(0.0))
        for lane in range(lanes_used(out, work.tile)):
            at, total = entries[np.uint64(first + lane)] * TILE, splat(0.0)
            for tile in range(tiles):
                own = load(given, tile * inputs.tile_stride + row * TILE)
                total = fma(load(rows, tile * table.tile_stride + at), own, total)
            result[np.uint64(row * TILE + lane)] = sum_of_lanes(total)
    return DONE


def copy_amounts(work: Work, values: Span, source: Matrix) -> int:
    """Copy each row of `source` to the values of that row's sparse entries."""
    amounts = items(values, np.float32)
    for tile in range((source.width + TILE - 1) // TILE):
        given = block(source, work, tile)
        for row in range(work.stop - work.start):
            first = (work.start + row) * source.width + tile * TILE
            for lane in range(lanes_used(source, tile)):
                amounts[np.uint64(first + lane)] = given[np.uint64(row * TILE + lane)]
    return DONE

"""Kernels for sums of squares and for max-norm constraints."""

import math

import numpy as np

from ranvier.backends.cpu.kernels.frames import (
    DONE,
    MATRIX,
    Matrix,
    Span,
    Work,
    block,
    items,
    own_part,
    setting,
    whole,
)
from ranvier.backends.cpu.kernels.machine import array_at, on_stack
from ranvier.backends.cpu.kernels.simd import TILE, fma, load, splat, store, sum_of_lanes


def add_squares(work: Work, sums: Matrix, source: Matrix) -> int:
    """sums += the squares of the block's rows."""
    rows, out, total = block(source, work, work.tile), own_part(sums, work, work.tile), splat(0.0)
    for at in range(0, (work.stop - work.start) * TILE, TILE):
        total = fma(load(rows, at), load(rows, at), total)
    store(out, 0, load(out, 0) + total)
    return DONE


def drain_into_setting(work: Work, column: int, all_sums: Span) -> int:
    """Add up the sums from `add_squares` in a fixed order, store the total in a setting, and zero them."""
    matrices, total = items(all_sums, MATRIX), 0.0
    for i in range(len(matrices)):
        for tile in range((matrices[i].width + TILE - 1) // TILE):
            sums = whole(matrices[i], work, tile)
            for part in range(matrices[i].parts):
                total += sum_of_lanes(load(sums, part * matrices[i].part_stride))
                store(sums, part * matrices[i].part_stride, splat(0.0))
    array_at(work.settings, column + 1, np.float64)[column] = total
    return DONE


def limit_columns(work: Work, weights: Matrix, rows: int, limit_column: int) -> int:
    """Scale down each column of the tile whose L2 norm exceeds the limit."""
    values, limit, total = whole(weights, work, work.tile), setting(work, limit_column), splat(0.0)
    for at in range(0, rows * TILE, TILE):
        total = fma(load(values, at), load(values, at), total)
    factors, too_long = on_stack(TILE, np.float32), False
    store(factors, 0, total)
    for lane in range(TILE):
        too_long |= factors[lane] > limit * limit
        factors[lane] = limit / max(math.sqrt(factors[lane]), limit)
    for at in range(0, rows * TILE if too_long else 0, TILE):
        store(values, at, load(values, at) * load(factors, 0))
    return DONE


def limit_rows(work: Work, weights: Matrix, limit_column: int) -> int:
    """Scale down each row whose L2 norm, over all tiles, exceeds the limit.

    This is for a narrow layer, whose weights are stored transposed, with a row for each unit.
    """
    values, limit = block(weights, work, 0), setting(work, limit_column)
    end = (weights.width + TILE - 1) // TILE * weights.tile_stride
    for first in range(0, (work.stop - work.start) * TILE, TILE):
        total = splat(0.0)
        for at in range(first, end, weights.tile_stride):
            total = fma(load(values, at), load(values, at), total)
        factor = splat(limit / max(math.sqrt(sum_of_lanes(total)), limit))
        for at in range(first, end, weights.tile_stride):
            store(values, at, load(values, at) * factor)
    return DONE

"""Sums of squares."""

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
    """Add up what `add_squares` gave in a fixed order, and leave it zero for the next step."""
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
    """Shorten each column of the tile to the limit."""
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
    """The same for the block's rows, in all tiles, which are the units of a narrow layer."""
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

"""Matrix products. The tiled layout is already the packed form that they want, so nothing is copied."""

from typing import Any

import numpy as np

from ranvier.backends.cpu.kernels.frames import DONE, Matrix, Work, block, lanes_used, own_part, whole
from ranvier.backends.cpu.kernels.machine import on_stack
from ranvier.backends.cpu.kernels.simd import (
    LANES,
    LINE,
    ROWS,
    TILE,
    add_outer,
    add_row_sums,
    fma,
    load,
    load_rows,
    prefetch,
    splat,
    stack,
    store,
    transpose,
)
from ranvier.jit import inlined

PANEL = 4096  # floats of the right operand that stay in L1 while a block's rows go by
DEPTH = PANEL // TILE
HALF = ROWS // 2


def multiply(work: Work, out: Matrix, left: Matrix, right: Matrix, bias: Matrix) -> int:
    """out = left @ right + bias. The bias may be left out."""
    result, weights = block(out, work, work.tile), whole(right, work, work.tile)
    start = load(whole(bias, work, work.tile), 0) if bias.size else splat(0.0)
    for k in range(0, left.width, DEPTH):
        _add_panel(
            work, result, left, k, weights[k * TILE :], start, weights[(k + DEPTH) * TILE :], TILE * TILE
        )
    return DONE


def multiply_transposed(work: Work, out: Matrix, left: Matrix, right: Matrix) -> int:
    """out = left @ right.T, transposing a panel at a time. `right` has whole tiles of rows."""
    result, panel = block(out, work, work.tile), on_stack(PANEL, np.float32)
    weights = whole(right, work, 0)[work.tile * TILE * TILE :]
    for k in range(0, left.width, DEPTH):
        for j in range(0, min(DEPTH, left.width - k), LANES):
            at = (k + j) // TILE * right.tile_stride + j % TILE
            for i in range(0, TILE, LANES):
                transpose(panel, j * TILE + i, weights, at + i * TILE)
        upcoming = weights[(k + DEPTH) // TILE * right.tile_stride :]
        _add_panel(work, result, left, k, panel, splat(0.0), upcoming, right.tile_stride)
    return DONE


@inlined
def _add_panel(
    work: Work, out: Any, left: Matrix, k: int, panel: Any, start: Any, upcoming: Any, upcoming_stride: int
) -> None:
    """Add left[:, k : k + DEPTH] @ panel to `out`, or to `start` when k is 0, and fetch the next panel."""
    rows, depth = work.stop - work.start, min(DEPTH, left.width - k)
    inputs = block(left, work, k // TILE)
    groups = rows // ROWS
    fetched, to_fetch = 0, PANEL if k + DEPTH < left.width else 0
    for row in range(0, groups * ROWS, ROWS):
        while fetched * groups < to_fetch * (row // ROWS + 1):
            prefetch(upcoming, fetched // (TILE * TILE) * upcoming_stride + fetched % (TILE * TILE))
            fetched += LINE
        sums = load_rows(out, row * TILE, ROWS) if k else stack(start, ROWS)
        store(out, row * TILE, _along_rows(sums, inputs, row * TILE, left.tile_stride, panel, depth))
    for row in range(groups * ROWS, rows):
        total = load(out, row * TILE) if k else start
        store(out, row * TILE, _along_rows(total, inputs, row * TILE, left.tile_stride, panel, depth))


@inlined
def _along_rows(sums: Any, inputs: Any, at: int, tile_stride: int, panel: Any, depth: int) -> Any:
    for k in range(0, depth, TILE):
        for lane in range(min(TILE, depth - k)):
            sums = add_outer(sums, inputs, at + lane, TILE, load(panel, (k + lane) * TILE))
        at += tile_stride
    return sums


def multiply_narrow(work: Work, out: Matrix, left: Matrix, right: Matrix, bias: Matrix) -> int:
    """out = left @ right.T + bias as dot products, for an `out` much narrower than a tile.

    Rows are taken in whole groups: those past the block's end exist, and nothing reads them.
    """
    result, inputs, weights = block(out, work, 0), block(left, work, 0), whole(right, work, 0)
    start = load(whole(bias, work, 0), 0) if bias.size else splat(0.0)
    tiles, grouped_units = (left.width + TILE - 1) // TILE, out.width // HALF * HALF
    for first in range(0, (work.stop - work.start) * TILE, ROWS * TILE):
        store(result, first, stack(start, ROWS))
        for unit in range(0, grouped_units, HALF):
            for at in range(first, first + ROWS * TILE, 2 * TILE):
                upper = lower = stack(splat(0.0), HALF)
                for tile in range(tiles):
                    units = load_rows(weights, tile * right.tile_stride + unit * TILE, HALF)
                    upper = fma(units, load(inputs, tile * left.tile_stride + at), upper)
                    lower = fma(units, load(inputs, tile * left.tile_stride + at + TILE), lower)
                add_row_sums(result, at + unit, 1, upper)
                add_row_sums(result, at + TILE + unit, 1, lower)
        for unit in range(grouped_units, out.width):
            sums = stack(splat(0.0), ROWS)
            for tile in range(tiles):
                rows = load_rows(inputs, tile * left.tile_stride + first, ROWS)
                sums = fma(rows, load(weights, tile * right.tile_stride + unit * TILE), sums)
            add_row_sums(result, first + unit, TILE, sums)
    return DONE


def add_block_gradient(work: Work, gradient: Matrix, left: Matrix, right: Matrix) -> int:
    """gradient += left.T @ right, over the current block of the batch."""
    out, deltas = own_part(gradient, work, work.tile), block(right, work, work.tile)
    for tile in range((left.width + TILE - 1) // TILE):
        inputs, columns = block(left, work, tile), lanes_used(left, tile)
        _add_columns(out[tile * TILE * TILE :], inputs, columns, deltas, work.stop - work.start, True)
    return DONE


def batch_gradient(work: Work, gradient: Matrix, left: Matrix, right: Matrix) -> int:
    """The current block of gradient = left.T @ right, over the whole batch. Blocks start on a tile."""
    out, deltas = block(gradient, work, work.tile), whole(right, work, work.tile)
    for row in range(0, work.batch_rows, DEPTH):
        rows = min(DEPTH, work.batch_rows - row)
        for k in range(work.start, work.stop, TILE):
            inputs, columns = whole(left, work, k // TILE)[row * TILE :], min(TILE, work.stop - k)
            _add_columns(out[(k - work.start) * TILE :], inputs, columns, deltas[row * TILE :], rows, row > 0)
    return DONE


@inlined
def _add_columns(out: Any, inputs: Any, columns: int, deltas: Any, rows: int, adding: bool) -> None:
    """Row k of `out` gets the sum of inputs[row, k] * deltas[row]."""
    grouped = columns // ROWS * ROWS
    for k in range(0, grouped, ROWS):
        sums = load_rows(out, k * TILE, ROWS) if adding else stack(splat(0.0), ROWS)
        store(out, k * TILE, _down_columns(sums, inputs, k, deltas, rows))
    for k in range(grouped, columns):
        total = load(out, k * TILE) if adding else splat(0.0)
        store(out, k * TILE, _down_columns(total, inputs, k, deltas, rows))


@inlined
def _down_columns(sums: Any, inputs: Any, k: int, deltas: Any, rows: int) -> Any:
    for row in range(rows):
        sums = add_outer(sums, inputs, row * TILE + k, 1, load(deltas, row * TILE))
    return sums


def add_bias_gradient(work: Work, gradient: Matrix, deltas: Matrix, views: int) -> int:
    """gradient += the sum of the block's rows, in each view."""
    tiles, end = (gradient.width + TILE - 1) // TILE, (work.stop - work.start) * TILE
    even = odd = splat(0.0)
    for view in range(views):
        rows = block(deltas, work, view * tiles + work.tile)
        for at in range(0, end - TILE, 2 * TILE):
            even += load(rows, at)
            odd += load(rows, at + TILE)
        if end % (2 * TILE):
            even += load(rows, end - TILE)
    out = own_part(gradient, work, work.tile)
    store(out, 0, load(out, 0) + (even + odd))
    return DONE

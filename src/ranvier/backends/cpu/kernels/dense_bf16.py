"""Matrix products of operands rounded to bf16, with float32 sums.

The dot instruction adds two products at once, from pairs of bf16 numbers packed into 32 bits. Values arrive
as rounded copies, whose rows take PAIRS floats. Weights are rounded a panel at a time as they are loaded into
L1. That costs as much as a few rows, and no second copy of them has to be kept up to date.
"""

from typing import Any

import numpy as np

from ranvier.backends.cpu.kernels.dense import ADD
from ranvier.backends.cpu.kernels.frames import (
    DONE,
    Matrix,
    Work,
    block,
    half_used,
    own_part,
    prefetch_row,
    prefetch_streams,
    whole,
)
from ranvier.backends.cpu.kernels.machine import on_stack
from ranvier.backends.cpu.kernels.simd import (
    LANES,
    ROWS,
    TILE,
    add_outer_pairs,
    first_half,
    load,
    load_rows,
    pair_columns,
    pair_rows,
    splat,
    stack,
    store,
    transpose,
)
from ranvier.system.jit import inlined

PAIRS = TILE // 2  # bf16 pairs in a row of a tile
DEPTH = 2 * TILE  # steps of a sum in one panel
PANEL, STRIP = DEPTH * PAIRS, LANES * TILE


def round_values(work: Work, by_columns: Matrix, by_rows: Matrix, source: Matrix) -> int:
    """Write two bf16 copies, which pair adjacent columns and adjacent rows. Either may be left out."""
    values, rows = block(source, work, work.tile), work.stop - work.start
    columns_out, rows_out = block(by_columns, work, work.tile), block(by_rows, work, work.tile)
    for row in range(0, rows, 2):
        even, odd = load(values, row * TILE), load(values, (row + 1) * TILE) if row + 1 < rows else splat(0.0)
        if by_columns.size:
            store(columns_out, row * PAIRS, pair_columns(even, odd))
        if by_rows.size:
            store(rows_out, row * PAIRS, pair_rows(even, odd))
    return DONE


def multiply(work: Work, out: Matrix, left: Matrix, right: Matrix, bias: Matrix) -> int:
    """out = left @ right + bias, where `left` has pairs of columns. The bias may be left out."""
    panel, weights = on_stack(PANEL, np.float32), whole(right, work, work.tile)
    start = load(whole(bias, work, work.tile), 0) if bias.size else splat(0.0)
    for k in range(0, left.width, DEPTH):
        for j in range(0, min(DEPTH, left.width - k), 2):
            at = (k + j) * TILE
            store(panel, j * PAIRS, pair_rows(load(weights, at), load(weights, at + TILE)))
        upcoming = weights[(k + DEPTH) * TILE if k + DEPTH < left.width else right.tile_stride :]
        _add_panel(work, out, left, k, panel, start, upcoming, TILE * TILE)
    return DONE


def multiply_transposed(work: Work, out: Matrix, left: Matrix, right: Matrix) -> int:
    """out = left @ right.T, where `left` has pairs of columns. `right` has whole tiles of rows."""
    panel, strip = on_stack(PANEL, np.float32), on_stack(STRIP, np.float32)
    weights = whole(right, work, 0)[work.tile * TILE * TILE :]
    for k in range(0, left.width, DEPTH):
        for i in range(0, TILE, LANES):
            for row in range(LANES):
                at = k // TILE * right.tile_stride + (i + row) * TILE
                second = load(weights, at + right.tile_stride) if k + TILE < left.width else splat(0.0)
                store(strip, row * TILE, pair_columns(load(weights, at), second))
            for j in range(0, (min(DEPTH, left.width - k) + 1) // 2, LANES):
                transpose(panel, j * TILE + i, strip, j)
        upcoming = weights[
            (k + DEPTH) // TILE * right.tile_stride if k + DEPTH < left.width else TILE * TILE :
        ]
        _add_panel(work, out, left, k, panel, splat(0.0), upcoming, right.tile_stride)
    return DONE


@inlined
def _add_panel(
    work: Work, out: Matrix, left: Matrix, k: int, panel: Any, start: Any, upcoming: Any, upcoming_stride: int
) -> None:
    """Add left[:, k : k + DEPTH] @ panel to `out`, or to `start` when k is 0, and fetch the next weights.

    Buffers hold whole groups of ROWS rows, and nothing reads the rows after the batch's last.
    """
    result, inputs = block(out, work, work.tile), block(left, work, k // TILE)
    rows, pairs = work.stop - work.start, (min(DEPTH, left.width - k) + 1) // 2
    fetched, narrow = 0, half_used(out, work.tile)
    for row in range(0, rows, ROWS):
        while fetched * rows < DEPTH * (row + ROWS):
            prefetch_row(upcoming, fetched // TILE * upcoming_stride + fetched % TILE * TILE)
            fetched += 1
        sums = load_rows(result, row * TILE, ROWS) if k else stack(start, ROWS)
        if narrow:
            store(result, row * TILE, _along_rows(first_half(sums), inputs, row, left, panel, pairs))
        else:
            store(result, row * TILE, _along_rows(sums, inputs, row, left, panel, pairs))


@inlined
def _along_rows(sums: Any, inputs: Any, row: int, left: Matrix, panel: Any, pairs: int) -> Any:
    at = row * PAIRS
    for first in range(0, pairs, PAIRS):
        for pair in range(min(PAIRS, pairs - first)):
            sums = add_outer_pairs(sums, inputs, at + pair, PAIRS, load(panel, (first + pair) * TILE))
        at += left.tile_stride
    return sums


def add_block_gradient(work: Work, gradient: Matrix, left: Matrix, right: Matrix) -> int:
    """gradient += left.T @ right, over the current block of the batch. Both have pairs of rows."""
    out, out_grads = own_part(gradient, work, work.tile), block(right, work, work.tile)
    pairs = (work.stop - work.start + 1) // 2
    for k in range(0, left.width, TILE):
        inputs, columns = block(left, work, k // TILE), min(TILE, left.width - k)
        _add_columns(
            work, out[k * TILE :], right, inputs, out_grads, pairs, columns, ADD, inputs[left.tile_stride :]
        )
    return DONE


def batch_gradient(work: Work, gradient: Matrix, left: Matrix, right: Matrix) -> int:
    """Compute one block of gradient = left.T @ right, over the whole batch. Blocks start on a tile."""
    out, out_grads = block(gradient, work, work.tile), whole(right, work, work.tile)
    for k in range(work.start, work.stop, TILE):
        inputs, columns = whole(left, work, k // TILE), min(TILE, work.stop - k)
        for row in range(0, work.batch_rows, DEPTH):
            at, pairs = row * PAIRS, (min(DEPTH, work.batch_rows - row) + 1) // 2
            own, fresh_row = out[(k - work.start) * TILE :], ADD if row else k
            _add_columns(
                work,
                own,
                right,
                inputs[at:],
                out_grads[at:],
                pairs,
                columns,
                fresh_row,
                inputs[at + pairs * TILE :],
            )
    return DONE


@inlined
def _add_columns(
    work: Work,
    out: Any,
    right: Matrix,
    inputs: Any,
    out_grads: Any,
    pairs: int,
    columns: int,
    fresh_row: int,
    upcoming: Any,
) -> None:
    """Add the sum of inputs[:, k] * out_grads to row k of `out`, in whole groups of ROWS rows.

    `fresh_row` has the same meaning as in `dense._add_columns`.
    """
    adding, narrow = fresh_row == ADD, half_used(right, work.tile)
    for k in range(0, columns, ROWS):
        for row in range(k, k + ROWS):
            prefetch_row(upcoming, row * TILE)
            if not adding:
                prefetch_streams(work, fresh_row + row)
        sums = load_rows(out, k * TILE, ROWS) if adding else stack(splat(0.0), ROWS)
        if narrow:
            store(out, k * TILE, _down_columns(first_half(sums), inputs, k, out_grads, pairs))
        else:
            store(out, k * TILE, _down_columns(sums, inputs, k, out_grads, pairs))


@inlined
def _down_columns(sums: Any, inputs: Any, k: int, out_grads: Any, pairs: int) -> Any:
    for pair in range(pairs):
        sums = add_outer_pairs(sums, inputs, pair * TILE + k, 1, load(out_grads, pair * TILE))
    return sums

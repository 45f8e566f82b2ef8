"""Matrix products. The tiled layout is already the packed form that they need, so nothing is copied.

Where the left operand is largely zeros, as after a ReLU, the steps that would add nothing are skipped. The
other steps keep their order, so the result is the same either way.
"""

from typing import Any

import numpy as np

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
from ranvier.backends.cpu.kernels.machine import count_bits, on_stack, trailing_zeros
from ranvier.backends.cpu.kernels.simd import (
    LANES,
    ROWS,
    TILE,
    add_outer,
    add_products,
    add_row_sums,
    first_half,
    first_register,
    list_nonzero_rows,
    load,
    load_register,
    load_rows,
    nonzero_lanes,
    splat,
    stack,
    store,
    sum_of_lanes,
    transpose,
)
from ranvier.system.jit import inlined

PANEL = 4096  # floats of the right operand that stay in L1 for all the rows of a block
DEPTH = PANEL // TILE
UNITS = 4  # units of a narrow layer computed at once, each with a register for each of ROWS rows
DOTS = ROWS * UNITS
PAIR = 2  # rows that skip zeros together: the fewest that keep every multiplier busy
MASK_ROWS = 64  # the rows that fit in one 64-bit mask
ADD = -1  # see `_add_columns`
BUSY = 0.85  # above this share of nonzero steps, skipping the others costs more than it saves


def multiply(work: Work, out: Matrix, left: Matrix, right: Matrix, bias: Matrix) -> int:
    """out = left @ right + bias. The bias may be left out."""
    weights = whole(right, work, work.tile)
    start = load(whole(bias, work, work.tile), 0) if bias.size else splat(0.0)
    for k in range(0, left.width, DEPTH):
        _add_panel(work, out, left, k, weights[k * TILE :], start, weights[(k + DEPTH) * TILE :], TILE * TILE)
    return DONE


def multiply_transposed(work: Work, out: Matrix, left: Matrix, right: Matrix) -> int:
    """out = left @ right.T, transposing a panel at a time. `right` has whole tiles of rows."""
    panel, weights = on_stack(PANEL, np.float32), whole(right, work, 0)[work.tile * TILE * TILE :]
    for k in range(0, left.width, DEPTH):
        for j in range(0, min(DEPTH, left.width - k), LANES):
            at = (k + j) // TILE * right.tile_stride + j % TILE
            for i in range(0, TILE, LANES):
                transpose(panel, j * TILE + i, weights, at + i * TILE)
        upcoming = weights[(k + DEPTH) // TILE * right.tile_stride :]
        _add_panel(work, out, left, k, panel, splat(0.0), upcoming, right.tile_stride)
    return DONE


@inlined
def _add_panel(
    work: Work, out: Matrix, left: Matrix, k: int, panel: Any, start: Any, upcoming: Any, upcoming_stride: int
) -> None:
    """Add left[:, k : k + DEPTH] @ panel to `out`, or to `start` when k is 0, and fetch the next panel."""
    result, inputs, stride = block(out, work, work.tile), block(left, work, k // TILE), left.tile_stride
    rows, depth, narrow = work.stop - work.start, min(DEPTH, left.width - k), half_used(out, work.tile)
    grouped = rows // ROWS * ROWS
    fetched, to_fetch = 0, DEPTH if k + DEPTH < left.width else 0
    for at in range(0, grouped * TILE, ROWS * TILE):
        while fetched * grouped < to_fetch * (at // TILE + ROWS):
            prefetch_row(upcoming, fetched // TILE * upcoming_stride + fetched % TILE * TILE)
            fetched += 1
        if narrow:
            halves = first_half(load_rows(result, at, ROWS) if k else stack(start, ROWS))
            store(result, at, _along_rows(halves, inputs, at, stride, panel, depth))
        elif depth % TILE or count_bits(nonzero_lanes(load_rows(inputs, at, PAIR))) > BUSY * TILE:
            sums = load_rows(result, at, ROWS) if k else stack(start, ROWS)
            store(result, at, _along_rows(sums, inputs, at, stride, panel, depth))
        else:
            for pair_at in range(at, at + ROWS * TILE, PAIR * TILE):
                pair = load_rows(result, pair_at, PAIR) if k else stack(start, PAIR)
                store(result, pair_at, _along_nonzeros(pair, PAIR, inputs, pair_at, stride, panel, depth))
    for at in range(grouped * TILE, rows * TILE, TILE):
        single = load(result, at) if k else start
        store(result, at, _along_nonzeros(single, 1, inputs, at, stride, panel, depth))


@inlined
def _along_rows(sums: Any, inputs: Any, at: int, tile_stride: int, panel: Any, depth: int) -> Any:
    for k in range(0, depth, TILE):
        for lane in range(min(TILE, depth - k)):
            sums = add_outer(sums, inputs, at + lane, TILE, load(panel, (k + lane) * TILE))
        at += tile_stride
    return sums


@inlined
def _along_nonzeros(
    sums: Any, rows: int, inputs: Any, at: int, tile_stride: int, panel: Any, depth: int
) -> Any:
    """Add inputs @ panel for one or two rows, skipping zeros. Zero padding makes a partial tile safe."""
    for k in range(0, depth, TILE):
        lanes = nonzero_lanes(load(inputs, at)) | nonzero_lanes(load(inputs, at + (rows - 1) * TILE))
        while lanes:
            lane = trailing_zeros(lanes)
            lanes &= lanes - np.uint64(1)
            sums = add_outer(sums, inputs, at + lane, TILE, load(panel, (k + lane) * TILE))
        at += tile_stride
    return sums


def multiply_narrow(work: Work, out: Matrix, left: Matrix, right: Matrix, bias: Matrix) -> int:
    """out = left @ right.T + bias as dot products, for an `out` much narrower than a tile."""
    start, zeros = load(whole(bias, work, 0), 0) if bias.size else splat(0.0), splat(0.0)
    result, rows = block(out, work, 0), work.stop - work.start
    for at in range(0, rows // ROWS * ROWS * TILE, ROWS * TILE):
        store(result, at, stack(start, ROWS))
        _add_dots(work, out, left, right, at, first_register(stack(zeros, DOTS)), stack(zeros, ROWS))
    for at in range(rows // ROWS * ROWS * TILE, rows * TILE, TILE):
        store(result, at, start)
        _add_dots(work, out, left, right, at, first_register(stack(zeros, UNITS)), zeros)
    return DONE


@inlined
def _add_dots(
    work: Work, out: Matrix, left: Matrix, right: Matrix, first: int, no_dots: Any, zeros: Any
) -> None:
    """Add the dot products for as many rows as `zeros` has, starting at offset `first`.

    `no_dots` holds UNITS registers of zeros for each of those rows.
    """
    result, inputs, weights = block(out, work, 0), block(left, work, 0), whole(right, work, 0)
    tiles, grouped_units = (left.width + TILE - 1) // TILE, out.width // UNITS * UNITS
    # Inputs held for the whole batch come from memory, so each group of units prefetches later rows.
    upcoming, unfetched = first + 2 * ROWS * TILE, ROWS if left.row_stride else 0
    for unit in range(0, grouped_units, UNITS):
        dots, share = no_dots, min(unfetched, (DOTS + grouped_units - 1) // grouped_units)
        for tile in range(tiles):
            at, weights_at = tile * left.tile_stride, tile * right.tile_stride + unit * TILE
            for row in range(share):
                prefetch_row(inputs, at + upcoming + row * TILE)
            for lane in range(0, TILE, LANES):
                dots = add_products(dots, inputs, at + first + lane, weights, weights_at + lane, UNITS)
        upcoming, unfetched = upcoming + share * TILE, unfetched - share
        add_row_sums(result, first + unit, UNITS, dots)
    for unit in range(grouped_units, out.width):
        sums = zeros
        for tile in range(tiles):
            at, weights_at = tile * left.tile_stride, tile * right.tile_stride + unit * TILE
            sums = add_products(sums, inputs, at + first, weights, weights_at, 1)
        add_row_sums(result, first + unit, 1, sums)


def finish_narrow(work: Work, out: Matrix, sums: Matrix, bias: Matrix) -> int:
    """out = bias + the sum of the lanes of each unit's register in `sums`. Reset `sums` to zero."""
    result, end = block(out, work, 0), (work.stop - work.start) * TILE
    for unit in range(out.width):
        own = block(sums, work, unit * LANES // TILE)[unit * LANES % TILE :]
        start = whole(bias, work, 0)[unit] if bias.size else np.float32(0)
        for at in range(0, end, TILE):
            result[np.uint64(at + unit)] = start + sum_of_lanes(load_register(own, at))
            for lane in range(LANES):
                own[np.uint64(at + lane)] = 0
    return DONE


def add_block_gradient(work: Work, gradient: Matrix, left: Matrix, right: Matrix) -> int:
    """gradient += left.T @ right, over the current block of the batch."""
    out, out_grads = own_part(gradient, work, work.tile), block(right, work, work.tile)
    for row in range(0, work.stop - work.start, MASK_ROWS):
        rows = min(MASK_ROWS, work.stop - work.start - row)
        for k in range(0, left.width, TILE):
            inputs, columns = block(left, work, k // TILE)[row * TILE :], min(TILE, left.width - k)
            _add_columns(work, out[k * TILE :], right, inputs, out_grads[row * TILE :], rows, columns, ADD)
    return DONE


def batch_gradient(work: Work, gradient: Matrix, left: Matrix, right: Matrix) -> int:
    """Compute one block of gradient = left.T @ right, over the whole batch. Blocks start on a tile."""
    out, out_grads = block(gradient, work, work.tile), whole(right, work, work.tile)
    for row in range(0, work.batch_rows, MASK_ROWS):
        rows = min(MASK_ROWS, work.batch_rows - row)
        for k in range(work.start, work.stop, TILE):
            inputs, columns = whole(left, work, k // TILE)[row * TILE :], min(TILE, work.stop - k)
            own, fresh_row = out[(k - work.start) * TILE :], ADD if row else k
            _add_columns(work, own, right, inputs, out_grads[row * TILE :], rows, columns, fresh_row)
    return DONE


@inlined
def _add_columns(
    work: Work, out: Any, right: Matrix, inputs: Any, out_grads: Any, rows: int, columns: int, fresh_row: int
) -> None:
    """Add the sum over rows of inputs[row, k] * out_grads[row] to row k of `out`.

    Unless `fresh_row` is ADD, `out` is overwritten, and the parameter's rows from `fresh_row` on are
    prefetched for the update that follows.
    """
    grouped, adding, narrow = columns // ROWS * ROWS, fresh_row == ADD, half_used(right, work.tile)
    skipping, nonzero_rows = not narrow and 2 * columns >= TILE, on_stack(TILE, np.uint64)
    if skipping:
        list_nonzero_rows(nonzero_rows, inputs, rows)
    for k in range(0, grouped, ROWS):
        for row in range(0 if adding else ROWS):
            prefetch_streams(work, fresh_row + k + row)
        if narrow:
            halves = first_half(load_rows(out, k * TILE, ROWS) if adding else stack(splat(0.0), ROWS))
            store(out, k * TILE, _down_columns(halves, inputs, k, out_grads, rows))
        elif not skipping or count_bits(nonzero_rows[k] | nonzero_rows[k + 1]) > BUSY * rows:
            sums = load_rows(out, k * TILE, ROWS) if adding else stack(splat(0.0), ROWS)
            store(out, k * TILE, _down_columns(sums, inputs, k, out_grads, rows))
        else:
            for first in range(k, k + ROWS, PAIR):
                pair = load_rows(out, first * TILE, PAIR) if adding else stack(splat(0.0), PAIR)
                pair = _down_nonzeros(
                    pair, inputs, first, out_grads, nonzero_rows[first] | nonzero_rows[first + 1]
                )
                store(out, first * TILE, pair)
    for k in range(grouped, columns):
        total = load(out, k * TILE) if adding else splat(0.0)
        store(out, k * TILE, _down_columns(total, inputs, k, out_grads, rows))


@inlined
def _down_columns(sums: Any, inputs: Any, k: int, out_grads: Any, rows: int) -> Any:
    for row in range(rows):
        sums = add_outer(sums, inputs, row * TILE + k, 1, load(out_grads, row * TILE))
    return sums


@inlined
def _down_nonzeros(sums: Any, inputs: Any, k: int, out_grads: Any, rows: np.uint64) -> Any:
    while rows:
        row = trailing_zeros(rows)
        rows &= rows - np.uint64(1)
        sums = add_outer(sums, inputs, row * TILE + k, 1, load(out_grads, row * TILE))
    return sums


def add_bias_gradient(work: Work, gradient: Matrix, out_grads: Matrix, views: int) -> int:
    """gradient += the sum of the block's rows, in each view."""
    tiles, end = (gradient.width + TILE - 1) // TILE, (work.stop - work.start) * TILE
    even = odd = splat(0.0)
    for view in range(views):
        rows = block(out_grads, work, view * tiles + work.tile)
        for at in range(0, end - TILE, 2 * TILE):
            even += load(rows, at)
            odd += load(rows, at + TILE)
        if end % (2 * TILE):
            even += load(rows, end - TILE)
    out = own_part(gradient, work, work.tile)
    store(out, 0, load(out, 0) + (even + odd))
    return DONE

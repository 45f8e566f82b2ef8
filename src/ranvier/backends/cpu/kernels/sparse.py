"""The sparse layer. In training it works on a compact copy of the rows that the batch touches."""

from typing import Any

import numpy as np

from ranvier.backends.cpu.kernels.frames import (
    CACHED_FLOATS,
    DONE,
    Matrix,
    Span,
    Work,
    block,
    half_used,
    items,
    own_part,
    prefetch_row,
    prefetch_streams,
    whole,
)
from ranvier.backends.cpu.kernels.machine import after, array_at, on_stack, rest_of
from ranvier.backends.cpu.kernels.simd import (
    TILE,
    add_to,
    as_wide_as,
    first_half,
    fma,
    load,
    splat,
    store,
)
from ranvier.system.jit import inlined

ROWS_AHEAD = 16
MOST_SHARES, FOUND_WORDS = 64, 1024
ENTRIES_AHEAD = 32  # the prefetch distance; the list of indices has this many spare entries at its end


def sum_rows(
    work: Work, out: Matrix, table: Matrix, bias: Matrix, bounds: Span, indices: Span, values: Span
) -> int:
    """One view: out = bias + the sum of value * table[index]. The bias and the values may be left out."""
    start = load(whole(bias, work, work.tile), 0) if bias.size else splat(0.0)
    if half_used(table, work.tile):
        _sum_rows(work, out, table, first_half(start), bounds, indices, values)
    else:
        _sum_rows(work, out, table, start, bounds, indices, values)
    return DONE


@inlined
def _sum_rows(
    work: Work, out: Matrix, table: Matrix, start: Any, bounds: Span, indices: Span, values: Span
) -> None:
    limits, entries, amounts = items(bounds, np.uint64), items(indices, np.uint32), items(values, np.float32)
    result, rows, valued = block(out, work, work.tile), whole(table, work, work.tile), values.size > 0
    for row in range(work.start, work.stop):
        prefetch_streams(work, row + work.stop - work.start)
        total = start
        entry, end = limits[2 * row], limits[2 * row + 1]
        while entry < end:
            amount = amounts[entry] if valued else np.float32(1)
            total = fma(load(rows, entries[entry] * TILE), splat(amount), total)
            entry = after(entry)
        store(result, (row - work.start) * TILE, total)


def sum_row_pairs(work: Work, out: Matrix, table: Matrix, bias: Matrix, bounds: Span, indices: Span) -> int:
    """Sum the table rows of two views of binary features. One loop for both halves the mispredicted exits."""
    start = load(whole(bias, work, work.tile), 0) if bias.size else splat(0.0)
    if half_used(table, work.tile):
        _sum_row_pairs(work, out, table, first_half(start), bounds, indices)
    else:
        _sum_row_pairs(work, out, table, start, bounds, indices)
    return DONE


@inlined
def _sum_row_pairs(work: Work, out: Matrix, table: Matrix, start: Any, bounds: Span, indices: Span) -> None:
    pairs, rows = array_at(indices.address, indices.size // 2, np.uint64), whole(table, work, work.tile)
    own, other = block(out, work, work.tile), block(out, work, work.tile + (table.width + TILE - 1) // TILE)
    far = is_far(table)
    for row in range(work.start, work.stop):
        prefetch_streams(work, row + work.stop - work.start)
        own_total = other_total = start
        entry, end = find_pairs(bounds, row)
        while entry < end:
            if far:
                _prefetch_pair(rows, pairs, entry)
            own_at, other_at = _places(pairs[entry])
            own_total += load(rest_of(rows, own_at), 0)
            other_total += load(rest_of(rows, other_at), 0)
            entry = after(entry)
        store(own, (row - work.start) * TILE, own_total)
        store(other, (row - work.start) * TILE, other_total)


@inlined
def find_pairs(bounds: Span, row: int) -> tuple[np.uint64, np.uint64]:
    limits = items(bounds, np.int64)
    return np.uint64(limits[np.uint64(2 * row)] >> 1), np.uint64(limits[np.uint64(2 * row + 1)] >> 1)


@inlined
def _places(pair: np.uint64) -> tuple[np.int64, np.int64]:
    """Unpack both views' row offsets from one little-endian word. These loops are limited by their loads."""
    return np.int64(np.uint32(pair)) * TILE, np.int64(pair >> np.uint64(32)) * TILE


@inlined
def _prefetch_pair(rows: Any, pairs: Any, entry: np.uint64) -> None:
    own_at, other_at = _places(pairs[entry + np.uint64(ENTRIES_AHEAD // 2)])
    prefetch_row(rows, own_at)
    prefetch_row(rows, other_at)


def scatter_rows(
    work: Work, gradient: Matrix, out_grads: Matrix, bounds: Span, indices: Span, values: Span
) -> int:
    """One view: gradient[index] += value * out_grad."""
    if half_used(gradient, work.tile):
        _scatter_rows(work, gradient, out_grads, first_half(splat(0.0)), bounds, indices, values)
    else:
        _scatter_rows(work, gradient, out_grads, splat(0.0), bounds, indices, values)
    return DONE


@inlined
def _scatter_rows(
    work: Work, gradient: Matrix, out_grads: Matrix, lanes: Any, bounds: Span, indices: Span, values: Span
) -> None:
    limits, entries, amounts = items(bounds, np.uint64), items(indices, np.uint32), items(values, np.float32)
    rows, given = own_part(gradient, work, work.tile), block(out_grads, work, work.tile)
    valued, far = values.size > 0, is_far(gradient)
    for row in range(work.start, work.stop):
        prefetch_streams(work, row + work.stop - work.start)
        out_grad = as_wide_as(load(given, (row - work.start) * TILE), lanes)
        entry, end = limits[2 * row], limits[2 * row + 1]
        while entry < end:
            if far:
                prefetch_row(rows, entries[entry + np.uint64(ENTRIES_AHEAD)] * TILE)
            add_to(rows, entries[entry] * TILE, out_grad * splat(amounts[entry]) if valued else out_grad)
            entry = after(entry)


@inlined
def is_far(table: Matrix) -> bool:
    """Whether the table's rows are worth prefetching. They are not if one tile fits in L2."""
    return table.tile_stride > CACHED_FLOATS


def scatter_row_pairs(work: Work, gradient: Matrix, out_grads: Matrix, bounds: Span, indices: Span) -> int:
    """gradient[index] += out_grad, for two views of binary features at once."""
    if half_used(gradient, work.tile):
        _scatter_row_pairs(work, gradient, out_grads, first_half(splat(0.0)), bounds, indices)
    else:
        _scatter_row_pairs(work, gradient, out_grads, splat(0.0), bounds, indices)
    return DONE


@inlined
def _scatter_row_pairs(
    work: Work, gradient: Matrix, out_grads: Matrix, lanes: Any, bounds: Span, indices: Span
) -> None:
    pairs, rows = array_at(indices.address, indices.size // 2, np.uint64), own_part(gradient, work, work.tile)
    own = block(out_grads, work, work.tile)
    other = block(out_grads, work, work.tile + (gradient.width + TILE - 1) // TILE)
    far = is_far(gradient)
    for row in range(work.start, work.stop):
        prefetch_streams(work, row + work.stop - work.start)
        own_out_grad = as_wide_as(load(own, (row - work.start) * TILE), lanes)
        other_out_grad = as_wide_as(load(other, (row - work.start) * TILE), lanes)
        entry, end = find_pairs(bounds, row)
        while entry < end:
            if far:
                _prefetch_pair(rows, pairs, entry)
            own_at, other_at = _places(pairs[entry])
            add_to(rest_of(rows, own_at), 0, own_out_grad)
            add_to(rest_of(rows, other_at), 0, other_out_grad)
            entry = after(entry)


def sum_views(
    work: Work, out: Matrix, table: Matrix, bias: Matrix, bounds: Span, indices: Span, views: int
) -> int:
    """Sum the table rows for any number of views of binary features, such as the positions in a window."""
    start = load(whole(bias, work, work.tile), 0) if bias.size else splat(0.0)
    limits, entries, rows = items(bounds, np.int64), items(indices, np.uint32), whole(table, work, work.tile)
    for view in range(views):
        result = block(out, work, work.tile + view * ((table.width + TILE - 1) // TILE))
        for row in range(work.start, work.stop):
            total = start
            for entry in range(limits[2 * row] + view, limits[2 * row + 1], views):
                total += load(rows, entries[entry] * TILE)
            store(result, (row - work.start) * TILE, total)
    return DONE


def scatter_views(
    work: Work, gradient: Matrix, out_grads: Matrix, bounds: Span, indices: Span, views: int
) -> int:
    limits, entries = items(bounds, np.int64), items(indices, np.uint32)
    rows = own_part(gradient, work, work.tile)
    for view in range(views):
        given = block(out_grads, work, work.tile + view * ((gradient.width + TILE - 1) // TILE))
        for row in range(work.start, work.stop):
            for entry in range(limits[2 * row] + view, limits[2 * row + 1], views):
                add_to(rows, entries[entry] * TILE, load(given, (row - work.start) * TILE))
    return DONE


def scatter_share(
    work: Work,
    gradient: Matrix,
    out_grads: Matrix,
    bounds: Span,
    indices: Span,
    values: Span,
    views: int,
    shares: int,
) -> int:
    """Add the whole batch's gradient to the slots of share `work.start`, so threads need no copies."""
    limits, entries, amounts = items(bounds, np.int64), items(indices, np.uint32), items(values, np.float32)
    rows, found = whole(gradient, work, work.tile), on_stack(FOUND_WORDS, np.int64)
    for view in range(views):
        given, count = whole(out_grads, work, work.tile + view * ((gradient.width + TILE - 1) // TILE)), 0
        for row in range(work.batch_rows):
            for entry in range(limits[2 * row] + view, limits[2 * row + 1], views):
                # This share's entries are collected without a branch, because it would be unpredictable.
                found[np.uint64(count)], found[np.uint64(count + 1)] = entry, row
                count += 2 * ((entries[np.uint64(entry)] % MOST_SHARES) * shares // MOST_SHARES == work.start)
                if count == FOUND_WORDS:
                    _scatter_found(rows, given, found, entries, amounts)
                    count = 0
        _scatter_found(rows, given, found[:count], entries, amounts)
    return DONE


@inlined
def _scatter_found(rows: Any, given: Any, found: Any, entries: Any, amounts: Any) -> None:
    for at in range(0, len(found), 2):
        prefetch_row(rows, entries[found[min(at + ROWS_AHEAD, len(found) - 2)]] * TILE)
        amount = amounts[found[at]] if len(amounts) else np.float32(1)
        add_to(rows, entries[found[at]] * TILE, load(given, found[at + 1] * TILE) * splat(amount))

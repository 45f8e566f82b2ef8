"""The sparse layer. In training it works on a compact copy of the rows that the batch touches."""

import numpy as np

from ranvier.backends.cpu.kernels.frames import DONE, Matrix, Span, Work, block, items, own_part, whole
from ranvier.backends.cpu.kernels.simd import LINE, TILE, fma, load, prefetch, splat, store

AHEAD = 12  # rows


def sum_rows(
    work: Work, out: Matrix, table: Matrix, bias: Matrix, bounds: Span, indices: Span, values: Span
) -> int:
    """One view: out = bias + the sum of value * table[index]. The bias and the values may be left out."""
    limits, entries, amounts = items(bounds, np.int64), items(indices, np.uint32), items(values, np.float32)
    result, rows = block(out, work, work.tile), whole(table, work, work.tile)
    start = load(whole(bias, work, work.tile), 0) if bias.size else splat(0.0)
    for row in range(work.start, work.stop):
        total = start
        for entry in range(np.uint64(limits[2 * row]), np.uint64(limits[2 * row + 1])):
            amount = amounts[entry] if values.size else np.float32(1)
            total = fma(load(rows, entries[entry] * TILE), splat(amount), total)
        store(result, (row - work.start) * TILE, total)
    return DONE


def sum_row_pairs(work: Work, out: Matrix, table: Matrix, bias: Matrix, bounds: Span, indices: Span) -> int:
    """Two views of binary features at once, which halves the mispredicted ends of lists."""
    limits, entries, rows = items(bounds, np.int64), items(indices, np.uint32), whole(table, work, work.tile)
    own, other = block(out, work, work.tile), block(out, work, work.tile + (table.width + TILE - 1) // TILE)
    start = load(whole(bias, work, work.tile), 0) if bias.size else splat(0.0)
    for row in range(work.start, work.stop):
        own_total = other_total = start
        entry, end = np.uint64(limits[np.uint64(2 * row)]), np.uint64(limits[np.uint64(2 * row + 1)])
        while entry < end:
            own_total += load(rows, entries[entry] * TILE)
            other_total += load(rows, entries[entry + np.uint64(1)] * TILE)
            entry += np.uint64(2)
        store(own, (row - work.start) * TILE, own_total)
        store(other, (row - work.start) * TILE, other_total)
    return DONE


def spread_rows(
    work: Work, gradient: Matrix, deltas: Matrix, bounds: Span, indices: Span, values: Span
) -> int:
    """One view: gradient[index] += value * delta."""
    limits, entries, amounts = items(bounds, np.int64), items(indices, np.uint32), items(values, np.float32)
    rows, given = own_part(gradient, work, work.tile), block(deltas, work, work.tile)
    for row in range(work.start, work.stop):
        delta = load(given, (row - work.start) * TILE)
        for entry in range(np.uint64(limits[2 * row]), np.uint64(limits[2 * row + 1])):
            at, amount = entries[entry] * TILE, amounts[entry] if values.size else np.float32(1)
            store(rows, at, fma(delta, splat(amount), load(rows, at)))
    return DONE


def spread_row_pairs(work: Work, gradient: Matrix, deltas: Matrix, bounds: Span, indices: Span) -> int:
    """Two views of binary features at once."""
    limits, entries, rows = (
        items(bounds, np.int64),
        items(indices, np.uint32),
        own_part(gradient, work, work.tile),
    )
    own = block(deltas, work, work.tile)
    other = block(deltas, work, work.tile + (gradient.width + TILE - 1) // TILE)
    for row in range(work.start, work.stop):
        own_delta, other_delta = load(own, (row - work.start) * TILE), load(other, (row - work.start) * TILE)
        entry, end = np.uint64(limits[np.uint64(2 * row)]), np.uint64(limits[np.uint64(2 * row + 1)])
        while entry < end:
            own_at, other_at = entries[entry] * TILE, entries[entry + np.uint64(1)] * TILE
            store(rows, own_at, load(rows, own_at) + own_delta)
            store(rows, other_at, load(rows, other_at) + other_delta)
            entry += np.uint64(2)
    return DONE


def fetch_rows(work: Work, out: Matrix, table: Matrix, touched: Span, missed: Span, offset: int) -> int:
    """out[slot] = table[touched[slot]] * missed[offset + slot]. `missed` may be left out."""
    result, rows = block(out, work, work.tile), whole(table, work, work.tile)
    row_of, factors = items(touched, np.uint32), items(missed, np.float32)
    for slot in range(work.start, work.stop):
        upcoming = row_of[np.uint64(min(slot + AHEAD, len(row_of) - 1))] * TILE
        for line in range(0, TILE, LINE):
            prefetch(rows, upcoming + line)
        factor = factors[np.uint64(offset + slot)] if missed.size else np.float32(1)
        store(result, (slot - work.start) * TILE, load(rows, row_of[np.uint64(slot)] * TILE) * splat(factor))
    return DONE


def put_rows(work: Work, table: Matrix, source: Matrix, touched: Span) -> int:
    """table[touched[slot]] = source[slot]."""
    rows, given, row_of = (
        whole(table, work, work.tile),
        block(source, work, work.tile),
        items(touched, np.uint32),
    )
    for slot in range(work.start, work.stop):
        store(rows, row_of[np.uint64(slot)] * TILE, load(given, (slot - work.start) * TILE))
    return DONE


def share_virtual_rows(
    work: Work, compact: Matrix, touched: Span, slots: Span, virtual: Span, per_feature: int, backward: int
) -> int:
    """Add each virtual row to the rows of its features or, going `backward`, theirs to it."""
    rows, row_of = whole(compact, work, work.tile), items(touched, np.uint32)
    slot_of, shared_rows = items(slots, np.uint32), items(virtual, np.uint32)
    for part in range(compact.parts):
        base = part * compact.part_stride
        for slot in range(work.start, work.stop):
            for i in range(per_feature):
                real, shared = (
                    base + slot * TILE,
                    base + slot_of[shared_rows[row_of[slot] * per_feature + i]] * TILE,
                )
                store(rows, shared if backward else real, load(rows, real) + load(rows, shared))
    return DONE

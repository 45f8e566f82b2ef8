"""Copies the rows of a table that a batch touches, and updates them in place.

`touched` maps a slot to its row, and `slots` a row to its slot. `missed`, if given, has each tensor's missed
decay for each slot. A factorised feature has `each` virtual rows in the list `virtual`.
"""

from typing import Any

import numpy as np

from ranvier.backends.cpu.kernels.elementwise import MAX_RULE_ARRAYS
from ranvier.backends.cpu.kernels.frames import (
    DONE,
    MATRIX,
    Matrix,
    Span,
    Work,
    block,
    items,
    lanes_used,
    prefetch_row,
    whole,
)
from ranvier.backends.cpu.kernels.machine import address_of, call, on_stack, rest_of
from ranvier.backends.cpu.kernels.simd import TILE, add_to, fma, load, splat, store
from ranvier.backends.cpu.kernels.sparse import ROWS_AHEAD
from ranvier.backends.cpu.kernels.sparse_int16 import PAIRS, store_int16
from ranvier.system.jit import inlined

MOST_ADDRESSES = 2 * MAX_RULE_ARRAYS


def release_rows(
    work: Work, table: Matrix, moment: Matrix, touched: Span, missed: Span, start: int, share: Span
) -> int:
    """table += share * moment, in rows that missed a step in which the moment's decay factor was zero.

    The moment's factors begin at `missed[start]`. See `LazyDecay`.
    """
    rows, held = whole(table, work, work.tile), whole(moment, work, work.tile)
    row_of, factors = items(touched, np.uint32), items(missed, np.float32)
    for slot in range(work.start, work.stop):
        if factors[start + slot] < factors[slot] / 2:
            at = np.int64(row_of[slot]) * TILE
            add_to(rows, at, load(held, at) * splat(items(share, np.float32)[0]))
    return DONE


def fetch_rows(
    work: Work,
    out: Matrix,
    table: Matrix,
    touched: Span,
    missed: Span,
    slots: Span,
    virtual: Span,
    each: int,
    scale: Span,
) -> int:
    """out[slot] = the slot's row plus its virtual rows, each times its missed decay.

    With a `scale`, the result is multiplied by it and stored as int16.
    """
    result, rows = block(out, work, work.tile), whole(table, work, work.tile)
    row_of, slot_of, shared_rows = (
        items(touched, np.uint32),
        items(slots, np.uint32),
        items(virtual, np.uint32),
    )
    for slot in range(work.start, work.stop):
        prefetch_row(rows, row_of[np.uint64(min(slot + ROWS_AHEAD, len(row_of) - 1))] * TILE)
        row = row_of[np.uint64(slot)]
        total = load(rows, row * TILE) * _get_factor(missed, slot)
        for at in _virtual_places(virtual, row, each):
            shared = shared_rows[np.uint64(at)]
            total += load(rows, shared * TILE) * _get_factor(missed, slot_of[shared])
        if scale.size:
            store_int16(
                result,
                (slot - work.start) * PAIRS,
                fma(total, splat(items(scale, np.float32)[0]), splat(0.5)),
            )
        else:
            store(result, (slot - work.start) * TILE, total)
    return DONE


@inlined
def _get_factor(missed: Span, slot: int) -> Any:
    return splat(items(missed, np.float32)[np.uint64(slot)] if missed.size else np.float32(1))


@inlined
def _virtual_places(virtual: Span, row: int, each: int) -> range:
    """Return a row's range in `virtual`. It is empty after the last feature that has virtual rows."""
    return range(row * each, min((row + 1) * each, virtual.size))


def sum_virtual_rows(
    work: Work,
    gradient: Matrix,
    touched: Span,
    slots: Span,
    virtual: Span,
    each: int,
    counts: Span,
    shares: int,
) -> int:
    """Add each feature's gradient to its virtual rows.

    The gradient's parts are divided into `shares`, and `work.start` and `work.stop` count those shares.
    """
    rows, row_of = whole(gradient, work, work.tile), items(touched, np.uint32)
    slot_of, shared_rows = items(slots, np.uint32), items(virtual, np.uint32)
    for part in range(work.start * gradient.parts // shares, work.stop * gradient.parts // shares):
        own = rest_of(rows, part * gradient.part_stride)
        for slot in range(items(counts, np.int64)[0]):
            for at in _virtual_places(virtual, row_of[slot], each):
                add_to(own, slot_of[shared_rows[at]] * TILE, load(own, slot * TILE))
    return DONE


def update_rows(
    work: Work,
    loop: int,
    touched: Span,
    compact: Span,
    stored: Span,
    setting_columns: Span,
    limits: Span,
    missed: Span,
    tensors: int,
) -> int:
    """Run a compiled update rule on the block's touched rows.

    The rule's arrays are `touched`, `compact`, `stored`, `limits`, and `missed` split into `tensors` arrays.
    The first compact matrix is the gradient. Its other parts are first added to part 0 and reset to zero.
    """
    addresses, count = on_stack(MOST_ADDRESSES, np.int64), 1
    addresses[0] = touched.address + 4 * work.start
    by_slot, by_row = items(compact, MATRIX), items(stored, MATRIX)
    gradient = block(by_slot[0], work, work.tile)
    for part in range(1, by_slot[0].parts):
        other = rest_of(gradient, part * by_slot[0].part_stride)
        for at in range(0, (work.stop - work.start) * TILE, TILE):
            add_to(gradient, at, load(other, at))
            store(other, at, splat(0.0))
    for i in range(len(by_slot)):
        addresses[count + i] = address_of(block(by_slot[i], work, work.tile), 0)
    count += len(by_slot)
    for i in range(len(by_row)):
        addresses[count + i] = address_of(whole(by_row[i], work, work.tile), 0)
    count += len(by_row)
    addresses[count] = limits.address
    for i in range(tensors):
        addresses[count + 1 + i] = missed.address + 4 * (i * (missed.size // tensors) + work.start)
    floats, lanes = (work.stop - work.start) * TILE, lanes_used(by_slot[0], work.tile)
    call(loop, (floats, address_of(addresses, 0), work.settings, setting_columns.address, lanes))
    return DONE

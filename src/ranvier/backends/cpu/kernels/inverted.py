"""A table's gradient from inverted lists, which say for each feature which of a block's rows have it.

Adding each row's gradient to its features reads and writes L2 for every entry. With inverted lists, an entry
costs one read, mostly from L1, and each feature of the block is written once. All tiles share the lists.

A *line* is one view of one row. Blocks must start on multiples of their full length.
"""

from typing import Any

import numpy as np

from ranvier.backends.cpu.kernels.frames import (
    DONE,
    Matrix,
    Span,
    Work,
    block,
    items,
    own_part,
    prefetch_row,
    prefetch_streams,
)
from ranvier.backends.cpu.kernels.machine import address_of, after, on_stack, rest_of
from ranvier.backends.cpu.kernels.simd import TILE, add_to, load, splat
from ranvier.system.jit import inlined

LENGTHS = 64  # lists are sorted by length only below this length
FEATURES_AHEAD = 8
VIEW_BIT = 15  # a line is stored as its row's offset in the block, with this bit set for the second view


def invert_lists(
    work: Work, heads: Span, lines: Span, tallies: Span, bounds: Span, indices: Span, room: int, slots: int
) -> int:
    """Build the block's inverted lists, for features with two views.

    Each row has `room` entries in the lists, which is more than it can need. `heads` gets the number of the
    block's features, and then each feature's slot and the end of its list in `lines`. Lists of equal length
    are adjacent, so that branch prediction finds their ends. `tallies` is scratch space for each slot and
    part, and is zero before and after.
    """
    limits, entries = items(bounds, np.uint64), items(indices, np.uint32)
    own, listed = (
        items(heads, np.uint32)[3 * work.start * room :],
        items(lines, np.uint16)[work.start * room :],
    )
    tally = items(tallies, np.uint32)[work.part * slots :]
    found = own[2 * room * (work.stop - work.start) :]
    count = np.uint64(0)
    for entry in range(limits[2 * work.start], limits[2 * work.stop - 1]):
        slot = entries[entry]
        found[count] = slot
        count += np.uint64(tally[slot] == 0)
        tally[slot] += np.uint32(1)
    _order_by_length(own, found[:count], tally)
    end = np.uint32(0)
    for head in range(2, 2 * count + 2, 2):
        slot = own[np.uint64(head)]
        tally[slot], end = end, np.uint32(end + tally[slot])
        own[np.uint64(head + 1)] = end
    for row in range(work.start, work.stop):
        line = (row - work.start) * TILE
        entry, stop = limits[2 * row], limits[2 * row + 1]
        while entry < stop:
            for view in range(2):
                slot = entries[entry + np.uint64(view)]
                listed[tally[slot]] = line + (view << VIEW_BIT)
                tally[slot] += np.uint32(1)
            entry += np.uint64(2)
    for head in range(2, 2 * count + 2, 2):
        tally[own[np.uint64(head)]] = 0
    return DONE


@inlined
def _order_by_length(heads: Any, found: Any, tally: Any) -> None:
    places = on_stack(LENGTHS, np.uint32)
    places[:] = 0
    for slot in found:
        places[np.uint64(min(tally[slot], LENGTHS - 1))] += np.uint32(2)
    heads[0], start = len(found), np.uint32(2)
    for place in range(LENGTHS):
        places[place], start = start, np.uint32(start + places[place])
    for slot in found:
        length = np.uint64(min(tally[slot], LENGTHS - 1))
        heads[places[length]] = slot
        places[length] += np.uint32(2)


def gather_gradient(
    work: Work, gradient: Matrix, out_grads: Matrix, heads: Span, lines: Span, room: int
) -> int:
    """gradient[slot] += the sum of the output gradients of the block's lines that have the feature."""
    rows, count, own = (
        own_part(gradient, work, work.tile),
        work.stop - work.start,
        block(out_grads, work, work.tile),
    )
    other = block(out_grads, work, work.tile + (gradient.width + TILE - 1) // TILE)
    skipped = (address_of(other, 0) - address_of(own, 0)) // 4 - (1 << VIEW_BIT)
    own_heads, listed = (
        items(heads, np.uint32)[3 * work.start * room :],
        items(lines, np.uint16)[work.start * room :],
    )
    entry, features, fetched = np.uint64(0), int(own_heads[0]), 0
    for feature in range(1, features + 1):
        if fetched * features < feature * count:
            prefetch_streams(work, work.stop + fetched)
            fetched += 1
        prefetch_row(rows, np.int64(own_heads[np.uint64(2 * min(feature + FEATURES_AHEAD, features))]) * TILE)
        total, end = splat(0.0), np.uint64(own_heads[np.uint64(2 * feature + 1)])
        while entry < end:
            line = np.int64(listed[entry])
            total += load(rest_of(own, line + (line >> VIEW_BIT) * skipped), 0)
            entry = after(entry)
        add_to(rest_of(rows, np.int64(own_heads[np.uint64(2 * feature)]) * TILE), 0, total)
    return DONE

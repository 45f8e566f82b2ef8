"""Builds a batch's lists of features, and renumbers the table rows that it touches as slots from 0.

Row r's entries are `indices[bounds[2r] : bounds[2r + 1]]`, with its views interleaved. One byte marks
each touched row, and another each group of 64 rows that holds one. The time to find them is therefore nearly
proportional to their number, even in a huge table.
"""

from typing import Any

import numpy as np

from ranvier.backends.cpu.kernels import machine
from ranvier.backends.cpu.kernels.elementwise import noise, row_key
from ranvier.backends.cpu.kernels.frames import (
    DONE,
    MAX_BLOCK_ROWS,
    Matrix,
    Span,
    Work,
    block,
    cell_at,
    items,
    setting,
)
from ranvier.backends.cpu.kernels.simd import LINE, prefetch
from ranvier.system.jit import inlined

FAN = 8  # the marks in one 64-bit word
AHEAD, ROWS_AHEAD = 32, 8  # prefetch distances, in records and in sparse rows


def decode_records(
    work: Work, bounds: Span, indices: Span, records: Span, order: Span, decoder: int, shape: Span
) -> int:
    """Decode the block's records into lists of features. Fail if a feature is out of range.

    `shape` is (bytes per record, views, most entries per view, features).
    """
    sizes = items(shape, np.int64)
    record_bytes, views, room, features = sizes[0], sizes[1], sizes[1] * sizes[2], sizes[3]
    data, samples = items(records, np.uint8), items(order, np.int64)[work.first :]
    limits, entries = items(bounds, np.int64), items(indices, np.uint32)
    end, highest = work.start * room, np.uint32(0)
    for row in range(work.start, work.stop):
        upcoming = samples[min(row + AHEAD, len(samples) - 1)] * record_bytes
        prefetch(data, upcoming)
        prefetch(data, upcoming + record_bytes - 1)
        record = machine.address_of(data, samples[row] * record_bytes)
        limits[2 * row] = end
        end += views * machine.call(decoder, (record, machine.address_of(entries, end)))
        limits[2 * row + 1] = end
    for entry in _block_entries(work, bounds):
        highest = max(highest, entries[entry])
    return DONE if highest < features else 0


def list_indices(work: Work, bounds: Span, indices: Span, source: Matrix) -> int:
    """Build the lists from a matrix of indices, with one entry for each column of `source`."""
    limits, entries, given = items(bounds, np.int64), items(indices, np.uint32), block(source, work, 0)
    for row in range(work.start, work.stop):
        limits[2 * row], limits[2 * row + 1] = row * source.width, (row + 1) * source.width
        for view in range(source.width):
            entries[row * source.width + view] = given[cell_at(source, row - work.start, view)]
    return DONE


def place_rows(work: Work, bounds: Span, row_starts: Span, order: Span) -> int:
    """Compute where each sparse row of the batch starts and ends in the lists."""
    limits, starts = items(bounds, np.int64), items(row_starts, np.int64)
    samples, end = items(order, np.int64)[work.first :], 0
    for row in range(work.batch_rows):
        limits[2 * row] = end
        prefetch(starts, samples[min(row + work.batch_rows, len(samples) - 1)])
        end += starts[samples[row] + 1] - starts[samples[row]]
        limits[2 * row + 1] = end
    return DONE


def copy_rows(
    work: Work,
    bounds: Span,
    indices: Span,
    values: Span,
    row_starts: Span,
    columns: Span,
    data: Span,
    order: Span,
) -> int:
    """Copy the block's sparse rows into the lists. Where `data` is left out, every value is 1."""
    limits, starts = items(bounds, np.int64), items(row_starts, np.int64)
    samples = items(order, np.int64)[work.first :]
    entries, amounts = items(indices, np.uint32), items(values, np.float32)
    given_entries, given_amounts = items(columns, np.uint32), items(data, np.float32)
    for row in range(work.start, work.stop):
        upcoming = samples[min(row + ROWS_AHEAD, len(samples) - 1)]
        for entry in range(starts[upcoming], starts[upcoming + 1] + LINE - 1, LINE):
            prefetch(given_entries, entry)
            prefetch(given_amounts, entry)
        to, origin = np.uint64(limits[2 * row]), np.uint64(starts[samples[row]])
        count = np.uint64(limits[2 * row + 1]) - to
        for entry in range(count):
            entries[to + entry] = given_entries[origin + entry]
        for entry in range(count):
            amounts[to + entry] = given_amounts[origin + entry] if data.size else np.float32(1)
    return DONE


def drop_entries(work: Work, values: Span, bounds: Span, key: int, first_row: int, rate_column: int) -> int:
    limits, amounts, rate = items(bounds, np.int64), items(values, np.float32), setting(work, rate_column)
    for row in range(work.start, work.stop):
        own_key, own = row_key(work, key, first_row, row), amounts[limits[2 * row] : limits[2 * row + 1]]
        for place in range(len(own)):
            own[place] *= np.float32(1 / (1 - rate) if noise(own_key, place) >= rate else 0)
    return DONE


@inlined
def _block_entries(work: Work, bounds: Span) -> range:
    """Return the block's entries. They are contiguous only if the lists were made in the same blocks."""
    limits = items(bounds, np.int64)
    return range(np.uint64(limits[2 * work.start]), np.uint64(limits[2 * work.stop - 1]))


@inlined
def _mark(marks: Any, groups: Any, row: Any) -> None:
    # Threads may race, but all write the same byte. Reading first keeps the line shared between cores.
    if not marks[row]:
        marks[row] = 1
        groups[row // np.uint32(FAN * FAN)] = 1


def mark_rows(work: Work, row_marks: Span, group_marks: Span, bounds: Span, indices: Span) -> int:
    marks, groups = items(row_marks, np.uint8), items(group_marks, np.uint8)
    entries = items(indices, np.uint32)
    for entry in _block_entries(work, bounds):
        _mark(marks, groups, entries[entry])
    return DONE


def collect_rows(
    work: Work,
    counts: Span,
    touched: Span,
    slots: Span,
    row_marks: Span,
    group_marks: Span,
    virtual: Span,
    each: int,
) -> int:
    """List the marked rows in order and then their virtual rows, and clear the marks.

    `counts` gets the number of real rows, and of all rows. The first features have `each` virtual rows.
    """
    rows, totals, shared_rows = items(touched, np.uint32), items(counts, np.int64), items(virtual, np.uint32)
    marks, groups = items(row_marks, np.uint8), items(group_marks, np.uint8)
    count = 0
    for level in range(2):
        count = _collect(rows, count, items(slots, np.uint32), row_marks, group_marks)
        totals[level] = count
        if level or not each:
            break
        for slot in range(count):
            for at in range(rows[slot] * each, min((rows[slot] + 1) * each, virtual.size)):
                _mark(marks, groups, shared_rows[at])
    totals[1] = count
    return DONE


@inlined
def _collect(rows: Any, count: int, slots: Any, row_marks: Span, group_marks: Span) -> int:
    marks = machine.array_at(row_marks.address, row_marks.size // FAN, np.uint64)
    groups = machine.array_at(group_marks.address, group_marks.size // FAN, np.uint64)
    for outer in range(len(groups)):
        marked_groups, groups[outer] = groups[outer], 0
        while marked_groups:
            group = outer * FAN + machine.trailing_zeros(marked_groups) // 8
            marked_groups &= marked_groups - np.uint64(1)
            # One bit for each of the group's rows, so that a single loop takes them.
            bits = np.uint64(0)
            for word in range(FAN):
                gathered = marks[group * FAN + word] * np.uint64(0x0102040810204080) >> np.uint64(56)
                bits |= gathered << np.uint64(FAN * word)
                marks[group * FAN + word] = 0
            while bits:
                row = group * FAN * FAN + machine.trailing_zeros(bits)
                bits &= bits - np.uint64(1)
                rows[np.uint64(count)], slots[np.uint64(row)] = row, count
                count += 1
    return count


def renumber(work: Work, bounds: Span, indices: Span, slots: Span) -> int:
    entries, slot_of = items(indices, np.uint32), items(slots, np.uint32)
    for entry in _block_entries(work, bounds):
        entries[entry] = slot_of[entries[entry]]
    return DONE


def measure_missed(
    work: Work, missed: Span, seen: Span, touched: Span, before: Span, after: Span, exp: int
) -> int:
    """Compute the missed decay, missed[tensor, slot] = exp(clock - seen), and bring `seen` up to date."""
    factors, last, rows = items(missed, np.float32), items(seen, np.float64), items(touched, np.uint32)
    logs, addresses = machine.on_stack(MAX_BLOCK_ROWS, np.float32), machine.on_stack(2, np.int64)
    addresses[0] = addresses[1] = machine.address_of(logs, 0)
    tensors, count = before.size, work.stop - work.start
    for tensor in range(tensors):
        now = setting(work, items(before, np.int64)[tensor])
        then = setting(work, items(after, np.int64)[tensor])
        for i in range(count):
            at = np.uint64(rows[np.uint64(work.start + i)] * tensors + tensor)
            # Clocks only fall, but an independent worker may have updated this row in a later step.
            logs[i], last[at] = min(now - last[at], 0.0), min(then, last[at])
        machine.call(exp, (count, machine.address_of(addresses, 0), 0, 0))
        own = factors[tensor * (missed.size // tensors) + work.start :]
        for i in range(count):
            own[i] = logs[i]
    return DONE

"""Kernels for token passing. A lock guards the weights, so a finished worker can write out of turn."""

import numpy as np

from ranvier.backends.cpu.kernels import machine
from ranvier.backends.cpu.kernels.frames import DONE, Matrix, Span, Work, block, items, whole
from ranvier.backends.cpu.kernels.simd import TILE, fma, load, splat, store

MOST_ROUNDS_HELD = 2
TOKEN_WORDS = 4
TURNS, WORKERS, LOCKS_ASKED, LOCKS_RETURNED = range(TOKEN_WORDS)


def hold_back(
    work: Work, pending: Matrix, change: Matrix, weights: Matrix, marks: Span, touched: Span, missed: Span
) -> int:
    """Add an update to `pending`, with the decay that a lazily updated row missed, and mark its rows."""
    sums, given = whole(pending, work, work.tile), block(change, work, work.tile)
    row_of, factors = items(touched, np.uint32), items(missed, np.float32)
    for slot in range(work.start, work.stop):
        row = np.int64(row_of[slot]) if touched.size else slot
        total = load(sums, row * TILE) + load(given, (slot - work.start) * TILE)
        if missed.size and factors[slot] != 1:
            total = fma(load(whole(weights, work, work.tile), row * TILE), splat(factors[slot] - 1), total)
        store(sums, row * TILE, total)
        items(marks, np.uint8)[row] = 1
    return DONE


def start_writing(work: Work, writing: Span, token: Span, worker: int, in_turn: int) -> int:
    """Decide whether this worker writes the weights now and, if so, take the lock.

    `writing` is (whether it writes now, the number of steps that it has held back).
    """
    shared, own = items(token, np.int64), items(writing, np.int64)
    own[1] += 1
    # The token's holder may have lost its core, and updates held back too long add up to one large jump.
    is_overdue = own[1] > MOST_ROUNDS_HELD * shared[WORKERS]
    own[0] = not in_turn or is_overdue or machine.atomic_read(shared, TURNS) % shared[WORKERS] == worker
    if own[0]:
        own[1] = 0
        ticket = machine.atomic_add(shared, LOCKS_ASKED, 1)
        while machine.atomic_read(shared, LOCKS_RETURNED) < ticket:
            machine.pause()
    return DONE


def flush(work: Work, weights: Matrix, pending: Matrix, marks: Span, writing: Span) -> int:
    marked = items(marks, np.uint8)
    if not items(writing, np.int64)[0]:
        return DONE
    for tile in range((weights.width + TILE - 1) // TILE):
        rows, sums = whole(weights, work, tile), whole(pending, work, tile)
        for row in range(len(marked)):
            if marked[row]:
                store(rows, row * TILE, load(rows, row * TILE) + load(sums, row * TILE))
                store(sums, row * TILE, splat(0.0))
    for row in range(len(marked)):
        marked[row] = 0
    return DONE


def stop_writing(work: Work, writing: Span, token: Span, worker: int) -> int:
    shared = items(token, np.int64)
    if items(writing, np.int64)[0]:
        if machine.atomic_read(shared, TURNS) % shared[WORKERS] == worker:
            machine.atomic_add(shared, TURNS, 1)
        machine.atomic_add(shared, LOCKS_RETURNED, 1)
    return DONE

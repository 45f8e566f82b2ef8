"""The loop that every thread runs: claim a task of the current stage, run it, and wait for the stage's end.

A stage ends when its tasks are done, not when all threads arrive, so a thread that has lost its core
delays the others only while it holds a task.
"""

import numpy as np

from ranvier.backends.cpu.kernels import machine
from ranvier.backends.cpu.kernels.frames import DONE, Span, Work, dtype_of, items
from ranvier.backends.cpu.kernels.simd import TILE
from ranvier.system.jit import inlined

SPACING = 16  # counters lie two cache lines apart
FINISHED, FAILED, FIRST_CLAIM = 0, SPACING, 2 * SPACING
SPINS_BEFORE_YIELDING = 200


class Loop:
    """A loop over one part of the rows, a sweep at a time. It runs the same `Turn`s on each sweep."""

    extent: int  # the address of the number of rows, or 0 for the batch's
    part: int
    since: int  # the part covers the rows from the fraction `since / shares` to `until / shares`
    until: int
    shares: int
    alignment: int
    block_rows: int
    sweep_rows: int
    first_turn: int
    end_turn: int


class Turn:
    """A loop over one sweep, a block at a time. It makes the same kernel calls on each block."""

    first_call: int
    end_call: int
    streams: int  # as in `Work`
    stream_count: int


class Burst:
    """A run of steps that is made in one call from Python."""

    steps: int
    samples: int
    batch_size: int
    settings: int
    settings_row_bytes: int
    workers: int
    yield_function: int
    tickets: int  # the address of a shared step counter if other programs take some steps, or else 0
    earlier_steps: int  # the steps of earlier calls, which the counters still include


LOOP, TURN, WORK = dtype_of(Loop), dtype_of(Turn), dtype_of(Work)
CALL_WORDS = 14  # the kernel's address, the tile, the address of any runs, and MAX_ARGUMENTS arguments


def take_part(
    own: Work,
    burst: Burst,
    stage_ends: Span,
    task_ends: Span,
    loops: Span,
    turns: Span,
    calls: Span,
    counters: Span,
    at: int,
) -> int:
    """Claim and run tasks until all the steps are done. `at` is the address of `own`.

    The lists of ends start with 0: stage `s` has the tasks from `stage_ends[s]` to `stage_ends[s + 1]`.
    """
    stages, tasks, shared = items(stage_ends, np.int64), items(task_ends, np.int64), items(counters, np.int64)
    loop_list = items(loops, LOOP)
    users_mode = machine.float_mode()
    machine.set_float_mode(users_mode | machine.FLUSH_DENORMALS)
    due, step = burst.earlier_steps * stages[len(stages) - 1], _next_step(burst, -1)
    while step < burst.steps:
        own.step = step
        own.first = step * burst.batch_size
        own.batch_rows = min(burst.batch_size, burst.samples - own.first)
        own.settings = burst.settings + step * burst.settings_row_bytes
        for stage in range(len(stages) - 1):
            count = stages[stage + 1] - stages[stage]
            due += count
            # A thread takes the same tasks each step, whose data is in its cache, and then steals other
            # threads' tasks, starting from the end of their ranges.
            first, end = count * own.worker // burst.workers, count * (own.worker + 1) // burst.workers
            for turn in range(count):
                place = first + turn if first + turn < end else (end - 1 - turn + count) % count
                task = stages[stage] + place
                if _claim(shared, task, burst.earlier_steps + step):
                    for loop in range(tasks[task], tasks[task + 1]):
                        if not _run(own, at, loop_list[loop], items(turns, TURN), items(calls, np.int64)):
                            machine.atomic_add(shared, FAILED, 1)
                    machine.atomic_add(shared, FINISHED, 1)
            _wait(shared, due, burst.yield_function)
        step = _next_step(burst, step)
    machine.set_float_mode(users_mode)
    return 0 if machine.atomic_read(shared, FAILED) else DONE


@inlined
def _next_step(burst: Burst, last: int) -> int:
    return (
        machine.atomic_add(machine.array_at(burst.tickets, 1, np.int64), 0, 1) if burst.tickets else last + 1
    )


@inlined
def _claim(shared: np.ndarray, task: int, step: int) -> bool:
    at = FIRST_CLAIM + task * SPACING
    if machine.atomic_read(shared, at) > step or machine.atomic_read(shared, FAILED):
        return False
    return machine.atomic_max(shared, at, step + 1) <= step


@inlined
def _wait(shared: np.ndarray, due: int, yield_function: int) -> None:
    spins = 0
    while machine.atomic_read(shared, FINISHED) < due and not machine.atomic_read(shared, FAILED):
        spins += 1
        if spins > SPINS_BEFORE_YIELDING:
            machine.call(yield_function, (spins,))
        else:
            machine.pause()


@inlined
def _run(work: Work, at: int, loop: Loop, turns: np.ndarray, calls: np.ndarray) -> bool:
    rows = machine.array_at(loop.extent, 1, np.int64)[0] if loop.extent else work.batch_rows
    groups = (rows + loop.alignment - 1) // loop.alignment
    end = min(rows, groups * loop.until // loop.shares * loop.alignment)
    work.part, work.sweep_start = loop.part, groups * loop.since // loop.shares * loop.alignment
    while work.sweep_start < end:
        sweep_end = min(work.sweep_start + loop.sweep_rows, end)
        for turn in range(loop.first_turn, loop.end_turn):
            work.streams, work.stream_count = turns[turn].streams, turns[turn].stream_count
            work.start = work.sweep_start
            while work.start < sweep_end:
                work.stop = min(work.start + loop.block_rows, sweep_end)
                for position in range(turns[turn].first_call, turns[turn].end_call):
                    words = machine.address_of(calls, position * CALL_WORDS)
                    if not _call(work, at, machine.array_at(words, CALL_WORDS, np.int64)):
                        return False
                work.start = work.stop
        work.sweep_start = sweep_end
    return True


@inlined
def _call(work: Work, at: int, c: np.ndarray) -> bool:
    """Call a kernel once for the block or, if it is grouped, once for each run from `indexing.find_runs`."""
    work.tile, arguments = c[1], (at, c[3], c[4], c[5], c[6], c[7], c[8], c[9], c[10], c[11], c[12], c[13])
    if not c[2]:
        return machine.call(c[0], arguments) == DONE
    row, stop, done = work.start, work.stop, True
    runs = machine.array_at(c[2], 2 * stop, np.int32)
    while row < stop and done:
        end = min(runs[2 * row + 1], stop)
        work.group, work.run_offset, work.stop = (
            runs[2 * row],
            (row - work.start) * TILE,
            work.start + end - row,
        )
        row, done = end, machine.call(c[0], arguments) == DONE
    work.group, work.run_offset, work.stop = 0, 0, stop
    return done

"""Encodes a schedule as flat arrays for `kernels.team`, and runs it on a pool of threads."""

import ctypes
import struct
import sys
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ranvier.backends.cpu.calls import Argument, Array, Buffer, Call, Extent, Use
from ranvier.backends.cpu.kernels import team
from ranvier.backends.cpu.kernels.frames import DONE, MATRIX, dtype_of, kernel_address
from ranvier.backends.cpu.memory import Placement
from ranvier.backends.cpu.stages import Chain, Job, schedule
from ranvier.system.forks import ThreadPool

if sys.platform == "win32":
    _YIELD = ctypes.windll.kernel32.SwitchToThread
else:
    _YIELD = ctypes.CDLL(None).sched_yield
_YIELD_ADDRESS = ctypes.cast(_YIELD, ctypes.c_void_p).value

_BURST = struct.Struct(f"{dtype_of(team.Burst).itemsize // 8}q")

_Turn = list[tuple[Call, int]]  # each call with its tile


class _Loop(NamedTuple):
    extent: Extent
    part: int
    bounds: Sequence[int]  # the boundaries of all parts, counted in equal shares of the rows
    turns: list[_Turn]


class Program:
    def __init__(self, calls: Sequence[Call], batch_size: int, threads: int, partials: int) -> None:
        self.stages = schedule(calls, partials)
        self._placement = Placement(self.stages, threads, partials)
        self._kept: list[np.ndarray] = []  # keeps arrays alive, since the tables hold only addresses
        self._encoded = {call: self._encode(call) for call in calls}
        self._lines: list[tuple[int, ...]] = []
        self._turns: list[tuple[int, ...]] = []
        stage_ends, task_ends, loops = [0], [0], list[tuple[int, ...]]()
        for stage in self.stages:
            for task in _stage_tasks(stage, partials):
                loops += map(self._encode_loop, task)
                task_ends.append(len(loops))
            stage_ends.append(len(task_ends) - 1)
        self._counters = np.zeros(team.FIRST_CLAIM + team.SPACING * len(task_ends), np.int64)
        ends = np.array(stage_ends, np.int64), np.array(task_ends, np.int64)
        work = np.array(loops, team.LOOP), np.array(self._turns, team.TURN), np.array(self._lines, np.int64)
        self._tables = [Array(each) for each in (*ends, *work, self._counters)]
        self._batch_size, self._burst = batch_size, np.zeros(_BURST.size // 8, np.int64)
        self._works = np.zeros((threads, team.SPACING), team.WORK)[:, 0]  # padded against false sharing
        self._works["worker"] = np.arange(threads)
        shared = [self._burst.ctypes.data, *(table.span.ctypes.data for table in self._tables)]
        places = [self._works[worker:].ctypes.data for worker in range(threads)]
        self._arguments = [tuple(map(ctypes.c_int64, (place, *shared, place))) for place in places]
        self._take_part = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 10)(kernel_address(team.take_part))
        self.pool = ThreadPool(max(1, threads - 1))

    def run(
        self, samples: int, settings: np.ndarray, workers: int, tickets: np.ndarray | None = None
    ) -> bool:
        """Take one step for each row of `settings`, over `samples` samples in all. False if a call failed.

        Programs on one thread each can divide the steps among them by sharing the counter `tickets`.
        """
        rows = (settings.ctypes.data, settings.strides[0]) if settings.size else (0, 0)
        counter = 0 if tickets is None else tickets.ctypes.data
        fields = len(settings), samples, self._batch_size, *rows, workers, _YIELD_ADDRESS, counter, 0
        _BURST.pack_into(self._burst.data, 0, *fields)
        self._counters.fill(0)
        if workers == 1:
            return self._work(0) == DONE
        helpers = []
        try:
            with suppress(RuntimeError):  # no thread can be woken while Python exits
                for worker in range(1, workers):
                    helpers.append(self.pool.submit(self._work, worker))
            outcome = self._work(0)
        finally:
            # No task waits for a particular thread, so one that has not woken yet is not needed.
            if awake := [helper for helper in helpers if not helper.cancel()]:
                futures.wait(awake)
        return outcome == DONE

    def describe_single_steps(self, workers: int) -> list[np.ndarray]:
        """Return, for each worker, the call that `kernels.standby` makes to run one step with no settings."""
        calls = []
        for arguments in self._arguments[:workers]:
            self._kept.append(burst := np.zeros(2 * team.SPACING, np.int64))
            _BURST.pack_into(burst.data, 0, 1, 0, self._batch_size, 0, 0, workers, _YIELD_ADDRESS, 0, 0)
            own, _, *others = (each.value for each in arguments)
            calls.append(
                np.array([kernel_address(team.take_part), own, burst.ctypes.data, *others], np.int64)
            )
        return calls

    def close(self) -> None:
        self.pool.shutdown()

    def _work(self, worker: int) -> int:
        return int(self._take_part(*self._arguments[worker]))

    def _encode_loop(self, loop: _Loop) -> tuple[int, ...]:
        extent, first_turn = loop.extent, len(self._turns)
        for turn in loop.turns:
            self._kept.append(streams := self._placement.streams(turn))
            self._turns.append((len(self._lines), len(self._lines) + len(turn), *Array(streams).span))
            self._lines += [(self._encoded[call][0], tile, *self._encoded[call][1:]) for call, tile in turn]
        count = 0 if extent.count is None else extent.count.ctypes.data
        shares = *loop.bounds[loop.part : loop.part + 2], loop.bounds[-1]
        sizes = extent.alignment, extent.block_rows, extent.sweep_rows
        return count, loop.part, *shares, *sizes, first_turn, len(self._turns)

    def _encode(self, call: Call) -> list[int]:
        runs = int(call.runs.span[0]) if call.runs else 0
        words = [kernel_address(call.kernel), runs, *map(self._word, call.arguments)]
        return words + [0] * (team.CALL_WORDS - 1 - len(words))

    def _word(self, argument: Argument) -> int:
        if isinstance(argument, int):
            return argument
        if argument is None:
            record = np.zeros(1, MATRIX)  # which also reads as an empty `Span`
        elif isinstance(argument, list):
            self._kept.append(np.concatenate([self._record(use) for use in argument]))
            record = Array(self._kept[-1]).span
        else:
            record = self._record(argument)
        self._kept.append(record)
        return int(record.ctypes.data)

    def _record(self, argument: Use | Array) -> np.ndarray:
        target = argument.target if isinstance(argument, Use) else argument
        return self._placement.matrices[target] if isinstance(target, Buffer) else target.span


def _stage_tasks(stage: list[Job], partials: int) -> list[list[_Loop]]:
    """List a stage's tasks so that each thread's range of the list has an equal share of every job.

    A Python job goes first if it opens the stage, and otherwise last. The other jobs can then overlap with
    the work that it starts or waits for.
    """
    placed = []
    for job in stage:
        tasks = list(_job_tasks(job, [0, *accumulate(job.parts(partials))]))
        middle = float(job is not stage[0]) if job.calls[0].runs_python else 0.5
        placed += [((position + middle) / len(tasks), task) for position, task in enumerate(tasks)]
    return [task for _, task in sorted(placed, key=lambda pair: pair[0])]


def _job_tasks(job: Job, bounds: Sequence[int]) -> Iterator[list[_Loop]]:
    def turn(chain: Chain, first: int) -> _Turn:
        period = job.period(chain)
        return [(call, tile) for call in chain.calls for tile in range(first, call.tiles, period)]

    parts = range(len(bounds) - 1)
    if job.by_columns:
        for first in range(job.period(job.chains[0])):
            for part in parts:
                yield [_Loop(chain.extent, part, bounds, [turn(chain, first)]) for chain in job.chains]
        return
    turns: list[_Turn] = []
    for leg in job.legs:
        by_tile = [turn(chain, first) for chain in leg for first in range(job.period(chain))]
        turns += by_tile if leg[0].sweeps else [[each for one in by_tile for each in one]]
    for part in parts:
        yield [_Loop(job.chains[0].extent, part, bounds, turns)]

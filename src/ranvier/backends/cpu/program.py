"""A schedule as the flat tables that `kernels.team` walks, and the threads that walk them."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from concurrent import futures

import numpy as np

from ranvier.backends.cpu.calls import Argument, Array, Buffer, Call, Use
from ranvier.backends.cpu.kernels import team
from ranvier.backends.cpu.kernels.exchange import call_host
from ranvier.backends.cpu.kernels.frames import DONE, MATRIX, dtype_of, kernel_address
from ranvier.backends.cpu.memory import Placement
from ranvier.backends.cpu.schedule import Chain, Job, schedule

if sys.platform == "win32":
    _YIELD = ctypes.windll.kernel32.SwitchToThread
else:
    _YIELD = ctypes.CDLL(None).sched_yield
_YIELD_ADDRESS = ctypes.cast(_YIELD, ctypes.c_void_p).value

# Some calls, each with its tile, made on every block of one part of an extent.
_Loop = tuple[Chain, int, int, list[tuple[Call, int]]]


class Program:
    def __init__(self, calls: Sequence[Call], batch_size: int, threads: int, partials: int) -> None:
        self.stages = schedule(calls, partials)
        self._placement = Placement([job for stage in self.stages for job in stage], threads, partials)
        self._kept: list[np.ndarray] = []  # the tables hold only addresses
        encoded = {call: self._encode(call) for call in calls}
        stage_ends, task_ends, loops = [0], [0], []
        lines: list[tuple[int, ...]] = []
        for stage in self.stages:
            for task in _stage_tasks(stage, partials):
                for chain, part, parts, turns in task:
                    extent = chain.extent
                    count = 0 if extent.count is None else extent.count.ctypes.data
                    span = (len(lines), len(lines) + len(turns))
                    self._kept.append(self._placement.streams(turns))
                    streams = Array(self._kept[-1]).span
                    loops.append((count, part, parts, extent.alignment, extent.block_rows, *span, *streams))
                    lines += [(encoded[call][0], tile, *encoded[call][1:]) for call, tile in turns]
                task_ends.append(len(loops))
            stage_ends.append(len(task_ends) - 1)
        self._counters = np.zeros(team.FIRST_CLAIM + team.SPACING * len(task_ends), np.int64)
        tables = [np.array(each, np.int64) for each in (stage_ends, task_ends, lines)]
        self._tables = [
            Array(each) for each in (*tables[:2], np.array(loops, team.LOOP), tables[2], self._counters)
        ]
        self._batch_size, self._burst = batch_size, np.zeros(1, dtype_of(team.Burst))
        self._works = np.zeros((threads, team.SPACING), team.WORK)[:, 0]  # spaced, for each is written often
        self._works["worker"] = np.arange(threads)
        shared = [self._burst.ctypes.data, *(table.span.ctypes.data for table in self._tables)]
        places = [self._works[worker:].ctypes.data for worker in range(threads)]
        self._arguments = [(place, *shared, place) for place in places]
        self._take_part = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 9)(kernel_address(team.take_part))
        self._pool = futures.ThreadPoolExecutor(max(1, threads - 1), "ranvier")

    def run(
        self, samples: int, settings: np.ndarray, workers: int, tickets: np.ndarray | None = None
    ) -> bool:
        """Take one step for each row of `settings`, over `samples` samples in all. False if a call failed.

        Programs on one thread each can share out the steps by counting them in the same `tickets`.
        """
        rows = settings.ctypes.data, settings.strides[0]
        counter = 0 if tickets is None else tickets.ctypes.data
        self._burst[0] = (len(settings), samples, self._batch_size, *rows, workers, _YIELD_ADDRESS, counter)
        self._counters[:] = 0
        helpers = []
        try:
            helpers += [self._pool.submit(self._work, worker) for worker in range(1, workers)]
            outcome = self._work(0)
        finally:
            # No task waits for a particular thread, so one that has not woken yet is not needed.
            if awake := [helper for helper in helpers if not helper.cancel()]:
                futures.wait(awake)
        return outcome == DONE

    def close(self) -> None:
        self._pool.shutdown()

    def _work(self, worker: int) -> int:
        return int(self._take_part(*self._arguments[worker]))

    def _encode(self, call: Call) -> list[int]:
        words = [kernel_address(call.kernel), *map(self._word, call.arguments)]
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
    """Ordered so that each thread's stretch of the list holds a like share of every job.

    Python keeps its place before or after the rest, which may then run beside what it starts or waits for.
    """
    placed = []
    for job in stage:
        tasks = list(_job_tasks(job, job.row_parts(partials)))
        middle = float(job is not stage[0]) if job.calls[0].kernel is call_host else 0.5
        placed += [((position + middle) / len(tasks), task) for position, task in enumerate(tasks)]
    return [task for _, task in sorted(placed, key=lambda pair: pair[0])]


def _job_tasks(job: Job, parts: int) -> Iterator[list[_Loop]]:
    def turn(chain: Chain, first: int) -> list[tuple[Call, int]]:
        period = job.period(chain)
        return [(call, tile) for call in chain.calls for tile in range(first, call.tiles, period)]

    if job.by_columns:
        for first in range(job.period(job.chains[0])):
            for part in range(parts):
                yield [(chain, part, parts, turn(chain, first)) for chain in job.chains]
    else:
        turns = [
            each for chain in job.chains for first in range(job.period(chain)) for each in turn(chain, first)
        ]
        for part in range(parts):
            yield [(job.chains[0], part, parts, turns)]

"""Prediction of a few dense rows as one compiled call, since Python would take longer than the kernels."""

import time
from contextlib import suppress

import numpy as np

from ranvier.backends.cpu.feed import Feed
from ranvier.backends.cpu.kernels import standby
from ranvier.backends.cpu.kernels.frames import CACHED_FLOATS
from ranvier.backends.cpu.program import Program
from ranvier.plan.operations import Plan
from ranvier.system.forks import renew_after_fork

# A program is made for each of these sizes, since very few rows are best split by columns.
ROW_LIMITS = 8, 256
_ROWS_A_READING = 16  # multiplying this many rows takes about as long as fetching the weights
# Helper threads are worth waking if calls are less than this far apart, or last more than half this long.
_WAKING_SECONDS = 1e-3


class FewRows:
    """Predicts up to one batch of the plan, with a program of its own."""

    def __init__(self, plan: Plan, threads: int, feed: Feed, program: Program) -> None:
        self._feed, self._program, self._width = feed, program, plan.outputs.width
        feed.order.point_at(np.arange(plan.batch_size, dtype=np.int64))
        self._state = np.zeros(standby.STATE_WORDS, np.int64)
        self._state[standby.INPUTS] = feed.inputs.span.ctypes.data
        self._state[standby.OUTPUTS] = feed.results.span.ctypes.data
        self._state[standby.NON_FINITE] = feed.non_finite.span[0]
        # Each thread adds waiting at barriers, so it needs the work of about one L2 cache full of weights.
        work = sum(each.rows * each.units for each in plan.parameters) * max(
            plan.batch_size // _ROWS_A_READING, 1
        )
        self._call, *self._helpers = program.describe_single_steps(min(threads, -(-work // CACHED_FLOATS)))
        self._began = self._ended = 0.0
        renew_after_fork(self)
        if self._helpers:  # so that it is compiled here, where an error would show
            standby.follow(self._state, self._helpers[0])
            self._renew()

    def predict(self, rows: np.ndarray) -> tuple[np.ndarray, bool]:
        """Return the outputs, and whether all inputs and outputs are finite."""
        outputs = np.empty((len(rows), self._width), np.float32)
        if not self._helpers:
            return outputs, standby.lead(outputs, rows, self._state, self._call)
        now = time.perf_counter()
        is_busy = now - self._ended < _WAKING_SECONDS or self._ended - self._began > _WAKING_SECONDS / 2
        if is_busy and not self._state[standby.AWAKE]:
            self._state[standby.AWAKE] = len(self._helpers)
            with suppress(RuntimeError):  # no thread can be woken while Python exits
                for call in self._helpers:
                    self._program.pool.submit(standby.follow, self._state, call)
        finite = standby.lead(outputs, rows, self._state, self._call)
        self._began, self._ended = now, time.perf_counter()
        return outputs, finite

    def close(self) -> None:
        self._program.close()

    def _renew(self) -> None:
        self._state[standby.AWAKE] = 0

"""Hogwild and token passing: each worker runs whole steps on its own thread, over the same tensors."""

from collections.abc import Callable
from concurrent import futures

import numpy as np

from ranvier.backends.cpu.calls import Call
from ranvier.backends.cpu.delay import Delay, new_token
from ranvier.backends.cpu.program import Program
from ranvier.plan.operations import Sharing
from ranvier.system.forks import ThreadPool


class IndependentWorkers:
    """Runs whole steps on independent threads.

    Any idle worker takes the next minibatch, so none is left over even if the workers' speeds differ.
    """

    def __init__(
        self, sharing: Sharing, batch_size: int, calls: Callable[[Delay | None], list[Call]]
    ) -> None:
        self._final_wait, token = sharing.final_wait, new_token(sharing.workers)
        self._programs: list[Program] = []
        self._last_flushes: dict[Program, Program] = {}
        for worker in range(sharing.workers):
            delay = Delay(token, worker) if sharing.mode == "token-passing" else None
            step = calls(delay) + (delay.flush(in_turn=True) if delay else [])
            self._programs.append(program := Program(step, batch_size, threads=1, partials=1))
            if delay:
                self._last_flushes[program] = Program(delay.flush(in_turn=False), 1, 1, 1)
        self._pool = ThreadPool(sharing.workers)

    def run(self, samples: int, settings: np.ndarray, workers: int) -> bool:
        """Run the steps like `Program.run`. `workers` is ignored, because the recipe sets their number."""
        tickets = np.zeros(1, np.int64)

        def work(program: Program) -> bool:
            done = program.run(samples, settings, 1, tickets)
            return done and (self._final_wait or self._flush(program))

        running = [self._pool.submit(work, program) for program in self._programs]
        try:
            done = all(each.result() for each in running)
        finally:
            futures.wait(running)  # the threads hold the addresses of the caller's arrays
        return done and (not self._final_wait or all(map(self._flush, self._programs)))

    def close(self) -> None:
        self._pool.shutdown()

    def _flush(self, program: Program) -> bool:
        return program not in self._last_flushes or self._last_flushes[program].run(1, np.empty((1, 0)), 1)

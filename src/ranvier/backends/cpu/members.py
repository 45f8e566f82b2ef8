"""Trains an ensemble's members separately: each runs many steps on its own cores, from their caches."""

from collections.abc import Mapping, Sequence
from concurrent import futures

import numpy as np

from ranvier.backends.cpu.executor import CpuExecutor
from ranvier.backends.engine import state_shapes
from ranvier.plan.operations import Plan
from ranvier.plan.samples import Order, Samples
from ranvier.system.forks import ThreadPool


class MembersExecutor:
    """Trains an ensemble. It cannot predict: prediction uses one plan, whose threads divide the rows."""

    def __init__(self, plans: Sequence[Plan], threads: int, partials: int) -> None:
        shares = [max(each // len(plans), 1) for each in (threads, partials)]
        self._members = [CpuExecutor(plan, *shares) for plan in plans]
        self._owners = {
            name: member
            for member, plan in zip(self._members, plans, strict=True)
            for name in state_shapes(plan)
        }
        self._pool = ThreadPool(min(threads, len(plans)))

    def write(self, tensors: Mapping[str, np.ndarray]) -> None:
        for name, tensor in tensors.items():
            self._owners[name].write({name: tensor})

    def read(self, name: str) -> np.ndarray:
        return self._owners[name].read(name)

    def sum_squares(self, name: str) -> float:
        return self._owners[name].sum_squares(name)

    def prefetch(self, samples: Samples) -> None:
        for member in self._members:
            member.prefetch(samples)

    def train(self, samples: Samples, order: Order, settings: np.ndarray) -> np.ndarray:
        rows = order[:]
        order = Order(len(rows), lambda start, stop: rows[start:stop])
        for member in self._members:  # on this thread, where compiling is timed and can be interrupted
            member.compile_for(samples, rows)
        running = [self._pool.submit(member.train, samples, order, settings) for member in self._members]
        try:
            with np.errstate(all="ignore"):  # a diverged run shows in its loss
                return np.asarray(sum(each.result() for each in running))
        finally:
            futures.wait(running)  # the threads hold the addresses of the caller's arrays

    def predict(self, samples: Samples) -> np.ndarray:
        raise TypeError("a training plan does not predict")

    def predict_unchecked(self, rows: np.ndarray) -> tuple[np.ndarray, bool]:
        raise TypeError("a training plan does not predict")

    def close(self) -> None:
        self._pool.shutdown()
        for member in self._members:
            member.close()

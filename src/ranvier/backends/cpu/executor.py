"""Holds a plan's tensors in tiled layout, and runs its program for several batches at a time."""

from collections.abc import Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from ranvier.backends.cpu.calls import Call
from ranvier.backends.cpu.codegen import CodeGenerator
from ranvier.backends.cpu.delay import Delay
from ranvier.backends.cpu.feed import Feed
from ranvier.backends.cpu.few_rows import ROW_LIMITS, FewRows
from ranvier.backends.cpu.host import Host
from ranvier.backends.cpu.independent import IndependentWorkers
from ranvier.backends.cpu.matmuls import is_narrow
from ranvier.backends.cpu.memory import TiledTensor
from ranvier.backends.cpu.program import Program
from ranvier.backends.cpu.row_order import Ordering
from ranvier.backends.cpu.stages import TAPER
from ranvier.backends.executor import most_entries, read_indices, sum_squares
from ranvier.errors import TrainingError
from ranvier.plan.operands import Parameter, Value
from ranvier.plan.operations import Matmul, Plan
from ranvier.plan.samples import Order, Samples

# Waking a thread takes about as long as this many multiplications.
WORTH_WAKING = 2**21


def _make_tensors(plan: Plan) -> dict[str, TiledTensor]:
    """Allocate the tensors. Weights get the layout their matmul needs, and moments that of their weights."""
    layouts: dict[Parameter | None, tuple[bool, int]] = {}
    for op in plan.operations:
        if isinstance(op, Matmul):
            groups = op.weights.units // op.out.width
            layouts |= {op.weights: (is_narrow(op), groups), op.bias: (False, groups)}
            layouts[op.weights.shared] = is_narrow(op), 1
    owners = {each.name: each for each in plan.parameters}
    owners |= {name: update.parameter for update in plan.updates for name in update.moments}
    return {name: TiledTensor(each.shape, *layouts.get(each, (False, 1))) for name, each in owners.items()}


class CpuExecutor:
    def __init__(self, plan: Plan, threads: int, partials: int) -> None:
        self._plan, self._threads = plan, threads
        self._partials = 1 if plan.sharing and plan.sharing.is_independent else partials
        self._tensors = _make_tensors(plan)
        self._plain_state = {tensor.name: np.zeros(tensor.shape) for tensor in plan.host_tensors}
        for update in plan.updates:
            if update.catch_up:
                self._plain_state[update.catch_up.seen] = np.zeros(
                    (update.parameter.rows, len(update.catch_up.before))
                )
        self._weight_count = sum(each.rows * each.units for each in plan.parameters)
        self._non_finite, self._ordering = np.zeros(1, np.uint8), Ordering(plan, threads)
        self._feed, self._host = Feed(self._non_finite), Host()
        self._few: dict[int, FewRows] = {}
        takes_few = isinstance(plan.inputs, Value) and not plan.host_stages
        self._most_few = min(ROW_LIMITS[1], plan.batch_size) if takes_few else 0
        self._entries = 0
        self._indices: WeakKeyDictionary[Samples, np.ndarray | None] = WeakKeyDictionary()
        self._program: Program | IndependentWorkers | None = None

    def write(self, tensors: Mapping[str, np.ndarray]) -> None:
        for name, tensor in tensors.items():
            if name in self._plain_state:
                self._plain_state[name][...] = tensor
            else:
                self._tensors[name].write(tensor)

    def read(self, name: str) -> np.ndarray:
        return self._plain_state[name].copy() if name in self._plain_state else self._tensors[name].read()

    def sum_squares(self, name: str) -> float:
        return sum_squares(self._tensors[name].storage)  # the padding is zero

    def prefetch(self, samples: Samples) -> None:
        """Read the samples' index fields once. The samples themselves are used in place."""
        if samples not in self._indices:
            self._indices[samples] = read_indices(self._plan, samples)

    def train(self, samples: Samples, order: Order, settings: np.ndarray) -> np.ndarray:
        losses = np.zeros((len(settings), self._partials * len(TAPER)))
        self._run(samples, order, settings, losses)
        return np.asarray(losses.cumsum(axis=1)[:, -1])

    def compile_for(self, samples: Samples, rows: np.ndarray) -> None:
        """Compile now what training on these rows would otherwise compile at its start."""
        self._program_for(most_entries(self._plan, samples, rows))

    def predict(self, samples: Samples) -> np.ndarray:
        if isinstance(rows := samples.inputs, np.ndarray) and 0 < len(rows) <= self._most_few:
            return self.predict_unchecked(rows)[0]
        outputs = np.empty((len(samples), self._plan.outputs.width), np.float32)
        if len(samples):
            no_settings = np.empty((-(-len(samples) // self._plan.batch_size), 0))
            self._run(samples, np.arange(len(samples), dtype=np.int64), no_settings, outputs)
        return outputs

    def predict_unchecked(self, rows: np.ndarray) -> tuple[np.ndarray, bool]:
        if 0 < len(rows) <= self._most_few:
            limit = ROW_LIMITS[0] if len(rows) <= ROW_LIMITS[0] else self._most_few
            return (self._few.get(limit) or self._open_few(limit)).predict(rows)
        self._non_finite[0] = 0
        return self.predict(Samples(rows)), not self._non_finite[0]

    def close(self) -> None:
        while self._few:
            self._few.popitem()[1].close()
        self._ordering.close()
        self._close_program()

    def _open_few(self, limit: int) -> FewRows:
        plan, feed = replace(self._plan, batch_size=limit), Feed(self._non_finite)
        calls = CodeGenerator(plan, self._tensors, {}, feed, self._host, self._partials, entries=0).calls
        self._few[limit] = FewRows(
            plan, self._threads, feed, Program(calls, limit, self._threads, self._partials)
        )
        return self._few[limit]

    def _close_program(self) -> None:
        if self._program:
            self._program.close()
        self._program = None
        self._host.forget_calls()

    def _run(
        self, samples: Samples, order: Order | np.ndarray, settings: np.ndarray, results: np.ndarray
    ) -> None:
        self.prefetch(samples)
        rows, places = self._ordering.rows(samples, indices := self._indices[samples], order)
        program = self._program_for(most_entries(self._plan, samples, rows))
        self._feed.point_at(samples, rows, results)
        self._feed.indices.point_at(indices)
        self._feed.places.point_at(places)
        self._host.settings = settings
        workers = self._threads if len(order) * self._weight_count > WORTH_WAKING else 1
        done = program.run(len(order), settings, workers)
        self._feed.release()
        if not done:
            error, self._host.error = self._host.error, None
            raise error or TrainingError("a CPU kernel failed: a feature or an index was out of range")

    def _program_for(self, entries: int) -> Program | IndependentWorkers:
        """Return the program, rebuilt if a batch has more sparse entries than fit. That changes no result."""
        if self._program is None or entries > self._entries:
            self._close_program()
            self._entries = entries + entries // 2 + 1
            if (sharing := self._plan.sharing) and sharing.is_independent:
                self._program = IndependentWorkers(sharing, self._plan.batch_size, self._calls)
            else:
                self._program = Program(self._calls(), self._plan.batch_size, self._threads, self._partials)
        return self._program

    def _calls(self, delay: Delay | None = None) -> list[Call]:
        state = self._tensors, self._plain_state
        return CodeGenerator(
            self._plan, *state, self._feed, self._host, self._partials, self._entries, delay
        ).calls

"""Holds a plan's tensors in device memory, and queues the plan's step for many batches at a time."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np

from ranvier.backends.cuda.arrays import DeviceArray
from ranvier.backends.cuda.codegen import CodeGenerator, find_transposed_tensors, state_buffers
from ranvier.backends.cuda.device import Device, Memory
from ranvier.backends.cuda.feed import FEED_WORDS, SETTINGS_WORD, DeviceSamples, Residents, list_arrays
from ranvier.backends.cuda.launches import Buffer
from ranvier.backends.cuda.pauses import Relisting, StagePause
from ranvier.backends.engine import state_shapes
from ranvier.backends.executor import most_entries, sum_squares
from ranvier.errors import InputError, TrainingError
from ranvier.plan.operands import GradientOf, HostTensor, Operand, Parameter, RowsOf, Value
from ranvier.plan.operations import Plan
from ranvier.plan.samples import Order, Samples, SparseRows, select_rows

# The row order is uploaded in slices of about this many rows, each while the previous slice trains.
SLICE_ROWS = 2**17
# Samples that do not fit the device are gathered on the host, this many rows at a time or one batch.
GATHERED_ROWS = 2**12
_INDEX_BYTES = 8

# A function that queues one step, given the batch's number of rows and the step's settings.
_Step = Callable[[int, np.ndarray], None]


class CudaExecutor:
    def __init__(self, plan: Plan, device: Device) -> None:
        self._plan, self._device = plan, device
        self._shapes, self._transposed = state_shapes(plan), find_transposed_tensors(plan)
        self._state = state_buffers(plan)
        self._memory: dict[Buffer, Memory] = {}
        self._scratch: dict[str, tuple[Memory, int]] = {}
        self._residents = Residents(plan, device)
        self._on_host = {tensor.name: np.zeros(tensor.shape) for tensor in plan.host_tensors}
        self._step: _Step | None = None
        self._lazy = {update.parameter for update in plan.updates if update.catch_up}
        self._touched: dict[Parameter, np.ndarray] = {}  # each table's rows from its last `Relisting`
        self._copies: dict[Buffer, np.ndarray] = {}
        self._generate(entries=plan.batch_size)

    def write(self, tensors: Mapping[str, np.ndarray]) -> None:
        for name, tensor in tensors.items():
            if name in self._on_host:
                self._on_host[name][...] = tensor
            else:
                stored = np.asarray(tensor.T if name in self._transposed else tensor, self._dtype(name))
                self._device.upload(self._address(self._state[name]), stored)

    def read(self, name: str) -> np.ndarray:
        if name in self._on_host:
            return self._on_host[name].copy()
        transposed = name in self._transposed
        stored = np.empty(self._shapes[name][:: -1 if transposed else 1], self._dtype(name))
        self._device.download(stored, self._address(self._state[name]))
        return np.ascontiguousarray(stored.T) if transposed else stored

    def sum_squares(self, name: str) -> float:
        return sum_squares(self.read(name))

    def prefetch(self, samples: Samples) -> None:
        self._residents.copy_of(samples)

    def train(self, samples: Samples, order: Order, settings: np.ndarray) -> np.ndarray:
        if resident := self._residents.copy_of(samples):
            return self._train(samples, resident, order, settings)
        losses = []
        for rows, steps in self._slices(len(order), GATHERED_ROWS):
            part = select_rows(samples, order[rows])
            copy = DeviceSamples(self._device, list_arrays(self._plan, part))
            losses.append(self._train(part, copy, np.arange(len(part)), settings[steps]))
        return np.concatenate(losses)

    def predict(self, samples: Samples) -> np.ndarray:
        outputs = np.empty((len(samples), self._plan.outputs.width), np.float32)
        if not len(samples):
            return outputs
        order = np.arange(len(samples), dtype=np.int64)
        step = self._step_for(samples, order)
        copy = DeviceSamples(self._device, list_arrays(self._plan, Samples(samples.inputs)))
        self._device.upload(self._address(self._code.feed), copy.feed(self._send("order", order)))
        assert self._code.outputs
        for start in range(0, len(samples), self._plan.batch_size):
            batch = outputs[start : start + self._plan.batch_size]
            step(len(batch), np.empty(0))
            self._device.download(batch, self._address(self._code.outputs))
        self._check_features()
        return outputs

    def predict_unchecked(self, rows: np.ndarray) -> tuple[np.ndarray, bool]:
        outputs = self.predict(Samples(rows))
        return outputs, bool(np.isfinite(rows).all() and np.isfinite(outputs).all())

    def close(self) -> None:
        self._device.close()
        self._step = None
        self._residents.clear()
        self._memory.clear()
        self._scratch.clear()

    def _train(
        self, samples: Samples, copy: DeviceSamples, order: Order | np.ndarray, settings: np.ndarray
    ) -> np.ndarray:
        step, size = self._step_for(samples, order), self._plan.batch_size
        losses = np.empty(len(settings), np.float32)
        order_at, losses_at = (
            self._room("order", len(order) * _INDEX_BYTES),
            self._room("losses", losses.nbytes),
        )
        tables = self._send("settings", settings.astype(np.float32)), self._send("exact settings", settings)
        self._device.upload(self._address(self._code.feed), copy.feed(order_at, *tables, losses_at))
        for rows, steps in self._slices(len(order), SLICE_ROWS):
            part = order[rows]
            self._device.upload(order_at + rows.start * _INDEX_BYTES, part)
            for start, own in zip(range(0, len(part), size), settings[steps], strict=True):
                step(min(size, len(part) - start), own)
        self._device.download(losses, losses_at)
        self._check_features()
        return losses.astype(np.float64)

    def _slices(self, rows: int, rows_each: int) -> Iterable[tuple[slice, slice]]:
        """Yield slices of rows and of their steps, in whole batches of about `rows_each` rows in total."""
        size = self._plan.batch_size
        steps = max(rows_each // size, 1)
        for first in range(0, -(-rows // size), steps):
            yield slice(first * size, (first + steps) * size), slice(first, first + steps)

    def _step_for(self, samples: Samples, order: Order | np.ndarray) -> _Step:
        """Return the step function, rebuilt with larger buffers if a sparse batch needs them.

        Rebuilding does not change any result.
        """
        if isinstance(samples.inputs, SparseRows):
            entries = most_entries(self._plan, samples, order[:])
            if entries > self._entries:
                self._generate(1 << (entries + entries // 4).bit_length())
        if self._step is None:
            self._step = self._load()
        return self._step

    def _load(self) -> _Step:
        """Compile the step and return its function. The launches between two pauses form one CUDA graph."""
        addresses = {buffer: memory.ptr for buffer, memory in self._memory.items()}
        launches, source, pauses = (
            self._code.launches,
            self._code.source,
            self._code.pauses,
        )
        ends = [0, *(pause.after for pause in pauses), len(launches)]
        graphs = [
            self._device.load(source, launches[start:stop], addresses, self._plan.batch_size)
            if start < stop
            else None
            for start, stop in pairwise(ends)
        ]

        def step(rows: int, settings: np.ndarray) -> None:
            for graph, pause in zip_longest(graphs, pauses):
                if graph:
                    graph(rows)
                if isinstance(pause, Relisting):
                    self._relist(pause)
                elif pause and (pause.stage.when is None or settings[pause.stage.when]):
                    self._visit_host(pause, rows, settings)

        return step

    def _relist(self, pause: Relisting) -> None:
        self._device.download(count := np.empty(1, np.uint32), self._address(pause.count))
        self._device.download(touched := np.empty(count[0], np.uint32), self._address(pause.rows))
        self._touched |= dict.fromkeys(pause.tables, rows := pause.relisted(touched))
        self._device.upload_in_turn(self._address(pause.count), np.array([len(rows)], np.uint32))
        self._device.upload_in_turn(self._address(pause.rows), rows)

    def _visit_host(self, pause: StagePause, rows: int, settings: np.ndarray) -> None:
        stage = pause.stage
        self._device.synchronize()
        arrays = {operand: self._array(pause, operand, rows) for operand in stage.operands}
        if stage.changes_settings:
            self._device.download(feed := np.empty(FEED_WORDS, np.uint64), self._address(self._code.feed))
            self._device.download(now := np.empty(len(settings), np.float32), int(feed[SETTINGS_WORD]))
            np.copyto(settings, now, where=now != settings.astype(np.float32))
        stage.function(settings, arrays)
        if stage.changes_settings:
            self._device.upload_in_turn(int(feed[SETTINGS_WORD]), settings.astype(np.float32))
        for operand in stage.writes:
            if isinstance(operand, Parameter):
                self.write({operand.name: arrays[operand]})
            elif operand in pause.buffers and not stage.on_device:
                self._device.upload(self._address(pause.buffers[operand]), arrays[operand])

    def _array(self, pause: StagePause, operand: Operand, rows: int) -> Any:
        match operand:
            case HostTensor():
                return self._on_host[operand.name]
            case Parameter():
                return self.read(operand.name)
            case RowsOf():
                return self._rows_of(operand.parameter)
            case Value():
                shape: tuple[int, ...] = rows, operand.width
            case GradientOf(parameter):
                is_lazy = parameter in self._lazy
                shape = (len(self._rows_of(parameter)), parameter.units) if is_lazy else parameter.shape
        buffer = pause.buffers[operand]
        if pause.stage.on_device:
            return DeviceArray(self._memory[buffer], shape)
        if buffer not in self._copies:
            self._copies[buffer] = np.empty(buffer.count, np.float32)
        array = self._copies[buffer][: math.prod(shape)].reshape(shape)
        if operand in pause.stage.reads:
            self._device.download(array, self._address(buffer))
        return array

    def _rows_of(self, table: Parameter) -> np.ndarray:
        rows = self._touched[table] if table in self._lazy else np.arange(table.rows)
        return np.asarray(rows[rows < table.rows])

    def _generate(self, entries: int) -> None:
        self._step, self._entries, self._copies = None, 0, {}
        self._memory = {buffer: self._memory[buffer] for buffer in self._state.values() if self._memory}
        self._code = CodeGenerator(self._plan, self._state, entries)
        used = [
            *self._state.values(),
            *(each for launch in self._code.launches for each in launch.buffers),
            *(each for pause in self._code.pauses for each in pause.used),
        ]
        missing = [buffer for buffer in dict.fromkeys(used) if buffer not in self._memory]
        needed, free = sum(buffer.nbytes for buffer in missing), self._device.free_bytes()
        if needed > free:
            raise InputError(
                f"the recipe needs {needed / 1e9:,.1f} GB of GPU memory, but only {free / 1e9:,.1f} GB is "
                "free; use a smaller batch_size or fewer units, or stop the other programs that `nvidia-smi` "
                "lists"
            )
        for buffer in missing:
            self._memory[buffer] = self._device.allocate(buffer.nbytes, buffer.zeroed)
            if buffer.initial is not None:
                self._device.upload(self._address(buffer), buffer.initial)
        self._entries = entries

    def _check_features(self) -> None:
        if self._code.fault:
            fault = np.empty(1, np.uint32)
            self._device.download(fault, self._address(self._code.fault))
            if fault[0]:
                raise TrainingError("a record was decoded to a feature that is out of range")

    def _room(self, purpose: str, nbytes: int) -> int:
        """Return the address of scratch memory. It is reused, because allocating stalls the device."""
        if self._scratch.get(purpose, (None, 0))[1] < nbytes:
            self._scratch[purpose] = self._device.allocate(2 * nbytes), 2 * nbytes
        return int(self._scratch[purpose][0].ptr)

    def _send(self, purpose: str, array: np.ndarray) -> int:
        self._device.upload(address := self._room(purpose, array.nbytes), array)
        return address

    def _address(self, buffer: Buffer) -> int:
        return int(self._memory[buffer].ptr)

    def _dtype(self, name: str) -> type[np.floating]:
        return np.float64 if self._state[name].ctype == "double" else np.float32

"""Runs a plan one operation at a time, on whole batches."""

import ctypes
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, assert_never

import numpy as np
from scipy import sparse, special

from ranvier.backends.engine import state_shapes
from ranvier.backends.executor import sum_squares
from ranvier.plan import operations as ops
from ranvier.plan.grouping import ungroup
from ranvier.plan.operands import (
    LOSS_SCALE,
    STEP,
    Features,
    FeatureSet,
    GradientOf,
    Operand,
    Parameter,
    RowsOf,
    Value,
)
from ranvier.plan.samples import Order, Samples, SparseRows


class ReferenceExecutor:
    """Runs a plan in NumPy. The minibatches of independent workers run in turn, as with one worker."""

    def __init__(self, plan: ops.Plan, borrowed: Mapping[str, np.ndarray] | None = None) -> None:
        """The arrays in `borrowed` become the tensors of those names. They are not copied."""
        self._plan, self._operations = plan, list(ungroup(plan.operations, plan.parameters))
        self._tensors = {name: np.zeros(shape) for name, shape in state_shapes(plan).items()}
        self._tensors |= borrowed or {}

    def write(self, tensors: Mapping[str, np.ndarray]) -> None:
        for name, tensor in tensors.items():
            self._tensors[name][...] = tensor

    def read(self, name: str) -> np.ndarray:
        return self._tensors[name].copy()

    def sum_squares(self, name: str) -> float:
        return sum_squares(self.read(name))

    def prefetch(self, samples: Samples) -> None:
        """Nothing to do: the samples are used in place."""

    def train(self, samples: Samples, order: Order, settings: np.ndarray) -> np.ndarray:
        size = self._plan.batch_size
        batches = (order[start : start + size] for start in range(0, len(order), size))
        return np.array([self._run(samples, *step).loss for step in zip(batches, settings, strict=True)])

    def predict(self, samples: Samples) -> np.ndarray:
        return np.asarray(self._run(samples, np.arange(len(samples)), np.empty(0)).values[self._plan.outputs])

    def predict_unchecked(self, rows: np.ndarray) -> tuple[np.ndarray, bool]:
        outputs = self.predict(Samples(rows))
        return outputs, bool(np.isfinite(rows).all() and np.isfinite(outputs).all())

    def close(self) -> None:
        self._tensors.clear()

    def _run(self, samples: Samples, rows: np.ndarray, settings: np.ndarray) -> "_Batch":
        batch = _Batch(self._plan, self._tensors, samples, rows, settings)
        for operation in self._operations:
            batch.run(operation)
        return batch


class _Gradients(dict[Parameter, np.ndarray]):
    def __missing__(self, parameter: Parameter) -> np.ndarray:
        return self.setdefault(parameter, np.zeros(parameter.shape))


class _Batch:
    def __init__(
        self, plan: ops.Plan, tensors: dict[str, np.ndarray], samples: Samples, rows: Any, settings: Any
    ) -> None:
        self.tensors, self.samples, self.rows, self.settings = tensors, samples, rows, settings
        self.updates = {update.parameter: update for update in plan.updates}
        self.values: dict[Any, Any] = {}
        self.gradients = _Gradients()
        self.touched: dict[Parameter, np.ndarray] = {}
        self.missed: dict[Parameter, np.ndarray] = {}
        self.on_host: dict[Operand, np.ndarray] = {}
        self.others_features: dict[Features, np.ndarray] = defaultdict(lambda: np.empty(0, np.int64))
        self.loss = 0.0

    def run(self, op: ops.Operation) -> None:
        values, tensors = self.values, self.tensors
        match op:
            case ops.LoadDense():
                values[op.out] = np.asarray(self.samples.inputs)[self.rows].astype(np.float64) * op.scale
            case ops.LoadFeatures():
                values[op.out] = self._load_views(op)
                if op.dropout:
                    self._drop_entries(values[op.out][0], op.dropout)
                if op.widen and any(update.catch_up for update in self.updates.values()):
                    self.others_features[op.out] = op.widen(_list_used_rows(values[op.out]))
            case ops.LoadIndex():
                values[op.out] = op.field.read(np.asarray(self.samples.inputs)[self.rows])
            case ops.LoadTargets():
                given = self._targets()
                is_class = given.shape[1] < op.out.width
                values[op.out] = 1.0 * (given == np.arange(op.out.width)) if is_class else given
            case ops.LoadShares():
                values[op.out] = self._weigh(np.zeros(1), np.ones((len(self.rows), 1)))
            case ops.Matmul():
                values[op.out] = values[op.inputs] @ self._transform(op.weights) + self._bias(op.bias)
            case ops.SparseMatmul():
                factorizer = op.weights.factorizer
                used = np.union1d(_list_used_rows(values[op.inputs]), self.others_features[op.inputs])
                self._catch_up(op.weights, factorizer.list_rows(used) if factorizer else used)
                table = self._transform(op.weights)
                values[op.out] = np.hstack([view @ table + self._bias(op.bias) for view in values[op.inputs]])
            case ops.RowDots():
                (listed,) = values[op.features]
                self._catch_up(op.weights, np.union1d(listed.indices, self.others_features[op.features]))
                rows = tensors[op.weights.name][listed.indices.reshape(len(self.rows), -1)]
                values[op.out] = np.einsum("rcu,ru->rc", rows, values[op.inputs])
            case ops.RowSums():
                values[op.out] = self._weigh_views(op.features, op.amounts)[0] @ tensors[op.weights.name]
            case ops.Map():
                arguments = [values[value] for value in op.inputs]
                (values[op.out],) = op.rule.function(*arguments, *self.settings[list(op.settings)])
            case ops.Noise():
                values[op.out] = self._noise(op, op.out.width)
            case ops.Sample():
                indices = values[op.indices] if op.indices else np.empty((len(self.rows), 0))
                values[op.out] = sample(op, int(self.settings[STEP]) if op.by_step else 0, indices)
            case ops.Concat():
                values[op.out] = np.hstack([self._piece(piece) for piece in op.pieces])
            case ops.Transpose():
                matrices = values[op.inputs].reshape(len(self.rows), -1, op.columns)
                values[op.out] = matrices.mT.reshape(len(self.rows), -1)
            case ops.Reduce():
                values[op.out] = values[op.inputs].sum(axis=1, keepdims=True)
            case ops.Broadcast():
                values[op.out] = np.full((len(self.rows), op.out.width), self._array(op.source))
            case ops.Gather():
                values[op.out] = np.take_along_axis(
                    values[op.inputs], self._find_columns(op, op.out, op.inputs), 1
                )
            case ops.Scatter():
                values[op.out] = np.zeros((len(self.rows), op.out.width))
                np.put_along_axis(
                    values[op.out], self._find_columns(op, op.inputs, op.out), values[op.inputs], 1
                )
            case ops.RuleLoss():
                targets = np.split(self._targets(), op.rule.arrays - 1, axis=1)
                settings = self.settings[list(op.settings)]
                results = op.rule.function(values[op.outputs], *targets, *settings)
                values[op.out] = self._weigh(*np.broadcast_arrays(*results))
            case ops.SoftmaxLoss():
                logs, wanted = special.log_softmax(values[op.outputs], axis=1), self._targets()
                if wanted.shape[1] == 1:
                    wanted = wanted == np.arange(op.out.width)
                gradient = np.exp(logs) * wanted.sum(axis=1, keepdims=True) - wanted
                values[op.out] = self._weigh(-logs * wanted, gradient)
            case ops.InputGradient():
                values[op.out] = values[op.out_grads] @ self._transform(op.weights).T
            case ops.WeightGradient():
                self.gradients[op.parameter] += (values[op.inputs].T @ values[op.out_grads]).reshape(
                    op.parameter.shape
                )
            case ops.TableGradient():
                views, factorizer = self._weigh_views(op.inputs, op.amounts), op.parameter.factorizer
                out_grads = np.vstack(np.split(values[op.out_grads], len(views), axis=1))
                gradient = sparse.vstack(views).T @ out_grads
                self.gradients[op.parameter] += factorizer.pass_back(gradient) if factorizer else gradient
            case ops.BiasGradient():
                self.gradients[op.parameter] += (
                    values[op.out_grads].reshape(-1, op.parameter.units).sum(axis=0)
                )
            case ops.SumOfSquares():
                self.settings[op.setting] = sum(np.square(self._array(term)).sum() for term in op.terms)
            case ops.LimitNorms():
                limit, weights = self.settings[op.limit], tensors[op.parameter.name]
                weights *= limit / np.maximum(np.linalg.norm(weights, axis=0), limit)
            case ops.HostStage():
                if op.when is None or self.settings[op.when]:
                    self._host_stage(op)
            case ops.Update():
                self._update(op)
            case _:
                assert_never(op)

    def _load_views(self, op: ops.LoadFeatures) -> list[sparse.csr_array]:
        inputs, count = self.samples.inputs, op.out.count
        if isinstance(inputs, SparseRows) and not op.indices:
            values = (
                np.ones(len(inputs.indices)) if inputs.values is None else inputs.values.astype(np.float64)
            )
            return [
                sparse.csr_array((values, inputs.indices, inputs.starts), (len(inputs), count))[self.rows]
            ]
        if feature_set := op.out.feature_set:
            lists = [decode(feature_set, np.asarray(inputs)[row]) for row in self.rows]
        else:
            lists = list(self.values[op.indices].astype(np.int64).reshape(len(self.rows), -1, op.out.views))
        starts, shape = np.cumsum([0, *map(len, lists)]), (len(self.rows), count)
        return [sparse.csr_array((np.ones(len(view)), view, starts), shape) for view in np.vstack(lists).T]

    def _weigh_views(self, features: Features, amounts: Value | None) -> Any:
        if not amounts:
            return self.values[features]
        (view,) = self.values[features]
        return [sparse.csr_array((self.values[amounts].ravel(), view.indices, view.indptr), view.shape)]

    def _noise(self, op: ops.Noise | ops.EntryDropout, columns: int) -> np.ndarray:
        first = 0 if op.first_row is None else int(self.settings[op.first_row])
        return noise(op.key, int(self.settings[STEP]), first + len(self.rows), columns)[first:]

    def _drop_entries(self, rows: sparse.csr_array, dropout: ops.EntryDropout) -> None:
        lengths, rate = np.diff(rows.indptr), self.settings[dropout.rate]
        draws = self._noise(dropout, lengths.max())[np.arange(lengths.max()) < lengths[:, np.newaxis]]
        rows.data *= (draws >= rate) / (1 - rate)

    def _array(self, operand: Operand) -> Any:
        match operand:
            case Value():
                return self.values.get(operand, np.zeros((len(self.rows), operand.width)))
            case GradientOf():
                return self.gradients[operand.parameter][self.touched.get(operand.parameter, slice(None))]
            case RowsOf():
                return self.touched.get(operand.parameter, np.arange(operand.parameter.rows))
        return self.tensors[operand.name]

    def _host_stage(self, stage: ops.HostStage) -> None:
        for operand in stage.operands:
            if operand not in self.on_host:
                self.on_host[operand] = self._array(operand).copy()
            elif operand in stage.reads:
                self.on_host[operand][...] = self._array(operand)
        stage.function(self.settings, {operand: self.on_host[operand] for operand in stage.operands})
        for operand in stage.writes:
            if isinstance(operand, Value):
                self.values[operand] = self.on_host[operand]
            elif isinstance(operand, GradientOf):
                rows = self.touched.get(operand.parameter, slice(None))
                self.gradients[operand.parameter][rows] = self.on_host[operand]
            else:
                self._array(operand)[...] = self.on_host[operand]

    def _bias(self, bias: Parameter | None) -> np.ndarray | float:
        return self._transform(bias) if bias else 0.0

    def _transform(self, parameter: Parameter) -> np.ndarray:
        stored = self.tensors[parameter.name]
        return parameter.transform.apply(stored, self.tensors) if parameter.transform else stored

    def _piece(self, piece: ops.Piece) -> np.ndarray:
        if piece.source is None:
            return np.zeros((len(self.rows), piece.width))
        return np.asarray(self.values[piece.source][:, piece.start : piece.start + piece.width])

    def _find_columns(self, op: ops.Gather | ops.Scatter, narrow: Value, wide: Value) -> np.ndarray:
        """Return, for each row, the columns of `wide` that the row's index selects."""
        units = narrow.width // op.out.views
        view, unit = np.divmod(np.arange(narrow.width), units)
        return np.asarray(view * (wide.width // op.out.views) + self.values[op.index] * units + unit)

    def _targets(self) -> np.ndarray:
        return np.asarray(self.samples.targets)[self.rows].astype(np.float64)

    def _weigh(self, losses: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Add the weighted losses to the total, and return the gradient of their weighted mean."""
        weights = 1.0 if self.samples.weights is None else self.samples.weights[self.rows, np.newaxis]
        self.loss += float((losses * weights).sum())
        return np.asarray(gradient * weights * self.settings[LOSS_SCALE])

    def _catch_up(self, table: Parameter, rows: np.ndarray) -> None:
        update = self.updates.get(table)
        if update and update.catch_up:
            self.touched[table] = rows
            seen = self.tensors[update.catch_up.seen]
            missed = np.exp(self.settings[list(update.catch_up.before)] - seen[rows])
            if moment := update.catch_up.released:
                due = rows[missed[:, moment] < missed[:, 0] / 2]
                held = self.tensors[update.moments[moment - 1]][due]
                self.tensors[table.name][due] += update.catch_up.released_share * held
            for name, factors in zip([table.name, *update.moments], missed.T, strict=True):
                self.tensors[name][rows] *= factors[:, np.newaxis]
            seen[rows] = self.settings[list(update.catch_up.after)]
            self.missed[table] = missed

    def _update(self, update: ops.Update) -> None:
        rows = self.touched.get(update.parameter, slice(None))
        tensors = [self.tensors[name] for name in (update.parameter.name, *update.moments)]
        arguments = [self.gradients[update.parameter][rows], *(tensor[rows] for tensor in tensors)]
        if update.factors:
            factors = np.outer(update.factors.rows, update.factors.columns).reshape(update.parameter.shape)
            arguments.append(factors[rows])
        if update.limits is not None:
            arguments.append(update.limits[rows, np.newaxis])
        if update.catch_up and update.catch_up.shown:
            arguments.append(self.missed[update.parameter][:, [update.catch_up.shown]])
        results = update.rule.function(*arguments, *self.settings[list(update.settings)])
        for tensor, result in zip(tensors, results, strict=True):
            tensor[rows] = result


def _list_used_rows(views: list[sparse.csr_array]) -> np.ndarray:
    return np.unique(np.concatenate([view.indices for view in views]))


def noise(key: int, step: int, rows: int, columns: int) -> np.ndarray:
    """Return the random numbers of a `Noise` operation. They have 24 bits, so float32 holds them exactly."""
    row_keys = _mix(_mix(np.array([(key + step) % 2**32], np.uint32)) ^ np.arange(rows, dtype=np.uint32))
    column_keys = np.arange(columns, dtype=np.uint32) * np.uint32(0x9E3779B9)
    return np.asarray((_mix(row_keys[:, np.newaxis] + column_keys) >> 8) / 2**24)


def sample(op: ops.Sample, step: int, indices: np.ndarray) -> np.ndarray:
    """The indices of a `Sample` operation."""
    keys = (op.key + step + 0x9E3779B9 * np.arange(op.out.width)) % 2**32
    bits = np.tile(_mix(keys.astype(np.uint32)), (len(indices), 1))
    for column in indices.T:
        bits = _mix(bits ^ column.astype(np.uint32)[:, np.newaxis])
    choices, chances = np.divmod(_mix(bits), 256)
    shifts = 32 + np.where(chances < op.skew, choices % op.halvings, 0)
    return np.asarray(bits.astype(np.int64) * op.count >> shifts)


def _mix(bits: np.ndarray) -> np.ndarray:
    """MurmurHash3's 32-bit finaliser."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return np.asarray(bits ^ (bits >> 16))


def decode(feature_set: FeatureSet, record: np.ndarray) -> np.ndarray:
    """One record's features, (entries, views)."""
    indices = np.zeros((feature_set.max_active, feature_set.views), np.uint32)
    record_pointer = record.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
    count = feature_set.compile().ctypes(
        record_pointer, indices.ctypes.data_as(ctypes.POINTER(ctypes.c_uint32))
    )
    return indices[:count].astype(np.int64)

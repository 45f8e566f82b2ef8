"""Training and prediction on any backend. Checks the arguments and keeps the host's part of the state."""

import importlib
import os
import zlib
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from types import ModuleType

import numpy as np
from threadpoolctl import ThreadpoolController

from ranvier.backends.executor import Executor, Tensors
from ranvier.backends.scheduler import Scheduler
from ranvier.errors import InputError, spell_option
from ranvier.plan.operands import HostTensor, Parameter, Transform, Value
from ranvier.plan.operations import Plan, RuleLoss, Update
from ranvier.plan.samples import Order, Samples, SparseRows

DEVICES = ("cpu", "cuda", "reference")
MAX_THREADS = 1024


@dataclass(frozen=True)
class Hardware:
    """Where a plan runs. Results depend on `device` and `partials`, and never on `threads`.

    `partials` limits the number of partial sums that the CPU splits a batch's gradient into. A resumed run
    must keep it. `place` is this process's index on its machine, and it uses GPU `place % gpu_count`.
    """

    device: str = "cpu"
    threads: int | None = None
    partials: int = os.cpu_count() or 1
    place: int = 0

    def __post_init__(self) -> None:
        if self.device not in DEVICES:
            raise InputError(f"unknown device {self.device!r}; the choices are cpu and cuda")
        for name, count in (("threads", self.threads), ("partials", self.partials)):
            if count is not None and not 1 <= count <= MAX_THREADS:
                raise InputError(f"{name} must be from 1 to {MAX_THREADS}, not {count}")

    def present(self) -> "Hardware":
        """Check now that the device exists, so that the error comes before the data is read."""
        if check := getattr(self._backend(), "check_present", None):
            check(self)
        return self

    def executor(self, plan: Plan) -> Executor:
        executor: Executor = self._backend().open_executor(plan, self)
        return executor

    def _backend(self) -> ModuleType:
        return importlib.import_module(f"ranvier.backends.{self.device}")


class Predictor:
    """Runs a prediction plan. One thread may use it at a time."""

    def __init__(self, plan: Plan, weights: Mapping[str, np.ndarray], hardware: Hardware) -> None:
        self.plan, self._dense_width = plan, plan.inputs.width if isinstance(plan.inputs, Value) else -1
        self._executor = hardware.executor(plan)
        self.set_weights(weights)

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Load a model's weights. The virtual rows of a factorised table are added to its feature rows."""
        weights = transform_weights(self.plan, weights)
        self._executor.write(_check_shapes(weights, {each.name: each.shape for each in self.plan.parameters}))

    def outputs(self, samples: Samples) -> np.ndarray:
        """The last layer's raw outputs, (rows, units)."""
        _check_inputs(self.plan, samples)
        return self._executor.predict(samples)

    def outputs_if_finite(self, rows: np.ndarray) -> np.ndarray | None:
        """The outputs for unchecked dense rows, or None if a row or an output is not finite."""
        _check_array("dense inputs", rows, np.float32, (len(rows), self._dense_width))
        outputs, finite = self._executor.predict_unchecked(rows)
        return outputs if finite else None

    def close(self) -> None:
        self._executor.close()


class Learner:
    """Runs a training plan. Parameters that are not given in `weights` are initialised from `seed`."""

    def __init__(
        self, plan: Plan, seed: int, hardware: Hardware, weights: Mapping[str, np.ndarray] | None = None
    ) -> None:
        self.plan, self.scheduler, self._hardware = plan, Scheduler(plan), hardware
        self._executor = hardware.executor(plan)
        if weights:
            self.set_weights(weights)
        for parameter in plan.parameters:
            if parameter.name not in (weights or ()):
                start = {parameter.name: _initial_weights(parameter, seed)}
                self._executor.write(start | clip_to_types(plan, start))

    @property
    def steps(self) -> int:
        return self.scheduler.counts["steps"]

    def prefetch(self, samples: Samples) -> None:
        """Announce samples that `train` will get soon. Safe to call from one other thread."""
        self._executor.prefetch(samples)

    def train(
        self, samples: Samples, order: Order | np.ndarray, epochs_done: np.ndarray, total_epochs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take a step on each successive batch of the rows in `order`. The last batch may be short.

        `epochs_done` holds the fractional number of epochs finished before each step, for the schedules.
        Returns each step's sum of weighted losses (the mean over an ensemble's members), and each step's sum
        of sample weights. Splitting the same steps over more calls does not change the result.
        """
        (order, weights), rows = (
            self._weigh_batches(samples, order),
            batch_rows(len(order), self.plan.batch_size),
        )
        settings = self.scheduler.advance(self.plan, rows, weights, epochs_done, total_epochs)
        return self._take_steps(samples, order, settings), weights

    def _weigh_batches(self, samples: Samples, order: Order | np.ndarray) -> tuple[Order, np.ndarray]:
        """Check the arguments, and return the checked order and each batch's sum of sample weights."""
        _check_inputs(self.plan, samples)
        _check_targets(self.plan, samples)
        order, size = _check_order(order, len(samples)), self.plan.batch_size
        if samples.weights is None:
            return order, batch_rows(len(order), size).astype(np.float64)
        weights = samples.weights[order[:]].astype(np.float64)
        return order, np.add.reduceat(weights, np.arange(0, len(order), size))

    def _take_steps(self, samples: Samples, order: Order, settings: np.ndarray) -> np.ndarray:
        # BLAS threads would busy-wait on our cores, and BLAS sums would depend on the thread count.
        with _blas().limit(limits=1, user_api="blas") if self.plan.host_stages else nullcontext():
            return self._executor.train(samples, order, settings) / len(self.plan.losses)

    def switch_to(self, plan: Plan) -> None:
        """Continue the run with another plan, whose state tensors must have the same names and shapes."""
        before, now = state_shapes(self.plan), state_shapes(plan)
        if differing := sorted(name for name in before | now if before.get(name) != now.get(name)):
            raise InputError(
                f"cannot add, remove or reshape {differing[0]} during a run: the optimiser's type and sizes "
                "cannot change, and `momentum`, `averaging` and `lookahead` cannot be switched on or off. "
                f"Use a schedule, or start a new run with {spell_option('init')}"
            )
        executor = self._hardware.executor(plan)
        for name in now:
            executor.write({name: self._executor.read(name)})
        self._executor.close()
        self.plan, self._executor = plan, executor

    def weights(self) -> Tensors:
        """Return the model's weights with pending lazy decay applied. Factorised tables stay unfolded."""
        names = [parameter.name for parameter in self.plan.model_parameters]
        names += [update.catch_up.seen for update in self.plan.updates if update.catch_up]
        names += [update.offset for update in self.plan.updates if update.offset]
        tensors = {name: self._executor.read(name) for name in names}
        return weights_of(self.plan, tensors | self.scheduler.state())

    def sum_squares(self) -> float:
        """The sum of squares of the model's matrices, ignoring averaging and pending lazy decay."""
        matrices = (each for each in self.plan.model_parameters if len(each.shape) == 2)
        return sum(self._executor.sum_squares(each.name) for each in matrices)

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Start from a model's weights, before any step."""
        shapes = {each.name: each.shape for each in self.plan.model_parameters}
        self._executor.write(_check_shapes(weights, shapes))

    def take_over_moments(self, plan: Plan, state: Mapping[str, np.ndarray]) -> bool:
        """Copy the optimiser moments whose names and shapes match from another run, before the first step.

        `plan` and `state` are the other run's plan and `state()`. Returns whether any moment was copied.
        """
        shapes = {name: each.parameter.shape for each in self.plan.updates for name in each.moments}
        moments = {
            name: _caught_up(state, name, update, column)
            for update in plan.updates
            for column, name in enumerate(update.moments, 1)
            if shapes.get(name) == update.parameter.shape and name != update.offset
        }
        if moments:
            self._executor.write(_check_shapes(moments, {name: shapes[name] for name in moments}))
            self.scheduler.counts["earlier_steps"] = int(state["earlier_steps"][0] + state["steps"][0])
        return bool(moments)

    def state(self) -> Tensors:
        """Return all the engine's state for a checkpoint. The format is the same on every device."""
        tensors = {name: self._executor.read(name) for name in state_shapes(self.plan)}
        return tensors | self.scheduler.state()

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        host = _check_shapes(state, dict.fromkeys(self.scheduler.state(), (1,)))
        self._executor.write(_check_shapes(state, state_shapes(self.plan)))
        self.scheduler.set_state(host)

    def close(self) -> None:
        self._executor.close()


def batch_rows(rows: int, batch_size: int) -> np.ndarray:
    """Return the size of each batch when `rows` rows are split into batches."""
    return np.diff(np.arange(0, rows, batch_size), append=rows)


def state_shapes(plan: Plan) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor that an executor holds, by name."""
    tensors: list[Parameter | HostTensor] = [*plan.parameters, *plan.host_tensors]
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    for update in plan.updates:
        shapes |= dict.fromkeys(update.moments, update.parameter.shape)
        if update.catch_up:
            shapes[update.catch_up.seen] = (update.parameter.rows, len(update.catch_up.before))
    return shapes


def weights_of(plan: Plan, state: Mapping[str, np.ndarray]) -> Tensors:
    """Extract the model's weights from a `Learner.state()` of the same training plan."""
    weights = _check_shapes(state, {parameter.name: parameter.shape for parameter in plan.model_parameters})
    for update in plan.updates:
        if (name := update.parameter.name) in weights:
            weights[name] = _caught_up(state, name, update, column=0)
        if update.offset:
            column = 1 + update.moments.index(update.offset)
            weights[name] = weights[name] + _caught_up(state, update.offset, update, column)
    # With token passing, each worker's step respects the limits, but the sum of the steps may not.
    weights |= clip_to_types(plan, weights)
    for parameter in plan.parameters:
        if parameter.transform and parameter.transform.limit:
            weights[parameter.name] = _fit_sum(parameter.name, parameter.transform, weights)
    return weights


def clip_to_types(plan: Plan, weights: Mapping[str, np.ndarray]) -> Tensors:
    """Return clipped copies of only those trained tensors that exceed their quantisation limits."""
    clipped = {}
    for parameter in (update.parameter for update in plan.updates if update.parameter.name in weights):
        rows = np.atleast_2d(weights[parameter.name])
        if any(_measure_reach(rows[run]) > limit for run, limit in parameter.grid.limits):
            limits = parameter.grid.limit_rows(len(rows))[:, np.newaxis]
            clipped[parameter.name] = rows.clip(-limits, limits).reshape(parameter.shape)
    return clipped


def _measure_reach(tensor: np.ndarray) -> float:
    return float(max(tensor.max(initial=0), -tensor.min(initial=0)))


def _fit_sum(name: str, transform: Transform, weights: Tensors) -> np.ndarray:
    """Adjust a stored tensor so that its folded form is within the transform's limit.

    It subtracts the excess that the forward pass clips off, so a saved model needs no clipping.
    """
    stored, limit = weights[name], transform.limit or 0
    others = transform.factorizer.virtual_of.shape[1] if transform.factorizer else 1
    if (
        _measure_reach(stored)
        + others * _measure_reach(weights[transform.shared.name] if transform.shared else stored)
        <= limit
    ):
        return stored  # a large table is seldom near its limit, and slow to fold
    folded, fitted = transform.fold(stored, weights), stored.copy()
    fitted[: len(folded)] -= folded - folded.clip(-limit, limit)
    return fitted


def _caught_up(state: Mapping[str, np.ndarray], name: str, update: Update, column: int) -> np.ndarray:
    """Return the weights (`column` 0) or a moment of an update, with pending lazy decay applied."""
    tensor = _check_shapes(state, {name: update.parameter.shape})[name]
    if not update.catch_up:
        return tensor
    decay = update.catch_up

    def measure_missed(name: str, column: int) -> np.ndarray:
        clocks = _check_shapes(state, {f"{name}.clock": (1,), decay.seen: (len(tensor), len(decay.before))})
        return np.asarray(np.exp(clocks[f"{name}.clock"] - clocks[decay.seen][:, [column]]), tensor.dtype)

    missed = measure_missed(name, column)
    if decay.released and not column:
        moment = update.moments[decay.released - 1]
        due = measure_missed(moment, decay.released) < missed / 2
        tensor = tensor + decay.released_share * (due * _check_shapes(state, {moment: tensor.shape})[moment])
    return np.asarray(tensor * missed)


def transform_weights(plan: Plan, weights: Mapping[str, np.ndarray]) -> Tensors:
    """Transpose and transform a model's weights as the plan needs. Transformed ones do not change again."""
    result = dict(weights)
    for parameter in plan.parameters:
        if parameter.transpose_of and parameter.transpose_of in weights:
            result[parameter.name] = result.pop(parameter.transpose_of).T
        transform, stored = parameter.result_of, weights.get(parameter.name)
        if transform and stored is not None and stored.shape[1:] == parameter.shape[1:]:
            if (shared := transform.shared) and shared.name in weights:
                _check_shapes(weights, {parameter.name: parameter.shape, shared.name: shared.shape})
                del result[shared.name]
            result[parameter.name] = transform.apply(stored, weights)
    return result


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


def _initial_weights(parameter: Parameter, seed: int) -> np.ndarray:
    # Seeded by name, so that changing one layer does not change the initial weights of the others.
    bits = np.random.Philox(key=seed << 32 | zlib.crc32(parameter.name.encode()))
    weights = parameter.initial(np.random.Generator(bits), parameter.shape)
    weights[len(weights) - parameter.virtual_rows :] = 0
    return weights


def _check_shapes(tensors: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    for name, shape in shapes.items():
        if name not in tensors:
            raise InputError(f"the tensor {name} is missing")
        if tensors[name].shape != shape:
            raise InputError(
                f"the tensor {name} has the shape {tensors[name].shape}; the recipe needs {shape}"
            )
    return {name: tensors[name] for name in shapes}


def _check_order(order: Order | np.ndarray, rows: int) -> Order:
    """Return an `Order` whose row numbers are checked to be below `rows`.

    An array is checked now, before any state changes. An `Order` is checked as each slice is computed.
    """

    def between(start: int, stop: int) -> np.ndarray:
        part = np.ascontiguousarray(order[start:stop], np.int64)
        if not len(part) or part.view(np.uint64).max() >= rows:
            raise ValueError(f"the order must list some of the rows 0 to {rows - 1}")
        return part

    if isinstance(order, Order) and len(order):
        return Order(len(order), between)
    whole = between(0, len(order))
    return Order(len(whole), lambda start, stop: whole[start:stop])


def _check_inputs(plan: Plan, samples: Samples) -> None:
    """Check the inputs' types and shapes for the kernels. The data layer gives users better errors first."""
    inputs, rows = samples.inputs, len(samples)
    if isinstance(plan.inputs, Value):
        _check_array("dense inputs", inputs, np.float32, (rows, plan.inputs.width))
    elif plan.inputs.feature_set:
        _check_array("records", inputs, np.uint8, (rows, plan.inputs.feature_set.record_bytes))
    elif not isinstance(inputs, SparseRows) or inputs.features > plan.inputs.count:
        raise InputError(f"the network reads sparse rows of {plan.inputs.count} features")
    else:
        _check_array("row starts", inputs.starts, np.int64, (rows + 1,))
        _check_array("feature indices", inputs.indices, np.int32, (inputs.starts[-1],))
        if inputs.values is not None:
            _check_array("feature values", inputs.values, np.float32, inputs.indices.shape)


def _check_targets(plan: Plan, samples: Samples) -> None:
    loss = plan.losses[0]
    columns = loss.outputs.width
    if isinstance(loss, RuleLoss):
        columns *= loss.rule.arrays - 1
    elif samples.targets is not None and samples.targets.shape[1:] == (1,):
        columns = 1
    _check_array("targets", samples.targets, np.float32, (len(samples), columns))
    if samples.weights is not None:
        _check_array("sample weights", samples.weights, np.float32, (len(samples),))


def _check_array(name: str, array: object, dtype: type, shape: tuple[int, ...]) -> None:
    if not isinstance(array, np.ndarray):
        raise InputError(f"expected {name} as an array, not {type(array).__name__}")
    if array.dtype != dtype or array.shape != shape or not (array.flags.c_contiguous and array.flags.aligned):
        wanted = f"contiguous {np.dtype(dtype)} {shape}"
        raise InputError(f"expected {name} as {wanted}, not {array.dtype} {array.shape}")

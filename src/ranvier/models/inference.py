"""Runs a trained network over a dataset, for prediction, evaluation and validation."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from ranvier.backends.engine import Hardware
from ranvier.backends.reference.executor import _Batch
from ranvier.cluster.strategy import Strategy
from ranvier.data import Dataset, read_in_order
from ranvier.data.blocks import nothing_left
from ranvier.data.preprocessor import Classes, Columns, Label, Preprocessor, Standardized
from ranvier.data.rows import slice_rows
from ranvier.errors import InputError
from ranvier.models.intervals import find_bounds
from ranvier.models.memory import widest_value
from ranvier.models.metrics import sum_losses
from ranvier.models.softmax import softmax
from ranvier.models.top_labels import find_top
from ranvier.plan.operands import Value
from ranvier.plan.operations import Plan
from ranvier.plan.samples import Samples
from ranvier.preprocessing.decisions import Decider, make_decider
from ranvier.preprocessing.shapes import make_plan
from ranvier.recipe import DenseInput, Poisson, Recipe, SoftmaxCrossEntropy, SquaredError
from ranvier.recipe.layers import Layer
from ranvier.recipe.losses import Loss
from ranvier.system.forks import postponing_forks

# The recipe's batch size is a choice about learning. Prediction takes as many rows as fit in 32 MB a value.
_BATCH_FLOATS = 2**23
_MOST_BATCH_ROWS = 2**13


class Inference:
    """Several threads may use it at once; they take turns at the engine."""

    def __init__(
        self,
        recipe: Recipe,
        weights: Mapping[str, np.ndarray],
        hardware: Hardware,
        strategy: Strategy,
        input_scaling: Standardized | None = None,
        *,
        first_member: bool = False,
    ) -> None:
        """`input_scaling` is for `outputs_at_once`, since a dataset has been scaled already."""
        plan = make_plan(recipe, training=False, first_member=first_member)
        rows = min(max(_BATCH_FLOATS // widest_value(plan), 1), _MOST_BATCH_ROWS)
        self.predictor = strategy.predictor(replace(plan, batch_size=rows), weights, hardware)
        self._lock, self._strategy = threading.Lock(), strategy.of_models
        self._lists_labels = recipe.lists_labels
        self._scaling = input_scaling and [
            np.array(each, np.float32) for each in (input_scaling.mean, input_scaling.deviation)
        ]

    def blocks(self, dataset: Dataset) -> Iterator[tuple[Samples, np.ndarray]]:
        """Successive samples, each with the last layer's raw outputs."""
        done = 0
        for samples, outputs in self.run_unchecked(dataset):
            if not (finite := np.isfinite(outputs)).all():
                place = dataset.place(done + int(finite.all(axis=1).argmin()))
                raise InputError(f"{place}: the network's output overflows; is an input far too large?")
            done += len(samples)
            yield samples, outputs

    def run_unchecked(self, dataset: Dataset) -> Iterator[tuple[Samples, np.ndarray]]:
        """Like `blocks`, but the outputs need not be finite. It is for weights that may have diverged."""
        self._strategy.check_same_data(dataset)
        rows, piece = self.predictor.plan.batch_size, None
        for piece in read_in_order(dataset):
            for start in range(0, len(piece), rows):
                samples = slice_rows(piece, start, min(start + rows, len(piece)))
                with self._lock:
                    outputs = self.predictor.outputs(samples)
                yield self._mark_labels(samples), outputs
        if piece is None:
            raise nothing_left(dataset)

    def sum_losses(self, loss: Loss, samples: Samples) -> tuple[float, float]:
        """The weighted sum of the losses of checked samples, and the sum of their weights."""
        with self._lock:
            outputs = self.predictor.outputs(samples)
        return sum_losses(loss, self._mark_labels(samples), outputs)

    def _mark_labels(self, samples: Samples) -> Samples:
        """Metrics take a column for each label."""
        if not self._lists_labels or samples.targets is None:
            return samples
        marks = np.zeros((len(samples), self.predictor.plan.outputs.width), np.float32)
        rows, places = np.nonzero(samples.targets >= 0)
        marks[rows, samples.targets[rows, places].astype(np.intp)] = 1
        return replace(samples, targets=marks)

    def outputs_at_once(self, data: object) -> list[np.ndarray] | None:
        """A fast path for valid rows of floats, where opening a dataset can take longer than predicting."""
        plan = self.predictor.plan
        if not (
            self._strategy.ranks.size == 1
            and type(data) is np.ndarray
            and data.dtype.char in "fd"
            and isinstance(plan.inputs, Value)
            and data.shape[1:] == (plan.inputs.width,)
        ):
            return None
        blocks = []
        for start in range(0, len(data), plan.batch_size):
            rows = data[start : start + plan.batch_size]
            if rows.dtype != np.float32 or not (rows.flags.c_contiguous and rows.flags.aligned):
                with np.errstate(over="ignore"):
                    rows = rows.astype(np.float32, "C")
            if self._scaling:
                with np.errstate(all="ignore"):
                    rows = (rows - self._scaling[0]) / self._scaling[1]
            with self._lock:
                outputs = self.predictor.outputs_if_finite(rows)
            if outputs is None:
                return None
            blocks.append(outputs)
        return blocks or None

    def is_in_use(self) -> bool:
        if is_free := self._lock.acquire(blocking=False):  # `locked` misses a thread that is just waking
            self._lock.release()
        return not is_free

    def close(self) -> None:
        self.predictor.close()


def run_layers(layers: tuple[Layer, ...], weights: dict[str, np.ndarray], inputs: Any) -> np.ndarray:
    """The raw outputs for checked rows, dense or sparse, computed in the arrays' own type.

    The reference executor runs the plan on the weights in place. An engine would first copy them all.
    """
    plan = _plan_layers(layers, inputs.shape[1])
    batch = _Batch(plan, weights, Samples(inputs), range(inputs.shape[0]), np.empty(0))
    batch.values[plan.inputs] = inputs
    with postponing_forks():
        for operation in plan.operations[1:]:  # the first would copy the inputs to float64
            batch.run(operation)
    return np.asarray(batch.values[plan.outputs])


@lru_cache
def _plan_layers(layers: tuple[Layer, ...], features: int) -> Plan:
    recipe = Recipe(input=DenseInput(features=features), layers=layers, loss=SquaredError())
    return make_plan(recipe, training=False)


def probabilities(recipe: Recipe, fitted: Preprocessor, outputs: np.ndarray) -> np.ndarray:
    """A column for each class or label."""
    if type(recipe.loss) is SoftmaxCrossEntropy and outputs.dtype == np.float32:
        return softmax(outputs)
    values = recipe.loss.probabilities(outputs)
    if isinstance(fitted.target, Classes) and values.shape[1] < len(fitted.target.labels):
        return np.column_stack([recipe.loss.probabilities(-outputs), values])
    return values


def predictions(recipe: Recipe, fitted: Preprocessor, outputs: np.ndarray) -> np.ndarray:
    """A class's label or number, or else the loss's reading of the outputs. One column is flattened."""
    if recipe.threshold:
        return _decide(
            make_decider(recipe, outputs.shape[1], fitted), probabilities(recipe, fitted, outputs), fitted
        )
    if isinstance(fitted.target, Classes):
        scores = outputs if outputs.shape[1] > 1 else probabilities(recipe, fitted, outputs)
        return np.asarray(_list_labels(fitted.target)[scores.argmax(axis=1)])
    if isinstance(recipe.loss, SoftmaxCrossEntropy):
        return np.asarray(outputs.argmax(axis=1))
    values = recipe.loss.predictions(outputs)
    if isinstance(fitted.target, Standardized):
        values = values.astype(np.float64) * fitted.target.deviation + fitted.target.mean
    return values[:, 0] if values.shape[1] == 1 else values


def top_labels(
    recipe: Recipe, fitted: Preprocessor, outputs: np.ndarray, k: int, threshold: float
) -> list[dict[Label, float]]:
    """Each sample's most likely labels, in order, with their probabilities."""
    if not (isinstance(threshold, Real) and 0 <= threshold <= 1):
        raise InputError(f"a threshold must be a probability from 0 to 1, not {threshold}")
    labels, chances = (
        make_decider(recipe, outputs.shape[1], fitted).labels,
        probabilities(recipe, fitted, outputs),
    )
    chances = chances if chances.shape[1] == len(labels) else np.hstack([1 - chances, chances])
    top = find_top(outputs if outputs.shape == chances.shape else chances, k)
    rows = zip(top.tolist(), np.take_along_axis(chances, top, axis=1).tolist(), strict=True)
    return [
        {labels[at]: chance for at, chance in zip(*row, strict=True) if chance >= threshold} for row in rows
    ]


def _list_labels(classes: Classes) -> np.ndarray:
    return _convert_labels(classes, type(classes.labels[0]).__name__)


@lru_cache(maxsize=4)
def _convert_labels(classes: Classes, kind: str) -> np.ndarray:
    """The `kind` tells 0 and 1 from False and True, which are equal."""
    return np.array(classes.labels)


def intervals(recipe: Recipe, fitted: Preprocessor, outputs: np.ndarray, coverage: float) -> np.ndarray:
    """The lower and the upper bound of each number, along the last axis. One output is flattened."""
    if not (isinstance(fitted.inputs, Columns) and isinstance(scaling := fitted.target, Standardized)):
        raise InputError("intervals are available only for a model that predicts numbers from a table")
    if not fitted.held_out.errors:
        raise InputError(
            "the model has no intervals, because its run held out no rows, is not finished or was made by an "
            "earlier release; finish the run, or train again with validation"
        )
    pairs = zip(fitted.held_out.errors, recipe.loss.predictions(outputs.astype(np.float64)).T, strict=True)
    bounds = np.stack([find_bounds(errors, predicted, coverage) for errors, predicted in pairs], axis=2)
    bounds = (bounds * scaling.deviation + scaling.mean).swapaxes(1, 2)
    if isinstance(recipe.loss, Poisson):
        bounds = np.maximum(bounds, 0)
    return bounds[:, 0] if bounds.shape[1] == 1 else bounds


def _decide(decider: Decider, chances: np.ndarray, fitted: Preprocessor) -> np.ndarray:
    """Each sample's class, or the list of its labels, or 0 or 1 for each label that has no name."""
    labels = _list_labels(fitted.target) if isinstance(fitted.target, Classes) else np.array(decider.labels)
    if decider.has_one_class:
        return np.asarray(
            labels[
                decider.choose_classes(
                    np.hstack([1 - chances, chances]) if chances.shape[1] == 1 else chances
                )
            ]
        )
    chosen = decider.choose_labels(chances)
    if not isinstance(fitted.target, Classes):
        return chosen.astype(np.int64)
    return np.fromiter((labels[row].tolist() for row in chosen), object, len(chosen))

"""Layers, each with its lowering to operations."""

import math
import operator
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.operands import Features, FeatureSet, Parameter, Value
from ranvier.plan.operations import LoadBuckets, Pick, Piece, Spread
from ranvier.plan.rules import Number
from ranvier.recipe.activations import Activation, activate
from ranvier.recipe.schedules import Schedule, highest, setting
from ranvier.recipe.table import Name, Positive, ShareBelowOne, Table, Units

Inputs = Sequence[Value | Features]
_MOST_PIECES = 32


class BaseLayer(Table, frozen=True, kw_only=True):
    """`inputs` names earlier layers, or "input". Left out, it is the layer before."""

    name: Name | None = None
    inputs: Annotated[tuple[Name, ...], Meta(min_length=1)] | None = None

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        raise NotImplementedError


class WeightedLayer(BaseLayer, frozen=True, kw_only=True):
    """`activation(inputs @ weights + bias)`.

    Left out on the last layer, `units` is taken from the targets. Weights and biases start uniform in
    ±`initial_range`, by default one over the root of the number of inputs. A `frozen` layer is not trained.
    `optimizer` holds the optimiser's settings that differ for this layer, such as `{clip_weights = 3.96}`.
    """

    units: Units | None = None
    activation: Activation = "identity"
    bias: bool = True
    frozen: bool = False
    initial_range: Positive | None = None
    optimizer: dict[str, Any] | None = None

    def _affine(self, builder: Builder, name: str, inputs: Value | Features, virtual_rows: int = 0) -> Value:
        if self.units is None:
            raise InputError("`units` is missing; only the last layer can take it from the targets")
        rows = inputs.width if isinstance(inputs, Value) else inputs.count
        limit = self.initial_range or 1 / math.sqrt(rows)
        weights = Parameter(f"{name}.weights", (rows + virtual_rows, self.units), limit, virtual_rows)
        bias = Parameter(f"{name}.bias", (self.units,), limit) if self.bias else None
        sums = builder.affine(inputs, weights, bias, self.frozen)
        if isinstance(inputs, Features) and inputs.draw_key is not None:
            sums = _window_of_pair(builder, sums, self.units)
        return activate(builder, self.activation, sums)


def _window_of_pair(builder: Builder, vectors: Value, units: int) -> Value:
    """The vectors of a window's words or, for its corrupted twin, with the drawn word's in the centre."""
    end, center = vectors.width - units, (vectors.views - 1) // 2 * units
    if not builder.corrupted:
        return builder.slice(vectors, 0, end)
    runs = (0, center), (end, end + units), (center + units, end)
    return builder.concat([builder.slice(vectors, start, stop) for start, stop in runs if start < stop])


class Dense(WeightedLayer, frozen=True, kw_only=True, tag="dense"):
    """A fully connected layer."""

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        return self._affine(builder, name, _one_value(inputs))


class Sparse(WeightedLayer, frozen=True, kw_only=True, tag="sparse"):
    """A table with a row for each feature of a sparse input.

    Two views share the table, and their results are joined with the mover's first. With `factorize`, each
    feature also trains the coarser virtual features of its feature set, which are folded in for prediction.
    """

    factorize: bool = False

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        features = inputs[0]
        if len(inputs) != 1 or not isinstance(features, Features):
            raise InputError('a sparse layer reads a sparse or chess input alone; use type = "dense" here')
        virtual_features = features.feature_set.virtual_features if features.feature_set else 0
        if self.factorize and not virtual_features:
            raise InputError("`factorize` is set, but this input has no virtual features")
        return self._affine(builder, name, features, virtual_features * (self.factorize and builder.training))


class Embedding(WeightedLayer, frozen=True, kw_only=True, tag="embedding"):
    """A vector of `units` numbers for each word of a window, side by side. All places share one table."""

    bias: bool = False
    initial_range: Positive | None = 0.1

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        features = inputs[0]
        feature_set = features.feature_set if isinstance(features, Features) else None
        if len(inputs) != 1 or not feature_set or feature_set.max_active != 1:
            raise InputError('an embedding layer reads an input of type = "words" alone')
        return self._affine(builder, name, features)


class Dropout(BaseLayer, frozen=True, kw_only=True, tag="dropout"):
    """In training, zeroes each value with probability `rate` and divides the others by `1 - rate`."""

    rate: ShareBelowOne | Schedule = 0.5

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        value = _one_value(inputs)
        if highest(self.rate) >= 1:
            raise InputError(f"`rate` reaches {highest(self.rate)}; it must stay below 1")
        if not builder.training:
            return value
        noise = builder.noise(value.width)
        rate = builder.setting(setting(self.rate))

        def drop(source: Value) -> Value:
            return builder.map(_drop, source, noise, settings=[rate])

        out = drop(value)
        builder.on_backward(out, [value], lambda gradient: builder.pass_back(value, lambda: drop(gradient)))
        return out


def _drop(value: Number, noise: Number, rate: Number) -> Number:
    return np.where(noise >= rate, value * (1 / (1 - rate)), 0)


class Slice(BaseLayer, frozen=True, kw_only=True, tag="slice"):
    """The columns from `start` up to, and not including, `stop`."""

    start: Annotated[int, Meta(ge=0)] = 0
    stop: Units

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        value = _one_value(inputs)
        if not self.start < self.stop <= value.width:
            raise InputError(f"columns {self.start} to {self.stop} are not among its input's {value.width}")
        return builder.slice(value, self.start, self.stop)


class Concat(BaseLayer, frozen=True, kw_only=True, tag="concat"):
    """Its inputs side by side."""

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        return builder.concat(_values(inputs))


class Add(BaseLayer, frozen=True, kw_only=True, tag="add"):
    """The sum of two inputs of one width."""

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        left, right = _pair(inputs)
        out = builder.map(operator.add, left, right)

        def backward(gradient: Value) -> None:
            builder.pass_back(left, lambda: gradient)
            builder.pass_back(right, lambda: gradient)

        builder.on_backward(out, [left, right], backward)
        return out


class Multiply(BaseLayer, frozen=True, kw_only=True, tag="multiply"):
    """The element-wise product of two inputs of one width."""

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        left, right = _pair(inputs)
        out = builder.map(operator.mul, left, right)

        def backward(gradient: Value) -> None:
            builder.pass_back(left, lambda: builder.map(operator.mul, gradient, right))
            builder.pass_back(right, lambda: builder.map(operator.mul, gradient, left))

        builder.on_backward(out, [left, right], backward)
        return out


class Pairwise(BaseLayer, frozen=True, kw_only=True, tag="pairwise"):
    """In each view, the first half of the columns times the second half."""

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        value = _one_value(inputs)
        half = _run_width(value, 2, "halves")

        def runs(source: Value, starts: Sequence[int]) -> list[Piece]:
            return [Piece(source, start, half) for start in starts]

        left, right = (
            builder.join(*runs(value, range(first, value.width, 2 * half)), views=value.views)
            for first in (0, half)
        )
        out = builder.map(operator.mul, left, right)

        def gradient_of_both(gradient: Value) -> Value:
            halves = [builder.map(operator.mul, gradient, other) for other in (right, left)]
            pairs = zip(*(runs(each, range(0, out.width, half)) for each in halves), strict=True)
            return builder.join(*(piece for pair in pairs for piece in pair))

        builder.on_backward(
            out, [value], lambda gradient: builder.pass_back(value, lambda: gradient_of_both(gradient))
        )
        return out


class Scale(BaseLayer, frozen=True, kw_only=True, tag="scale"):
    """`activation(factor * input)`. It has no weights."""

    factor: Annotated[float, Meta(ge=-1e30, le=1e30)] = 1
    activation: Activation = "identity"

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        value = _one_value(inputs)
        if self.factor == 1:
            return activate(builder, self.activation, value)

        def scaled(source: Value) -> Value:
            return builder.map(lambda x: x * self.factor, source)

        out = scaled(value)
        builder.on_backward(out, [value], lambda gradient: builder.pass_back(value, lambda: scaled(gradient)))
        return activate(builder, self.activation, out)


class Bucket(BaseLayer, frozen=True, kw_only=True, tag="bucket"):
    """Cuts each view into `buckets` equal runs of columns, and keeps the one that the position picks.

    With `p` pieces, kings included, bullet's rule picks `(p - 2) // ceil(32 / buckets)` and Stockfish's
    `(p - 1) * buckets // 32`. For any game, "features" cuts the possible numbers of active features evenly.
    """

    buckets: Annotated[int, Meta(ge=1, le=_MOST_PIECES)] = 8
    rule: Literal["bullet", "stockfish", "features"] = "bullet"

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        value, features = _one_value(inputs), builder.features
        if not features or not features.feature_set:
            raise InputError("buckets are picked from a position, so the input must be a set of features")
        buckets, out = Value(1), Value(value.views * _run_width(value, self.buckets, "buckets"), value.views)
        builder.add(LoadBuckets(buckets, features, self.by_entries(features.feature_set)))
        builder.add(Pick(out, value, buckets))

        def spread(gradient: Value) -> Value:
            builder.add(Spread(wide := Value(value.width, value.views), gradient, buckets))
            return wide

        builder.on_backward(out, [value], lambda gradient: builder.pass_back(value, lambda: spread(gradient)))
        return out

    def by_entries(self, feature_set: FeatureSet) -> tuple[int, ...]:
        """The bucket of a position, for each number of features that a view can have."""
        entries = np.arange(feature_set.max_active + 1)
        if self.rule == "features":
            picked = entries * self.buckets // len(entries)
        elif feature_set.unlisted_pieces is None:
            raise InputError(f'the rule "{self.rule}" counts chess pieces; for other games use "features"')
        elif self.rule == "bullet":
            picked = (entries + feature_set.unlisted_pieces - 2) // math.ceil(_MOST_PIECES / self.buckets)
        else:
            picked = (entries + feature_set.unlisted_pieces - 1) * self.buckets // _MOST_PIECES
        return tuple(picked.clip(0, self.buckets - 1).tolist())


Layer = Dense | Sparse | Embedding | Dropout | Slice | Concat | Add | Multiply | Pairwise | Scale | Bucket


def _run_width(value: Value, runs: int, what: str) -> int:
    if value.width % (value.views * runs):
        columns = f"{value.width // value.views} columns{' a view' if value.views > 1 else ''}"
        raise InputError(f"its input's {columns} do not divide into {runs} {what}")
    return value.width // (value.views * runs)


def _values(inputs: Inputs) -> list[Value]:
    values = [value for value in inputs if isinstance(value, Value)]
    if len(values) < len(inputs):
        raise InputError('it cannot read a sparse or chess input; start with a layer of type = "sparse"')
    return values


def _one_value(inputs: Inputs) -> Value:
    if len(inputs) != 1:
        raise InputError(f"it takes one input, not {len(inputs)}; join them with a concat layer")
    return _values(inputs)[0]


def _pair(inputs: Inputs) -> tuple[Value, Value]:
    if len(inputs) != 2:
        raise InputError(f"it takes two `inputs`, not {len(inputs)}")
    left, right = _values(inputs)
    if left.width != right.width:
        raise InputError(f"its inputs are {left.width} and {right.width} wide; they must be equal")
    return left, right

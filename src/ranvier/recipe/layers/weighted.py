"""Layers that multiply their inputs by weights."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.initial import FewNormal, Given, Initial, Normal, Repeated, Uniform
from ranvier.plan.operands import Features, Grid, Parameter, Transform, Value
from ranvier.plan.operations import Piece
from ranvier.recipe.activations import Activation, activate
from ranvier.recipe.layers.base import Inputs, Real, TrainedLayer, one_value
from ranvier.recipe.section import Positive, Units

_KAIMING_TABLE_INPUTS = 96  # few of a table's rows are active at once
_SPARSE_START_INPUTS = 15


@dataclass(frozen=True, eq=False, kw_only=True)
class SomeViews(Features):
    """Runs of the views of `whole`. Several of these share one pass over a table."""

    whole: Features
    runs: tuple[range, ...]


class WeightedLayer(TrainedLayer, frozen=True, kw_only=True):
    """`activation(inputs @ weights + bias)`.

    On the last layer, `units` is taken from the targets by default. With the "uniform" `initializer`, weights
    and biases start in ±`initial_range`, by default one over the square root of the number of inputs. With
    other initializers, biases start at zero.
    """

    units: Units | None = None
    activation: Activation = "identity"
    bias: bool = True
    initializer: Literal["uniform", "uniform-sqrt", "fan-in", "kaiming", "sparse"] = "uniform"
    initial_range: Positive | None = None

    def _lower_affine(self, builder: Builder, name: str, inputs: Value | Features) -> Value:
        weights, bias = self._declare_tensors(builder, name, inputs)
        if isinstance(inputs, SomeViews):
            whole, units = builder.affine(inputs.whole, weights, bias), weights.units
            sums = builder.concat(*(Piece(whole, run.start * units, len(run) * units) for run in inputs.runs))
        else:
            if weights.grid.input_scale and isinstance(inputs, Value):
                inputs = _round_inputs(builder, inputs, weights.grid.input_scale)
            sums = builder.affine(inputs, weights, bias)
        return activate(builder, self.activation, sums)

    def _declare_tensors(
        self, builder: Builder, name: str, inputs: Value | Features
    ) -> tuple[Parameter, Parameter | None]:
        if self.units is None:
            raise InputError("`units` is missing; only the last layer can take it from the targets")
        rows = inputs.width if isinstance(inputs, Value) else inputs.count
        initial = self._initial(rows, self.units, isinstance(inputs, Features))
        weights = Parameter(f"{name}.weights", (rows, self.units), initial)
        bias = Parameter(
            f"{name}.bias", (self.units,), initial if self.initializer == "uniform" else Given(0)
        )
        weights = self._declare_transformed(builder, weights)
        return weights, self._declare_transformed(builder, bias) if self.bias else None

    def _declare_transformed(self, builder: Builder, parameter: Parameter) -> Parameter:
        grid = builder.grids.get(parameter.name, Grid())
        stored, folding = self._factorize(builder, parameter)
        if not builder.training:
            return self._declare(builder, replace(stored, result_of=replace(folding, scale=grid.scale)))
        if grid.limits and stored.rows > parameter.rows:
            # The factoriser's rows come last, but belong with the first features and not with the threats.
            runs = [(slice(run.start, run.stop or parameter.rows), limit) for run, limit in grid.limits]
            runs += [(slice(parameter.rows, None), limit) for run, limit in grid.limits if not run.start]
            builder.grids[parameter.name] = replace(grid, limits=tuple(runs))
        if folding.shared or stored.rows > parameter.rows:
            limit = None if self.frozen else _limit_sum(parameter, folding, grid)
            return self._declare(
                builder, replace(stored, transform=replace(folding, limit=limit, scale=grid.scale))
            )
        rounding = Transform(scale=grid.scale) if grid.scale else None
        # Even a plain table may start from a factorised one.
        return self._declare(builder, replace(stored, transform=rounding, result_of=folding))

    def _factorize(self, builder: Builder, parameter: Parameter) -> tuple[Parameter, Transform]:
        """The tensor as it is stored, and how it may be folded."""
        return parameter, Transform()

    def _initial(self, rows: int, units: int, is_table: bool) -> Initial:
        if self.initializer != "uniform" and self.initial_range != type(self)().initial_range:
            raise InputError(f'`initial_range` is for the "uniform" initializer, not "{self.initializer}"')
        match self.initializer:
            case "uniform":
                return Uniform(self.initial_range or 1 / math.sqrt(rows))
            case "uniform-sqrt":
                return Uniform(4 * math.sqrt(6 / (rows + units)))
            case "fan-in":
                return Uniform(1 / math.sqrt(rows))
            case "kaiming":
                return Normal(math.sqrt(2 / (_KAIMING_TABLE_INPUTS if is_table else rows)))
        return FewNormal(_SPARSE_START_INPUTS, rows)


class Dense(WeightedLayer, frozen=True, kw_only=True, tag="dense"):
    """A fully connected layer.

    With `shared_units`, it is a stack of layers of that many units, one for each output bucket. They start
    with equal weights. They also share one more layer of that size, which starts at zero and is added to each
    of them for prediction.

    With a `gain_rate`, each input is first multiplied by `1 + gain_rate * gain`. The tensor `gain` starts at
    zero, so Adam moves that factor `gain_rate` times as fast as a weight, and soon scales useless inputs
    down. Weight decay does not apply to `gain`.
    """

    shared_units: Units | None = None
    gain_rate: Positive | None = None

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        value = one_value(inputs)
        if rate := self.gain_rate:
            gain = self._declare(builder, Parameter(f"{name}.gain", (value.width,), Given(0), decays=False))
            value = builder.map(lambda x, g: x * (1 + rate * g), value, builder.broadcast(gain, value.width))
        return self._lower_affine(builder, name, value)

    def _factorize(self, builder: Builder, parameter: Parameter) -> tuple[Parameter, Transform]:
        if not (units := self.shared_units):
            return parameter, Transform()
        if parameter.units % units:
            raise InputError(f"its {parameter.units} `units` are not a multiple of `shared_units`, {units}")
        shared = Parameter(parameter.name.replace(".", ".shared_"), (*parameter.shape[:-1], units), Given(0))
        if builder.training:
            shared = self._declare(builder, replace(shared, grid=builder.grids.get(parameter.name, Grid())))
        return replace(parameter, initial=Repeated(parameter.initial, units)), Transform(shared=shared)


class Sparse(WeightedLayer, frozen=True, kw_only=True, tag="sparse"):
    """A table with a row for each feature of a sparse input.

    Two views share the table, and their results are joined with the side to move first. With `factorize`,
    each feature also trains the coarser virtual features of its feature set, which are folded in for
    prediction. With `piece_values`, from pawn to queen, a piece's row starts at its value, which is negative
    for the opponent's pieces, and all other rows start at zero.
    """

    factorize: bool = False
    piece_values: tuple[Real, Real, Real, Real, Real] | None = None

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        features = inputs[0]
        if len(inputs) != 1 or not isinstance(features, Features):
            raise InputError(
                'a sparse layer must read a sparse or chess input and nothing else; use type = "dense" here'
            )
        return self._lower_affine(builder, name, features)

    def _factorize(self, builder: Builder, parameter: Parameter) -> tuple[Parameter, Transform]:
        factorizer = builder.feature_set.factorizer if builder.feature_set else None
        if self.factorize and not factorizer:
            raise InputError("`factorize` is set, but this input has no virtual features")
        if len(parameter.shape) == 1:
            return parameter, Transform()
        rows = (
            factorizer.stored_rows if factorizer and self.factorize and builder.training else parameter.rows
        )
        initial = self._value_pieces(builder, rows) or parameter.initial
        return replace(parameter, shape=(rows, parameter.units), initial=initial), Transform(factorizer)

    def _value_pieces(self, builder: Builder, rows: int) -> Initial | None:
        if not self.piece_values:
            return None
        if not builder.feature_set or (pieces := builder.feature_set.pieces) is None:
            raise InputError("`piece_values` needs one of the built-in chess inputs")
        values = np.sign(pieces) * np.array([0, *self.piece_values], np.float32)[np.abs(pieces)]
        return Given(np.pad(values, (0, rows - len(values)))[:, np.newaxis])


class Embedding(WeightedLayer, frozen=True, kw_only=True, tag="embedding"):
    """A vector of `units` numbers for each word of a window, side by side. All positions share one table."""

    bias: bool = False
    initial_range: Positive | None = 0.1

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        features = inputs[0]
        if len(inputs) != 1 or not isinstance(features, Features) or features.max_active != 1:
            raise InputError('an embedding layer must read an input of type = "words" and nothing else')
        return self._lower_affine(builder, name, features)


def _limit_sum(parameter: Parameter, folding: Transform, grid: Grid) -> float | None:
    """The update limits each part of a folded tensor, and the forward pass their sum, with one number."""
    limits = grid.limit_rows(parameter.rows)
    limit = float(limits[: len(folding.factorizer.virtual_of)].min() if folding.factorizer else limits.min())
    if folding.factorizer and limits.max() > limit:
        raise InputError(
            f"`export` stores some factorised rows of {parameter.name} in a narrower type than other rows; "
            "give all of them the table's widest type, or turn `factorize` off"
        )
    return limit if math.isfinite(limit) else None


def _round_inputs(builder: Builder, value: Value, scale: float) -> Value:
    """Down to multiples of `1 / scale`, as an engine's shift does. The gradient passes unchanged."""
    # Only a power of two keeps the floats exact. With another, a whole number may come out just below itself.
    slack = 0 if math.log2(scale).is_integer() else 2**-10
    return builder.map(
        lambda x: np.floor(x * scale + slack if slack else x * scale) * (1 / scale),
        value,
        gradient=lambda g, y, x: g,
    )

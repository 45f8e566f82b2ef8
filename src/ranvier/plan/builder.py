"""Builds a plan. Layers and optimisers append their operations through it."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ranvier.plan import operations as ops
from ranvier.plan.operands import (
    FIRST_PLANNED_SETTING,
    Features,
    FeatureSet,
    GradientOf,
    Grid,
    IndexField,
    Parameter,
    Setting,
    Value,
)
from ranvier.plan.rules import Number, Rule


@dataclass(frozen=True)
class AffineUse:
    """What the gradients of a layer's weights and bias are made of."""

    weights: Parameter
    bias: Parameter | None
    inputs: Value | Features
    out_grads: Value
    groups: Value | None = None


class Builder:
    def __init__(self, training: bool, seed: int) -> None:
        self.training = training
        self.feature_set: FeatureSet | None = None
        self.has_races = False  # whether several workers update the same tensors at once
        self.grids: dict[str, Grid] = {}  # by the name of a parameter
        self._indices: dict[IndexField, Value] = {}
        self.operations: list[ops.Operation] = []
        self.parameters: list[Parameter] = []
        self.trained: list[Parameter] = []
        self.tables: dict[Parameter, Value] = {}  # each with the sums of its rows
        self.settings: list[Setting | ops.RunningLog] = []
        self.uses: list[AffineUse] = []
        self.penalties: list[Value] = []  # columns whose weighted means training lowers, besides the loss
        self.after_backward: list[Callable[[], None]] = []
        self.before_updates: list[ops.Operation] = []
        self.after_updates: list[ops.Operation] = []
        self.seed = seed
        self._noises = 0
        self.origins: dict[Value, ops.Operation] = {}
        self.detached: set[Value] = set()

    def add(self, operation: ops.Operation) -> None:
        self.operations.append(operation)
        if out := ops.value_written(operation):
            self.origins[out] = operation

    def detach(self, value: Value) -> Value:
        """No gradient passes back through the value, from any of its readers."""
        self.detached.add(value)
        return value

    def setting(self, setting: Setting | ops.RunningLog) -> int:
        self.settings.append(setting)
        return FIRST_PLANNED_SETTING + len(self.settings) - 1

    def sum_of_squares(self, *terms: Value | GradientOf) -> int:
        """The setting that will hold it."""
        self.add(ops.SumOfSquares(setting := self.setting(lambda clock: 0.0), terms))
        return setting

    def map(
        self,
        function: Callable[..., Number],
        *inputs: Value,
        settings: Sequence[int] = (),
        gradient: Callable[..., Number] | None = None,
    ) -> Value:
        """Apply an element-wise function. `operations.Map` describes `gradient`."""
        whole = Rule(lambda *arguments: (function(*arguments),), len(inputs), len(settings))
        rule, read = whole.without_unread_arrays()
        if [step.kind for step in rule.trace.steps] == ["array"] and not gradient:
            return inputs[read[0]]
        out = Value(inputs[0].width, inputs[0].views)
        self.add(ops.Map(out, rule, tuple(inputs[i] for i in read), tuple(settings), gradient))
        return out

    def concat(self, *parts: Value | ops.Piece, views: int = 1) -> Value:
        given = (ops.Piece(each, 0, each.width) if isinstance(each, Value) else each for each in parts)
        pieces = tuple(piece for each in given if each.width for piece in self._trace_back(each))
        out, first = Value(sum(piece.width for piece in pieces), views), pieces[0].source
        if first and len(pieces) == 1 and (first.width, first.views) == (out.width, views):
            return first
        self.add(ops.Concat(out, pieces))
        return out

    def _trace_back(self, piece: ops.Piece) -> Iterator[ops.Piece]:
        """A piece of a concatenation as pieces of its sources, so that nothing is copied twice."""
        origin = piece.source and self.origins[piece.source]
        if not isinstance(origin, ops.Concat) or origin.out in self.detached:
            yield piece
            return
        start = piece.start
        for inner in origin.pieces:
            first, stop = max(start, 0), min(start + piece.width, inner.width)
            if first < stop:
                yield ops.Piece(inner.source, inner.start + first, stop - first)
            start -= inner.width

    def load_index(self, field: IndexField) -> Value:
        if field not in self._indices:
            load = ops.LoadIndex(Value(field.width), field)
            self.operations.insert(0, load)  # where it keeps no neighbours from being fused
            self._indices[field], self.origins[load.out] = load.out, load
        return self._indices[field]

    def gather(self, value: Value, index: Value, width: int) -> Value:
        if width == value.width:
            return value
        self.add(ops.Gather(out := Value(width, value.views), value, index))
        return out

    def transpose(self, value: Value, columns: int) -> Value:
        self.add(ops.Transpose(out := Value(value.width), value, columns))
        return out

    def matmul(self, inputs: Value, weights: Parameter, bias: Parameter | None = None) -> Value:
        self.add(ops.Matmul(out := Value(weights.units), inputs, weights, bias))
        return out

    def matmul_transposed(self, value: Value, weights: Parameter, groups: Value | None = None) -> Value:
        self.add(ops.InputGradient(out := Value(weights.rows), value, weights, groups))
        return out

    def reduce(self, value: Value) -> Value:
        self.add(ops.Reduce(out := Value(1), value))
        return out

    def dot(self, left: Value, right: Value) -> Value:
        """One column with the dot product of each pair of rows."""
        return self.reduce(self.map(operator.mul, left, right))

    def broadcast(self, source: Value | Parameter, width: int) -> Value:
        self.add(ops.Broadcast(out := Value(width), source))
        return out

    def noise(self, width: int) -> Value:
        out = Value(width)
        self.add(ops.Noise(out, self.random_key()))
        return out

    def random_key(self) -> int:
        self._noises += 1
        return (self.seed * 0x9E3779B1 + self._noises * 0x85EBCA77) % 2**32

    def affine(self, inputs: Value | Features, weights: Parameter, bias: Parameter | None) -> Value:
        """A table's rows are summed once, however often it is used."""
        if isinstance(inputs, Value):
            return self.matmul(inputs, weights, bias)
        if weights not in self.tables:
            self.tables[weights] = Value(inputs.views * weights.units, inputs.views)
            self.add(ops.SparseMatmul(self.tables[weights], inputs, weights, bias))
        return self.tables[weights]

    def add_gradients(self, use: AffineUse) -> Value:
        if use.bias:
            self.add(ops.BiasGradient(use.bias, use.out_grads, use.groups))
        if isinstance(use.inputs, Features):
            self.add(ops.TableGradient(use.weights, use.inputs, use.out_grads))
        else:
            self.add(ops.WeightGradient(use.weights, use.inputs, use.out_grads, use.groups))
        return use.out_grads

    def has(self, name: str) -> bool:
        return any(each.name == name for each in self.parameters)

    def shared(self, parameter: Parameter, learns: bool = False) -> Parameter:
        """The plan's parameter of that name, which is this one unless an earlier one exists."""
        if known := next((each for each in self.parameters if each.name == parameter.name), None):
            return known
        if grid := self.grids.get(parameter.name):
            parameter = replace(parameter, grid=grid)
        self.parameters.append(parameter)
        if learns:
            self.trained.append(parameter)
        return parameter

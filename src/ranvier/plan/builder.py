"""Builds a plan: layers append their forward operations, and the backward pass follows in reverse."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from ranvier.plan import operations as ops
from ranvier.plan.operands import FIRST_PLANNED_SETTING, Features, GradientOf, Parameter, Setting, Value
from ranvier.plan.rules import Number, Rule

# Given the gradient of a layer's output, appends the operations that pass it on.
Backward = Callable[[Value], None]


class Builder:
    def __init__(self, training: bool, seed: int) -> None:
        self.training = training
        self.features: Features | None = None
        self.corrupted = False  # the network is being laid over the second window of a ranking pair
        self.operations: list[ops.Operation] = []
        self.parameters: list[Parameter] = []
        self.trained: list[Parameter] = []
        self.tables: dict[Parameter, Value] = {}  # each with the sums of its rows
        self.settings: list[Setting | ops.RunningLog] = []
        self._seed = seed
        self._noises = 0
        self._tape: dict[Value, Backward] = {}
        self._gradients: dict[Value, list[Value]] = {}

    def add(self, operation: ops.Operation) -> None:
        self.operations.append(operation)

    def setting(self, setting: Setting | ops.RunningLog) -> int:
        self.settings.append(setting)
        return FIRST_PLANNED_SETTING + len(self.settings) - 1

    def sum_of_squares(self, *terms: Value | GradientOf) -> int:
        """The setting that will hold it."""
        self.add(ops.SumOfSquares(setting := self.setting(lambda clock: 0.0), terms))
        return setting

    def map(self, function: Callable[..., Number], *inputs: Value, settings: Sequence[int] = ()) -> Value:
        """Apply an element-wise function. It has no gradient until `on_backward` gives it one."""
        whole = Rule(lambda *arguments: (function(*arguments),), len(inputs), len(settings))
        rule, read = whole.without_unread_arrays()
        out = Value(inputs[0].width, inputs[0].views)
        self.add(ops.Map(out, rule, tuple(inputs[i] for i in read), tuple(settings)))
        return out

    def sum(self, values: Sequence[Value]) -> Value:
        return reduce(lambda total, value: self.map(operator.add, total, value), values)

    def join(self, *pieces: ops.Piece, views: int = 1) -> Value:
        out = Value(sum(piece.width for piece in pieces), views)
        self.add(ops.Join(out, tuple(piece for piece in pieces if piece.width)))
        return out

    def noise(self, width: int) -> Value:
        out = Value(width)
        self.add(ops.Noise(out, self.random_key()))
        return out

    def random_key(self) -> int:
        self._noises += 1
        return (self._seed * 0x9E3779B1 + self._noises * 0x85EBCA77) % 2**32

    def slice(self, value: Value, start: int, stop: int) -> Value:
        if stop - start == value.width and value.views == 1:
            return value
        out = self.join(ops.Piece(value, start, stop - start))
        before, after = ops.Piece(None, 0, start), ops.Piece(None, 0, value.width - stop)

        def backward(gradient: Value) -> None:
            self.pass_back(value, lambda: self.join(before, ops.Piece(gradient, 0, out.width), after))

        self.on_backward(out, [value], backward)
        return out

    def concat(self, values: Sequence[Value]) -> Value:
        out = self.join(*(ops.Piece(value, 0, value.width) for value in values))

        def backward(gradient: Value) -> None:
            start = 0
            for value in values:
                self.pass_back(value, partial(self.join, ops.Piece(gradient, start, value.width)))
                start += value.width

        self.on_backward(out, values, backward)
        return out

    def affine(
        self, inputs: Value | Features, weights: Parameter, bias: Parameter | None, frozen: bool
    ) -> Value:
        """Parameters of one name are shared."""
        learns = self.training and not frozen
        weights, bias = self._shared(weights, learns), bias and self._shared(bias, learns)
        if weights in self.tables:
            return self.tables[weights]
        if isinstance(inputs, Features):
            out = self.tables[weights] = Value(inputs.views * weights.units, inputs.views)
            self.add(ops.SparseProduct(out, inputs, weights, bias))
        else:
            out = Value(weights.units)
            self.add(ops.Product(out, inputs, weights, bias))

        def input_gradient(deltas: Value) -> Value:
            gradient = Value(weights.rows)
            self.add(ops.InputGradient(gradient, deltas, weights))
            return gradient

        def backward(deltas: Value) -> None:
            if learns and bias:
                self.add(ops.BiasGradient(bias, deltas))
            if isinstance(inputs, Features):
                self.add(ops.TableGradient(weights, inputs, deltas))
                return
            if learns:
                self.add(ops.WeightGradient(weights, inputs, deltas))
            self.pass_back(inputs, lambda: input_gradient(deltas))

        if learns or inputs in self._tape:
            self._tape[out] = backward
        return out

    def _shared(self, parameter: Parameter, learns: bool) -> Parameter:
        if known := next((each for each in self.parameters if each.name == parameter.name), None):
            return known
        self.parameters.append(parameter)
        if learns:
            self.trained.append(parameter)
        return parameter

    def on_backward(self, out: Value, inputs: Sequence[Value], backward: Backward) -> None:
        """Say how the gradient of `out` reaches `inputs`. It is skipped when nothing below them learns."""
        if any(value in self._tape for value in inputs):
            self._tape[out] = backward

    def pass_back(self, value: Value, gradient: Callable[[], Value]) -> None:
        """Add to the gradient of `value`. `gradient` is called only if something below learns."""
        if value in self._tape:
            self._gradients.setdefault(value, []).append(gradient())

    def backward(self, outputs: Value, gradient: Value) -> None:
        self.pass_back(outputs, lambda: gradient)
        for value, backward in reversed(self._tape.items()):
            backward(self.sum(self._gradients[value]))

"""Builds a plan: layers append their forward operations, and the backward pass follows in reverse."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from ranvier.plan import operations as ops
from ranvier.plan.operands import FIRST_PLANNED_SETTING, Features, Parameter, Setting, Value
from ranvier.plan.rules import Number, Rule

# Given the gradient of a layer's output, appends the operations that pass it on.
Backward = Callable[[Value], None]


class Builder:
    def __init__(self, training: bool, seed: int) -> None:
        self.training = training
        self.features: Features | None = None
        self.operations: list[ops.Operation] = []
        self.parameters: list[Parameter] = []
        self.trained: list[Parameter] = []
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
        self._noises += 1
        out = Value(width)
        self.add(ops.Noise(out, key=(self._seed * 0x9E3779B1 + self._noises * 0x85EBCA77) % 2**32))
        return out

    def affine(
        self, inputs: Value | Features, weights: Parameter, bias: Parameter | None, frozen: bool
    ) -> Value:
        parameters = [weights, bias] if bias else [weights]
        self.parameters += parameters
        learns = self.training and not frozen
        if learns:
            self.trained += parameters
        if isinstance(inputs, Features):
            out = Value(inputs.views * weights.units, inputs.views)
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

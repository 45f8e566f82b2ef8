"""Layers that shift and scale their values by statistics of them."""

import operator
from collections.abc import Mapping, Sequence

import numpy as np

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.initial import Given
from ranvier.plan.operands import Clock, Operand, Parameter, Value
from ranvier.plan.operations import BiasGradient, HostStage, Update
from ranvier.plan.rules import Number, Rule
from ranvier.recipe.activations import Activation, activate
from ranvier.recipe.layers.base import Inputs, Real, TrainedLayer, one_value
from ranvier.recipe.layers.weighted import WeightedLayer
from ranvier.recipe.schedules import Schedule, hyperparameter, share_hyperparameter
from ranvier.recipe.section import Positive, ShareBelowOne

_EPSILON = 1e-5
_LEAST_VARIANCE = 1e-12
_FOLD_ABOVE = 100  # times the wanted variance
_FOLD_EVERY = 100  # steps


class LayerNorm(TrainedLayer, frozen=True, kw_only=True, tag="layer-norm"):
    """`activation((x - mean) / sqrt(variance + 1e-5) * scale + bias)`, as PyTorch's `LayerNorm`.

    The mean and the variance are those of each row's columns. `scale` and `bias` are learnt for each column.
    """

    activation: Activation = "identity"

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        value = one_value(inputs)
        width = value.width
        scale, bias = (
            builder.broadcast(
                self._declare(builder, Parameter(f"{name}.{key}", (width,), Given(start))), width
            )
            for key, start in (("scale", 1), ("bias", 0))
        )
        mean = builder.map(lambda total: total / width, builder.reduce(value))
        centered = builder.map(operator.sub, value, builder.broadcast(mean, width))
        squares = builder.reduce(builder.map(np.square, centered))
        factor = builder.map(lambda total: 1 / np.sqrt(total / width + _EPSILON), squares)
        out = builder.map(
            lambda x, f, s, b: x * f * s + b, centered, builder.broadcast(factor, width), scale, bias
        )
        return activate(builder, self.activation, out)


class SelfAdjusting(WeightedLayer, frozen=True, kw_only=True, tag="self-adjusting"):
    """PLearn's dense layer, which moves each unit's sums towards the wanted `mean` and `deviation`.

    Each sample has the weight `adaptation` in a unit's running statistics, which stay fixed during
    prediction.
    """

    activation: Activation = "tanh"
    bias: bool = False
    mean: Real = -4
    deviation: Positive = 3
    adaptation: ShareBelowOne | Schedule = 0.001

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        if self.bias:
            raise InputError("a self-adjusting layer sets its own bias; use `mean`")
        value, is_first_use = one_value(inputs), not builder.has(f"{name}.mean")
        weights, _ = self._declare_tensors(builder, name, value)
        sums = builder.matmul(value, weights)
        statistics = [
            builder.shared(Parameter(f"{name}.{key}", (1, sums.width), Given(start)))
            for key, start in (("mean", 0), ("variance", 1))
        ]
        mean, variance = (builder.broadcast(each, sums.width) for each in statistics)
        if builder.training and not self.frozen:
            offsets = builder.map(operator.sub, sums, mean)
            if is_first_use:
                self._lower_tracking(builder, statistics, sums, offsets)
                self._lower_folding(builder, weights, *statistics)
            # Each sample sees the statistics as they would be after it alone.
            share = [builder.setting(share_hyperparameter("adaptation", self.adaptation))]
            variance = builder.map(lambda v, d, c: (1 - c) * v + c * d * d, variance, offsets, settings=share)
            mean = builder.map(lambda m, d, c: m + c * d, mean, offsets, settings=share)
        scale = builder.map(lambda v: self.deviation / np.sqrt(np.maximum(v, _LEAST_VARIANCE)), variance)
        out = builder.map(
            lambda z, m, s: s * (z - m) + self.mean, sums, builder.detach(mean), builder.detach(scale)
        )
        return activate(builder, self.activation, out)

    def _lower_tracking(
        self, builder: Builder, statistics: Sequence[Parameter], sums: Value, offsets: Value
    ) -> None:
        def share(clock: Clock) -> Number:
            return 1 - (1 - hyperparameter(self.adaptation)(clock)) ** clock.rows

        settings = builder.setting(share), builder.setting(lambda clock: clock.rows)
        rule = Rule(lambda total, old, share, rows: (old + share * (total / rows - old),), 2, 2)
        for statistic, seen in zip(statistics, (sums, builder.map(np.square, offsets)), strict=True):
            builder.add(BiasGradient(statistic, seen))
            builder.after_updates.append(Update(statistic, (), rule, settings))

    def _lower_folding(self, builder: Builder, *tensors: Parameter) -> None:
        """Moves a small scale into the weights, which changes no output and keeps gradients from fading."""

        def fold(settings: np.ndarray, arrays: Mapping[Operand, np.ndarray]) -> None:
            weights, mean, variance = (arrays[each] for each in tensors)
            wanted = self.deviation**2
            scale = np.sqrt(wanted / np.where(variance >= _FOLD_ABOVE * wanted, variance, wanted))
            weights *= scale
            mean *= scale
            variance *= scale * scale

        is_due = builder.setting(lambda clock: clock.step % _FOLD_EVERY == 0)
        stage = HostStage("a self-adjusting layer", fold, tensors, tensors, when=is_due, suits_gpu=True)
        builder.after_updates.append(stage)

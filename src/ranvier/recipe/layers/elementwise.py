"""Layers that treat each value on its own."""

import numpy as np

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.operands import Features, Value
from ranvier.plan.operations import EntryDropout, LoadFeatures
from ranvier.plan.rules import Number
from ranvier.recipe.activations import Activation, activate
from ranvier.recipe.layers.base import BaseLayer, Inputs, Real, one_value
from ranvier.recipe.schedules import Schedule, share_hyperparameter
from ranvier.recipe.section import ShareBelowOne


class Dropout(BaseLayer, frozen=True, kw_only=True, tag="dropout"):
    """In training, zeroes each value with probability `rate` and divides the others by `1 - rate`.

    As the first layer of a network with sparse rows, it applies to their stored values.
    """

    rate: ShareBelowOne | Schedule = 0.5

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value | Features:
        chance = share_hyperparameter("rate", self.rate)
        if len(inputs) == 1 and isinstance(features := inputs[0], Features):
            if features.max_active:
                raise InputError(
                    "dropout cannot be applied directly to this input, only to numbers or sparse rows; put "
                    "it after the first layer"
                )
            if builder.training:
                dropout = EntryDropout(builder.random_key(), builder.setting(chance))
                builder.operations[0] = LoadFeatures(features, dropout=dropout)
            return features
        value = one_value(inputs)
        if not builder.training:
            return value
        return builder.map(_drop, value, builder.noise(value.width), settings=[builder.setting(chance)])


def _drop(value: Number, noise: Number, rate: Number) -> Number:
    return np.where(noise >= rate, value * (1 / (1 - rate)), 0)


class Scale(BaseLayer, frozen=True, kw_only=True, tag="scale"):
    """`activation(factor * input)`. It has no weights."""

    factor: Real = 1
    activation: Activation = "identity"

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        value = one_value(inputs)
        scaled = value if self.factor == 1 else builder.map(lambda x: x * self.factor, value)
        return activate(builder, self.activation, scaled)


class Clamp(BaseLayer, frozen=True, kw_only=True, tag="clamp"):
    """Clips outputs to the range `low` to `high`. The gradient passes unchanged, so they can move back in."""

    low: Real = 0
    high: Real = 1

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        value = one_value(inputs)
        if self.low >= self.high:
            raise InputError(f"`low` is {self.low}, which is not below `high`, {self.high}")
        return builder.map(lambda x: np.clip(x, self.low, self.high), value, gradient=lambda g, y, x: g)

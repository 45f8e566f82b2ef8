"""What layers share: their common keys, and the checks on what they read."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.operands import Features, Parameter, Value
from ranvier.recipe.schedules import Schedule, hyperparameter
from ranvier.recipe.section import Name, NonNegative, Section

Inputs = Sequence[Value | Features]
Real = Annotated[float, Meta(ge=-1e30, le=1e30)]


class BaseLayer(Section, frozen=True, kw_only=True):
    """`inputs` names earlier layers, or "input". The default is the previous layer.

    Training also minimises `activation_penalty` times the mean absolute value of the layer's outputs.
    """

    name: Name | None = None
    inputs: Annotated[tuple[Name, ...], Meta(min_length=1)] | None = None
    activation_penalty: NonNegative | Schedule = 0

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value | Features:
        raise NotImplementedError

    def penalize(self, builder: Builder, outputs: Value | Features) -> Value | Features:
        """Nothing reads the penalty itself, so a step computes only its gradient."""
        if self.activation_penalty and builder.training:
            if not isinstance(outputs, Value):
                raise InputError("`activation_penalty` cannot change sparse rows; set it on a later layer")
            penalty = hyperparameter(self.activation_penalty)
            weight = builder.setting(lambda clock: penalty(clock) / outputs.width)
            sizes = builder.map(lambda x, weight: np.abs(x) * weight, outputs, settings=[weight])
            builder.penalties.append(builder.reduce(sizes))
        return outputs


class TrainedLayer(BaseLayer, frozen=True, kw_only=True):
    """A `frozen` layer is not trained.

    `optimizer` holds the optimiser's settings that differ for this layer, such as `{clip_weights = 3.96}`.
    """

    frozen: bool = False
    optimizer: dict[str, Any] | None = None

    def _declare(self, builder: Builder, parameter: Parameter) -> Parameter:
        return builder.shared(parameter, learns=builder.training and not self.frozen)


def run_width(value: Value, runs: int, what: str) -> int:
    if value.width % (value.views * runs):
        columns = f"{value.width // value.views} columns{' per view' if value.views > 1 else ''}"
        raise InputError(f"its input's {columns} cannot be divided evenly into {runs} {what}")
    return value.width // (value.views * runs)


def dense_values(inputs: Inputs) -> list[Value]:
    values = [value for value in inputs if isinstance(value, Value)]
    if len(values) < len(inputs):
        raise InputError('it cannot read a sparse or chess input; start with a layer of type = "sparse"')
    return values


def one_value(inputs: Inputs) -> Value:
    if len(inputs) != 1:
        raise InputError(f"it takes one input, not {len(inputs)}; join them with a concat layer")
    return dense_values(inputs)[0]


def two_values(inputs: Inputs) -> tuple[Value, Value]:
    if len(inputs) != 2:
        raise InputError(f"it takes two `inputs`, not {len(inputs)}")
    left, right = dense_values(inputs)
    if left.width != right.width:
        raise InputError(
            f"its inputs have the widths {left.width} and {right.width}; the widths must be equal"
        )
    return left, right

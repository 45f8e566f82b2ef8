"""A layer that the user wrote in NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import field

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.initial import Given
from ranvier.plan.operands import GradientOf, Operand, Parameter, Value
from ranvier.plan.operations import HostStage
from ranvier.recipe.layers.base import Inputs, TrainedLayer, one_value
from ranvier.recipe.registry import check_returned, get_registered
from ranvier.recipe.section import Name

Arrays = Mapping[Operand, np.ndarray]


class CustomLayer(TrainedLayer, frozen=True, kw_only=True, tag="custom"):
    """Your own layer: the registered class `layer`, created as `layer(input_width, **options)`.

    It has `forward(x, **weights)`, and `backward(gradient, x, **weights)`, which returns the gradient of `x`
    and then one for each of the weights. Its attribute `weights`, if any, maps their names to initial values.
    """

    layer: Name
    options: dict[str, Any] = field(default_factory=dict)

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        value = one_value(inputs)
        own = self._made(value.width)
        starts = {key: np.asarray(each, np.float32) for key, each in getattr(own, "weights", {}).items()}
        out = Value(self._width(own, value.width, starts))
        weights = {
            key: self._declare(builder, Parameter(f"{name}.{key}", start.shape, Given(start)))
            for key, start in starts.items()
        }
        given: tuple[Operand, ...] = (value, *weights.values())
        gradients = [GradientOf(each) for each in weights.values() if each in builder.trained]

        def named(arrays: Arrays) -> dict[str, np.ndarray]:
            return {key: arrays[parameter] for key, parameter in weights.items()}

        def forward(settings: np.ndarray, arrays: Arrays) -> None:
            result = own.forward(arrays[value].copy(), **named(arrays))
            arrays[out][...] = check_returned(
                f"{self.layer}.forward", "its outputs", result, arrays[out].shape
            )

        def make_backward_stage(gradient: Value) -> HostStage:
            passed, method = Value(value.width, value.views), f"{self.layer}.backward"

            def backward(settings: np.ndarray, arrays: Arrays) -> None:
                results = own.backward(arrays[gradient].copy(), arrays[value].copy(), **named(arrays))
                first, *others = results if isinstance(results, tuple) else (results,)
                if len(others) != len(weights):
                    raise InputError(
                        f"{method} must return {1 + len(weights)} gradients: one for x, and one for each "
                        "weight"
                    )
                arrays[passed][...] = check_returned(method, "the gradient of x", first, arrays[passed].shape)
                for total, term in zip(gradients, others, strict=False):
                    what = f"the gradient of {total.parameter.name}"
                    arrays[total][...] += check_returned(method, what, term, total.parameter.shape)

            reads: tuple[Operand, ...] = (gradient, *given, *gradients)
            return HostStage(f"the layer {self.layer}", backward, reads, (passed, *gradients))

        builder.add(
            HostStage(f"the layer {self.layer}", forward, given, (out,), gradient=make_backward_stage)
        )
        return out

    def _made(self, width: int) -> Any:
        kind = get_registered(self.layer, "layer")
        if not (hasattr(kind, "forward") and hasattr(kind, "backward")):
            raise InputError(f"the layer {self.layer} must be a class with `forward` and `backward`")
        try:
            return kind(width, **self.options)
        except TypeError as error:
            raise InputError(f"{self.layer}({width}, **{self.options}) failed: {error}") from None

    def _width(self, own: Any, inputs: int, weights: Mapping[str, np.ndarray]) -> int:
        for key, tensor in weights.items():
            if not (str(key).isidentifier() and tensor.ndim in (1, 2) and tensor.size):
                raise InputError(
                    f"the weights {key!r} of {self.layer} must be a vector or a matrix with a name"
                )
        shape = np.shape(own.forward(np.ones((2, inputs), np.float32), **weights))
        if len(shape) != 2 or shape[0] != 2 or not shape[1]:
            raise InputError(
                f"{self.layer}.forward must give one output row per input row, but gave the shape {shape} "
                "for two rows"
            )
        return shape[1]

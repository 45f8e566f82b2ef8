"""Activations. Each is a function of `z`, and the gradient with respect to `z` given that of its result."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ranvier.plan.builder import Builder
from ranvier.plan.operands import Value
from ranvier.plan.rules import Number
from ranvier.recipe.registry import BUILT_IN_ACTIVATIONS, trace_registered
from ranvier.recipe.section import Name


def sigmoid(z: Number) -> Number:
    # Below -80 the result is zero for every purpose, and the exponential would overflow float32.
    return 1 / (1 + np.exp(-np.maximum(z, -80)))


def _squared_clipped_relu(z: Number) -> Number:
    clipped = np.clip(z, 0, 1)
    return clipped * clipped


@dataclass(frozen=True)
class _Activation:
    forward: Callable[[Number], Number]
    # From (the gradient of a, a, z). Where `a` is enough, `z` need not be kept.
    gradient: Callable[[Number, Number, Number], Number]


_ACTIVATIONS = {
    "relu": _Activation(lambda z: np.maximum(z, 0), lambda g, a, z: np.where(a > 0, g, 0)),
    "crelu": _Activation(lambda z: np.clip(z, 0, 1), lambda g, a, z: np.where((a > 0) & (a < 1), g, 0)),
    "screlu": _Activation(_squared_clipped_relu, lambda g, a, z: np.where((z > 0) & (z < 1), 2 * z * g, 0)),
    "hard-gelu": _Activation(
        lambda z: z * np.clip(0.5 * z + 0.5, 0, 1),
        lambda g, a, z: np.where(z > 1, g, np.where(z < -1, 0, g * (z + 0.5))),
    ),
    "square": _Activation(lambda z: z * z, lambda g, a, z: 2 * z * g),
    "sigmoid": _Activation(sigmoid, lambda g, a, z: g * a * (1 - a)),
    "tanh": _Activation(np.tanh, lambda g, a, z: g * (1 - a * a)),
    "hardtanh": _Activation(lambda z: np.clip(z, -1, 1), lambda g, a, z: np.where(np.abs(z) <= 1, g, 0)),
}
NAMES = ("identity", *_ACTIVATIONS)
BUILT_IN_ACTIVATIONS.update(NAMES)
Activation = Name  # "identity", one of the above, or a function of the user's


def _activation(name: Activation) -> _Activation:
    if name in _ACTIVATIONS:
        return _ACTIVATIONS[name]
    both = trace_registered(name, "activation", 1, NAMES)
    return _Activation(lambda z: both(z)[0], lambda g, a, z: g * both(z)[1])


def apply_activation(name: Activation, z: np.ndarray) -> np.ndarray:
    return z if name == "identity" else _activation(name).forward(z)


def activate(builder: Builder, name: Activation, z: Value) -> Value:
    if name == "identity":
        return z
    activation = _activation(name)
    return builder.map(activation.forward, z, gradient=activation.gradient)

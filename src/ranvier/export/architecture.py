"""What a format needs to know of a recipe's network."""

import numpy as np

from ranvier.backends.engine import transform_weights
from ranvier.backends.executor import Tensors
from ranvier.export.checks import Weights
from ranvier.plan.operations import Plan
from ranvier.preprocessing.shapes import feature_set
from ranvier.recipe import Dropout, Recipe
from ranvier.recipe.layers import Layer
from ranvier.recipe.lowering import lower

Shapes = dict[str, tuple[int, ...]]


def prediction_plan(recipe: Recipe) -> Plan:
    return lower(recipe, feature_set(recipe.input), training=False)


def engine_layers(recipe: Recipe) -> list[tuple[str, Layer]]:
    """The layers that prediction runs, with their names."""
    named = zip(recipe.layer_names, recipe.layers, strict=True)
    return [(name, layer) for name, layer in named if not isinstance(layer, Dropout)]


def shapes_of(recipe: Recipe) -> Shapes:
    """The tensors' shapes, with factorisers folded. Every layer gets a bias, as fixed layouts expect."""
    shapes: Shapes = {}
    for parameter in prediction_plan(recipe).parameters:
        shapes[parameter.name] = parameter.shape
        shapes[f"{parameter.name.rpartition('.')[0]}.bias"] = (parameter.units,)
    return shapes


def without_factorisers(recipe: Recipe, weights: Weights) -> Tensors:
    return transform_weights(prediction_plan(recipe), weights)


def add_factorisers(plan: Plan, tensors: Weights) -> Tensors:
    """The tensors, with zeros added for any virtual rows and shared tensors that the plan needs."""
    result = dict(tensors)
    for parameter in plan.model_parameters:
        tensor = tensors.get(parameter.name)
        if tensor is None and ".shared_" in parameter.name:
            result[parameter.name] = np.zeros(parameter.shape, np.float32)
        elif tensor is not None and len(tensor) == parameter.rows - parameter.virtual_rows < parameter.rows:
            result[parameter.name] = np.pad(tensor, [(0, parameter.virtual_rows), (0, 0)])
    return result

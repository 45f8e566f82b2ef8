"""Lowers a recipe to a plan."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.operands import Features, FeatureSet, Parameter, Value
from ranvier.plan.operations import Load, LoadFeatures, Plan
from ranvier.recipe.inputs import DenseInput, SparseInput, Words
from ranvier.recipe.layers import WeightedLayer
from ranvier.recipe.losses import Ranking
from ranvier.recipe.optimizers import Optimizer
from ranvier.recipe.recipe import Recipe
from ranvier.recipe.table import suggestion
from ranvier.recipe.text import convert


def lower(recipe: Recipe, feature_set: FeatureSet | None = None, *, training: bool) -> Plan:
    """Plan a training step or a prediction. A chess input comes with its `feature_set`.

    The recipe has been checked (`text.checked`), and what it leaves to the data has been filled in.
    """
    builder = Builder(training, recipe.seed)
    inputs = _lower_input(builder, recipe, feature_set)
    outputs = _lower_layers(builder, recipe, inputs)
    if isinstance(recipe.loss, Ranking):
        if outputs.width != 1:
            raise InputError(f"recipe: ranking needs one output, but the last layer gives {outputs.width}")
        builder.corrupted = True
        outputs = builder.concat([outputs, _lower_layers(builder, recipe, inputs)])
    if training:
        if not builder.trained:
            raise InputError("recipe: no layer can learn; add a dense or sparse layer that is not frozen")
        with _blaming("loss"):
            builder.backward(outputs, recipe.loss.lower(builder, outputs))
        for parameter in builder.trained:
            _lower_update(builder, recipe, parameter)
    operations, parameters = tuple(builder.operations), tuple(builder.parameters)
    settings, precision = tuple(builder.settings), recipe.precision if training else "float32"
    return Plan(operations, parameters, settings, inputs, outputs, recipe.batch_size, precision)


def layer_optimizer(recipe: Recipe, position: int) -> Optimizer:
    """The recipe's optimiser with one layer's own settings applied."""
    layer = recipe.layers[position]
    changes = layer.optimizer if isinstance(layer, WeightedLayer) else None
    if not changes:
        return recipe.optimizer
    place = f"layers.{position}.optimizer"
    for key in ("type", "sparse_updates"):
        if key in changes:
            raise InputError(f"recipe: {place}.{key} cannot differ between layers; set optimizer.{key}")
    return convert(msgspec.to_builtins(recipe.optimizer) | changes, type(recipe.optimizer), "recipe", place)


def _lower_layers(builder: Builder, recipe: Recipe, inputs: Value | Features) -> Value:
    named: dict[str, Value | Features] = {"input": inputs}
    unread: dict[str, None] = {}
    for position, (name, layer) in enumerate(zip(recipe.layer_names, recipe.layers, strict=True)):
        with _blaming(f"layers.{position}"):
            if name in named:
                raise InputError(f"the name {name!r} is already in use")
            sources = layer.inputs or [next(reversed(named))]
            for source in sources:
                if source not in named:
                    raise InputError(f"no earlier layer is named {source!r}; {suggestion(source, named)}")
                unread.pop(source, None)
            named[name] = outputs = layer.lower(builder, name, [named[source] for source in sources])
        unread[name] = None
    if len(unread) > 1:
        raise InputError(f"recipe: nothing reads the layer {next(iter(unread))!r}; name it in some `inputs`")
    return outputs


def _lower_input(builder: Builder, recipe: Recipe, feature_set: FeatureSet | None) -> Value | Features:
    description, ranks = recipe.network_input, isinstance(recipe.loss, Ranking)
    if ranks and not isinstance(description, Words):
        raise InputError('recipe: the ranking loss needs an input of type = "words"')
    if feature_set:
        features = Features(feature_set.features, feature_set, builder.random_key() if ranks else None)
    elif not isinstance(description, DenseInput | SparseInput) or description.features is None:
        raise InputError("recipe: input.features is missing, and there is no data to take it from")
    elif isinstance(description, SparseInput):
        features = Features(description.features)
    else:
        value = Value(description.features)
        builder.add(Load(value, description.scale))
        return value
    builder.add(LoadFeatures(features))
    builder.features = features
    return features


def _lower_update(builder: Builder, recipe: Recipe, parameter: Parameter) -> None:
    position = recipe.layer_names.index(parameter.name.rpartition(".")[0])
    optimizer = layer_optimizer(recipe, position)
    with _blaming("optimizer" if optimizer is recipe.optimizer else f"layers.{position}.optimizer"):
        optimizer.lower(builder, parameter, parameter in builder.tables)


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"recipe: {place}: {error}") from None

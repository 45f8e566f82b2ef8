"""Lowers a recipe to a plan."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.gradients import add_backward_pass
from ranvier.plan.grouping import group_matmuls
from ranvier.plan.operands import Features, FeatureSet, IndexField, Value
from ranvier.plan.operations import LoadDense, LoadFeatures, Piece, Plan, Sample, drop_unused
from ranvier.recipe.historical.backward_skip import skip_samples
from ranvier.recipe.inputs import DenseInput, SparseInput, WordsInput
from ranvier.recipe.layers import TrainedLayer
from ranvier.recipe.layers.sampled import Sampled, SampledOutputs
from ranvier.recipe.layers.weighted import SomeViews
from ranvier.recipe.losses import BinaryCrossEntropy, Ranking, SoftmaxCrossEntropy
from ranvier.recipe.members import name_member_layer
from ranvier.recipe.optimizers.base import BaseOptimizer
from ranvier.recipe.optimizers.first_order import SGD, Adam, RMSProp
from ranvier.recipe.optimizers.updates import lower_updates
from ranvier.recipe.quantization import find_grids
from ranvier.recipe.recipe import Optimizer, Recipe
from ranvier.recipe.section import suggest_word
from ranvier.recipe.text import convert, plain


def lower(
    recipe: Recipe, feature_set: FeatureSet | None = None, *, training: bool, first_member: bool = False
) -> Plan:
    """Plan a training step or a prediction, which may be of an ensemble's `first_member` alone.

    The recipe has been checked (`text.check_recipe`), and what it leaves to the data has been filled in.
    A chess input comes with its `feature_set`.
    """
    _check_sampled(recipe)
    builder = Builder(training, recipe.seed)
    builder.feature_set, inputs, folds = feature_set, _describe_input(recipe, feature_set), None
    builder.grids = find_grids(recipe)
    builder.has_races = bool(recipe.workers and recipe.workers.mode != "synchronized")
    if isinstance(recipe.loss, Ranking):
        members = [_lower_ranking(builder, recipe, recipe.loss, inputs)]
    else:
        features = inputs
        if training and recipe.reads_folds and isinstance(features, Value):
            inputs = Value(features.width + 1)
            builder.add(LoadDense(inputs, 1))
            folds = builder.concat(Piece(inputs, features.width, 1))
            features = builder.concat(Piece(inputs, 0, features.width))
        else:
            scale = recipe.network_input.scale if isinstance(recipe.network_input, DenseInput) else 1
            builder.add(LoadDense(inputs, scale) if isinstance(inputs, Value) else LoadFeatures(inputs))
        count = 1 if first_member else recipe.members
        members = [_lower_layers(builder, recipe, features, member) for member in range(count)]
    outputs = members[0] if training else _average(builder, members)
    if not training:
        group_matmuls(builder, wide_layers=())
    elif builder.trained:
        _lower_learning(builder, recipe, members, folds)
    else:
        raise InputError("recipe: no layer can learn; add a dense or sparse layer that is not frozen")
    operations, parameters = drop_unused(builder.operations, outputs), tuple(builder.parameters)
    plan = Plan(operations, parameters, tuple(builder.settings), inputs, outputs, recipe.batch_size)
    if not training:
        return plan
    with _error_context("workers"):
        optimizers = (layer_optimizer(recipe, position) for position in range(len(recipe.layers)))
        sharing = recipe.workers.sharing(plan, optimizers) if recipe.workers else None
    return replace(plan, batch_size=recipe.step_size, precision=recipe.precision, sharing=sharing)


def _average(builder: Builder, members: Sequence[Value]) -> Value:
    total = reduce(partial(builder.map, operator.add), members)
    return total if len(members) == 1 else builder.map(lambda each: each * (1 / len(members)), total)


def _mask_fold(builder: Builder, gradient: Value, folds: Value, member: int) -> Value:
    """A member learns nothing from the rows that it holds out. As a setting, its number compiles once."""
    return builder.map(
        lambda each, fold, own: np.where(fold == own, 0, each),
        gradient,
        builder.broadcast(folds, gradient.width),
        settings=[builder.setting(lambda clock: member)],
    )


def _lower_learning(builder: Builder, recipe: Recipe, members: Sequence[Value], folds: Value | None) -> None:
    optimizers = {name: layer_optimizer(recipe, position) for position, name in enumerate(recipe.layer_names)}
    by_layer = {
        name_member_layer(name, member, recipe.members): optimizer
        for name, optimizer in optimizers.items()
        for member in range(recipe.members)
    }
    # Optimisers that look into a layer expect the output gradient of all its units.
    group_matmuls(builder, wide_layers={name for name, each in by_layer.items() if each.needs_layers})
    with _error_context("loss"):
        # Losses that follow each other run on one thread, so they are summed in one order.
        gradients = [_lower_loss(builder, recipe, outputs) for outputs in members]
    for member, (outputs, gradient) in enumerate(gradients):
        if recipe.skip_backward is not None:
            with _error_context("skip_backward"):
                gradient = skip_samples(builder, recipe.skip_backward, recipe.loss, outputs, gradient)
        gradients[member] = outputs, _mask_fold(builder, gradient, folds, member) if folds else gradient
    with _error_context():
        add_backward_pass(
            builder, gradients, lambda use: by_layer[use.weights.layer].lower_gradients(builder, use)
        )
        lower_updates(
            builder,
            {each: by_layer[each.layer] for each in builder.trained},
            recipe.optimizer,
            recipe.compensate_momentum is not False,
        )


def _lower_loss(builder: Builder, recipe: Recipe, outputs: Value) -> tuple[Value, Value]:
    """The value from which the backward pass starts, and its gradient."""
    if isinstance(outputs, SampledOutputs):
        return outputs.lower_loss(builder, has_several_labels=recipe.lists_labels)
    return outputs, recipe.loss.lower(builder, outputs)


def _check_sampled(recipe: Recipe) -> None:
    *others, last = recipe.layers
    if any(isinstance(layer, Sampled) for layer in others):
        raise InputError("recipe: a sampled layer must be the last one")
    if not isinstance(last, Sampled):
        return
    if not isinstance(recipe.loss, SoftmaxCrossEntropy | BinaryCrossEntropy):
        raise InputError(
            "recipe: a sampled layer needs the loss softmax-cross-entropy or binary-cross-entropy"
        )
    is_plain = type(layer_optimizer(recipe, len(others))) in (SGD, Adam, RMSProp)
    if not is_plain or last.activation_penalty or recipe.export or recipe.skip_backward is not None:
        raise InputError(
            "recipe: a sampled layer needs the optimiser sgd, adam or rmsprop, and cannot have an "
            "`activation_penalty`, `skip_backward` or an `export` list"
        )


def layer_optimizer(recipe: Recipe, position: int) -> Optimizer:
    """The recipe's optimiser with one layer's own settings applied.

    With another `type`, the layer keeps the keys that all types have, except the learning rate.
    """
    layer = recipe.layers[position]
    changes = layer.optimizer if isinstance(layer, TrainedLayer) else None
    if not changes:
        return recipe.optimizer
    common = plain(recipe.optimizer)
    if changes.get("type", common["type"]) != common["type"]:
        common = {key: common[key] for key in BaseOptimizer.__struct_fields__ if key in common}
        del common["learning_rate"]
    own: Optimizer = convert(common | changes, Optimizer, "recipe", f"layers.{position}.optimizer")
    return own


def _lower_layers(builder: Builder, recipe: Recipe, inputs: Value | Features, member: int = 0) -> Value:
    named: dict[str, Value | Features] = {"input": inputs}
    unread: dict[str, None] = {}
    for position, (name, layer) in enumerate(zip(recipe.layer_names, recipe.layers, strict=True)):
        with _error_context(f"layers.{position}"):
            if name in named:
                raise InputError(f"the name {name!r} is already in use")
            sources = layer.inputs or [next(reversed(named))]
            for source in sources:
                if source not in named:
                    raise InputError(f"no earlier layer is named {source!r}; {suggest_word(source, named)}")
                unread.pop(source, None)
            own_name = name_member_layer(name, member, recipe.members)
            outputs = layer.lower(builder, own_name, [named[source] for source in sources])
            named[name] = layer.penalize(builder, outputs)
            others = (source for each in recipe.layers[1:] for source in each.inputs or ())
            if isinstance(outputs, Features) and (position or "input" in others):
                raise InputError(
                    'dropout of sparse rows must be the first layer, and the only one to read "input"'
                )
        unread[name] = None
    if len(unread) > 1:
        raise InputError(
            f"recipe: nothing reads the layer {next(iter(unread))!r}; add it to the `inputs` of a later "
            "layer, or remove it"
        )
    if isinstance(outputs, Features):
        raise InputError('recipe: sparse rows need a layer of type = "sparse"')
    return outputs


def _describe_input(recipe: Recipe, feature_set: FeatureSet | None) -> Value | Features:
    given = recipe.network_input
    if isinstance(recipe.loss, Ranking) and not isinstance(given, WordsInput):
        raise InputError('recipe: the ranking loss needs an input of type = "words"')
    if recipe.members > 1 and (feature_set or recipe.export):
        raise InputError(
            "recipe: `members` is for tables and for dense or sparse inputs, with no `export` list"
        )
    if feature_set:
        return Features(feature_set.features, feature_set.views, feature_set.max_active, feature_set)
    if not isinstance(given, DenseInput | SparseInput) or given.features is None:
        raise InputError("recipe: input.features is missing, and there is no data to take it from")
    return Features(given.features) if isinstance(given, SparseInput) else Value(given.features)


def _lower_ranking(builder: Builder, recipe: Recipe, loss: Ranking, windows: Value | Features) -> Value:
    """The scores of a window of words, and of the same window with a sampled word in its centre."""
    assert isinstance(windows, Features)
    count, width, center = windows.count, windows.views, windows.views // 2
    words = builder.load_index(IndexField("words", count, width, lambda records: records.view("<i4")))
    skew = round(256 * loss.zipf) if builder.training else 0
    builder.add(Sample(sampled := Value(1), words, count, builder.random_key(), skew, builder.training))
    both = Features(count, width + 1, max_active=1)
    builder.add(LoadFeatures(both, indices=builder.concat(words, sampled)))
    scores = []
    for runs in (range(width),), (range(center), range(width, width + 1), range(center + 1, width)):
        scores.append(
            score := _lower_layers(builder, recipe, SomeViews(count, width, 1, whole=both, runs=runs))
        )
        if score.width != 1:
            raise InputError(f"recipe: ranking needs one output, but the last layer gives {score.width}")
    return builder.concat(*scores)


@contextmanager
def _error_context(place: str = "") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"recipe: {place}{place and ': '}{error}") from None

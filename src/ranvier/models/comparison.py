"""Several models on the same samples, under the first one's loss and in its units."""

from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from ranvier.data import Data
from ranvier.data.preprocessor import Standardized, Vocabulary
from ranvier.errors import InputError
from ranvier.models.history import objective_of
from ranvier.models.metrics import Metrics, Scores
from ranvier.models.model import Model
from ranvier.recipe import AbsoluteError, Quantile, ScoreResult, SquaredError

_OfNumbers = SquaredError | AbsoluteError | Quantile


def evaluate_like(
    first: Model,
    model: Model,
    data: Data,
    target: Data | None,
    sample_weight: Data | None,
    changes: dict[str, Any],
    top: int | None = None,
) -> Scores:
    """As `model.evaluate`, but the loss, the filter and the targets' scaling are those of `first`."""
    loss, own_loss = objective_of(first.recipe), model.recipe.loss
    _check_comparable(first, model)
    recipe = structs.replace(model.recipe, filter=first.recipe.filter, seed=first.recipe.seed)
    model = model._with_recipe(recipe)
    rescales = isinstance(loss, _OfNumbers) and first.fitted.target != model.fitted.target
    width = 1 if isinstance(loss, ScoreResult) else model._inference.predictor.plan.outputs.width
    metrics = Metrics(
        loss,
        width,
        first.fitted if rescales else model.fitted,
        model.recipe.positive,
        model.recipe.threshold,
        top=top,
    )
    dataset = model._open_examples(data, target, sample_weight, changes)
    for samples, outputs in model._inference.blocks(dataset):
        if isinstance(loss, ScoreResult):
            outputs = own_loss.predictions(outputs) / np.float32(loss.scale)
        elif rescales:
            samples = replace(samples, targets=_rescale(np.asarray(samples.targets), model, first))
            outputs = _rescale(outputs, model, first)
        metrics.add(samples, outputs)
    scores = metrics.result(dataset.name)
    metrics.warn_of_unknown_classes(dataset.name)
    return scores


def _check_comparable(first: Model, model: Model) -> None:
    losses = [each.recipe.loss.__struct_config__.tag for each in (model, first)]
    if losses[0] != losses[1] and losses != ["win-draw-loss", "score-result"]:
        raise InputError(
            "its loss is {}, but the first model's is {}; evaluate them separately".format(*losses)
        )
    words = [each.fitted.inputs for each in (model, first) if isinstance(each.fitted.inputs, Vocabulary)]
    alike = model.fitted.target == first.fitted.target or isinstance(first.recipe.loss, _OfNumbers)
    if not alike or words[:1] != words[1:]:
        raise InputError(
            "its classes, words or scaling differ from the first model's; evaluate them separately"
        )


def _rescale(values: np.ndarray, source: Model, destination: Model) -> np.ndarray:
    if isinstance(scaling := source.fitted.target, Standardized):
        values = values.astype(np.float64) * scaling.deviation + scaling.mean
    if isinstance(scaling := destination.fitted.target, Standardized):
        values = (values - np.array(scaling.mean)) / scaling.deviation
    return values

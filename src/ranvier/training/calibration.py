"""What is fitted to a network's predictions once its run is over."""

import math
from collections.abc import Sequence
from contextlib import closing
from functools import partial

import numpy as np
from msgspec import structs

from ranvier.data import Dataset
from ranvier.data.preprocessor import Columns, Errors, HeldOutFit, Preprocessor, Standardized
from ranvier.errors import InputError
from ranvier.models.eight_bits import round_rows
from ranvier.models.history import objective_of
from ranvier.models.importance import draw_rows, measure_importance
from ranvier.models.intervals import fit_errors
from ranvier.models.metrics import gives_probabilities, sum_losses
from ranvier.models.model import Model
from ranvier.plan.operations import Matmul, TableGradient
from ranvier.plan.samples import select_rows
from ranvier.preprocessing.shapes import make_plan, make_tensor_plan
from ranvier.recipe import Poisson, Recipe, Sampled
from ranvier.recipe.layers import WeightedLayer
from ranvier.recipe.members import strip_member
from ranvier.training.held_out import HeldOutInference, HeldOutRows

_MOST_KEPT_OUTPUTS = 2**26
_MOST_ERRORS, _MOST_NOISE_SHARE = 2**16, 0.5
# Shuffling each column in turn may take about so many multiplications.
_IMPORTANCE_BUDGET, _LEAST_SHUFFLED_ROWS, _MOST_SHUFFLED_ROWS = 2**32, 256, 2**14


def check_temperature(recipe: Recipe) -> None:
    last = recipe.layers[-1]
    is_linear = isinstance(last, WeightedLayer) and last.activation == "identity" and not recipe.export
    is_linear |= isinstance(last, Sampled) and not recipe.lists_labels  # a softmax ignores its offset
    if recipe.fit_temperature and not (is_linear and gives_probabilities(recipe.loss)):
        raise InputError(
            "recipe: `fit_temperature` can be used only for a classifier whose last layer has weights and no "
            "activation, with no `export` list and no sampled lists of labels"
        )


def calibrate(model: Model, own_data: Sequence[Dataset], held_out: HeldOutRows | None) -> Model:
    recipe, weights = model.recipe, dict(model.weights)
    if recipe.fit_temperature and held_out:
        factor, last = np.float32(_fit_sharpness(model, held_out)), recipe.layer_names[-1]
        for name, tensor in model.weights.items():
            layer, _, part = name.partition(".")
            if strip_member(layer) == last and part != "gain":
                weights[name] = tensor * factor
    if recipe.model_bits == 8 and model._strategy.ranks.size == 1:  # a rank has only a part of each row
        tables = {
            op.parameter.name for op in make_tensor_plan(recipe).operations if isinstance(op, TableGradient)
        }
        weights |= {name: round_rows(weights[name]) for name in tables}
    model = Model(recipe, weights, model.history, model._hardware, model.fitted, model._strategy)
    model.fitted = _fit_held_out(model, own_data, held_out)
    return model


def _fit_sharpness(model: Model, held_out: HeldOutRows) -> float:
    """One over the temperature (Guo and others, 2017). With few rows it is drawn towards 1."""
    from scipy.optimize import minimize_scalar

    loss, blocks = objective_of(model.recipe), []
    arguments = model.recipe, model.weights, model._hardware, model._strategy, held_out
    with closing(HeldOutInference(*arguments)) as inference:
        step = 1 + held_out.whole.rows * inference.predictor.plan.outputs.width // _MOST_KEPT_OUTPUTS
        for dataset in inference.take_parts(model.weights):
            for samples, outputs in inference.run_unchecked(dataset):
                rows = np.arange(0, len(samples), step)
                blocks.append((select_rows(samples, rows), outputs[rows]))
    count = sum(len(samples) for samples, _ in blocks)

    def measure(power: float) -> float:
        factor = np.float32(math.exp(power))
        total, weight = np.sum([sum_losses(loss, each, factor * outputs) for each, outputs in blocks], axis=0)
        return float(total / (weight or 1) + power * power / count)

    power = minimize_scalar(measure, bounds=(-4, 2), options={"xatol": 0.02}).x
    return round(math.exp(power), 3)


def _fit_held_out(model: Model, own_data: Sequence[Dataset], held_out: HeldOutRows | None) -> Preprocessor:
    fitted = _match_mean_count(model, own_data)
    if not (held_out and isinstance(columns := fitted.inputs, Columns)):
        return fitted
    arguments = model.recipe, model.weights, model._hardware, model._strategy, held_out
    with closing(HeldOutInference(*arguments)) as inference:
        errors = (
            _measure_errors(model, fitted, inference, held_out)
            if isinstance(fitted.target, Standardized)
            else ()
        )
        importance = _measure_importance(model, columns, inference, held_out)
    return structs.replace(fitted, held_out=HeldOutFit(errors=errors, importance=importance))


def _measure_errors(
    model: Model, fitted: Preprocessor, inference: HeldOutInference, held_out: HeldOutRows
) -> tuple[Errors, ...]:
    """`fitted` may scale the outputs otherwise than the model did in training."""
    assert isinstance(fitted.target, Standardized) and isinstance(model.fitted.target, Standardized)
    predicted, actual, weights = _predict_held_out(model, inference)
    if not (weights.any() and np.isfinite(predicted).all()):
        return ()
    actual, members = (
        actual * np.divide(model.fitted.target.deviation, fitted.target.deviation),
        model.recipe.members,
    )
    if held_out.folds and members > 2:
        # A lone member's errors include its own noise, which the ensemble averages away. Two other members
        # show how large that is at least.
        first, second = (_predict_held_out(model, inference, shift)[0] for shift in (1, 2))
        noise, error = (
            np.average(np.abs(each), 0, weights) ** 2 for each in (first - second, actual - predicted)
        )
        share = np.minimum(noise / 2 / np.maximum(error, 1e-30), _MOST_NOISE_SHARE) * (1 - 1 / members)
        actual = predicted + (actual - predicted) * np.sqrt(1 - share)
    return tuple(fit_errors(*pair, weights) for pair in zip(predicted.T, actual.T, strict=True))


def _predict_held_out(model: Model, inference: HeldOutInference, shift: int = 0) -> list[np.ndarray]:
    """Predictions, targets and weights."""
    blocks = []
    for dataset in inference.take_parts(model.weights, shift):
        step = 1 + dataset.rows // _MOST_ERRORS
        for samples, outputs in inference.run_unchecked(dataset):
            weights = np.ones(len(samples)) if samples.weights is None else samples.weights
            predicted = model.recipe.loss.predictions(outputs.astype(np.float64))
            blocks.append([np.asarray(each)[::step].copy() for each in (predicted, samples.targets, weights)])
    return list(map(np.concatenate, zip(*blocks, strict=True)))


def _measure_importance(
    model: Model, columns: Columns, inference: HeldOutInference, held_out: HeldOutRows
) -> tuple[float, ...]:
    # From the recipe, since a rank may hold only a part of the weights.
    plan = make_plan(model.recipe, training=False, first_member=bool(held_out.folds))
    work = sum(op.inputs.width * op.out.width for op in plan.operations if isinstance(op, Matmul))
    rows = np.clip(
        _IMPORTANCE_BUDGET // (len(columns.columns) * work + 1), _LEAST_SHUFFLED_ROWS, _MOST_SHUFFLED_ROWS
    )
    count, seed = int(rows) // (len(held_out.folds) or 1), model.recipe.seed
    measure = partial(inference.sum_losses, objective_of(model.recipe))
    parts = [draw_rows(each, count, seed) for each in held_out.folds.values() or [held_out.whole]]
    networks = (measure for _ in inference.take_parts(model.weights))
    importance = measure_importance(columns, parts, networks, seed)
    return tuple(importance.tolist()) if np.isfinite(importance).all() else ()


def _match_mean_count(model: Model, datasets: Sequence[Dataset]) -> Preprocessor:
    """A count model is scaled so that it predicts the mean of its data.

    The loss's optimum does that, but dropout, weight decay and early stopping leave an error of a few per
    cent.
    """
    scaling = model.fitted.target
    if not (isinstance(model.recipe.loss, Poisson) and isinstance(scaling, Standardized)):
        return model.fitted
    observed = predicted = np.zeros(1)
    for dataset in datasets:
        for samples, outputs in model._inference.run_unchecked(dataset):
            weights = (
                np.ones((len(samples), 1)) if samples.weights is None else samples.weights[:, np.newaxis]
            )
            observed = observed + (weights * np.asarray(samples.targets, np.float64)).sum(axis=0)
            predicted = predicted + (weights * model.recipe.loss.predictions(outputs.astype(np.float64))).sum(
                axis=0
            )
    with np.errstate(all="ignore"):
        factors = np.nan_to_num(observed / predicted, nan=0, posinf=0)
    deviation = (np.where(factors > 0, factors, 1) * scaling.deviation).tolist()
    return structs.replace(
        model.fitted,
        target=Standardized(mean=0.0, deviation=deviation[0] if len(deviation) == 1 else tuple(deviation)),
    )

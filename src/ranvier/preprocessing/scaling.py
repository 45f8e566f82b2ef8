"""Brings the numbers of arrays to about ±1, where initial weights and learning rates expect them."""

import logging
from functools import partial

import numpy as np
from msgspec import structs

from ranvier.data import Dataset
from ranvier.data.dataset import MappedInputs, MappedTargets, Place
from ranvier.data.matrices import as_finite
from ranvier.data.moments import Moments, measure_columns, measure_targets
from ranvier.data.preprocessor import Preprocessor, Standardized
from ranvier.errors import InputError, spell_option, spell_setting, warn
from ranvier.plan.samples import SparseRows
from ranvier.recipe import (
    CustomLoss,
    Dense,
    DenseInput,
    Poisson,
    Recipe,
    Sparse,
    SparseInput,
    SquaredError,
    TableInput,
)

# Numbers whose deviation is within these factors of 1 are learnt as they are.
_USUAL_TARGET_FACTOR = 4
_USUAL_INPUT_FACTOR = 16
_LEAST_PROBABILITY_DEVIATION = 0.02
_LARGEST = np.finfo(np.float32).max
_ROWS_LOOKED_AT, _WARNING_FACTOR = 1024, 100

log = logging.getLogger("ranvier")


def fit_scaling(training: Dataset, recipe: Recipe, fitted: Preprocessor) -> Preprocessor:
    if scaling := _fit_target_scaling(training, recipe):
        fitted = structs.replace(fitted, target=scaling)
    if isinstance(recipe.input, DenseInput) and recipe.input.standardize and recipe.input.scale == 1:
        fitted = structs.replace(fitted, input_scaling=_fit_input_scaling(training))
    return fitted


def _fit_target_scaling(training: Dataset, recipe: Recipe) -> Standardized | None:
    """None for targets that need no scaling, and for a recipe that is written in the targets' own units."""
    last = recipe.layers[-1]
    is_linear = isinstance(last, Dense | Sparse) and last.activation == "identity" and last.bias
    names_units = (
        recipe.export or recipe.skip_backward or (recipe.target_loss and isinstance(recipe.loss, Poisson))
    )
    if not (is_linear and isinstance(recipe.input, DenseInput | SparseInput)) or names_units:
        return None
    if isinstance(recipe.loss, Poisson):
        log.info(
            "The counts are divided by their mean, and so are the losses. Predictions are in the original "
            "units."
        )
        return scale_counts(measure_targets(training).mean)
    if not isinstance(recipe.loss, SquaredError) or _are_usual(moments := measure_targets(training)):
        return None
    log.info("The targets are standardised, so the losses are in units of their variance.")
    deviation = np.where(moments.deviation > 0, moments.deviation, 1)
    if recipe.target_loss:  # which can be converted only if the columns share their unit
        deviation = deviation.max(keepdims=True)
    return Standardized(mean=_as_plain(moments.mean), deviation=_as_plain(deviation))


def find_loss_unit(recipe: Recipe, fitted: Preprocessor) -> float:
    """What a loss of 1 is in the units of `target_loss`. For a table, those are the scaled ones."""
    is_scaled = isinstance(recipe.loss, SquaredError) and not isinstance(recipe.input, TableInput)
    return (
        float(np.max(fitted.target.deviation)) ** 2
        if is_scaled and isinstance(fitted.target, Standardized)
        else 1
    )


def scale_counts(mean: float | np.ndarray) -> Standardized:
    """Counts in units of their mean, so that a Poisson model's outputs are near 0.

    Outputs far from 0 need large activations. Dropout turns those into noise, which raises the mean of
    `exp(output)` in training and not in prediction.
    """
    return Standardized(mean=0.0, deviation=_as_plain(np.where(mean > 0, mean, 1)))


def _as_plain(values: np.ndarray) -> float | tuple[float, ...]:
    return float(values.flat[0]) if values.size == 1 else tuple(map(float, values))


def _find_least_deviation(moments: Moments) -> float:
    """The smallest deviation of a varying column, except mostly-zero ones such as an image's border."""
    is_rare = (moments.least == 0) & (moments.mean < moments.deviation)
    varying = moments.deviation[(moments.deviation > 0) & ~is_rare]
    return float(varying.min() if len(varying) else moments.deviation.max() or 1)


def _are_usual(moments: Moments, factor: float = _USUAL_TARGET_FACTOR) -> bool:
    largest = float(moments.deviation.max()) or 1
    is_centred = np.abs(moments.mean).max() <= min(factor, _USUAL_TARGET_FACTOR * largest)
    return bool(is_centred and _find_least_deviation(moments) >= 1 / factor and largest <= factor)


def vary_like_probabilities(dataset: Dataset) -> bool:
    """Measurements in small units lie between 0 and 1 too."""
    return _find_least_deviation(measure_targets(dataset)) >= _LEAST_PROBABILITY_DEVIATION


def scale_samples(dataset: Dataset, recipe: Recipe, fitted: Preprocessor) -> Dataset:
    """Scale the samples as they were scaled in training. A table does its own scaling."""
    scaling = fitted.target
    if fitted.input_scaling and isinstance(recipe.input, DenseInput):
        moments = (
            np.array(fitted.input_scaling.mean, np.float32),
            np.array(fitted.input_scaling.deviation, np.float32),
        )
        dataset = MappedInputs(dataset, partial(_standardize_inputs, *moments))
    if not isinstance(scaling, Standardized) or isinstance(recipe.input, TableInput):
        return dataset
    keeps_counts = isinstance(recipe.loss, Poisson) and not np.any(scaling.mean)
    suits_loss = keeps_counts or isinstance(recipe.loss, SquaredError | CustomLoss)
    if not suits_loss or np.size(scaling.deviation) not in (1, dataset.layout.target_columns):
        raise InputError(
            f"the model's outputs are scaled for the targets and the loss that it was trained on; keep the "
            f"loss and the number of target columns, or train without {spell_option('init')}"
        )
    return MappedTargets(dataset, partial(_standardize_targets, scaling))


def _standardize_targets(scaling: Standardized, targets: np.ndarray, _: Place) -> np.ndarray:
    scaled = (targets - np.array(scaling.mean, ndmin=1)) / np.array(scaling.deviation, ndmin=1)
    return np.asarray(scaled.clip(-_LARGEST, _LARGEST), np.float32)


def _fit_input_scaling(training: Dataset) -> Standardized | None:
    """Fit the inputs' standardisation, or return None if they need none."""
    pieces = (training.read(block.start, block.stop) for block in training.blocks())
    moments = measure_columns((np.asarray(piece.inputs), piece.weights) for piece in pieces)
    if _are_usual(moments, _USUAL_INPUT_FACTOR):
        return None
    log.info("The inputs are standardised.")
    # A column that is nearly always 0 has a tiny deviation, by which its other values would become huge.
    deviation = np.maximum(moments.deviation, (moments.most - moments.least) / _USUAL_INPUT_FACTOR)
    if (coarse := (np.abs(moments.mean) > 2**24) & (deviation < 2**-21 * np.abs(moments.mean))).any():
        warn(
            f"{training.name}, column {coarse.argmax()}: its values are too large and too close together "
            "for float32 to distinguish; subtract their mean, or give the data as a table.",
        )
    if training.layout.byte_valued:  # pixels share a unit, and those at the border hardly vary
        deviation = deviation.max(keepdims=True)
    return Standardized(
        mean=_as_plain(moments.mean), deviation=_as_plain(np.where(deviation > 0, deviation, 1))
    )


def _standardize_inputs(
    mean: np.ndarray, deviation: np.ndarray, inputs: np.ndarray, place: Place
) -> np.ndarray:
    with np.errstate(all="ignore"):
        scaled = inputs - mean
        scaled /= deviation
    columns = inputs.shape[1]
    return as_finite(scaled, lambda at: f"{place(at // columns)}, scaled column {at % columns}")


def warn_of_unusual_values(dataset: Dataset, recipe: Recipe) -> None:
    """Warn of values far from ±1, in data that is unscaled or uses another run's scaling."""
    if not isinstance(recipe.input, DenseInput | SparseInput):
        return
    samples = dataset.read(0, min(int(dataset.blocks().edges[1]), _ROWS_LOOKED_AT))
    inputs = samples.inputs.values if isinstance(samples.inputs, SparseRows) else samples.inputs
    sizes = {
        "inputs": 1 if inputs is None else np.abs(inputs).max(initial=0) * getattr(recipe.input, "scale", 1)
    }
    if isinstance(recipe.loss, SquaredError):
        sizes["targets"] = np.abs(np.asarray(samples.targets)).max(initial=0)
    for what, size in sizes.items():
        if size > 2 * _WARNING_FACTOR or 0 < size < 1 / _WARNING_FACTOR:
            is_dense = (
                what == "inputs" and isinstance(recipe.input, DenseInput) and not recipe.input.standardize
            )
            remedy = f", or use {spell_setting('input.standardize', True)}" * is_dense
            warn(
                f"the {what} of {dataset.name} reach {size:.3g} when they are passed to the network, which "
                f"learns best from values of about ±1; scale them{remedy}.",
            )

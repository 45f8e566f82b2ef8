"""Prediction intervals, by conformal prediction: from the quantiles of the errors on held-out rows."""

import math

import numpy as np

from ranvier.data.preprocessor import Errors
from ranvier.errors import InputError

_MOST_BINS, _ROWS_A_BIN, _LEAST_ROWS_OF_TWO_BINS = 10, 200, 100
_QUANTILES = 401
_LEAST_SIZE = 1e-6


def fit_errors(predicted: np.ndarray, actual: np.ndarray, weights: np.ndarray) -> Errors:
    """Errors often grow with the prediction, so each is measured against the size of those near it."""
    order = np.argsort(predicted, kind="stable")
    order = order[weights[order] > 0]
    predicted, errors, weights = predicted[order], (actual - predicted)[order], weights[order]
    count = np.clip(len(order) // _ROWS_A_BIN, 1 + (len(order) >= _LEAST_ROWS_OF_TWO_BINS), _MOST_BINS)
    bins = np.array_split(np.arange(len(order)), count)
    centers = np.array([np.median(predicted[rows]) for rows in bins])
    sizes = np.array([np.average(np.abs(errors[rows]), weights=weights[rows]) for rows in bins])
    sizes = np.maximum(sizes, _LEAST_SIZE)
    scores = errors / np.interp(predicted, centers, sizes)
    quantiles = np.quantile(scores, np.linspace(0, 1, _QUANTILES), weights=weights, method="inverted_cdf")
    return Errors(
        predictions=tuple(centers.tolist()),
        sizes=tuple(sizes.tolist()),
        quantiles=tuple(quantiles.tolist()),
        rows=len(order),
    )


def find_bounds(errors: Errors, predicted: np.ndarray, coverage: float) -> np.ndarray:
    """The bounds, (samples, 2). A target is as likely to be below them as above them."""
    if not 0 < coverage < 1:
        raise InputError(f"an interval's coverage must be above 0 and below 1, such as 0.9, not {coverage}")
    if (needed := math.ceil(2 / (1 - coverage) - 1 - 1e-6)) > errors.rows:
        raise InputError(
            f"an interval that covers {coverage:g} needs {needed:,} held-out rows, but the run had "
            f"{errors.rows:,}; ask for a lower coverage, or train on more rows"
        )
    # A new row takes any of the `rows + 1` places among the held-out ones with the same chance.
    tail = ((1 - coverage) / 2 * (errors.rows + 1) - 0.5) / errors.rows
    factors = np.interp([tail, 1 - tail], np.linspace(0, 1, len(errors.quantiles)), errors.quantiles)
    return np.asarray(
        predicted[:, None] + np.interp(predicted, errors.predictions, errors.sizes)[:, None] * factors
    )

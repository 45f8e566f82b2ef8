"""Target statistics of a text: what a ridge regression on its terms predicts.

A training row gets the prediction of a regression that has seen neither it nor a copy of its text.
"""

import numpy as np

from ranvier.data.holdout import hash_ragged
from ranvier.data.permutation import permute
from ranvier.plan.samples import SparseRows
from ranvier.system.jit import compiled

_PENALTY, _PASSES = 1.0, 4


def deal_texts(counts: np.ndarray, terms: np.ndarray, folds: int) -> np.ndarray:
    """Each text's fold, from its terms alone."""
    return np.asarray(hash_ragged(np.append(0, np.cumsum(counts)), terms, None) % np.uint64(folds), np.int64)


def fit_regressions(
    rows: SparseRows, targets: np.ndarray, shares: np.ndarray, folds: np.ndarray, count: int
) -> np.ndarray:
    """float32 (terms, count + 1, targets): the weights without each fold, and last those of all rows.

    `shares` are the rows' own weights, above 0.
    """
    weights = np.zeros((rows.features, count + 1, targets.shape[1]), np.float32)
    duals = np.zeros((len(rows), weights[0].size), np.float32)
    flat, entries = weights.reshape(len(weights), -1), (rows.starts, rows.indices, np.asarray(rows.values))
    for key in range(_PASSES):
        order = permute(len(rows), key, 0, len(rows))
        _descend(flat, duals, *entries, targets.astype(np.float32, "C"), _PENALTY / shares, folds, order)
    return weights


@compiled
def _descend(
    weights: np.ndarray,
    duals: np.ndarray,
    starts: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    targets: np.ndarray,
    penalties: np.ndarray,
    folds: np.ndarray,
    order: np.ndarray,
) -> None:
    """One pass of dual coordinate descent (Hsieh and others, 2008), for rows of length 1."""
    steps, width = np.empty(weights.shape[1], np.float32), targets.shape[1]
    for row in order:
        steps[:] = 0
        for entry in range(starts[row], starts[row + 1]):
            own, value = weights[indices[entry]], values[entry]
            for column in range(len(steps)):
                steps[column] += value * own[column]
        for column in range(len(steps)):
            error = targets[row, column % width] - steps[column] - penalties[row] * duals[row, column]
            steps[column] = 0 if column // width == folds[row] else error / (1 + penalties[row])
            duals[row, column] += steps[column]
        for entry in range(starts[row], starts[row + 1]):
            own, value = weights[indices[entry]], values[entry]
            for column in range(len(steps)):
                own[column] += value * steps[column]


def summarize_terms(rows: SparseRows, one_hot: int, weights: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Each row's first `one_hot` features, and then the predictions of the `weights` of its fold."""
    summary = np.zeros((len(rows), one_hot + weights.shape[2]), np.float32)
    _summarize(summary, rows.starts, rows.indices, np.asarray(rows.values), weights, folds.astype(np.int64))
    return summary


@compiled
def _summarize(
    summary: np.ndarray,
    starts: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
) -> None:
    one_hot = summary.shape[1] - weights.shape[2]
    for row in range(len(summary)):
        for entry in range(starts[row], starts[row + 1]):
            if indices[entry] < one_hot:
                summary[row, indices[entry]] = values[entry]
            for column in range(weights.shape[2]):
                summary[row, one_hot + column] += values[entry] * weights[indices[entry], folds[row], column]

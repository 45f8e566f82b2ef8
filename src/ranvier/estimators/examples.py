"""Arrays that scikit-learn has validated, as the engine's samples."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from ranvier.errors import InputError
from ranvier.samples import Samples, SparseRows, selected


def as_samples(X: Any, targets: np.ndarray, weights: np.ndarray | None) -> Samples:
    if weights is not None and not weights.any():
        raise InputError("every sample has a weight of zero")
    inputs: np.ndarray | SparseRows
    if sparse.issparse(X):
        rows = sparse.csr_array(X)
        rows.check_format()  # scikit-learn does not look at the indices, and kernels check no bounds
        starts, indices = rows.indptr.astype(np.int64), rows.indices.astype(np.int32)
        inputs = SparseRows(starts, indices, _single("X", rows.data), rows.shape[1])
    else:
        inputs = _single("X", X)
    return Samples(inputs, _single("y", targets), None if weights is None else _single("weights", weights))


def _single(name: str, array: np.ndarray) -> np.ndarray:
    try:
        with np.errstate(over="raise", under="ignore"):
            return np.require(array, np.float32, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])
    except FloatingPointError:
        raise InputError(f"{name} holds {np.abs(array).max():.3g}, too large for float32; scale it") from None


def canonical(samples: Samples) -> Samples:
    """Each distinct row of some weight once, in sorted order, with its total weight.

    As one batch they have the same gradient. Its rounding then depends neither on the order of the rows nor
    on whether they were weighted or repeated, as scikit-learn asks of an estimator.
    """
    inputs = samples.inputs
    assert samples.targets is not None
    if isinstance(inputs, SparseRows):
        assert inputs.values is not None
        entries = np.column_stack([inputs.indices, inputs.values.view(np.int32)])
        rows = [entries[start:stop] for start, stop in pairwise(inputs.starts)]
    else:
        rows = list(inputs)
    keys = np.array([x.tobytes() + y.tobytes() for x, y in zip(rows, samples.targets, strict=True)], object)
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    totals = np.bincount(groups, samples.weights)
    if not totals.any():
        raise InputError("every sample left for training has a weight of zero")
    return replace(selected(samples, firsts[totals != 0]), weights=totals[totals != 0].astype(np.float32))


def used_columns(parts: Sequence[Samples]) -> np.ndarray:
    """The sorted columns in which some sparse row has an entry, and the first, so that there is one."""
    tables = [part.inputs for part in parts if isinstance(part.inputs, SparseRows)]
    used = np.zeros(tables[0].features, bool)
    used[0] = True
    for table in tables:
        used[table.indices] = True
    return np.flatnonzero(used)


def narrowed(samples: Samples, columns: np.ndarray) -> Samples:
    """Sparse rows with their `used_columns` renumbered from 0."""
    rows = samples.inputs
    assert isinstance(rows, SparseRows)
    numbers = np.zeros(rows.features, np.int32)
    numbers[columns] = np.arange(len(columns))
    return replace(samples, inputs=replace(rows, indices=numbers[rows.indices], features=len(columns)))

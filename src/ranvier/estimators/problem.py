"""What a solver is given: a network, and arrays that scikit-learn has validated as the engine's samples."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import structs
from scipy import sparse

from ranvier.backends.engine import Hardware, Learner, Predictor
from ranvier.backends.executor import Tensors
from ranvier.errors import InputError
from ranvier.plan.samples import Samples, SparseRows, select_rows
from ranvier.preprocessing.shapes import make_plan
from ranvier.recipe import Recipe, SparseInput
from ranvier.recipe.optimizers.base import BaseOptimizer

_FIRST_LAYER = "layer0.weights"


@dataclass(frozen=True)
class Problem:
    """A network, the estimator's own arrays of `weights`, and the samples to fit them to.

    The engine holds only the rows of the first layer that `rows` picks. The loss that scikit-learn reports is
    the engine's times `loss_factor`, plus the penalty.
    """

    recipe: Recipe
    weights: Tensors
    samples: Samples
    validation: Samples | None
    loss_factor: float
    hardware: Hardware
    rows: np.ndarray | slice

    def open_learner(self, optimizer: BaseOptimizer) -> closing[Learner]:
        recipe = structs.replace(self.recipe, optimizer=optimizer)
        return closing(Learner(make_plan(recipe, training=True), 0, self.hardware, self.gather(self.weights)))

    def open_predictor(self) -> closing[Predictor]:
        plan = make_plan(self.recipe, training=False)
        return closing(Predictor(plan, self.gather(self.weights), self.hardware))

    def drop_unused_rows(self) -> "Problem":
        """A lazy update never touches the rows of columns that are always zero.

        In hashed text, most columns are.
        """
        used = np.zeros(len(self.weights[_FIRST_LAYER]), bool)
        used[0] = True  # so that one is left
        for part in filter(None, (self.samples, self.validation)):
            assert isinstance(part.inputs, SparseRows)
            used[part.inputs.indices] = True
        rows, numbers = np.flatnonzero(used), np.cumsum(used, dtype=np.int32) - 1

        def renumber(part: Any) -> Any:
            inputs = replace(part.inputs, indices=numbers[part.inputs.indices], features=len(rows))
            return replace(part, inputs=inputs)

        recipe = structs.replace(self.recipe, input=SparseInput(features=len(rows)))
        samples, validation = renumber(self.samples), self.validation and renumber(self.validation)
        return replace(self, recipe=recipe, samples=samples, validation=validation, rows=rows)

    def gather(self, tensors: Mapping[str, np.ndarray]) -> Tensors:
        """Take the engine's part of some weights, or of an optimiser's state."""
        return {name: each[self._index(name, each)] for name, each in tensors.items()}

    def scatter(self, whole: Tensors, parts: Mapping[str, np.ndarray]) -> None:
        """The reverse of `gather`, in place. A tensor that `whole` lacks starts at zero."""
        for name, part in parts.items():
            if name not in whole:
                shape = list(part.shape)
                if _has_input_rows(name, part):
                    shape[-2] = len(self.weights[_FIRST_LAYER])
                whole[name] = np.zeros(shape, part.dtype)
            whole[name][self._index(name, part)] = part

    def _index(self, name: str, tensor: np.ndarray) -> Any:
        return np.s_[..., self.rows, :] if _has_input_rows(name, tensor) else ...

    def store_weights(self, weights: Tensors) -> None:
        if not all(np.isfinite(each).all() for each in weights.values()):
            raise InputError(
                "training diverged to non-finite parameter weights; "
                "scale X and y, or lower learning_rate_init"
            )
        self.scatter(self.weights, weights)


def _has_input_rows(name: str, tensor: np.ndarray) -> bool:
    """True for the first layer's weights and moments. Longer names, such as a covariance's, do not count."""
    return _FIRST_LAYER in (name, name.rpartition(".")[0]) and tensor.ndim >= 2


def make_samples(X: Any, targets: np.ndarray, weights: np.ndarray | None) -> Samples:
    if weights is not None and not weights.any():
        raise InputError("every sample has a weight of zero")
    inputs: np.ndarray | SparseRows
    if sparse.issparse(X):
        rows = sparse.csr_array(X)
        rows.check_format()  # scikit-learn does not look at the indices, and kernels check no bounds
        starts, indices = rows.indptr.astype(np.int64), rows.indices.astype(np.int32)
        inputs = SparseRows(starts, indices, _cast("X", rows.data), rows.shape[1])
    else:
        inputs = _cast("X", X)
    return Samples(inputs, _cast("y", targets), None if weights is None else _cast("weights", weights))


def _cast(name: str, array: np.ndarray) -> np.ndarray:
    try:
        with np.errstate(over="raise", under="ignore"):
            return np.require(array, np.float32, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])
    except FloatingPointError:
        raise InputError(f"{name} holds {np.abs(array).max():.3g}, too large for float32; scale it") from None


def merge_duplicates(samples: Samples) -> Samples:
    """Keep each distinct row of some weight once, in sorted order, with its total weight.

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
    return replace(select_rows(samples, firsts[totals != 0]), weights=totals[totals != 0].astype(np.float32))

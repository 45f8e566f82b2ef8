"""The `Executor` interface that every backend implements, and helpers that the backends share."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from ranvier.errors import TrainingError
from ranvier.plan.operations import Plan
from ranvier.plan.samples import Order, Samples, SparseRows

Tensors = dict[str, np.ndarray]


class Executor(Protocol):
    """Runs one plan. It trusts its arguments: `Learner` and `Predictor` check them."""

    def write(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Set the named parameters, moments, host tensors or `seen` tensors. All of them start at zero."""

    def read(self, name: str) -> np.ndarray:
        """Return a copy of a tensor in the plan's layout, however the backend stores it."""

    def sum_squares(self, name: str) -> float:
        """Return the sum of the squares of a tensor, which must be a matrix."""

    def prefetch(self, samples: Samples) -> None:
        """Get ready for samples that will be trained on soon. May be called from a second thread."""

    def train(self, samples: Samples, order: Order, settings: np.ndarray) -> np.ndarray:
        """Take a step for each row of `settings`, on successive batches of the rows in `order`.

        Only the last batch may be short. Returns each step's sum of weighted losses.
        """

    def predict(self, samples: Samples) -> np.ndarray:
        """The plan's outputs for every row."""

    def predict_unchecked(self, rows: np.ndarray) -> tuple[np.ndarray, bool]:
        """Return the outputs for dense rows, and whether all inputs and outputs are finite.

        Very large finite values may also be reported as non-finite.
        """

    def close(self) -> None:
        """Release threads and device memory."""


def read_indices(plan: Plan, samples: Samples) -> np.ndarray | None:
    """Return the plan's index fields side by side as int32, or None if it has none.

    The range of the indices is checked here, because kernels do not check bounds.
    """
    arrays = {field: field.read(np.asarray(samples.inputs)) for field in plan.index_fields}
    for field, array in arrays.items():
        if array.view(np.uint32).max(initial=0) >= field.count:
            raise TrainingError(f"a record gave a number that is out of range for the {field.name}")
    return np.hstack([*arrays.values()]) if len(arrays) > 1 else next(iter(arrays.values()), None)


def most_entries(plan: Plan, samples: Samples, order: np.ndarray) -> int:
    """Return an upper bound on the sparse entries in any one batch of `order`, over all views."""
    if isinstance(samples.inputs, SparseRows):
        lengths = samples.inputs.starts[order + 1] - samples.inputs.starts[order]
        return int(np.add.reduceat(lengths, np.arange(0, len(order), plan.batch_size)).max())
    features = plan.features
    return plan.batch_size * features.views * (features.max_active or 0) if features else 0


def sum_squares(array: np.ndarray) -> float:
    """The sum of squares, without BLAS, whose threads would keep spinning on the engine's cores."""
    return float(np.einsum("...i,...i->...", array, array).sum(dtype=np.float64))

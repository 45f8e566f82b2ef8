"""The statistics of numeric rows for `data info`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ranvier.data.dataset import Layout
from ranvier.plan.samples import Samples, SparseRows


class _Values:
    def __init__(self) -> None:
        self._count, self._nonzero, self._sum, self._low, self._high = 0, 0, 0.0, np.inf, -np.inf

    def add(self, stored: np.ndarray, count: int) -> None:
        """Values that are not stored are zeros."""
        first = 0 if count > stored.size else stored.flat[0]
        self._low = min(self._low, float(stored.min(initial=first)))
        self._high = max(self._high, float(stored.max(initial=first)))
        self._sum += float(stored.sum(dtype=np.float64))
        self._count, self._nonzero = self._count + count, self._nonzero + int(np.count_nonzero(stored))

    def result(self) -> dict[str, float]:
        return {
            "mean": self._sum / self._count,
            "min": self._low,
            "max": self._high,
            "nonzero": self._nonzero,
        }


def matrix_statistics(layout: Layout, pieces: Iterable[Samples]) -> dict[str, Any]:
    rows, inputs, targets = 0, _Values(), _Values()
    for piece in pieces:
        rows, stored = rows + len(piece), piece.inputs
        if isinstance(stored, SparseRows):
            stored = np.ones(len(stored.indices)) if stored.values is None else stored.values
        inputs.add(stored, len(piece) * layout.features)
        if piece.targets is not None:
            targets.add(piece.targets, piece.targets.size)
    return {
        "samples": rows,
        "kind": layout.kind,
        "features": layout.features,
        "inputs": inputs.result(),
        "target_columns": layout.target_columns,
        "targets": targets.result() if layout.target_columns else None,
    }

"""The samples of the current burst, as the arrays that kernels read and write."""

import numpy as np

from ranvier.backends.cpu.calls import Array
from ranvier.samples import Samples, SparseRows


class Feed:
    def __init__(self, doubts: np.ndarray) -> None:
        self.order, self.inputs, self.row_starts, self.row_values = Array(), Array(), Array(), Array()
        self.targets, self.weights = Array(), Array()
        self.target_columns = Array(np.zeros(1, np.int64))
        self.doubts = Array(doubts)  # one byte, set by a dense input that is not finite
        self.results = Array()  # the losses of each step and part, or the outputs of a prediction
        self._pointed: list[Array] = []

    def point_at(self, samples: Samples, order: np.ndarray, results: np.ndarray) -> None:
        pointed: list[tuple[Array, np.ndarray | None]] = [(self.order, order), (self.results, results)]
        if isinstance(rows := samples.inputs, SparseRows):
            pointed += (
                (self.inputs, rows.indices),
                (self.row_starts, rows.starts),
                (self.row_values, rows.values),
            )
        else:
            pointed.append((self.inputs, rows))
        if samples.targets is not None:
            columns = np.array([samples.targets.shape[1]], np.int64)
            pointed += (
                (self.targets, samples.targets),
                (self.weights, samples.weights),
                (self.target_columns, columns),
            )
        for array, data in pointed:
            array.point_at(data)
        self._pointed = [array for array, _ in pointed]

    def release(self) -> None:
        """Let go of the samples, so that a window of data is freed as soon as its owner drops it."""
        for array in self._pointed:
            array.point_at(None)

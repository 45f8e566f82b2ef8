"""The samples for the current run of steps, as the arrays that kernels read and write."""

import numpy as np

from ranvier.backends.cpu.calls import Array
from ranvier.plan.samples import Samples, SparseRows


class Feed:
    def __init__(self, non_finite: np.ndarray) -> None:
        self.order, self.inputs, self.row_starts, self.row_values = Array(), Array(), Array(), Array()
        self.indices, self.targets, self.weights = Array(), Array(), Array()
        self.places = Array()  # for each sorted row, its position before sorting
        self.target_columns = Array(np.zeros(1, np.int64))
        self.non_finite = Array(non_finite)  # one byte, set by a dense input or an output that is not finite
        self.results = Array()  # the losses of each step and part, or the outputs of a prediction

    def point_at(self, samples: Samples, order: np.ndarray, results: np.ndarray) -> None:
        self.order.point_at(order)
        self.results.point_at(results)
        if isinstance(samples.inputs, SparseRows):
            self.inputs.point_at(samples.inputs.indices)
            self.row_starts.point_at(samples.inputs.starts)
            self.row_values.point_at(samples.inputs.values)
        else:
            self.inputs.point_at(samples.inputs)
        if samples.targets is not None:
            self.targets.point_at(samples.targets)
            self.weights.point_at(samples.weights)
            self.target_columns.point_at(np.array([samples.targets.shape[1]], np.int64))

    def release(self) -> None:
        """Release the samples, so that a window of data is freed as soon as its owner drops it."""
        for array in vars(self).values():
            if array.data is not None and array is not self.non_finite:
                array.point_at(None)

"""Samples in memory: what the data layer hands to an engine.

Kernels check no bounds. Whoever builds these from a user's data has checked every value first.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Compressed sparse rows. Row `i` owns entries `starts[i]` to `starts[i + 1]`, in any column order."""

    starts: np.ndarray  # int64 (rows + 1,), from 0
    indices: np.ndarray  # int32 (entries,), each below `features`; a row may repeat one
    values: np.ndarray | None  # float32 (entries,), or None where every value is 1
    features: int

    def __len__(self) -> int:
        return len(self.starts) - 1


@dataclass(frozen=True, eq=False)
class Samples:
    """Rows of inputs with their targets and weights. Arrays are C-contiguous and never changed.

    Inputs are float32 (rows, features), sparse rows, or uint8 (rows, record bytes) for a feature set.
    Targets are float32 (rows, columns): for chess the mover's score, then the result as 0, 0.5 or 1.
    Weights are float32 (rows,).
    """

    inputs: np.ndarray | SparseRows
    targets: np.ndarray | None = None
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.inputs)

"""What a backend provides."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from ranvier.samples import Samples

Tensors = dict[str, np.ndarray]


class Executor(Protocol):
    """Runs one plan. It trusts its arguments: `Learner` and `Predictor` check them."""

    def write(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Set some of the parameters, moments and `seen` tables. All start at zero."""

    def read(self, name: str) -> np.ndarray:
        """A copy of one of those tensors, in plain layout."""

    def prefetch(self, samples: Samples) -> None:
        """Get ready for samples that will be trained on soon. May be called from a second thread."""

    def train(self, samples: Samples, order: np.ndarray, settings: np.ndarray) -> np.ndarray:
        """Take a step for each row of `settings`, on successive batches of the rows in `order` (int64).

        Only the last batch may be short. Returns each step's sum of weighted losses.
        """

    def predict(self, samples: Samples) -> np.ndarray:
        """The plan's outputs for every row."""

    def close(self) -> None:
        """Release threads and device memory."""

"""The regressor."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if

from ranvier.errors import InputError
from ranvier.estimators.perceptron import Perceptron

_OUT_ACTIVATIONS = {"squared_error": "identity", "poisson": "exp"}


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, Perceptron):
    """A replacement for `sklearn.neural_network.MLPRegressor`, with its arguments, attributes and methods.

    It has the same additions as `ranvier.MLPClassifier`, except `class_weight`.
    """

    loss: str = "squared_error"
    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **Perceptron._parameter_constraints,
        "loss": [StrOptions(set(_OUT_ACTIVATIONS))],
    }

    @available_if(Perceptron._is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch."""
        self._validate_params()
        return self._fit(X, y, sample_weight, incremental=True)

    def predict(self, X: Any) -> np.ndarray:
        """The predicted targets: (samples,), or (samples, outputs) if there are several outputs."""
        predictions = self._predict_outputs(X)
        return predictions[:, 0] if predictions.shape[1] == 1 else predictions

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _check_targets(self, y: Any, sample_weight: Any, fresh: bool, incremental: bool) -> tuple[int, str]:
        return y.shape[1] if y.ndim == 2 else 1, _OUT_ACTIVATIONS[self.loss]

    def _encode_targets(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray | None]:
        targets = y.toarray() if sparse.issparse(y) else y.reshape(len(y), -1)
        if self.loss == "poisson" and targets.min() < 0:
            raise InputError(f"loss='poisson' needs targets of zero or more, but y holds {targets.min():g}")
        return targets, sample_weight

    def _score(self, predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> float:
        return float(r2_score(targets, predictions, sample_weight=weights))

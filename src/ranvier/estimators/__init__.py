"""scikit-learn's multi-layer perceptrons, trained by the engine."""

from ranvier.estimators.classifier import MLPClassifier
from ranvier.estimators.regressor import MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]

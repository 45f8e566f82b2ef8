"""Estimators for scikit-learn: its own multi-layer perceptrons on our engine, and the default for tables."""

from ranvier.estimators.classifier import MLPClassifier
from ranvier.estimators.regressor import MLPRegressor
from ranvier.estimators.tabular import TabularClassifier, TabularRegressor

__all__ = ["MLPClassifier", "MLPRegressor", "TabularClassifier", "TabularRegressor"]

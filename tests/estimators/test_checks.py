"""scikit-learn's own checks of an estimator. None is expected to fail."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from ranvier import MLPClassifier, MLPRegressor


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([MLPClassifier(max_iter=100), MLPRegressor(max_iter=100)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)

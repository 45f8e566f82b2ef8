"""The estimators for tables, in scikit-learn's own checks and tools."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import ranvier
from ranvier import TabularClassifier, TabularRegressor
from tests.tables import houses

SMALL = {"members": 2, "changes": {"layers.0.units": 32, "layers.2.units": 32}}
X = pd.DataFrame(houses(400))
Y = X.pop("price")


@parametrize_with_checks(
    [TabularClassifier(**SMALL), TabularRegressor(**SMALL)],
    expected_failed_checks=lambda estimator: {
        "check_sample_weight_equivalence_on_dense_data": "repeated rows make other batches"
    },
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_raw_frames_in_cross_validation_searches_and_pipelines():
    pipeline = make_pipeline(
        FunctionTransformer(lambda frame: frame.drop(columns="id")), TabularRegressor(**SMALL)
    )
    assert cross_val_score(pipeline, X, Y, cv=2).min() > 0.95
    search = GridSearchCV(TabularRegressor(**SMALL), {"epochs": [1, 50]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"epochs": 50}
    best = search.best_estimator_
    for importance in (
        best.feature_importances_,
        permutation_importance(best, X, Y, n_repeats=1).importances_mean,
    ):
        assert list(X.columns[np.argsort(-importance)[:2]]) == ["area", "city"]
    assert best.predict_interval(X).shape == (400, 2)


def test_labels_stay_as_they_are_given(tmp_path):
    y = np.array(["NA", "na", ""])[pd.qcut(Y, 3, labels=False)]
    classifier = TabularClassifier(**SMALL).fit(X, y, groups=X.rooms.fillna(0))
    assert classifier.classes_.tolist() == ["", "NA", "na"] and classifier.score(X, y) > 0.85
    classifier.model_.save(tmp_path / "model")
    assert_array_equal(ranvier.load(tmp_path / "model").predict(X), classifier.predict(X))


def test_class_weights_and_thresholds_raise_the_recall():
    y = np.where(Y + np.random.default_rng(0).normal(0, 1e5, 400) > 6.5e5, "dear", "cheap")
    options = {}, {"class_weight": "balanced"}, {"positive": "dear", "threshold": 0.1}
    plain, *others = (
        (TabularClassifier(**SMALL, **each).fit(X, y).predict(X) == "dear").sum() for each in options
    )
    assert min(others) > 1.3 * plain


def test_several_labels_keep_their_spelling_and_mistakes_are_refused():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)))
    y, classifier = np.where(X > 0, 1, -1), TabularClassifier(members=1, epochs=20)
    assert (classifier.fit(X, y).predict(X) == y).mean() > 0.9
    for argument in ("sample_weight", "groups"):
        with pytest.raises(ranvier.InputError, match="in a different order"):
            classifier.fit(X, y, **{argument: pd.Series(range(300))[::-1]})
    with pytest.raises(ranvier.InputError, match="use the argument `class_weight`"):
        classifier.set_params(changes={"input.class_weights.1": 20}).fit(X, y[:, 0])

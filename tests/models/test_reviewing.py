"""What a data scientist asks of a table's model: intervals, importance, thresholds, roles and history."""

import json
import pickle

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn import metrics

import ranvier
from ranvier import InputError
from ranvier.data.rows import to_dense, to_sparse
from ranvier.models.importance import _swap_features


def sales(rows, seed):
    """The noise grows with the size."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"size": random.uniform(1, 9, rows), "useless": random.normal(size=rows)})
    frame = frame.assign(town=random.choice(["Ayr", "Ely"], rows), id=np.arange(rows), country="UK")
    return frame.assign(price=100 * (frame["size"] * random.lognormal(0, 0.2, rows) + (frame.town == "Ely")))


def graded(frame):
    return frame.assign(price=np.where(frame.price > 800, "dear", "cheap"))


TEST = sales(5000, 1)


@pytest.fixture(scope="module")
def regressor():
    return ranvier.train(None, sales(4000, 0), "price", metrics=["mae"])


@pytest.fixture(scope="module")
def classifier():
    return ranvier.train(None, graded(sales(1000, 0)), "price", changes={"members": 2})


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_intervals_cover_their_share_of_small_and_of_large_targets(regressor, coverage):
    lower, upper = pickle.loads(pickle.dumps(regressor)).predict_interval(TEST, coverage).T
    inside, is_large = TEST.price.between(lower, upper), TEST["size"] > 5
    assert inside.mean() == pytest.approx(coverage, abs=0.02)
    assert inside.groupby(is_large).mean().tolist() == pytest.approx([coverage] * 2, abs=0.04)
    assert (upper - lower)[is_large].mean() > 1.7 * (upper - lower)[~is_large].mean()


def test_intervals_that_cannot_be_had(regressor, classifier):
    unvalidated = ranvier.train(None, sales(50, 0), "price", changes={"valid_fraction": 0, "epochs": 1})
    for model, coverage, message in [
        (regressor, 90, "above 0 and below 1"),
        (regressor, 0.9999, "needs 19,999 held-out rows"),
        (classifier, 0.9, "predicts numbers"),
        (unvalidated, 0.9, "held out no rows"),
    ]:
        with pytest.raises(InputError, match=message):
            model.predict_interval(TEST, coverage)
    with pytest.raises(InputError, match="no stored importance"):
        unvalidated.importance()


def test_importance_is_the_rise_of_the_loss_and_the_useless_column_is_last(regressor):
    held_out, on_test = regressor.importance(), regressor.importance(TEST)
    assert list(held_out) == list(on_test) == ["size", "town", "useless"]
    shuffled = TEST.assign(size=np.roll(TEST["size"], 1))
    rise = regressor.evaluate(shuffled)["loss"] - regressor.evaluate(TEST)["loss"]
    assert [held_out["size"], on_test["size"]] == pytest.approx([rise, rise], rel=0.1)
    assert abs(held_out["useless"]) < 0.01


def test_sparse_rows_are_shuffled_as_dense_ones():
    random = np.random.default_rng(0)
    dense = np.float32(random.random((30, 9)) * (random.random((30, 9)) < 0.4))
    given = random.permutation(dense)
    swapped = to_dense(_swap_features(to_sparse(dense), to_sparse(given), 2, 6))
    assert_array_equal(swapped, _swap_features(dense, given, 2, 6))
    assert_array_equal(swapped, np.c_[dense[:, :2], given[:, 2:6], dense[:, 6:]])


def test_a_threshold_decides_predictions_metrics_and_the_export(classifier, tmp_path):
    test = graded(TEST)
    classifier.with_decision(positive="dear", threshold=0.2).save(tmp_path / "model")
    model = ranvier.load(tmp_path / "model")
    expected = np.where(classifier.predict_proba(test)[:, 1] >= 0.2, "dear", "cheap")
    assert_array_equal(model.predict(test), expected)
    assert (expected != classifier.predict(test)).sum() > 100
    scores = model.evaluate(test)
    wanted = metrics.precision_recall_fscore_support(test.price, expected, pos_label="dear", average="binary")
    assert [scores[name] for name in ("precision", "recall", "f1")] == pytest.approx(wanted[:3])
    assert scores["accuracy"] == pytest.approx((expected == test.price).mean())
    model.export(path := tmp_path / "m.onnx", "onnx")
    feed = {name: test[name].to_numpy() for name in ("size", "useless", "town")}
    assert (onnxruntime.InferenceSession(path).run(["prediction"], feed)[0] != expected).sum() <= 1
    facts = {each.key: json.loads(each.value) for each in onnx.load(path).metadata_props}
    assert facts.items() >= {"positive": "dear", "threshold": 0.2}.items()
    assert (facts["classes"], facts["targets"]) == (["cheap", "dear"], ["price"])


def test_a_threshold_needs_its_class(classifier, regressor):
    with pytest.raises(InputError, match="name that class, as in positive='dear'"):
        classifier.with_decision(threshold=0.2)
    with pytest.raises(InputError, match="does not predict classes"):
        regressor.with_decision(threshold=0.2)
    with pytest.raises(InputError, match="no such class; did you mean 'dear'"):
        ranvier.train(None, graded(sales(50, 0)), "price", positive="deer")


def test_roles_history_and_repr(regressor, classifier):
    inputs = {"size": "number", "useless": "number", "town": "category"}
    assert regressor.roles == inputs | {"id": "id", "country": "ignore", "price": "target"}
    history = regressor.history_frame()
    assert list(history) == ["epoch", "samples", "seconds", "loss", "valid_loss", "valid_mae"]
    assert history.valid_loss.tolist() == [each.valid_loss for each in regressor.history]
    weights = sum(each.size for each in classifier.weights.values())
    assert repr(classifier) == (
        "<ranvier.Model: 'price' from 3 column(s); classes 'cheap', 'dear'; loss softmax-cross-entropy; "
        f"{weights:,} weights in 2 members>"
    )

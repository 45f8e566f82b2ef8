import tracemalloc

import numpy as np
import pytest
from scipy import special
from sklearn import metrics as oracle

from ranvier import BinaryCrossEntropy, InputError, SoftmaxCrossEntropy, SquaredError
from ranvier.models.metrics import Metrics
from ranvier.models.ranking_metrics import MOST_COLUMNS, MOST_SCORES
from ranvier.plan.samples import UNKNOWN_CLASS, Samples


def measured(loss, outputs, targets, weights=None, block=97):
    metrics, targets = Metrics(loss, outputs.shape[1]), np.float32(targets).reshape(len(outputs), -1)
    for start in range(0, len(outputs), block):
        rows = slice(start, start + block)
        samples = Samples(outputs[rows], targets[rows], None if weights is None else weights[rows])
        metrics.add(samples, outputs[rows])
    return metrics.result("X")


def problem(rows, classes, weighted=True):
    rng = np.random.default_rng(classes)
    outputs = rng.normal(scale=2, size=(rows, classes)).astype(np.float32)
    labels = (outputs + rng.gumbel(size=outputs.shape)).argmax(axis=1)
    return outputs, labels, np.float32(rng.integers(0, 4, rows) / 2) if weighted else None


def rankings(truth, scores, weights):
    return {
        "roc_auc": oracle.roc_auc_score(truth, scores, sample_weight=weights),
        "average_precision": oracle.average_precision_score(truth, scores, sample_weight=weights),
    }


def decisions(truth, said, weights, average):
    scores = oracle.precision_recall_fscore_support(truth, said, sample_weight=weights, average=average)
    return dict(zip(["precision", "recall", "f1"], scores, strict=False))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("classes", [2, 5])
def test_classes(classes, weighted):
    outputs, labels, weights = problem(1000, classes, weighted)
    outputs[500:] = outputs[:500]  # ties
    probabilities, truth = special.softmax(np.float64(outputs), axis=1), np.eye(classes)[labels]
    log_loss = oracle.log_loss(labels, probabilities, sample_weight=weights)
    ranked = 1 if classes == 2 else slice(None)
    expected = {
        "samples": 1000,
        "loss": log_loss,
        "accuracy": oracle.accuracy_score(labels, outputs.argmax(axis=1), sample_weight=weights),
        "log_loss": log_loss,
        **rankings(truth[:, ranked], probabilities[:, ranked], weights),
        **decisions(labels, outputs.argmax(axis=1), weights, "binary" if classes == 2 else "macro"),
    }
    for targets in (labels, truth):
        assert measured(SoftmaxCrossEntropy(), outputs, targets, weights) == pytest.approx(expected)


@pytest.mark.parametrize("labels", [1, 4])
def test_labels(labels):
    outputs, _, weights = problem(1000, labels)
    outputs = outputs.round(1)
    truth = outputs + np.random.default_rng(0).logistic(size=outputs.shape) > 1
    probabilities, repeated = special.expit(np.float64(outputs)), weights.repeat(labels)
    log_loss = oracle.log_loss(truth.ravel(), probabilities.ravel(), sample_weight=repeated)
    expected = {
        "samples": 1000,
        "loss": labels * log_loss,
        "accuracy": oracle.accuracy_score(truth.ravel(), outputs.ravel() > 0, sample_weight=repeated),
        "log_loss": log_loss,
        **rankings(truth, probabilities, weights),
        **decisions(truth, outputs > 0, weights, "binary" if labels == 1 else "macro"),
    }
    assert measured(BinaryCrossEntropy(), outputs, truth, weights) == pytest.approx(expected)


@pytest.mark.parametrize("mean", [0, 1e7])
@pytest.mark.parametrize("columns", [1, 3])
def test_numbers(columns, mean):
    outputs, _, weights = problem(1000, columns)
    weights[:200] = 0
    targets = np.float32(mean + outputs + np.random.default_rng(0).normal(size=outputs.shape))
    outputs += mean
    result = measured(SquaredError(), outputs, targets, weights)
    pair, options = (np.float64(targets), np.float64(outputs)), {"sample_weight": np.float64(weights)}
    assert result["rmse"] ** 2 == pytest.approx(oracle.mean_squared_error(*pair, **options))
    assert result["mae"] == pytest.approx(oracle.mean_absolute_error(*pair, **options))
    assert result["r2"] == pytest.approx(oracle.r2_score(*pair, **options))


@pytest.mark.parametrize(("classes", "tolerance"), [(2, 1e-5), (10, 1e-3)])
def test_bins_stay_near_the_exact_ranking(classes, tolerance, monkeypatch):
    monkeypatch.setattr("ranvier.models.ranking_metrics.MOST_SCORES", 2**16)
    ranked = 1 if classes == 2 else slice(None)
    outputs, labels, weights = problem(2**16 // (1 if classes == 2 else classes) + 999, classes)
    order = labels.argsort()  # what comes first must not decide the bins
    result = measured(SoftmaxCrossEntropy(), outputs[order], labels[order], weights[order], block=8192)
    probabilities = special.softmax(np.float64(outputs), axis=1)
    for name, value in rankings(
        np.eye(classes)[labels][:, ranked], probabilities[:, ranked], weights
    ).items():
        assert result[name] == pytest.approx(value, abs=tolerance)


def test_memory_is_bounded():
    outputs, labels, _ = problem(2**16, 1)
    metrics, samples = Metrics(BinaryCrossEntropy(), 1), Samples(outputs, np.float32(outputs > 1))
    tracemalloc.start()
    try:
        for _ in range(4 * MOST_SCORES // len(labels)):
            metrics.add(samples, outputs)
        assert tracemalloc.get_traced_memory()[1] < 48 * MOST_SCORES
    finally:
        tracemalloc.stop()
    assert metrics.result("X")["roc_auc"] == pytest.approx(1)


def test_certain_predictions_keep_their_order():
    outputs = np.float32([[0, 50], [0, 60], [0, 70], [0, 2000]])
    assert measured(SoftmaxCrossEntropy(), outputs, [0, 0, 1, 1])["roc_auc"] == 1


def test_what_is_undefined_is_left_out():
    outputs, labels, _ = problem(200, 3)
    means, decided = {"samples", "loss", "accuracy", "log_loss"}, {"precision", "recall", "f1"}
    assert set(measured(SoftmaxCrossEntropy(), outputs, 0 * labels)) == means | decided
    assert set(measured(SoftmaxCrossEntropy(), outputs * np.float32("nan"), labels)) == means
    assert set(measured(SoftmaxCrossEntropy(), *problem(9, MOST_COLUMNS + 1)[:2])) == means | decided
    assert "r2" not in measured(SquaredError(), outputs, np.full(outputs.shape, 0.1))
    present = rankings((labels % 2)[:, None], special.softmax(np.float64(outputs), axis=1)[:, 1:2], None)
    assert measured(SoftmaxCrossEntropy(), outputs, labels % 2)["roc_auc"] == pytest.approx(
        present["roc_auc"]
    )


def test_samples_without_weight_give_no_perfect_loss():
    outputs = np.ones((5, 1), np.float32)
    with pytest.raises(InputError, match="every sample has a weight of zero"):
        measured(SquaredError(), outputs, -outputs, np.zeros(5, np.float32))


@pytest.mark.parametrize(
    ("loss", "units"), [(SoftmaxCrossEntropy(), 2), (SoftmaxCrossEntropy(), 3), (BinaryCrossEntropy(), 1)]
)
def test_an_unknown_class_is_a_miss(loss, units):
    outputs, labels, _ = problem(200, max(units, 2))
    outputs, targets = outputs[:, -units:], np.where(np.arange(200) < 150, labels, UNKNOWN_CLASS)
    whole, known = measured(loss, outputs, targets), measured(loss, outputs[:150], labels[:150])
    assert (whole["samples"], whole["accuracy"]) == (200, pytest.approx(0.75 * known["accuracy"]))
    assert whole["loss"] == whole["log_loss"] == pytest.approx(known["loss"])
    ranked = slice(None) if units == 3 else -1
    truth, scores = targets[:, None] == np.arange(max(units, 2)), loss.predictions(np.float64(outputs))
    for name, value in rankings(truth[:, ranked], scores[:, ranked], None).items():
        assert whole[name] == pytest.approx(value)
    with pytest.raises(InputError, match="X: no sample has a class that the model knows"):
        measured(loss, outputs[150:], targets[150:])
